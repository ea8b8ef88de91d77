//! The rules for a chain that `openssl verify` applies and webpki does not.
//!
//! webpki checks signatures, and the dates, purposes, path lengths and alternative names below the
//! top of a chain. Of the top it reads only the name, the key and the name constraints, and it
//! ignores `keyUsage` everywhere.

use super::explain::Fault;
use super::x509::{Certificate, Name, NameKind, oid, usage};

/// What the owner of a chain wants to be.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Client,
    Server,
}

impl Role {
    pub fn webpki_usage(self) -> webpki::KeyUsage {
        match self {
            Role::Client => webpki::KeyUsage::client_auth(),
            Role::Server => webpki::KeyUsage::server_auth(),
        }
    }

    fn is_purpose_of(self, certificate: &Certificate) -> bool {
        let purpose = match self {
            Role::Client => oid::CLIENT_AUTH,
            Role::Server => oid::SERVER_AUTH,
        };
        certificate
            .extensions
            .purposes
            .as_ref()
            .is_none_or(|all| all.iter().any(|it| it == purpose))
    }

    fn suits_key_of(self, peer: &Certificate) -> bool {
        let both = usage::DIGITAL_SIGNATURE | usage::KEY_AGREEMENT;
        let (usages, netscape_bit) = match self {
            Role::Client => (both, 0x80),
            Role::Server => (both | usage::KEY_ENCIPHERMENT, 0x40),
        };
        peer.allows(usages) && peer.extensions.netscape_type.is_none_or(|it| it & netscape_bit != 0)
    }
}

fn demand(holds: bool, of: &Certificate, otherwise: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::Other(format!("{of} {otherwise}"))) }
}

/// Checks `chain`, which runs from the peer's certificate to a trusted one. They may be the same.
pub(super) fn check(chain: &[&Certificate], role: Role, now: i64) -> Result<(), Fault> {
    let peer = chain[0];
    for &it in chain {
        demand(now <= *it.validity.end(), it, "has expired")?;
        demand(now >= *it.validity.start(), it, "is not valid yet; check both clocks")?;
        demand(!it.extensions.has_unsupported, it, "has an extension that is not supported")?;
        demand(role.is_purpose_of(it), it, "is for another purpose, by its extendedKeyUsage")?;
    }
    let fault = "is for another purpose, by its keyUsage or nsCertType";
    demand(role.suits_key_of(peer), peer, fault)?;
    for (depth, &issuer) in chain.iter().enumerate().skip(1) {
        let (below, issued) = (&chain[..depth], chain[depth - 1]);
        if !issued.issuer.refers_to(issuer) {
            return Err(Fault::Webpki(webpki::Error::UnknownIssuer));
        }
        let fault = "is no authority's, so it cannot issue others; an authority has \
                     basicConstraints=CA:TRUE, and keyCertSign in any keyUsage";
        demand(issuer.is_authority(), issuer, fault)?;
        let between = below[1..].iter().filter(|it| it.subject != it.issuer.name).count();
        let is_short = issuer.extensions.path_length.is_none_or(|most| between as u64 <= most);
        demand(is_short, issuer, "has more authorities below it than its path length allows")?;
        let emails = below.iter().flat_map(|it| it.attributes(oid::EMAIL_ADDRESS));
        let is_inside = emails.into_iter().all(|it| permits(issuer, NameKind::Email, it))
            && hosts_in_subject(peer).all(|it| permits(issuer, NameKind::Host, Some(it)));
        demand(is_inside, issuer, "has name constraints that forbid a name in a subject below it")?;
    }
    Ok(())
}

/// The common names that stand for hosts: those with a dot, where `subjectAltName` has no host.
fn hosts_in_subject(peer: &Certificate) -> impl Iterator<Item = &str> {
    let has_hosts = peer.extensions.alt_names.iter().any(|it| it.kind == NameKind::Host);
    let is_host = |name: &str| {
        name.contains('.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._\0".contains(c))
    };
    peer.attributes(oid::COMMON_NAME).flatten().filter(move |it| !has_hosts && is_host(it))
}

/// Whether the name constraints of `issuer` allow `name`, which is `None` if it is not valid text.
fn permits(issuer: &Certificate, kind: NameKind, name: Option<&str>) -> bool {
    let of_kind = |all| Vec::from_iter(<[Name]>::iter(all).filter(|it| it.kind == kind));
    let permitted = of_kind(&issuer.extensions.permitted_names);
    let excluded = of_kind(&issuer.extensions.excluded_names);
    let Some(name) = name.filter(|it| !it.contains('\0')) else {
        return permitted.is_empty() && excluded.is_empty();
    };
    let is_within = |constraint: &&Name| {
        let (name, base) = (name.to_ascii_lowercase(), constraint.bytes.to_ascii_lowercase());
        let Some(start) = name.as_bytes().strip_suffix(&*base) else { return false };
        match (kind, &*base) {
            (_, [] | [b'.' | b'@', ..]) => true,
            (NameKind::Email, _) => start.is_empty() || start.ends_with(b"@"),
            _ => start.is_empty() || start.ends_with(b"."),
        }
    };
    (permitted.is_empty() || permitted.iter().any(is_within)) && !excluded.iter().any(is_within)
}
