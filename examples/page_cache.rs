//! A cache that answers each request with 2,000 scattered pages of 32 KiB, written straight from
//! memory that it already owns into a buffer that the client lends to the call.
//!
//!     cargo run --release --example page_cache [-- rdma://ADDRESS:0] [--clients 50] [--pages 2000]

mod options;

use coverb::{Access, Call, Client, Connection, Memory, Result, Server, Status};
use std::time::Duration;

/// The request is page numbers and the reply is their checksums, 4 bytes each, little-endian.
const FETCH: u32 = 1;
const BAD_REQUEST: u32 = 400;
const PAGE_BYTES: usize = 32 << 10;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (address, [clients, pages]) =
        options::parse("page-cache", [("--clients", 50), ("--pages", 2000)])?;
    let cached_pages = 2 * pages;
    let cache = Cache::new(cached_pages);
    let server = Server::builder()
        .register_rpc_func(FETCH, move |call| cache.fetch(call))
        .listen(address)?;

    // The clients of one process share a pool of 256 MiB. At the default sizes only a few of them
    // have a buffer at a time and the rest wait for one, so the deadline is generous.
    let client = Client::builder().timeout(Duration::from_secs(600)).build()?;
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for seed in 0..clients as u64 {
            let conn = client.connect(server.local_addr()).wait()?;
            let mut random = fastrand::Rng::with_seed(seed);
            let wanted: Vec<_> = (0..pages).map(|_| random.u32(..cached_pages as u32)).collect();
            threads.push(scope.spawn(move || fetch_and_check(&conn, &wanted)));
        }
        threads.into_iter().try_for_each(|thread| thread.join().expect("a page was wrong"))
    })?;
    println!("{clients} clients each got {pages} pages of {PAGE_BYTES} bytes intact");
    Ok(())
}

struct Cache {
    pages: Memory,
    checksums: Vec<u32>,
}

impl Cache {
    /// Each page holds its own number, and then noise.
    fn new(count: usize) -> Cache {
        let mut noise = vec![0; PAGE_BYTES + count];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let mut bytes = Vec::with_capacity(count * PAGE_BYTES);
        for page in 0..count {
            bytes.extend_from_slice(&(page as u32).to_le_bytes());
            bytes.extend_from_slice(&noise[page..][..PAGE_BYTES - 4]);
        }
        let checksums = bytes.chunks(PAGE_BYTES).map(crc32fast::hash).collect();
        // The allocation is handed over, not copied. It is registered once for all connections,
        // and no client is given access to it.
        Cache { pages: Memory::from(bytes), checksums }
    }

    fn fetch(&self, call: &mut Call<'_>) -> Result<()> {
        let [destination] = call.lent() else {
            return Err(Status::new(BAD_REQUEST, "lend one buffer for the pages").into());
        };
        let (mut writes, mut checksums) = (Vec::new(), Vec::new());
        for (index, page) in numbers(call.request()).enumerate() {
            let checksum = self.checksums.get(page as usize);
            let checksum =
                checksum.ok_or_else(|| Status::new(BAD_REQUEST, format!("no page {page}")))?;
            checksums.extend(checksum.to_le_bytes());
            let start = page as usize * PAGE_BYTES;
            let source = self.pages.slice(start..start + PAGE_BYTES)?;
            writes.push((source, destination.at(index * PAGE_BYTES)));
        }
        // One operation for all the pages. While it runs, this thread serves the other clients.
        call.conn().write_many(writes).wait()?;
        call.reply(checksums)
    }
}

fn numbers(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number))
}

fn fetch_and_check(conn: &Connection, wanted: &[u32]) -> Result<()> {
    let request: Vec<u8> = wanted.iter().flat_map(|page| page.to_le_bytes()).collect();
    let buffer = conn.buffer(wanted.len() * PAGE_BYTES).wait()?;
    // The server may write the buffer during this call and no longer, however the call ends.
    let lent = conn.call_lending(FETCH, request, [(buffer, Access::WRITE)]).wait()?;

    let pages = lent.buffers[0].chunks(PAGE_BYTES);
    assert!(pages.clone().map(crc32fast::hash).eq(numbers(&lent.reply)), "a checksum differs");
    for (page, number) in pages.zip(wanted) {
        assert!(page.starts_with(&number.to_le_bytes()), "page {number} is out of place");
    }
    Ok(())
}
