//! A key-value store as a typed service, used from tokio: concurrent calls, a typed error, and a
//! scan that streams its replies.
//!
//!     cargo run --example kv_store [-- rdma://ADDRESS:0]

use coverb::{Client, ReplySender, Server};
use futures_lite::StreamExt;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Mutex;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    key: String,
    value: String,
    version: u64,
}

#[derive(Debug, Serialize, Deserialize)]
enum PutError {
    Conflict { current: u64 },
}

#[coverb::service]
trait Store {
    fn get(&self, key: &str) -> Option<Entry>;
    /// Stores `value` if the key is at `version`, which is 0 for a new key. Returns the new version.
    fn put(&self, key: &str, value: &str, version: u64) -> Result<u64, PutError>;
    fn scan(&self, prefix: &str, entries: &ReplySender<Entry>) -> coverb::Result<()>;
}

#[derive(Default)]
struct Table(Mutex<BTreeMap<String, Entry>>);

impl Store for Table {
    fn get(&self, key: &str) -> Option<Entry> {
        self.0.lock().unwrap().get(key).cloned()
    }

    fn put(&self, key: &str, value: &str, version: u64) -> Result<u64, PutError> {
        let mut table = self.0.lock().unwrap();
        let current = table.get(key).map_or(0, |entry| entry.version);
        if current != version {
            return Err(PutError::Conflict { current });
        }
        let version = version + 1;
        table.insert(key.into(), Entry { key: key.into(), value: value.into(), version });
        Ok(version)
    }

    fn scan(&self, prefix: &str, entries: &ReplySender<Entry>) -> coverb::Result<()> {
        // Sending can wait for the caller, and a thread's lock must not be held across a wait.
        let matches = |entry: &&Entry| entry.key.starts_with(prefix);
        let found: Vec<_> = self.0.lock().unwrap().values().filter(matches).cloned().collect();
        found.iter().try_for_each(|entry| entries.send(entry).wait())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let address = std::env::args().nth(1).unwrap_or(format!("shm://kv-{}", std::process::id()));
    let server =
        Server::builder().register_service(Table::default().into_service()).listen(address)?;
    let store = StoreClient::new(Client::default().connect(server.local_addr()).await?);

    let mut tasks = tokio::task::JoinSet::new();
    for user in 0..100 {
        let store = store.clone();
        tasks.spawn(async move { store.put(&format!("user/{user:02}"), "new", 0).await });
    }
    for put in tasks.join_all().await {
        put?.expect("each key is new");
    }

    if let Err(PutError::Conflict { current }) = store.put("user/42", "stale", 0).await? {
        println!("user/42 is at version {current} already");
        store.put("user/42", "updated", current).await?.expect("nobody else writes");
    }
    println!("{:?}", store.get("user/42").await?);

    let (mut entries, mut count) = (store.scan("user/4").await?, 0);
    while entries.try_next().await?.is_some() {
        count += 1;
    }
    println!("{count} keys start with user/4");
    Ok(())
}
