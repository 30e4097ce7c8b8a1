//! TLS on rustls, with libpq's rules for whom to trust.

mod chain;
mod files;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod identity;
mod name;
mod revocation;
mod session;
mod verifier;
mod x509;

use std::sync::Arc;

use pgbase_core::{Context, Result};
use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::{CipherSuite, ClientConfig, version};

use crate::Endpoint;
use crate::config::{Settings, SslMode, TlsVersion};
use crate::connection::{Encryption, Secured, Transport, WaitLimit};
use identity::Identity;
use session::Session;
use verifier::Verifier;

const ALPN: &[u8] = b"postgresql";

/// Why TLS could not be started, in words for the user.
type Outcome<T> = std::result::Result<T, String>;

/// Shakes hands. The outer error is a cancellation or a missed deadline.
pub(crate) fn connect(
    transport: Box<dyn Transport>,
    endpoint: &Endpoint,
    settings: &Settings,
    context: &Context,
    limit: WaitLimit<'_>,
) -> Result<Outcome<Secured>> {
    let (connection, identity) = match prepare(endpoint, settings, context) {
        Ok(prepared) => prepared,
        Err(reason) => return Ok(Err(reason)),
    };
    let mut session = Session::new(transport, connection);
    if let Err(cause) = limit.retry(|| session.shake_hands())? {
        return Ok(Err(match cause.kind() {
            std::io::ErrorKind::InvalidData => cause.to_string(),
            _ if settings.direct_tls => {
                format!("{cause} (sslnegotiation=direct needs PostgreSQL 17 or later, with TLS on)")
            }
            // A server that goes away now may well be back soon.
            _ if settings.ssl_mode >= SslMode::Require => {
                return Err(crate::ClientError::lost(cause));
            }
            _ => cause.to_string(),
        }));
    }
    // Without a request of PostgreSQL's before it, only this shows what the server speaks.
    if settings.direct_tls && session.state().alpn_protocol() != Some(ALPN) {
        return Ok(Err("the server did not agree to the ALPN protocol \"postgresql\"".into()));
    }
    let certificate = session.state().peer_certificates().and_then(<[_]>::first);
    let encryption = Encryption {
        certificate_hash: certificate.and_then(|it| x509::Certificate::parse(it)?.end_point_hash()),
        sent_certificate: identity.was_sent(),
    };
    Ok(Ok((Box::new(session), Some(encryption))))
}

/// Reads the files for each connection, so that a long run follows their renewal.
fn prepare(
    endpoint: &Endpoint,
    settings: &Settings,
    context: &Context,
) -> Outcome<(UnbufferedClientConnection, Arc<Identity>)> {
    let provider = provider();
    let trust = files::trust(settings, context)?;
    let identity = Arc::new(Identity::load(settings, trust.as_ref(), &provider)?);
    let host = match (settings.ssl_mode, endpoint.server_name()) {
        (SslMode::VerifyFull, None) => return Err("sslmode=verify-full needs a host name".into()),
        (SslMode::VerifyFull, Some(name)) => Some(name.to_owned()),
        _ => None,
    };
    let verifier = Verifier { trust, host, algorithms: provider.signature_verification_algorithms };

    let (least, greatest) = settings.tls_versions;
    let versions = [(TlsVersion::V1_3, &version::TLS13), (TlsVersion::V1_2, &version::TLS12)];
    let versions = versions.iter().filter(|it| (least..=greatest).contains(&it.0)).map(|it| it.1);
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&versions.collect::<Vec<_>>())
        .map_err(|_| "ssl_max_protocol_version is too low: TLSv1.2 and TLSv1.3 are supported")?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(identity.clone());
    config.alpn_protocols = vec![ALPN.into()];
    config.resumption = Resumption::disabled();
    config.enable_sni = settings.values.text("sslsni").is_ok_and(|it| it.starts_with('1'));

    // This name serves only for SNI, which an address turns off.
    let name = endpoint.server_name().and_then(|name| ServerName::try_from(name.to_owned()).ok());
    let name = name.unwrap_or(ServerName::from(std::net::Ipv4Addr::UNSPECIFIED));
    let connection = UnbufferedClientConnection::new(config.into(), name);
    Ok((connection.map_err(|cause| cause.to_string())?, identity))
}

/// The provider that the program has installed, or else ring with AES-128 first, which has ten
/// rounds to AES-256's fourteen. The order counts only where `ssl_prefer_server_ciphers` is off.
fn provider() -> CryptoProvider {
    if let Some(installed) = CryptoProvider::get_default() {
        return CryptoProvider::clone(installed);
    }
    #[allow(deprecated, reason = "a program that needs post-quantum key exchange installs its own")]
    let mut provider = ring::default_provider();
    provider.cipher_suites.sort_by_key(|suite| {
        !matches!(
            suite.suite(),
            CipherSuite::TLS13_AES_128_GCM_SHA256
                | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
                | CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
        )
    });
    provider
}
