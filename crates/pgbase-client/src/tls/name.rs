//! Whether a certificate names a host, by libpq's rules.

use std::net::IpAddr;

use x509_parser::asn1_rs::Tag;
use x509_parser::extensions::GeneralName;
use x509_parser::oid_registry::OID_X509_EXT_NAME_CONSTRAINTS;

use super::Outcome;
use super::chain::{Chain, REISSUE};

pub(super) fn check(chain: &Chain<'_>, host: &str) -> Outcome<()> {
    const MALFORMED: &str = "the names in the server's certificate are malformed";
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    let alternatives = chain[0].subject_alternative_name().map_err(|_| MALFORMED)?;
    for alternative in alternatives.iter().flat_map(|it| &it.value.general_names) {
        match alternative {
            GeneralName::DNSName(name) => names.push(name.as_bytes()),
            GeneralName::IPAddress(bytes) => addresses.push(ip_address(bytes).ok_or(MALFORMED)?),
            // A DNS name that is not UTF-8 still keeps the common name from counting.
            GeneralName::Invalid(Tag(2), name) => names.push(name),
            _ => {}
        }
    }
    let address = host.parse::<IpAddr>().ok();
    let lacks_this_kind = if address.is_some() { addresses.is_empty() } else { names.is_empty() };
    if lacks_this_kind {
        // An authority's limits have been checked only against alternative names, each by its kind.
        if chain[1..].iter().any(|issuer| issuer.has_extension(&OID_X509_EXT_NAME_CONSTRAINTS)) {
            return Err(format!("no subjectAltName matches the host {host:?}; {REISSUE}"));
        }
        names.extend(chain[0].common_name());
    }
    if names.iter().any(|name| matches(name, host.as_bytes()))
        || address.is_some_and(|address| addresses.contains(&address))
    {
        return Ok(());
    }
    let names = names.iter().map(|name| format!("\"{}\"", name.escape_ascii()));
    let others: Vec<_> = names.chain(addresses.iter().map(IpAddr::to_string)).collect();
    let others = if others.is_empty() { "no host".into() } else { others.join(", ") };
    Err(format!("the server's certificate is for {others}, which does not match the host {host:?}"))
}

fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    let version_4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    version_4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// A leading `*` stands for exactly one label.
fn matches(pattern: &[u8], host: &[u8]) -> bool {
    let first_dot = host.iter().position(|&byte| byte == b'.');
    match (pattern, first_dot) {
        ([b'*', b'.', _, ..], Some(dot @ 1..)) => pattern[1..].eq_ignore_ascii_case(&host[dot..]),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}
