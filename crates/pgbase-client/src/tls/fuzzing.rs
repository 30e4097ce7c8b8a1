//! The verdict on a server, for the fuzz targets.

use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};

use super::files::Trust;
use super::verifier::Verifier;
use super::x509::Algorithms;

/// Whether `sslmode=verify-full` accepts a server that presents `server` and `intermediate`.
pub fn is_trusted(
    [server, intermediate, root]: [&[u8]; 3],
    lists: Option<&[&[u8]]>,
    host: &str,
    now: UnixTime,
    all: Algorithms,
) -> bool {
    let trust = Trust {
        certificates: vec![root.to_vec().into()],
        origin: String::new(),
        revocation_lists: lists.map(|lists| lists.iter().map(|it| it.to_vec().into()).collect()),
    };
    let algorithms = WebPkiSupportedAlgorithms { all, mapping: &[] };
    let verifier = Verifier { trust: Some(trust), host: Some(host.into()), algorithms };
    let [server, intermediate] = [server, intermediate].map(CertificateDer::from);
    let unused = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
    verifier.verify_server_cert(&server, &[intermediate], &unused, &[], now).is_ok()
}
