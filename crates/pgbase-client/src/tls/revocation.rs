//! Revocation lists, including those of version 1, which `openssl ca` makes and webpki refuses.

use x509_parser::asn1_rs::FromDer;
use x509_parser::extensions::{DistributionPointName, IssuingDistributionPoint, ParsedExtension};
use x509_parser::oid_registry::OID_X509_EXT_ISSUER_DISTRIBUTION_POINT;
use x509_parser::revocation_list::CertificateRevocationList;

use super::Outcome;
use super::chain::Chain;
use super::x509::{Algorithms, Certificate};

pub(super) struct List<'a>(CertificateRevocationList<'a>);

impl<'a> List<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        CertificateRevocationList::from_der(der).ok().map(|(_, list)| Self(list))
    }

    fn is_by(&self, issuer: &Certificate<'_>, algorithms: Algorithms) -> bool {
        let CertificateRevocationList {
            tbs_cert_list, signature_algorithm, signature_value, ..
        } = &self.0;
        tbs_cert_list.issuer.as_raw() == issuer.subject.as_raw()
            && issuer.key_usage_allows(|usage| usage.crl_sign())
            && issuer.has_issued(
                tbs_cert_list.as_ref(),
                signature_algorithm,
                signature_value,
                algorithms,
            )
    }

    fn is_current(&self, now: i64) -> bool {
        self.0.last_update().timestamp() <= now
            && self.0.next_update().is_none_or(|next| now <= next.timestamp())
    }

    fn revokes(&self, certificate: &Certificate<'_>) -> bool {
        self.0.iter_revoked_certificates().any(|it| it.raw_serial() == certificate.raw_serial())
    }

    /// Whether its silence clears `certificate`. That of a delta, or of another part, does not.
    fn covers(&self, certificate: &Certificate<'_>) -> bool {
        self.0.extensions().iter().all(|extension| match extension.parsed_extension() {
            ParsedExtension::IssuingDistributionPoint(scope) => is_in_scope(scope, certificate),
            _ => !extension.critical && extension.oid != OID_X509_EXT_ISSUER_DISTRIBUTION_POINT,
        })
    }
}

fn is_in_scope(scope: &IssuingDistributionPoint<'_>, certificate: &Certificate<'_>) -> bool {
    let is_for_others = match certificate.authority_depth() {
        Some(_) => scope.only_contains_user_certs,
        None => scope.only_contains_ca_certs,
    };
    !(is_for_others || scope.only_contains_attribute_certs || scope.indirect_crl)
        && scope.only_some_reasons.is_none()
        && scope.distribution_point.as_ref().is_none_or(|name| points_to(certificate, name))
}

/// Whether `certificate` says that all its revocations are published under `name`.
fn points_to(certificate: &Certificate<'_>, name: &DistributionPointName<'_>) -> bool {
    certificate.iter_extensions().any(|extension| match extension.parsed_extension() {
        ParsedExtension::CRLDistributionPoints(points) => points.iter().any(|point| {
            point.distribution_point.as_ref() == Some(name)
                && point.reasons.is_none()
                && point.crl_issuer.is_none()
        }),
        _ => false,
    })
}

/// As with libpq, every certificate of the chain needs a current list from its issuer.
pub(super) fn check(
    chain: &Chain<'_>,
    lists: &[List<'_>],
    algorithms: Algorithms,
    now: i64,
) -> Outcome<()> {
    for (index, certificate) in chain.iter().enumerate() {
        let issuer = chain.get(index + 1).unwrap_or(certificate);
        let genuine = |list: &&List<'_>| list.is_by(issuer, algorithms) && list.covers(certificate);
        let lists: Vec<_> = lists.iter().filter(genuine).collect();
        let current = lists.iter().filter(|list| list.is_current(now));
        let issuer = issuer.title();
        match current
            .map(|list| (list.0.last_update().timestamp(), list.revokes(certificate)))
            .max()
        {
            Some((_, true)) => {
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
