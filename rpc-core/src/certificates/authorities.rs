//! The authorities that this end trusts, and the search for a chain from a peer to one of them.

use super::chain::{self, Role};
use super::explain::Fault;
use super::pem::Pem;
use super::revocation::{Algorithms, RevocationList, Revocations};
use super::x509::Certificate;
use crate::error::{Error, Result};
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use webpki::{EndEntityCert, VerifiedPath};

#[derive(Default)]
pub(super) struct Authorities {
    all: Vec<Authority>,
    /// Indices into `all`.
    by_subject: HashMap<Vec<u8>, Vec<usize>>,
    revocations: Revocations,
}

struct Authority {
    certificate: Certificate,
    anchor: TrustAnchor<'static>,
}

impl Authorities {
    pub fn of_file(file: &Pem) -> Result<Authorities> {
        let mut authorities = Authorities::default();
        for der in file.certificates()? {
            authorities.add(&der).ok_or_else(|| file.fault("holds a malformed certificate"))?;
        }
        for der in file.revocation_lists()? {
            let list = RevocationList::parse(&der).ok_or_else(|| {
                file.fault("holds a malformed revocation list, or something else in DER form")
            })?;
            if list.is_unsupported {
                return Err(file.fault(
                    "holds a revocation list that is not supported: a delta, an indirect list, one \
                     for only some reasons, or one with an unknown critical extension",
                ));
            }
            authorities.revocations.0.push(list);
        }
        Ok(authorities)
    }

    pub fn of_system() -> Result<Authorities> {
        let found = rustls_native_certs::load_native_certs();
        // What a shortage has cut short must not be kept. Other faults are the store's own.
        for error in found.errors {
            if let rustls_native_certs::ErrorKind::Io { inner, .. } = error.kind
                && matches!(inner.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
            {
                return Err(Error::os("cannot read the system's authorities", inner));
            }
        }
        let mut authorities = Authorities::default();
        for der in &found.certs {
            authorities.add(der);
        }
        Ok(authorities)
    }

    fn add(&mut self, der: &CertificateDer<'_>) -> Option<()> {
        let certificate = Certificate::parse(der)?;
        let anchor = webpki::anchor_from_trusted_cert(der).ok()?.to_owned();
        self.by_subject.entry(certificate.subject.clone()).or_default().push(self.all.len());
        self.all.push(Authority { certificate, anchor });
        Some(())
    }

    fn issuers_of(&self, certificate: &Certificate) -> impl Iterator<Item = usize> {
        let named = self.by_subject.get(&certificate.issuer.name).into_iter().flatten().copied();
        named.filter(|&index| certificate.issuer.refers_to(&self.all[index].certificate))
    }

    /// The authorities that can be in a chain of the `shown` certificates. webpki checks at most
    /// 100 signatures, so it must not be given all the others that have the same name.
    fn above(&self, shown: &[Certificate]) -> Vec<&Authority> {
        let has_issuer = |it: &&Certificate| !it.is_self_issued();
        let (mut found, mut unvisited) = (BTreeSet::new(), vec![&shown[0]]);
        unvisited.extend(shown[1..].iter().filter(has_issuer));
        while let Some(certificate) = unvisited.pop() {
            let new = self.issuers_of(certificate).filter(|&index| found.insert(index));
            unvisited.extend(new.map(|index| &self.all[index].certificate).filter(has_issuer));
        }
        found.into_iter().map(|index| &self.all[index]).collect()
    }

    /// Whether a chain ends at `certificate`. It goes on if the issuer is here too, so that the
    /// issuer's dates, constraints and revocations apply.
    fn is_top(&self, certificate: &Certificate) -> bool {
        certificate.is_self_issued() || self.issuers_of(certificate).next().is_none()
    }

    /// Checks the certificate of a peer, which has shown `others` with it.
    pub fn verify(
        &self,
        (peer, others): (&CertificateDer<'_>, &[CertificateDer<'_>]),
        role: Role,
        now: UnixTime,
        algorithms: Algorithms,
    ) -> Result<(), Fault> {
        let end = EndEntityCert::try_from(peer).map_err(Fault::Webpki)?;
        let mut shown = vec![Certificate::parse(peer).ok_or(Fault::Webpki(webpki::Error::BadDer))?];
        shown.extend(others.iter().filter_map(|it| Certificate::parse(it)));
        let (tops, middles): (Vec<_>, Vec<_>) =
            self.above(&shown).into_iter().partition(|it| self.is_top(&it.certificate));
        let middles = Vec::from_iter(middles.iter().map(|it| &it.certificate).chain(&shown[1..]));
        let anchors = Vec::from_iter(tops.iter().map(|it| it.anchor.clone()));
        let ders = Vec::from_iter(middles.iter().map(|it| CertificateDer::from(&*it.der)));

        // If this refuses a chain, webpki goes on to look for another.
        let refusal = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            let top = anchors.iter().position(|it| std::ptr::eq(it, path.anchor()));
            let top = &tops[top.expect("webpki picks one of the anchors")].certificate;
            let mut chain = vec![&shown[0]];
            chain.extend(path.intermediate_certificates().map(|picked| {
                let middle = middles.iter().find(|it| it.der == *picked.der());
                *middle.expect("webpki picks among the intermediates")
            }));
            // A peer whose own certificate is trusted needs no authority to have issued it.
            chain.extend((top.der != shown[0].der).then_some(top));
            self.check(&chain, role, now.as_secs() as i64, algorithms).map_err(|fault| {
                refusal.set(Some(fault));
                webpki::Error::UnknownIssuer
            })
        };
        let usage = role.webpki_usage();
        let path =
            end.verify_for_usage(algorithms, &anchors, &ders, now, usage, None, Some(&check));
        path.map(drop).map_err(|error| {
            let issuers = tops.iter().map(|it| &it.certificate).chain(middles.iter().copied());
            refusal.take().unwrap_or_else(|| Fault::of_chain(error, issuers))
        })
    }

    fn check(
        &self,
        chain: &[&Certificate],
        role: Role,
        now: i64,
        algorithms: Algorithms,
    ) -> Result<(), Fault> {
        chain::check(chain, role, now)?;
        self.revocations.check_anchor(chain[chain.len() - 1], algorithms)?;
        // From the top, since a revoked authority may have no list of its own.
        let mut pairs = chain.windows(2).rev();
        pairs.try_for_each(|pair| self.revocations.check(pair[0], pair[1], now, algorithms))
    }
}
