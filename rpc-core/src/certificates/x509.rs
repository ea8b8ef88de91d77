//! The fields of a certificate that decide whether it is trusted and whom it names (RFC 5280).

use super::der::{Extension, Value};
use std::fmt;
use std::ops::RangeInclusive;
use yasna::Tag;
use yasna::tags::TAG_INTEGER;

/// The contents of the OIDs that are read.
pub(super) mod oid {
    pub const COMMON_NAME: &[u8] = b"\x55\x04\x03";
    pub const DOMAIN_COMPONENT: &[u8] = b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x19";
    pub const EMAIL_ADDRESS: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x01";

    pub const SUBJECT_KEY_ID: &[u8] = b"\x55\x1d\x0e";
    pub const KEY_USAGE: &[u8] = b"\x55\x1d\x0f";
    pub const SUBJECT_ALT_NAME: &[u8] = b"\x55\x1d\x11";
    pub const BASIC_CONSTRAINTS: &[u8] = b"\x55\x1d\x13";
    pub const DELTA_LIST: &[u8] = b"\x55\x1d\x1b";
    pub const ISSUING_DISTRIBUTION_POINT: &[u8] = b"\x55\x1d\x1c";
    pub const NAME_CONSTRAINTS: &[u8] = b"\x55\x1d\x1e";
    pub const CRL_DISTRIBUTION_POINTS: &[u8] = b"\x55\x1d\x1f";
    pub const CERTIFICATE_POLICIES: &[u8] = b"\x55\x1d\x20";
    pub const POLICY_MAPPINGS: &[u8] = b"\x55\x1d\x21";
    pub const AUTHORITY_KEY_ID: &[u8] = b"\x55\x1d\x23";
    pub const POLICY_CONSTRAINTS: &[u8] = b"\x55\x1d\x24";
    pub const EXTENDED_KEY_USAGE: &[u8] = b"\x55\x1d\x25";
    pub const INHIBIT_ANY_POLICY: &[u8] = b"\x55\x1d\x36";
    pub const NETSCAPE_TYPE: &[u8] = b"\x60\x86\x48\x01\x86\xf8\x42\x01\x01";
    pub const ADDRESS_BLOCKS: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x01\x07";
    pub const AS_NUMBERS: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x01\x08";
    pub const PROXY_CERTIFICATE: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x01\x0e";

    pub const SERVER_AUTH: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x03\x01";
    pub const CLIENT_AUTH: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x03\x02";

    pub const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
    pub const RSA_PSS: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0a";
    pub const P_256: &[u8] = b"\x2a\x86\x48\xce\x3d\x03\x01\x07";
    pub const P_384: &[u8] = b"\x2b\x81\x04\x00\x22";
    pub const P_521: &[u8] = b"\x2b\x81\x04\x00\x23";
    pub const ED25519: &[u8] = b"\x2b\x65\x70";
    pub const ED448: &[u8] = b"\x2b\x65\x71";
}

/// The bits in the first byte of `keyUsage`.
pub(super) mod usage {
    pub const DIGITAL_SIGNATURE: u8 = 0x80;
    pub const KEY_ENCIPHERMENT: u8 = 0x20;
    pub const KEY_AGREEMENT: u8 = 0x08;
    pub const KEY_CERT_SIGN: u8 = 0x04;
    pub const CRL_SIGN: u8 = 0x02;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NameKind {
    Email,
    Host,
    Uri,
    Ip,
    Other,
}

/// A `GeneralName`.
#[derive(PartialEq)]
pub(super) struct Name {
    pub kind: NameKind,
    pub bytes: Vec<u8>,
}

impl Name {
    fn new(value: Value<'_>) -> Name {
        let kind = match value.tag.tag_number {
            1 => NameKind::Email,
            2 => NameKind::Host,
            6 => NameKind::Uri,
            7 => NameKind::Ip,
            _ => NameKind::Other,
        };
        Name { kind, bytes: value.contents.into() }
    }

    /// Where a distribution point says that its revocation list is published.
    pub fn of_distribution_point(point: Value<'_>) -> Option<Vec<Name>> {
        let Some(location) = point.field(0) else { return Some(Vec::new()) };
        Some(location.first()?.items()?.into_iter().map(Name::new).collect())
    }
}

/// How a certificate or a revocation list refers to the certificate of its issuer.
#[derive(Default)]
pub(super) struct Issuer {
    pub name: Vec<u8>,
    key_id: Option<Vec<u8>>,
    serial: Option<Vec<u8>>,
}

impl Issuer {
    pub fn new(name: Value<'_>, extensions: &[Extension<'_>]) -> Option<Issuer> {
        let mut issuer = Issuer { name: name.contents.into(), ..Issuer::default() };
        if let Some(extension) = extensions.iter().find(|it| it.id == oid::AUTHORITY_KEY_ID) {
            let value = extension.value()?;
            issuer.key_id = value.field(0).map(|it| it.contents.into());
            issuer.serial = value.field(2).map(|it| it.contents.into());
        }
        Some(issuer)
    }

    /// Whether both can mean one authority. Only a signature can prove that they do.
    pub fn may_be(&self, other: &Issuer) -> bool {
        self.has(&other.name, &other.key_id)
    }

    /// Whether this refers to `certificate`. Only a signature can prove that it issued anything.
    pub fn refers_to(&self, certificate: &Certificate) -> bool {
        self.has(&certificate.subject, &certificate.key_id)
            && self.serial.as_ref().is_none_or(|it| *it == certificate.serial)
    }

    fn has(&self, name: &[u8], key_id: &Option<Vec<u8>>) -> bool {
        self.name == name && self.key_id.as_ref().zip(key_id.as_ref()).is_none_or(|it| it.0 == it.1)
    }
}

/// One part of a subject, such as `CN=ann`.
struct Attribute {
    id: Vec<u8>,
    text: Option<String>,
}

pub(super) struct Certificate {
    pub der: Vec<u8>,
    pub serial: Vec<u8>,
    pub issuer: Issuer,
    /// In seconds since 1970.
    pub validity: RangeInclusive<i64>,
    pub subject: Vec<u8>,
    attributes: Vec<Attribute>,
    /// The whole `SubjectPublicKeyInfo`.
    pub public_key: Vec<u8>,
    is_version_1: bool,
    pub extensions: Extensions,
    key_id: Option<Vec<u8>>,
}

/// Each `Option` is `None` if the certificate lacks that extension.
#[derive(Default)]
pub(super) struct Extensions {
    is_ca: Option<bool>,
    /// The most authorities that may stand between this one and the peer.
    pub path_length: Option<u64>,
    key_usage: Option<u8>,
    /// The OIDs of `extendedKeyUsage`.
    pub purposes: Option<Vec<Vec<u8>>>,
    pub netscape_type: Option<u8>,
    pub alt_names: Vec<Name>,
    pub permitted_names: Vec<Name>,
    pub excluded_names: Vec<Name>,
    pub list_locations: Vec<Name>,
    /// One of them restricts the certificate in a way that is not checked.
    pub has_unsupported: bool,
}

impl Extensions {
    fn add(&mut self, extension: &Extension<'_>) -> Option<()> {
        let items = || extension.value()?.items();
        let flags = || Some(extension.value()?.bits()?.first().copied().unwrap_or(0));
        let subtrees = |number| match extension.value()?.field(number) {
            Some(trees) => trees.items()?.iter().map(|it| it.first().map(Name::new)).collect(),
            None => Some(Vec::new()),
        };
        match extension.id {
            oid::BASIC_CONSTRAINTS => {
                let fields = items()?;
                self.is_ca = Some(fields.iter().any(|it| it.is_true()));
                if let Some(length) = fields.iter().find(|it| it.tag == TAG_INTEGER) {
                    self.path_length = Some(yasna::decode_der(length.encoded).ok()?);
                }
            }
            oid::KEY_USAGE => self.key_usage = Some(flags()?),
            oid::NETSCAPE_TYPE => self.netscape_type = Some(flags()?),
            oid::EXTENDED_KEY_USAGE => {
                self.purposes = Some(items()?.iter().map(|it| it.contents.into()).collect());
            }
            oid::SUBJECT_ALT_NAME => self.alt_names = items()?.into_iter().map(Name::new).collect(),
            oid::NAME_CONSTRAINTS => {
                (self.permitted_names, self.excluded_names) = (subtrees(0)?, subtrees(1)?);
            }
            oid::CRL_DISTRIBUTION_POINTS => {
                for point in items()? {
                    self.list_locations.extend(Name::of_distribution_point(point)?);
                }
            }
            // Policies matter only to a verifier that asks for one.
            oid::CERTIFICATE_POLICIES
            | oid::POLICY_MAPPINGS
            | oid::POLICY_CONSTRAINTS
            | oid::INHIBIT_ANY_POLICY => {}
            // These bind whether or not they are marked critical.
            oid::PROXY_CERTIFICATE | oid::ADDRESS_BLOCKS | oid::AS_NUMBERS => {
                self.has_unsupported = true;
            }
            _ => self.has_unsupported |= extension.is_critical,
        }
        Some(())
    }
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Certificate> {
        let signed = Value::parse(der)?.first()?;
        let fields = signed.items()?;
        let is_version_1 = fields.first()?.tag != Tag::context(0);
        let [serial, _, issuer, validity, subject, public_key, ..] =
            fields[usize::from(!is_version_1)..]
        else {
            return None;
        };
        let [not_before, not_after] = validity.items()?[..] else { return None };
        let mut attributes = Vec::new();
        for level in subject.items()? {
            for attribute in level.items()? {
                let [id, value] = attribute.items()?[..] else { return None };
                attributes.push(Attribute { id: id.contents.into(), text: value.text() });
            }
        }
        let all = signed.field(3).map_or(Some(Vec::new()), |it| it.first()?.extensions())?;
        let mut extensions = Extensions::default();
        all.iter().try_for_each(|it| extensions.add(it))?;
        let key_id = match all.iter().find(|it| it.id == oid::SUBJECT_KEY_ID) {
            Some(extension) => Some(extension.value()?.contents.into()),
            None => None,
        };
        Some(Certificate {
            der: der.into(),
            serial: serial.contents.into(),
            issuer: Issuer::new(issuer, &all)?,
            validity: not_before.time()?..=not_after.time()?,
            subject: subject.contents.into(),
            attributes,
            public_key: public_key.encoded.into(),
            is_version_1,
            extensions,
            key_id,
        })
    }

    /// The parts of the subject that have this OID, in order. One that is not valid text is `None`.
    pub fn attributes(&self, id: &[u8]) -> impl Iterator<Item = Option<&str>> {
        self.attributes.iter().filter(move |it| it.id == id).map(|it| it.text.as_deref())
    }

    /// The most specific common name, which is the last: a subject runs from the general to the
    /// specific. `/CN=a/CN=b/DC=example` does not, so it has none. It may have been typed in LDAP's
    /// order, or sorted by the policy of `openssl ca`, and a wrong guess gives all users one name.
    pub fn common_name(&self) -> Option<&str> {
        let is_out_of_order = self.attributes.first()?.id == oid::COMMON_NAME
            && self.attributes.last()?.id == oid::DOMAIN_COMPONENT;
        match Vec::from_iter(self.attributes(oid::COMMON_NAME))[..] {
            [_, _, ..] if is_out_of_order => None,
            ref names => *names.last()?,
        }
    }

    pub fn is_self_issued(&self) -> bool {
        self.issuer.refers_to(self)
    }

    /// Whether its key may do one of the things in `usages`.
    pub fn allows(&self, usages: u8) -> bool {
        self.extensions.key_usage.is_none_or(|it| it & usages != 0)
    }

    /// Whether it may issue certificates. Old roots have no `basicConstraints` to say so.
    pub fn is_authority(&self) -> bool {
        let is_old_root =
            (self.is_version_1 && self.is_self_issued()) || self.extensions.key_usage.is_some();
        self.extensions.is_ca.unwrap_or(is_old_root) && self.allows(usage::KEY_CERT_SIGN)
    }

    /// The kind of its key, if `ring` can check no signature of that kind.
    pub fn unusable_key(&self) -> Option<String> {
        let [algorithm, key] = Value::parse(&self.public_key)?.items()?[..] else { return None };
        let ids: Vec<_> = algorithm.items()?.iter().map(|it| it.contents).collect();
        match ids[..] {
            [oid::RSA, ..] => {
                let modulus = Value::parse(key.bits()?)?.first()?.contents;
                let bits = 8 * modulus.len() - modulus.first()?.leading_zeros() as usize;
                (!(2048..=8192).contains(&bits)).then(|| format!("RSA-{bits}"))
            }
            [oid::ED25519] | [_, oid::P_256 | oid::P_384] => None,
            [_, oid::P_521] => Some("P-521".into()),
            [oid::ED448] => Some("Ed448".into()),
            [oid::RSA_PSS, ..] => Some("RSA-PSS".into()),
            _ => Some("a rare algorithm or curve".into()),
        }
    }
}

/// Its name in a message. A peer chose the name, so it is escaped.
impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.common_name() {
            Some(name) => write!(f, "the certificate of {:?}", format!("{name:.64}")),
            None => write!(f, "a certificate with no common name"),
        }
    }
}
