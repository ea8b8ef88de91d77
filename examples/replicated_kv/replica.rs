//! One replica, in two versions whose schemas differ.

use coverb::{Connection, Error, ReplySender, Result};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// The replicas that get every write. It stands for a service that keeps the configuration.
pub type Members = Arc<Mutex<Vec<Connection>>>;

pub mod v1 {
    use super::*;

    #[derive(Clone, Serialize, Deserialize)]
    pub struct Entry {
        pub version: u64,
        pub value: String,
    }

    #[coverb::service]
    pub trait Kv {
        #[rpc(idempotent)]
        fn get(&self, key: u32) -> Result<Option<Entry>>;
        /// Ends when every replica has the entry, or a later one.
        #[rpc(idempotent)]
        fn put(&self, key: u32, entry: Entry) -> Result<()>;
        fn copy(&self, key: u32, entry: Entry);
        fn dump(&self, entries: &ReplySender<(u32, Entry)>) -> Result<()>;
    }
}

/// It has reordered the fields and the arguments, and added one of each and a method.
pub mod v2 {
    use super::*;

    #[derive(Clone, Serialize, Deserialize)]
    pub struct Entry {
        pub value: String,
        pub writer: Option<String>,
        pub version: u64,
    }

    #[coverb::service]
    pub trait Kv {
        #[rpc(idempotent)]
        fn get(&self, key: u32, newer_than: Option<u64>) -> Result<Option<Entry>>;
        #[rpc(idempotent)]
        fn put(&self, entry: Entry, key: u32) -> Result<()>;
        fn copy(&self, entry: Entry, key: u32);
        fn dump(&self, entries: &ReplySender<(u32, Entry)>) -> Result<()>;
        #[rpc(idempotent)]
        fn count(&self) -> Result<usize>;
    }
}

#[derive(Clone)]
pub struct Replica {
    entries: Arc<Mutex<HashMap<u32, v2::Entry>>>,
    is_ready: Arc<AtomicBool>,
    members: Members,
}

impl Replica {
    pub fn new(members: &Members) -> Replica {
        Replica { entries: Arc::default(), is_ready: Arc::default(), members: members.clone() }
    }

    /// Joins, so that it gets the new writes, and then copies the old ones.
    pub fn join(&self, own: Connection) -> Result<()> {
        let mut members = self.members.lock().unwrap();
        let source = members.first().cloned();
        members.push(own);
        drop(members);
        if let Some(source) = source {
            for entry in v2::KvClient::new(source).dump().wait()?.iter() {
                entry.map(|(key, entry)| v2::Kv::copy(self, entry, key))?;
            }
        }
        self.is_ready.store(true, SeqCst);
        Ok(())
    }

    /// Refuses reads, since it is about to miss writes.
    pub fn leave(&self, own: &Connection) {
        self.is_ready.store(false, SeqCst);
        self.members.lock().unwrap().retain(|it| it.id() != own.id());
    }

    fn ready(&self) -> Result<std::sync::MutexGuard<'_, HashMap<u32, v2::Entry>>> {
        match self.is_ready.load(SeqCst) {
            true => Ok(self.entries.lock().unwrap()),
            false => Err(Error::unavailable("this replica is joining or leaving")),
        }
    }
}

impl v2::Kv for Replica {
    fn get(&self, key: u32, newer_than: Option<u64>) -> Result<Option<v2::Entry>> {
        Ok(self.ready()?.get(&key).filter(|it| Some(it.version) > newer_than).cloned())
    }

    fn put(&self, entry: v2::Entry, key: u32) -> Result<()> {
        let (members, mut done) = (|| self.members.lock().unwrap().clone(), Vec::new());
        while let Some(next) = members().into_iter().find(|it| !done.contains(&it.id())) {
            done.push(next.id());
            let copied = v2::KvClient::new(next.clone()).copy(entry.clone(), key).wait();
            // One that has left meanwhile needs nothing.
            if members().iter().any(|it| it.id() == next.id()) {
                copied?;
            }
        }
        Ok(())
    }

    fn copy(&self, entry: v2::Entry, key: u32) {
        let mut entries = self.entries.lock().unwrap();
        if entries.get(&key).is_none_or(|old| old.version < entry.version) {
            entries.insert(key, entry);
        }
    }

    fn dump(&self, replies: &ReplySender<(u32, v2::Entry)>) -> Result<()> {
        let entries = self.ready()?.clone();
        entries.into_iter().try_for_each(|entry| replies.send(&entry).wait())
    }

    fn count(&self) -> Result<usize> {
        Ok(self.ready()?.len())
    }
}

fn new(v1::Entry { version, value }: v1::Entry) -> v2::Entry {
    v2::Entry { value, writer: None, version }
}

fn old(v2::Entry { version, value, .. }: v2::Entry) -> v1::Entry {
    v1::Entry { version, value }
}

impl v1::Kv for Replica {
    fn get(&self, key: u32) -> Result<Option<v1::Entry>> {
        Ok(v2::Kv::get(self, key, None)?.map(old))
    }

    fn put(&self, key: u32, entry: v1::Entry) -> Result<()> {
        v2::Kv::put(self, new(entry), key)
    }

    fn copy(&self, key: u32, entry: v1::Entry) {
        v2::Kv::copy(self, new(entry), key)
    }

    fn dump(&self, replies: &ReplySender<(u32, v1::Entry)>) -> Result<()> {
        let entries = self.ready()?.clone();
        entries.into_iter().try_for_each(|(key, entry)| replies.send(&(key, old(entry))).wait())
    }
}
