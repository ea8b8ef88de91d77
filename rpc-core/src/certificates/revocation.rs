//! Certificate revocation lists.
//!
//! webpki's own support reads no list of version 1, which is what `openssl ca -gencrl` writes by
//! default, and consults only the first list of each issuer.

use super::der::Value;
use super::explain::Fault;
use super::x509::{Certificate, Issuer, Name, oid, usage};
use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;
use webpki::RawPublicKeyEntity;
use yasna::tags::{TAG_INTEGER, TAG_SEQUENCE};

pub(super) type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

pub(super) struct RevocationList {
    issuer: Issuer,
    /// In seconds since 1970.
    validity: Range<i64>,
    serials: HashSet<Vec<u8>>,
    scope: Scope,
    /// It is a delta, is indirect, covers only some reasons, or has an unknown critical extension.
    pub is_unsupported: bool,
    signed: Vec<u8>,
    signature: Vec<u8>,
    /// The public key that has been found to have signed it. A long list is slow to hash.
    signer: OnceLock<Vec<u8>>,
}

/// Which of its issuer's certificates a list speaks for. The default is all of them.
#[derive(Default)]
struct Scope {
    locations: Vec<Name>,
    only_peers: bool,
    only_authorities: bool,
}

impl RevocationList {
    pub fn parse(der: &[u8]) -> Option<RevocationList> {
        let [signed, _, signature] = Value::parse(der)?.items()?[..] else { return None };
        let fields = signed.items()?;
        let has_version = fields.first()?.tag == TAG_INTEGER;
        let [_, issuer, this_update, ref optional @ ..] = fields[has_version.into()..] else {
            return None;
        };
        let next_update = optional.first().and_then(|it| it.time()).unwrap_or(i64::MAX);
        let extensions = signed.field(0).map_or(Some(Vec::new()), |it| it.first()?.extensions())?;
        let (mut scope, mut is_unsupported) = (Scope::default(), false);
        for extension in &extensions {
            match extension.id {
                oid::ISSUING_DISTRIBUTION_POINT => {
                    let point = extension.value()?;
                    let has = |number| point.field(number).is_some_and(|it| it.contents != [0]);
                    let locations = Name::of_distribution_point(point)?;
                    scope = Scope { locations, only_peers: has(1), only_authorities: has(2) };
                    is_unsupported |= (3..=5).any(has);
                }
                oid::AUTHORITY_KEY_ID => {}
                oid::DELTA_LIST => is_unsupported = true,
                _ => is_unsupported |= extension.is_critical,
            }
        }
        let mut serials = HashSet::new();
        let entries = optional.iter().find(|it| it.tag == TAG_SEQUENCE);
        for entry in entries.map_or(Some(Vec::new()), |it| it.items())? {
            let fields = entry.items()?;
            serials.insert(fields.first()?.contents.into());
            if let Some(extensions) = fields.get(2) {
                is_unsupported |= extensions.extensions()?.iter().any(|it| it.is_critical);
            }
        }
        Some(RevocationList {
            issuer: Issuer::new(issuer, &extensions)?,
            validity: this_update.time()?..next_update,
            serials,
            scope,
            is_unsupported,
            signed: signed.encoded.into(),
            signature: signature.bits()?.into(),
            signer: OnceLock::new(),
        })
    }

    fn is_signed_by(&self, issuer: &Certificate, algorithms: Algorithms) -> bool {
        if let Some(signer) = self.signer.get() {
            return *signer == issuer.public_key;
        }
        let key = SubjectPublicKeyInfoDer::from(&*issuer.public_key);
        let is_signed = RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
            let verifies = |&it| key.verify_signature(it, &self.signed, &self.signature).is_ok();
            algorithms.iter().any(verifies)
        });
        if is_signed {
            self.signer.get_or_init(|| issuer.public_key.clone());
        }
        is_signed
    }

    fn covers(&self, certificate: &Certificate) -> bool {
        let Scope { locations, only_peers, only_authorities } = &self.scope;
        let is_excluded = if certificate.is_authority() { only_peers } else { only_authorities };
        let own_locations = &certificate.extensions.list_locations;
        !is_excluded
            && (locations.is_empty() || locations.iter().any(|it| own_locations.contains(it)))
    }
}

/// The lists of an authority file. Once there is any, each issuer in a chain needs a current one.
#[derive(Default)]
pub(super) struct Revocations(pub Vec<RevocationList>);

impl Revocations {
    fn of_issuer<'a>(&'a self, of: &'a Certificate) -> impl Iterator<Item = &'a RevocationList> {
        self.0.iter().filter(|list| list.issuer.may_be(&of.issuer))
    }

    /// Checks the top of a chain. The certificate of its issuer may not be at hand to prove a list,
    /// but the list comes from the same file as the trust does.
    pub fn check_anchor(&self, anchor: &Certificate, algorithms: Algorithms) -> Result<(), Fault> {
        let mut naming = self.of_issuer(anchor).filter(|it| it.serials.contains(&anchor.serial));
        match naming.any(|it| !anchor.is_self_issued() || it.is_signed_by(anchor, algorithms)) {
            true => Err(Fault::Revoked),
            false => Ok(()),
        }
    }

    pub fn check(
        &self,
        certificate: &Certificate,
        issuer: &Certificate,
        now: i64,
        algorithms: Algorithms,
    ) -> Result<(), Fault> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut lists: Vec<_> =
            self.of_issuer(certificate).filter(|it| it.is_signed_by(issuer, algorithms)).collect();
        if lists.iter().any(|it| it.serials.contains(&certificate.serial)) {
            return Err(Fault::Revoked);
        }
        lists.retain(|it| it.covers(certificate));
        let fault = if lists.is_empty() {
            "has signed no revocation list for it in the authority file, where each authority \
             needs one once any has"
        } else if !issuer.allows(usage::CRL_SIGN) {
            "may not sign revocation lists, as its keyUsage lacks cRLSign"
        } else if lists.iter().any(|it| it.validity.contains(&now)) {
            return Ok(());
        } else if lists.iter().any(|it| now < it.validity.start) {
            "has a revocation list that is not valid yet; check the clocks"
        } else {
            "has a revocation list that has expired; put a new one in the authority file"
        };
        Err(Fault::Other(format!("{certificate} may be revoked: its issuer, {issuer}, {fault}")))
    }
}
