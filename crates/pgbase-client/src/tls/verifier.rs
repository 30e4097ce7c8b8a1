//! Judges the server during the handshake.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};

use super::chain::Pool;
use super::files::Trust;
use super::name;
use super::revocation::{self, List};
use super::x509::Certificate;

#[derive(Debug)]
pub(super) struct Verifier {
    /// Without it any certificate will do, though the server must still hold its key.
    pub trust: Option<Trust>,
    /// The name that the certificate must have.
    pub host: Option<String>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<Certificate<'a>, Error> {
    let malformed = || Error::General("the server's certificate is malformed".into());
    Certificate::parse(der).ok_or_else(malformed)
}

fn bad_signature() -> Error {
    Error::General(
        "the server's signature is wrong, or its key is not one of RSA with 2048 to 8192 bits, \
         P-256, P-384 and Ed25519"
            .into(),
    )
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        presented: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else {
            return Ok(ServerCertVerified::assertion());
        };
        let algorithms = self.algorithms.all;
        let (server, pool) = (parse(server)?, Pool::new(trust, presented, algorithms, now));
        let chain = pool.chain(&server).map_err(Error::General)?;
        if let Some(lists) = &trust.revocation_lists {
            let lists: Vec<_> = lists.iter().filter_map(|der| List::parse(der)).collect();
            revocation::check(&chain, &lists, algorithms, now.as_secs().cast_signed())
                .map_err(Error::General)?;
        }
        if let Some(host) = &self.host {
            name::check(&chain, host).map_err(Error::General)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    // Both go by the bare key, since rustls's usual helpers refuse a version 1 certificate.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let certificate = parse(certificate)?;
        let schemes = self.algorithms.mapping.iter().filter(|scheme| scheme.0 == signed.scheme);
        let mut algorithms = schemes.flat_map(|scheme| scheme.1);
        let valid = algorithms.any(|it| certificate.has_signed(*it, message, signed.signature()));
        valid.then(HandshakeSignatureValid::assertion).ok_or_else(bad_signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.subject_pki.raw.into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
            .map_err(|_| bad_signature())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
