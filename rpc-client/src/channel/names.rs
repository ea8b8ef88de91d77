//! Looking a name up, and which servers its IP addresses stand for.

use super::options::Resolver;
use coverb_core::dispatch::look_up;
use coverb_core::{Address, Error, ErrorKind, Result, Time, within};
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// The servers of one name beyond these are left out.
const MAX_HOSTS: usize = 256;
/// How long a lookup may take before another starts beside it. This doubles with each.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_PATIENCE: Duration = Duration::from_secs(64);
/// The threads that may be stuck in lookups of one name.
const MAX_LOOKUPS: usize = 64;

/// One server of a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Host {
    pub address: SocketAddr,
    /// An address of the other family, for when this one's family cannot be reached.
    pub fallback: Option<SocketAddr>,
}

/// A name lists a server once for each address family, and does not say which entries belong
/// together. So the family with more entries stands for the servers, and IPv4 if they have as many.
pub(super) fn hosts_of(mut found: Vec<SocketAddr>) -> Vec<Host> {
    found.sort();
    found.dedup();
    let (v4, v6): (Vec<_>, Vec<_>) = found.into_iter().partition(SocketAddr::is_ipv4);
    let (main, other) = if v6.len() > v4.len() { (v6, v4) } else { (v4, v6) };
    let mut other = other.into_iter();
    let host = |address| Host { address, fallback: other.next() };
    main.into_iter().take(MAX_HOSTS).map(host).collect()
}

/// The lookups of one name.
pub(super) struct Lookups {
    /// Each thread holds a clone until its lookup returns.
    shared: Arc<(Resolver, Address)>,
}

impl Lookups {
    pub fn new(resolver: Resolver, name: Address) -> Lookups {
        Lookups { shared: Arc::new((resolver, name)) }
    }

    /// Looks the name up. A lookup cannot be interrupted and may only be slow, so one that takes
    /// long keeps its chance while another starts, and `on_delay` is told. The first to end wins.
    pub async fn next(&self, on_delay: impl Fn(&Error)) -> Result<Vec<Host>> {
        let (mut running, mut patience) = (FuturesUnordered::new(), FIRST_PATIENCE);
        let unreachable = |why: &str| Error::new(ErrorKind::Unreachable, why);
        loop {
            if Arc::strong_count(&self.shared) <= MAX_LOOKUPS {
                let shared = self.shared.clone();
                running.push(look_up(move || (shared.0)(&shared.1)));
            }
            match within(Time::now().after(patience), running.next()).await {
                Ok(Some(found)) => {
                    let hosts = Some(hosts_of(found?)).filter(|it| !it.is_empty());
                    return hosts.ok_or_else(|| unreachable("the host has no address"));
                }
                Ok(None) => {
                    let why = format!("{MAX_LOOKUPS} lookups of the name have not returned");
                    return Err(unreachable(&why));
                }
                Err(error) if error.kind() != ErrorKind::DeadlineExceeded => return Err(error),
                Err(_) => on_delay(&unreachable("the lookup of the name has had no answer yet")),
            }
            patience = (patience * 2).min(LONGEST_PATIENCE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn family_with_more_addresses_stands_for_the_servers() {
        let [a, b, x, y] =
            ["127.0.0.1:1", "127.0.0.2:1", "[::1]:1", "[::1]:2"].map(|it| it.parse().unwrap());
        let host = |address, fallback| Host { address, fallback };
        assert_eq!(hosts_of(vec![x, a, a]), [host(a, Some(x))]);
        assert_eq!(hosts_of(vec![y, b, x, a]), [host(a, Some(x)), host(b, Some(y))]);
        assert_eq!(hosts_of(vec![y, a, x]), [host(x, Some(a)), host(y, None)]);
    }
}
