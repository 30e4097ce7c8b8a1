//! From a server's certificate to a trusted root.
//!
//! webpki judges whatever it can. It reads no server certificate that is of version 1 or marked as
//! an authority, and PostgreSQL's manual makes both. For those, webpki checks each signature, and
//! the chain is accepted only if it is plain: one with a constraint that is not checked here is
//! refused.

use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::asn1_rs::Oid;
use x509_parser::extensions::{KeyUsage, X509Extension};
use x509_parser::oid_registry as oid;

use super::Outcome;
use super::files::Trust;
use super::x509::{self, Algorithms, Certificate};

const MOST_INTERMEDIATES: usize = 6;
const UNDERSTOOD: [Oid<'_>; 4] = [
    oid::OID_X509_EXT_BASIC_CONSTRAINTS,
    oid::OID_X509_EXT_KEY_USAGE,
    oid::OID_X509_EXT_EXTENDED_KEY_USAGE,
    oid::OID_X509_EXT_SUBJECT_ALT_NAME,
];

pub(super) const REISSUE: &str = "reissue the server's certificate as X.509 version 3, by giving \
    `openssl x509 -req` an -extfile with the line subjectAltName=DNS:HOST";

/// The certificates that a chain may be made of.
pub(super) struct Pool<'a> {
    roots: Vec<Certificate<'a>>,
    intermediates: Vec<Certificate<'a>>,
    origin: &'a str,
    algorithms: Algorithms,
    now: UnixTime,
}

/// The server's certificate first, and the root last.
pub(super) type Chain<'a> = Vec<&'a Certificate<'a>>;

impl<'a> Pool<'a> {
    pub fn new(
        trust: &'a Trust,
        presented: &'a [CertificateDer<'_>],
        algorithms: Algorithms,
        now: UnixTime,
    ) -> Self {
        // As with libpq, an intermediate in the root file helps to build a chain but cannot end it.
        let own = trust.certificates.iter().filter_map(|der| Certificate::parse(der));
        let (roots, mut intermediates): (_, Vec<_>) = own.partition(Certificate::is_self_issued);
        intermediates.extend(presented.iter().filter_map(|der| Certificate::parse(der)));
        Self { roots, intermediates, origin: &trust.origin, algorithms, now }
    }

    pub fn chain(&'a self, server: &'a Certificate<'a>) -> Outcome<Chain<'a>> {
        self.check_dates(server)?;
        let may_shake_hands = |usage: &KeyUsage| {
            usage.digital_signature() || usage.key_encipherment() || usage.key_agreement()
        };
        if !server.is_for_servers() || !server.key_usage_allows(may_shake_hands) {
            return Err(format!("the certificate {} is not meant for servers", server.title()));
        }
        if self.roots.iter().any(|root| root.as_raw() == server.as_raw()) {
            return Ok(vec![server]);
        }
        if server.is_version_3() && server.authority_depth().is_none() {
            // The plain search says better what is wrong, but has no say in whether it is.
            return self.by_webpki(server).map_err(|cause| match self.plain(server, false) {
                Err(reason) => reason,
                Ok(_) => format!("the certificate {} is not valid: {cause}", server.title()),
            });
        }
        self.plain(server, true)
    }

    fn by_webpki(&'a self, server: &'a Certificate<'a>) -> Result<Chain<'a>, webpki::Error> {
        let der = |certificate: &Certificate<'a>| CertificateDer::from(certificate.as_raw());
        // webpki looks at no root's dates or purpose, nor at what an intermediate's key may do.
        let usable = |it: &&Certificate<'_>| self.check_authority(it, 0).is_ok();
        let roots: Vec<_> = self.roots.iter().filter(usable).map(|it| (it, der(it))).collect();
        let (roots, anchors): (Vec<&Certificate<'a>>, Vec<_>) = roots
            .iter()
            .filter_map(|(root, der)| Some((*root, webpki::anchor_from_trusted_cert(der).ok()?)))
            .unzip();
        let intermediates: Vec<_> = self.intermediates.iter().filter(usable).map(der).collect();
        let server_der = der(server);
        let end = webpki::EndEntityCert::try_from(&server_der)?;
        let (now, usage) = (self.now, webpki::KeyUsage::server_auth());
        let path = end.verify_for_usage(
            self.algorithms,
            &anchors,
            &intermediates,
            now,
            usage,
            None,
            None,
        )?;

        let links = path
            .intermediate_certificates()
            .map(|link| self.intermediates.iter().find(|it| *it.as_raw() == *link.der()));
        let root = anchors.iter().position(|it| it == path.anchor()).map(|index| roots[index]);
        let depth = path.intermediate_certificates().count();
        let root = root.filter(|root| self.check_authority(root, depth).is_ok());
        let chain = [Some(server)].into_iter().chain(links).chain([root]);
        chain.collect::<Option<_>>().ok_or(webpki::Error::PathLenConstraintViolated)
    }

    fn plain(
        &'a self,
        server: &'a Certificate<'a>,
        refuse_constraints: bool,
    ) -> Outcome<Chain<'a>> {
        let mut chain = vec![server];
        for depth in 0..=MOST_INTERMEDIATES {
            let (issuer, is_root) = self.issuer(chain[depth], depth)?;
            chain.push(issuer);
            if !is_root {
                continue;
            }
            let constrains = |it: &X509Extension<'_>| {
                it.oid == oid::OID_X509_EXT_NAME_CONSTRAINTS
                    || it.critical && !UNDERSTOOD.contains(&it.oid)
            };
            return match chain.iter().find(|it| it.iter_extensions().any(constrains)) {
                Some(link) if refuse_constraints => Err(format!(
                    "the constraints in the certificate {} cannot be checked; {REISSUE}",
                    link.title()
                )),
                _ => Ok(chain),
            };
        }
        Err(format!("the chain of the certificate {} is too long", server.title()))
    }

    /// Who signed `subject`, with `depth` intermediates below, and whether that is a root.
    fn issuer(
        &'a self,
        subject: &Certificate<'_>,
        depth: usize,
    ) -> Outcome<(&'a Certificate<'a>, bool)> {
        let (title, origin) = (subject.title(), self.origin);
        let (algorithm, signature) = (&subject.signature_algorithm, &subject.signature_value);
        if x509::verifiers(self.algorithms, algorithm).next().is_none() {
            return Err(format!(
                "the certificate {title} has a kind of signature that is not supported, such as \
                 SHA-1; reissue it with -sha256"
            ));
        }
        let mut reason = format!("the certificate {title} was not issued by a root in {origin}");
        let roots = self.roots.iter().map(|root| (root, true));
        // A version 1 certificate is an authority only as a root, or any server could issue.
        let intermediates = self.intermediates.iter().filter(|it| it.is_version_3());
        let intermediates = intermediates.filter(|it| !it.is_self_issued()).map(|it| (it, false));
        for (issuer, is_root) in roots.chain(intermediates) {
            if subject.names_as_issuer(issuer)
                && issuer.has_issued(
                    subject.tbs_certificate.as_ref(),
                    algorithm,
                    signature,
                    self.algorithms,
                )
            {
                match self.check_authority(issuer, depth) {
                    Ok(()) => return Ok((issuer, is_root)),
                    Err(fault) => reason = fault,
                }
            }
        }
        Err(reason)
    }

    fn check_authority(&self, issuer: &Certificate<'_>, depth: usize) -> Outcome<()> {
        self.check_dates(issuer)?;
        let marked = !issuer.is_version_3() || issuer.authority_depth() >= Some(depth);
        if marked && issuer.key_usage_allows(KeyUsage::key_cert_sign) && issuer.is_for_servers() {
            return Ok(());
        }
        Err(format!("the certificate {} may not vouch for this server", issuer.title()))
    }

    fn check_dates(&self, certificate: &Certificate<'_>) -> Outcome<()> {
        let (now, validity) = (self.now.as_secs().cast_signed(), &certificate.validity);
        let (fault, time) = if now > validity.not_after.timestamp() {
            ("expired at", validity.not_after)
        } else if now < validity.not_before.timestamp() {
            ("is not valid before", validity.not_before)
        } else {
            return Ok(());
        };
        Err(format!("the certificate {} {fault} {time}", certificate.title()))
    }
}
