//! Whether a certificate names a host, by libpq's rules.

use std::net::IpAddr;

use super::Outcome;
use super::chain::{Chain, REISSUE};
use super::x509::{ALT_NAMES, NAME_CONSTRAINTS, SEQUENCE};

const DNS_NAME: u8 = 0x82;
const IP_ADDRESS: u8 = 0x87;

pub(super) fn check(chain: &Chain<'_>, host: &str) -> Outcome<()> {
    let mut names = match chain[0].extension(ALT_NAMES) {
        None => Vec::new(),
        Some(mut extension) => extension
            .enter(SEQUENCE)
            .and_then(|names| {
                names.each(|names| names.next_tag().and_then(|tag| Some((tag, names.value(tag)?))))
            })
            .ok_or("the names in the server's certificate are malformed")?,
    };
    let address = host.parse::<IpAddr>().ok();
    let kind = if address.is_some() { IP_ADDRESS } else { DNS_NAME };
    if names.iter().all(|name| name.0 != kind) {
        // An authority's limits have been checked only against alternative names, each by its kind.
        if chain[1..].iter().any(|issuer| issuer.extension(NAME_CONSTRAINTS).is_some()) {
            return Err(format!("no subjectAltName matches the host {host:?}; {REISSUE}"));
        }
        names.extend(chain[0].common_name().map(|name| (DNS_NAME, name)));
    }
    let mut others = Vec::new();
    for (kind, name) in names {
        match (kind, ip_address(name)) {
            (DNS_NAME, _) if matches(name, host.as_bytes()) => return Ok(()),
            (DNS_NAME, _) => others.push(format!("\"{}\"", name.escape_ascii())),
            (IP_ADDRESS, Some(named)) if Some(named) == address => return Ok(()),
            (IP_ADDRESS, Some(named)) => others.push(named.to_string()),
            _ => {}
        }
    }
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
