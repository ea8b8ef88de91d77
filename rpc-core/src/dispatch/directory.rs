//! Regions that a server publishes by name. Each connection that opens one gets a key of its own.

use super::{Call, Service};
use crate::connection::{Connection, Op, Region};
use crate::error::{Error, ErrorKind, Result};
use crate::event_loop::interruptible;
use crate::memory::Memory;
use crate::wire::{Access, OPEN_REGION, OpenRegion, RegionName, RemoteRegion};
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
    regions: Mutex<HashMap<RegionName, Published>>,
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
        let mut regions = directory.regions.lock();
        for name in self.names.get_mut() {
            regions.get_mut(name).map(|published| published.opened.remove(&self.connection));
        }
    }
}

impl Directory {
    /// Lets the service's peers open what is published here.
    pub fn serve(self: &Arc<Self>, service: &mut Service) {
        let directory = self.clone();
        service.add_async(OPEN_REGION, async move |call| directory.answer(call).await);
    }

    async fn answer(self: &Arc<Self>, call: &mut Call<'_>) -> Result<()> {
        let request =
            OpenRegion::decode(call.request()).map_err(|fault| Error::invalid(fault.0))?;
        loop {
            let changed = self.changed.listen();
            let memory = self.regions.lock().get(&request.name).map(|it| it.memory.clone());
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
        let mut regions = self.regions.lock();
        let Some(Published { memory, access, opened: keys }) = regions.get_mut(name) else {
            return Ok(None);
        };
        let region = match keys.entry(conn.id()) {
            Entry::Occupied(entry) => return Ok(Some(entry.get().remote())),
            Entry::Vacant(entry) => entry.insert(conn.expose(memory.clone(), *access)?).remote(),
        };
        let mut names = opened.names.lock();
        if names.len().is_power_of_two() {
            // Names that were withdrawn or opened anew would pile up on a long-lived connection.
            let mut seen = std::collections::HashSet::new();
            names.retain(|name| regions.contains_key(name) && seen.insert(name.clone()));
        }
        names.push(name.clone());
        Ok(Some(region))
    }

    /// Publishes `memory`, unless the name is taken.
    pub fn publish(&self, name: RegionName, memory: Memory, access: Access) -> Result<()> {
        name.check()?;
        if access.modifies() {
            memory.0.check_writable()?;
        }
        match self.regions.lock().entry(name) {
            Entry::Occupied(entry) => {
                return Err(Error::invalid(format!("region {} is published already", entry.key())));
            }
            Entry::Vacant(entry) => {
                entry.insert(Published { memory, access, opened: HashMap::new() })
            }
        };
        self.changed.notify(usize::MAX);
        Ok(())
    }

    /// Revokes the region on every connection. The operation ends when all access has.
    pub fn withdraw(&self, name: RegionName) -> Op<Memory> {
        let Some(Published { memory, opened, .. }) = self.regions.lock().remove(&name) else {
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
