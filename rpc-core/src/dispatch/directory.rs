//! Regions that a server publishes by name. Each connection that opens one gets a key of its own.

use super::{Call, Service};
use crate::connection::{Connection, Op, Region};
use crate::error::{Error, ErrorKind, Result};
use crate::event_loop::interruptible;
use crate::memory::Memory;
use crate::wire::{Access, OPEN_REGION, OpenRegion, RegionName, RemoteRegion};
use dashmap::DashMap;
use event_listener::Event;
use parking_lot::Mutex;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Weak};

struct Published {
    memory: Memory,
    access: Access,
    /// By connection id.
    opened: HashMap<u64, Region>,
}

/// The published regions of one server.
#[derive(Default)]
pub struct Directory {
    // Names come from peers, so the hash is keyed.
    regions: DashMap<RegionName, Published>,
    changed: Event,
}

/// Kept in a connection's context, to forget its regions when it has ended.
struct Opened {
    directory: Weak<Directory>,
    connection: u64,
    names: Mutex<Vec<RegionName>>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let Some(directory) = self.directory.upgrade() else { return };
        for name in self.names.get_mut() {
            // The region is dropped once the directory has been let go.
            let region = directory
                .regions
                .get_mut(name)
                .and_then(|mut it| it.opened.remove(&self.connection));
            drop(region);
        }
    }
}

impl Directory {
    /// Lets the service's peers open what is published here.
    pub fn serve(self: &Arc<Self>, service: &mut Service) {
        let directory = self.clone();
        service.add_async(OPEN_REGION, None, async move |call| directory.answer(call).await);
    }

    async fn answer(self: &Arc<Self>, call: &mut Call<'_>) -> Result<()> {
        let request =
            OpenRegion::decode(call.request()).map_err(|fault| Error::invalid(fault.0))?;
        loop {
            let changed = self.changed.listen();
            let memory = self.regions.get(&request.name).map(|it| it.memory.clone());
            if let Some(memory) = memory {
                memory.settled().await?;
            }
            match self.open(call.conn(), &request.name).map_err(Error::for_caller)? {
                Some(descriptor) => return call.reply(&descriptor.to_bytes()),
                None if request.wait => interruptible(changed).await?,
                None => return call.reply(&[]),
            }
        }
    }

    fn open(
        self: &Arc<Self>,
        conn: &Connection,
        name: &RegionName,
    ) -> Result<Option<RemoteRegion>> {
        let record = || Opened {
            directory: Arc::downgrade(self),
            connection: conn.id(),
            names: Mutex::default(),
        };
        let opened =
            conn.inner.contexts.get_or_insert(record).expect("a running handler keeps the context");
        let Some(mut published) = self.regions.get_mut(name) else { return Ok(None) };
        let Published { memory, access, opened: keys } = &mut *published;
        let region = match keys.entry(conn.id()) {
            Entry::Occupied(entry) => return Ok(Some(entry.get().remote())),
            Entry::Vacant(entry) => entry.insert(conn.expose(memory.clone(), *access)?).remote(),
        };
        drop(published);
        let mut names = opened.names.lock();
        if names.len().is_power_of_two() {
            // Names that were withdrawn or opened anew would pile up on a long-lived connection.
            let mut seen = std::collections::HashSet::new();
            names.retain(|name| self.regions.contains_key(name) && seen.insert(name.clone()));
        }
        names.push(name.clone());
        Ok(Some(region))
    }

    fn checked(name: &RegionName, memory: Memory, access: Access) -> Result<Published> {
        name.check()?;
        if access.modifies() {
            memory.0.check_writable()?;
        }
        Ok(Published { memory, access, opened: HashMap::new() })
    }

    /// Publishes `memory`, unless the name is taken.
    pub fn publish(&self, name: RegionName, memory: Memory, access: Access) -> Result<()> {
        let published = Directory::checked(&name, memory, access)?;
        match self.regions.entry(name) {
            dashmap::Entry::Occupied(entry) => {
                return Err(Error::invalid(format!("region {} is published already", entry.key())));
            }
            dashmap::Entry::Vacant(entry) => drop(entry.insert(published)),
        }
        self.changed.notify(usize::MAX);
        Ok(())
    }

    /// Publishes `memory` in place of what has the name, and withdraws that.
    pub fn replace(&self, name: RegionName, memory: Memory, access: Access) -> Op<Memory> {
        let swap = |new| self.regions.get_mut(&name).map(|mut it| std::mem::replace(&mut *it, new));
        match Directory::checked(&name, memory, access).map(swap) {
            Ok(old) => Directory::revoke(&name, old),
            Err(error) => Op::ready(Err(error)),
        }
    }

    /// Revokes the region on every connection. The operation ends when all access has.
    pub fn withdraw(&self, name: RegionName) -> Op<Memory> {
        Directory::revoke(&name, self.regions.remove(&name).map(|it| it.1))
    }

    fn revoke(name: &RegionName, published: Option<Published>) -> Op<Memory> {
        let Some(Published { memory, opened, .. }) = published else {
            return Op::ready(Err(Error::new(
                ErrorKind::NotFound,
                format!("no region {name} is published"),
            )));
        };
        let revocations: Vec<_> = opened.into_values().map(Region::revoke).collect();
        Op::from_future(async {
            for revocation in revocations {
                revocation.await?;
            }
            memory.0.settled().await;
            Ok(memory)
        })
    }
}
