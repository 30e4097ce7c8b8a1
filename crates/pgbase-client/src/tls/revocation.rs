//! Revocation lists, including those of version 1, which `openssl ca` makes and webpki refuses.

use std::time::Duration;

use super::Outcome;
use super::chain::Chain;
use super::x509::{
    Algorithms, Certificate, EXPLICIT, Extension, Fields, INTEGER, MAY_SIGN_LISTS, SEQUENCE, Signed,
};

const ISSUING_POINT: &[u8] = &[0x55, 29, 28];
const DISTRIBUTION_POINTS: &[u8] = &[0x55, 29, 31];
const ONLY_END_ENTITIES: u8 = 0x81;
const ONLY_AUTHORITIES: u8 = 0x82;

pub(super) struct List<'a> {
    signed: Signed<'a>,
    issuer: &'a [u8],
    this_update: Duration,
    next_update: Option<Duration>,
    serials: Vec<&'a [u8]>,
    extensions: Vec<Extension<'a>>,
}

impl<'a> List<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let (signed, mut fields) = Signed::parse(der)?;
        let _version_and_algorithm = (fields.value(INTEGER), fields.value(SEQUENCE)?);
        let (issuer, this_update) = (fields.value(SEQUENCE)?, fields.time()?);
        let next_update = match fields.next_tag() {
            None | Some(SEQUENCE | EXPLICIT) => None,
            Some(_) => Some(fields.time()?),
        };
        let entries = fields.enter(SEQUENCE).unwrap_or(Fields(&[]));
        let serials = entries.each(|entries| entries.enter(SEQUENCE)?.value(INTEGER))?;
        let extensions = fields.extensions(EXPLICIT)?;
        Some(Self { signed, issuer, this_update, next_update, serials, extensions })
    }

    /// Whether its silence clears `certificate`. That of a delta, or of another part, does not.
    fn covers(&self, certificate: &Certificate<'_>) -> bool {
        self.extensions.iter().all(|extension| match extension.id {
            ISSUING_POINT => in_scope(extension.value, certificate) == Some(true),
            _ => !extension.critical,
        })
    }
}

fn in_scope(mut extension: Fields<'_>, certificate: &Certificate<'_>) -> Option<bool> {
    let mut scope = extension.enter(SEQUENCE)?;
    if let Some(point) = scope.whole(EXPLICIT) {
        let points = certificate.extension(DISTRIBUTION_POINTS)?.enter(SEQUENCE)?;
        if !points.each(|points| points.value(SEQUENCE))?.contains(&point) {
            return Some(false);
        }
    }
    let is_authority = certificate.authority_depth().is_some();
    let _fitting_limit =
        scope.whole(if is_authority { ONLY_AUTHORITIES } else { ONLY_END_ENTITIES });
    Some(scope.0.is_empty())
}

/// As with libpq, every certificate of the chain needs a current list from its issuer.
pub(super) fn check(
    chain: &Chain<'_>,
    lists: &[List<'_>],
    algorithms: Algorithms,
    now: Duration,
) -> Outcome<()> {
    for (index, certificate) in chain.iter().enumerate() {
        let issuer = chain.get(index + 1).unwrap_or(certificate);
        let genuine = |list: &&List<'_>| {
            list.issuer == issuer.subject
                && issuer.key_usage_allows(MAY_SIGN_LISTS)
                && list.signed.is_by(issuer, algorithms)
                && list.covers(certificate)
        };
        let lists: Vec<_> = lists.iter().filter(genuine).collect();
        let started = lists.iter().filter(|list| list.this_update <= now);
        let current = started.filter(|list| list.next_update.is_none_or(|next| now <= next));
        let issuer = issuer.title();
        match current
            .max_by_key(|list| (list.this_update, list.serials.contains(&certificate.serial)))
        {
            Some(list) if list.serials.contains(&certificate.serial) => {
                return Err(format!("the certificate {} has been revoked", certificate.title()));
            }
            Some(_) => {}
            None if lists.is_empty() => {
                return Err(format!(
                    "there is no revocation list from {issuer} in sslcrl or sslcrldir"
                ));
            }
            None => return Err(format!("the revocation list from {issuer} is out of date")),
        }
    }
    Ok(())
}
