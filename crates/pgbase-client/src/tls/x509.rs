//! The fields of a certificate, including one of version 1, which webpki does not read.

use std::time::Duration;

use der::asn1::{AnyRef, GeneralizedTime, UtcTime};
use der::{Decode, Reader, SliceReader};
use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

pub(super) const BOOLEAN: u8 = 0x01;
pub(super) const INTEGER: u8 = 0x02;
const BIT_STRING: u8 = 0x03;
const OCTET_STRING: u8 = 0x04;
const OID: u8 = 0x06;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;
pub(super) const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
/// `[0]`, holding other values. Add to it for `[1]` and so on.
pub(super) const EXPLICIT: u8 = 0xa0;

const COMMON_NAME: &[u8] = &[0x55, 4, 3];
pub(super) const KEY_USAGE: &[u8] = &[0x55, 29, 15];
pub(super) const ALT_NAMES: &[u8] = &[0x55, 29, 17];
pub(super) const BASIC_CONSTRAINTS: &[u8] = &[0x55, 29, 19];
pub(super) const NAME_CONSTRAINTS: &[u8] = &[0x55, 29, 30];
pub(super) const EXTENDED_KEY_USAGE: &[u8] = &[0x55, 29, 37];
const SERVER_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];

/// Signing, encrypting keys or agreeing on them: any one will do.
pub(super) const MAY_SHAKE_HANDS: u8 = 0xa8;
pub(super) const MAY_SIGN_CERTIFICATES: u8 = 0x04;
pub(super) const MAY_SIGN_LISTS: u8 = 0x02;

pub(super) type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

/// DER values that follow one another. `None` means malformed, or not what was expected.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn next_tag(self) -> Option<u8> {
        self.0.first().copied()
    }

    /// The next value with its header, if it has this tag. Otherwise nothing is consumed.
    pub fn whole(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.next_tag().filter(|&next| next == tag)?;
        let whole = SliceReader::new(self.0).ok()?.tlv_bytes().ok()?;
        self.0 = &self.0[whole.len()..];
        Some(whole)
    }

    pub fn value(&mut self, tag: u8) -> Option<&'a [u8]> {
        Some(AnyRef::from_der(self.whole(tag)?).ok()?.value())
    }

    pub fn enter(&mut self, tag: u8) -> Option<Self> {
        self.value(tag).map(Self)
    }

    /// Reads all that is left.
    pub fn each<T>(mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        std::iter::from_fn(|| self.next_tag().map(|_| read(&mut self))).collect()
    }

    /// A time since 1970. An earlier one counts as 1970.
    pub fn time(&mut self) -> Option<Duration> {
        if let Some(time) = self.whole(UTC_TIME) {
            return match time {
                [_, _, b'5' | b'6', ..] => Some(Duration::ZERO),
                _ => Some(UtcTime::from_der(time).ok()?.to_unix_duration()),
            };
        }
        Some(GeneralizedTime::from_der(self.whole(GENERALIZED_TIME)?).ok()?.to_unix_duration())
    }

    /// The extensions under this tag, which must be all that is left.
    pub fn extensions(mut self, tag: u8) -> Option<Vec<Extension<'a>>> {
        if self.0.is_empty() {
            return Some(Vec::new());
        }
        let list = self.enter(tag)?.enter(SEQUENCE).filter(|_| self.0.is_empty())?;
        list.each(|list| {
            let mut fields = list.enter(SEQUENCE)?;
            Some(Extension {
                id: fields.value(OID)?,
                critical: fields.value(BOOLEAN).is_some_and(|flag| flag != [0]),
                value: fields.enter(OCTET_STRING)?,
            })
        })
    }
}

pub(super) struct Extension<'a> {
    pub id: &'a [u8],
    pub critical: bool,
    pub value: Fields<'a>,
}

/// The envelope of a certificate or a revocation list.
pub(super) struct Signed<'a> {
    content: &'a [u8],
    algorithm: &'a [u8],
    signature: &'a [u8],
}

impl<'a> Signed<'a> {
    /// Also returns the fields of what was signed.
    pub fn parse(der: &'a [u8]) -> Option<(Self, Fields<'a>)> {
        let mut fields = Fields(der).enter(SEQUENCE)?;
        let signed = Self {
            content: fields.whole(SEQUENCE)?,
            algorithm: fields.value(SEQUENCE)?,
            signature: fields.value(BIT_STRING)?.strip_prefix(&[0])?,
        };
        let content = Fields(signed.content).enter(SEQUENCE)?;
        Some((signed, content))
    }

    pub fn is_supported(&self, algorithms: Algorithms) -> bool {
        algorithms.iter().any(|it| *it.signature_alg_id() == *self.algorithm)
    }

    pub fn is_by(&self, issuer: &Certificate<'_>, algorithms: Algorithms) -> bool {
        let mut fitting = algorithms.iter().filter(|it| *it.signature_alg_id() == *self.algorithm);
        fitting.any(|algorithm| issuer.has_signed(*algorithm, self.content, self.signature))
    }
}

pub(super) struct Certificate<'a> {
    pub der: &'a [u8],
    pub signed: Signed<'a>,
    pub is_version_3: bool,
    pub serial: &'a [u8],
    pub issuer: &'a [u8],
    pub not_before: Duration,
    pub not_after: Duration,
    pub subject: &'a [u8],
    pub public_key: &'a [u8],
    pub extensions: Vec<Extension<'a>>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let (signed, mut fields) = Signed::parse(der)?;
        let is_version_3 = fields.value(EXPLICIT) == Some(&[INTEGER, 1, 2]);
        let serial = fields.value(INTEGER)?;
        fields.value(SEQUENCE).filter(|algorithm| *algorithm == signed.algorithm)?;
        let issuer = fields.value(SEQUENCE)?;
        let mut validity = fields.enter(SEQUENCE)?;
        let (subject, public_key) = (fields.value(SEQUENCE)?, fields.whole(SEQUENCE)?);
        let _unique_identifiers = (fields.whole(0x81), fields.whole(0x82));
        Some(Self {
            der,
            signed,
            is_version_3,
            serial,
            issuer,
            not_before: validity.time()?,
            not_after: validity.time()?,
            subject,
            public_key,
            extensions: fields.extensions(EXPLICIT + 3)?,
        })
    }

    pub fn extension(&self, id: &[u8]) -> Option<Fields<'a>> {
        self.extensions.iter().find(|extension| extension.id == id).map(|it| it.value)
    }

    pub fn is_self_issued(&self) -> bool {
        self.subject == self.issuer
    }

    pub fn common_name(&self) -> Option<&'a [u8]> {
        let sets =
            Fields(self.subject).each(|name| name.enter(SET)?.each(|it| it.enter(SEQUENCE)))?;
        let mut attributes = sets.into_iter().flatten();
        attributes.find_map(|mut attribute| {
            attribute.value(OID).filter(|id| *id == COMMON_NAME)?;
            attribute.value(attribute.next_tag()?)
        })
    }

    /// For messages.
    pub fn title(&self) -> String {
        format!("{:?}", String::from_utf8_lossy(self.common_name().unwrap_or(b"(no name)")))
    }

    /// If it is marked as an authority, how many more may stand between it and a server.
    pub fn authority_depth(&self) -> Option<usize> {
        let mut constraints = self.extension(BASIC_CONSTRAINTS)?.enter(SEQUENCE)?;
        constraints.value(BOOLEAN).filter(|flag| *flag != [0])?;
        match constraints.next_tag() {
            None => Some(usize::MAX),
            Some(_) => u32::from_der(constraints.0).ok()?.try_into().ok(),
        }
    }

    pub fn key_usage_allows(&self, usage: u8) -> bool {
        self.extension(KEY_USAGE).is_none_or(|mut usages| {
            matches!(usages.value(BIT_STRING), Some([_, bits, ..]) if bits & usage != 0)
        })
    }

    pub fn is_for_servers(&self) -> bool {
        self.extension(EXTENDED_KEY_USAGE).is_none_or(|mut extension| {
            let purposes = extension.enter(SEQUENCE).and_then(|it| it.each(|it| it.value(OID)));
            purposes.is_some_and(|purposes| purposes.contains(&SERVER_AUTH))
        })
    }

    pub fn has_signed(
        &self,
        algorithm: &dyn SignatureVerificationAlgorithm,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        webpki::RawPublicKeyEntity::try_from(&SubjectPublicKeyInfoDer::from(self.public_key))
            .is_ok_and(|key| key.verify_signature(algorithm, message, signature).is_ok())
    }

    /// RFC 5929's `tls-server-end-point`: the hash of its signature, but at least SHA-256.
    pub fn end_point_hash(&self) -> Option<Vec<u8>> {
        const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1];
        const ECDSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4];
        const SHA2: &[u8] = &[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2];
        let mut algorithm = Fields(self.signed.algorithm);
        let mut id = algorithm.value(OID)?;
        if id.strip_prefix(RSA) == Some(&[10]) {
            // PSS names its hash in a parameter, whose default is SHA-1.
            match algorithm.enter(SEQUENCE)?.enter(EXPLICIT) {
                Some(mut hash) => id = hash.enter(SEQUENCE)?.value(OID)?,
                None => return Some(Sha256::digest(self.der).to_vec()),
            }
        }
        Some(match [RSA, ECDSA, SHA2].map(|family| id.strip_prefix(family)) {
            [Some([4 | 5 | 11]), ..] | [_, Some([1] | [3, 2]), _] | [.., Some([1])] => {
                Sha256::digest(self.der).to_vec()
            }
            [Some([12]), ..] | [_, Some([3, 3]), _] | [.., Some([2])] => {
                Sha384::digest(self.der).to_vec()
            }
            [Some([13]), ..] | [_, Some([3, 4]), _] | [.., Some([3])] => {
                Sha512::digest(self.der).to_vec()
            }
            [Some([14]), ..] | [_, Some([3, 1]), _] | [.., Some([4])] => {
                Sha224::digest(self.der).to_vec()
            }
            _ => return None,
        })
    }
}
