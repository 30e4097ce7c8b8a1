//! The client's own certificate and key.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::Outcome;
use super::files::{self, Trust};
use super::x509::Certificate;
use crate::config::{CertMode, Settings};

#[derive(Debug, Default)]
pub(super) struct Identity {
    key: Option<Arc<CertifiedKey>>,
    sent: AtomicBool,
}

impl Identity {
    /// Having no certificate is no error: the server decides whether one is needed.
    pub fn load(
        settings: &Settings,
        trust: Option<&Trust>,
        provider: &CryptoProvider,
    ) -> Outcome<Self> {
        let file = files::locate(settings, "sslcert", "postgresql.crt");
        let file = file.filter(|_| settings.cert_mode != CertMode::Disable);
        let Some(file) = file.filter(|file| !files::is_absent(file)) else {
            return Ok(Self::default());
        };
        let mut chain = files::read_pem::<CertificateDer<'_>>("certificate file", &file)?;
        let key_file = files::locate(settings, "sslkey", "postgresql.key")
            .ok_or_else(|| format!("the certificate {file:?} needs its key in sslkey"))?;
        let key = read_key(&key_file, settings.values.bytes("sslpassword"))?;
        let key = provider.key_provider.load_private_key(key).map_err(|_| {
            format!("the key {key_file:?} is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
        })?;
        let certificate = Certificate::parse(&chain[0])
            .ok_or_else(|| format!("the certificate {file:?} is malformed"))?;
        if key.public_key().is_some_and(|public| *public != *certificate.subject_pki.raw) {
            return Err(format!("the certificate {file:?} does not match the key {key_file:?}"));
        }
        if let (Some(trust), 1) = (trust, chain.len()) {
            add_intermediates(&mut chain, &trust.certificates);
        }
        // Not `from_der`, which refuses a version 1 certificate.
        Ok(Self { key: Some(CertifiedKey::new(chain, key).into()), sent: false.into() })
    }

    pub fn was_sent(&self) -> bool {
        self.sent.load(Ordering::Relaxed)
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let key = self.key.clone().filter(|key| key.key.choose_scheme(schemes).is_some());
        self.sent.store(key.is_some(), Ordering::Relaxed);
        key
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}

/// libpq completes a lone certificate's chain from the root file.
fn add_intermediates(chain: &mut Vec<CertificateDer<'static>>, known: &[CertificateDer<'static>]) {
    while let Some(last) = chain.last().and_then(|last| Certificate::parse(last)) {
        let issued_last = |der: &&CertificateDer<'_>| {
            Certificate::parse(der)
                .is_some_and(|it| last.names_as_issuer(&it) && !it.is_self_issued())
        };
        match known.iter().find(issued_last) {
            Some(issuer) if !chain.contains(issuer) => chain.push(issuer.clone()),
            _ => break,
        }
    }
}

fn read_key(file: &Path, password: Option<&[u8]>) -> Outcome<PrivateKeyDer<'static>> {
    let fault = |what: &str| format!("could not use private key file {file:?}: {what}");
    let metadata = file.metadata().map_err(|cause| fault(&cause.to_string()))?;
    if !metadata.is_file() {
        return Err(fault("it is not a plain file"));
    }
    if metadata.mode() & if metadata.uid() == 0 { 0o037 } else { 0o077 } != 0 {
        return Err(fault(
            "it has group or world access; its permissions must be u=rw (0600) or less, or \
             u=rw,g=r (0640) or less if root owns it",
        ));
    }
    let contents = files::read("private key file", file)?;
    let text = String::from_utf8_lossy(&contents);
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(fault("its encryption is obsolete; convert it with `openssl pkcs8 -topk8`"));
    }
    if let Some((_, rest)) = text.split_once("-----BEGIN ENCRYPTED PRIVATE KEY-----") {
        let password = password.ok_or_else(|| fault("it is encrypted, and needs sslpassword"))?;
        return decrypt(rest, password).ok_or_else(|| {
            fault(
                "sslpassword is wrong, or the cipher is not AES (`openssl pkcs8 -topk8` uses AES)",
            )
        });
    }
    let key = PrivateKeyDer::from_pem_slice(&contents).ok();
    key.or_else(|| contents.try_into().ok()).ok_or_else(|| fault("it holds no private key"))
}

fn decrypt(pem_body: &str, password: &[u8]) -> Option<PrivateKeyDer<'static>> {
    let encoded: String = pem_body.split_once("-----END")?.0.split_ascii_whitespace().collect();
    let der = base64::engine::general_purpose::STANDARD.decode(encoded).ok()?;
    let key = pkcs8::EncryptedPrivateKeyInfoRef::try_from(&der[..]).ok()?.decrypt(password).ok()?;
    Some(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()))
}
