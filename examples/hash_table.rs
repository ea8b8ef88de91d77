//! A table of counters in a memory node. Clients look keys up with one read, update them under a
//! lock that they take by compare-and-swap, and take over the lock of a client that has died.
//!
//!     cargo run --example hash_table [-- rdma://ADDRESS:0] [--coroutines N] [--updates N]
//!
//! A bucket is eight words: a lock, and seven entries. The lock holds the id of its holder's
//! connection. An entry holds a key and its count in one word, so a read never sees half of one.

mod options;

use coverb::{Access, Connection, Memory, RemoteRegion, Runtime, Server, Status};
use std::collections::HashSet;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const TABLE: &str = "table";
/// The only call: whether a connection, named by its shared id, can still touch the table.
const IS_CONNECTED: u32 = 1;

const BUCKETS: u32 = 16;
const BUCKET_BYTES: usize = 64;
/// Keys start at 1, so an entry of 0 is vacant.
const KEYS: u32 = 40;
const UNLOCKED: u64 = 0;
/// After so many tries at a lock, a client asks whether the holder is alive.
const PATIENCE: u32 = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    if let [flag, address] = &std::env::args().skip(1).collect::<Vec<_>>()[..]
        && flag == "--die"
    {
        let table = Table::open(address)?;
        table.lock(1)?;
        std::process::exit(0);
    }
    let (address, [coroutines, updates]) =
        options::parse("hash-table", [("--coroutines", 64), ("--updates", 10)])?;
    let node = memory_node(&address)?;
    let address = node.local_addr().to_string();
    Command::new(std::env::current_exe()?).args(["--die", &address]).status()?;

    let (total, recovered) = Runtime::new().run(move || {
        let table = Table::open(&address)?;
        let worker = |index: usize| {
            let table = table.clone();
            let keys = (index..index + updates).map(|it| it as u32 % KEYS + 1);
            coverb::spawn(move || keys.map(|key| table.increment(key)).sum::<coverb::Result<u32>>())
        };
        let workers: Vec<_> = (0..coroutines).map(worker).collect();
        let recovered = workers.into_iter().map(|it| it.wait()).sum::<coverb::Result<u32>>()?;
        let counts = (1..=KEYS).map(|key| Ok(table.find(key)?.count as usize));
        Ok((counts.sum::<coverb::Result<usize>>()?, recovered))
    })?;
    assert_eq!(total, coroutines * updates, "an update was lost");
    println!("{total} updates counted, {recovered} lock taken over from a dead client");
    Ok(())
}

fn memory_node(address: &str) -> coverb::Result<Server> {
    let connected = Arc::new(Mutex::new(HashSet::new()));
    let (joined, left) = (connected.clone(), connected.clone());
    let server = Server::builder()
        .on_connect(move |conn| {
            joined.lock().unwrap().insert(conn.shared_id());
            Ok(())
        })
        // By now, nothing that the client has sent can land any more.
        .on_disconnect(move |conn, _| _ = left.lock().unwrap().remove(&conn.shared_id()))
        .register_rpc_func(IS_CONNECTED, move |call| {
            let id = call.request().try_into().map_err(|_| Status::new(1, "an id has 8 bytes"))?;
            let found = connected.lock().unwrap().contains(&u64::from_le_bytes(id));
            call.reply(&[u8::from(found)])
        })
        .listen(address)?;
    let table = Memory::alloc(BUCKETS as usize * BUCKET_BYTES)?;
    server.handle().publish(TABLE, table, Access::READ | Access::WRITE | Access::ATOMIC)?;
    Ok(server)
}

#[derive(Clone)]
struct Table {
    conn: Connection,
    region: RemoteRegion,
    id: u64,
}

/// Where a key is, or would go.
struct Entry {
    offset: usize,
    count: u32,
}

fn bucket_of(key: u32) -> usize {
    (key % BUCKETS) as usize * BUCKET_BYTES
}

impl Table {
    fn open(address: &str) -> coverb::Result<Table> {
        let conn = coverb::connect(address)?;
        Ok(Table { region: conn.open_region(TABLE).wait()?, id: conn.shared_id(), conn })
    }

    /// One read, and no lock.
    fn find(&self, key: u32) -> coverb::Result<Entry> {
        let (start, buffer) = (bucket_of(key), self.conn.buffer(BUCKET_BYTES).wait()?);
        let bucket = self.conn.read(buffer, self.region.at(start)).wait()?;
        let words = bucket.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let mut entries = words.enumerate().skip(1);
        let (index, word) = entries
            .find(|&(_, word)| word == 0 || word >> 32 == u64::from(key))
            .ok_or(Status::new(2, "the key's bucket is full"))?;
        Ok(Entry { offset: start + index * 8, count: word as u32 })
    }

    /// Returns how many locks it took over.
    fn increment(&self, key: u32) -> coverb::Result<u32> {
        let taken_over = self.lock(key)?;
        let written = self.find(key).and_then(|Entry { offset, count }| {
            let word = (u64::from(key) << 32 | u64::from(count + 1)).to_le_bytes();
            self.conn.write(self.conn.buffer_from(&word)?, self.region.at(offset)).wait()
        });
        self.conn.compare_swap(self.region.at(bucket_of(key)), self.id, UNLOCKED).wait()?;
        written.map(|_| taken_over.into())
    }

    /// Says whether the last holder had died. It changed one word at most, so nothing needs repair.
    fn lock(&self, key: u32) -> coverb::Result<bool> {
        let (lock, mut expected, mut tries) = (self.region.at(bucket_of(key)), UNLOCKED, 0);
        loop {
            let holder = self.conn.compare_swap(lock, expected, self.id).wait()?;
            if holder == expected {
                return Ok(expected != UNLOCKED);
            }
            tries += 1;
            let suspect = tries % PATIENCE == 0 && ![UNLOCKED, self.id].contains(&holder);
            let dead =
                suspect && self.conn.call(IS_CONNECTED, &holder.to_le_bytes()).wait()? == [0];
            expected = if dead { holder } else { UNLOCKED };
            coverb::sleep(Duration::from_micros(20 * u64::from(tries.min(100)))).wait()?;
        }
    }
}
