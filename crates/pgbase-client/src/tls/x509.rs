//! What the checks ask of a certificate, including one of version 1, which webpki does not read.

use std::ops::Deref;

use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use x509_parser::asn1_rs::{Any, BitString, FromDer, Oid};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::KeyUsage;
use x509_parser::oid_registry::OID_PKCS1_RSASSAPSS;
use x509_parser::signature_algorithm::RsaSsaPssParams;
use x509_parser::x509::{AlgorithmIdentifier, X509Version};

pub(super) type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

/// Those of `algorithms` that can verify a signature of the kind `wanted`.
pub(super) fn verifiers(
    algorithms: Algorithms,
    wanted: &AlgorithmIdentifier<'_>,
) -> impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm> {
    algorithms.iter().copied().filter(move |algorithm| {
        Oid::from_der(&algorithm.signature_alg_id()).is_ok_and(|(rest, id)| {
            let parameters = Any::from_der(rest).ok().map(|(_, parameters)| parameters);
            id == wanted.algorithm && parameters == wanted.parameters
        })
    })
}

pub(super) struct Certificate<'a>(X509Certificate<'a>);

impl<'a> Deref for Certificate<'a> {
    type Target = X509Certificate<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let (rest, parsed) = X509Certificate::from_der(der).ok()?;
        // The algorithm is named twice, and the signature covers only the inner one.
        let is_sound = rest.is_empty() && parsed.signature == parsed.signature_algorithm;
        is_sound.then_some(Self(parsed))
    }

    pub fn is_version_3(&self) -> bool {
        self.version == X509Version::V3
    }

    pub fn has_extension(&self, id: &Oid<'_>) -> bool {
        self.iter_extensions().any(|extension| extension.oid == *id)
    }

    pub fn names_as_issuer(&self, issuer: &Certificate<'_>) -> bool {
        self.issuer.as_raw() == issuer.subject.as_raw()
    }

    pub fn is_self_issued(&self) -> bool {
        self.names_as_issuer(self)
    }

    pub fn common_name(&self) -> Option<&[u8]> {
        self.subject.iter_common_name().next().map(|name| name.as_slice())
    }

    /// What to call the certificate in messages.
    pub fn title(&self) -> String {
        format!("{:?}", String::from_utf8_lossy(self.common_name().unwrap_or(b"(no name)")))
    }

    /// If it is marked as an authority, how many more may stand between it and a server.
    pub fn authority_depth(&self) -> Option<usize> {
        let constraints = self.basic_constraints().ok()??.value;
        let depth = constraints.path_len_constraint.map_or(usize::MAX, |depth| depth as usize);
        constraints.ca.then_some(depth)
    }

    /// A certificate that states no key usage allows any, and one whose usage is malformed none.
    pub fn key_usage_allows(&self, allows: fn(&KeyUsage) -> bool) -> bool {
        self.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| allows(usage.value)))
    }

    pub fn is_for_servers(&self) -> bool {
        self.extended_key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.server_auth))
    }

    pub fn has_signed(
        &self,
        algorithm: &dyn SignatureVerificationAlgorithm,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        webpki::RawPublicKeyEntity::try_from(&SubjectPublicKeyInfoDer::from(self.subject_pki.raw))
            .is_ok_and(|key| key.verify_signature(algorithm, message, signature).is_ok())
    }

    /// Whether it signed the `content` of a certificate or a revocation list.
    pub fn has_issued(
        &self,
        content: &[u8],
        algorithm: &AlgorithmIdentifier<'_>,
        signature: &BitString<'_>,
        algorithms: Algorithms,
    ) -> bool {
        signature.unused_bits == 0
            && verifiers(algorithms, algorithm)
                .any(|verifier| self.has_signed(verifier, content, &signature.data))
    }

    /// RFC 5929's `tls-server-end-point`: the hash of its signature, but at least SHA-256.
    pub fn end_point_hash(&self) -> Option<Vec<u8>> {
        const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1];
        const ECDSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4];
        const SHA2: &[u8] = &[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2];
        let (der, algorithm) = (self.as_raw(), &self.signature_algorithm);
        let mut id = algorithm.algorithm.to_owned();
        if id == OID_PKCS1_RSASSAPSS {
            // PSS names its hash in a parameter, whose default is SHA-1.
            match RsaSsaPssParams::try_from(algorithm.parameters.as_ref()?).ok()?.hash_algorithm() {
                Some(hash) => id = hash.algorithm.to_owned(),
                None => return Some(Sha256::digest(der).to_vec()),
            }
        }
        Some(match [RSA, ECDSA, SHA2].map(|family| id.as_bytes().strip_prefix(family)) {
            [Some([4 | 5 | 11]), ..] | [_, Some([1] | [3, 2]), _] | [.., Some([1])] => {
                Sha256::digest(der).to_vec()
            }
            [Some([12]), ..] | [_, Some([3, 3]), _] | [.., Some([2])] => {
                Sha384::digest(der).to_vec()
            }
            [Some([13]), ..] | [_, Some([3, 4]), _] | [.., Some([3])] => {
                Sha512::digest(der).to_vec()
            }
            [Some([14]), ..] | [_, Some([3, 1]), _] | [.., Some([4])] => {
                Sha224::digest(der).to_vec()
            }
            _ => return None,
        })
    }
}
