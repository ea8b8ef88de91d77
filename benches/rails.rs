//! Two rails against each alone, over the rate-limited wires of `scripts/rdma-guest -w`.

use coverb::{Access, Channel, Client, Memory, Rails, Server, TransferList};
use std::error::Error;
use std::process::Command;
use std::time::Instant;

const ROUNDS: usize = 3;
const PAGES: usize = 1536;
const PAGE_BYTES: usize = 8 << 10;

fn end(name: &str) -> Result<String, &'static str> {
    std::env::var(format!("RDMA_ADDR_{name}")).map_err(|_| "run this in scripts/rdma-guest -w")
}

fn limit(device: &str, mbits: u32) -> Result<(), Box<dyn Error>> {
    let line = format!("qdisc replace dev {device} root netem rate {mbits}mbit");
    Command::new("tc")
        .args(line.split(' '))
        .status()?
        .success()
        .then_some(())
        .ok_or("tc failed".into())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (cache, list) = (
        Memory::alloc(PAGES * PAGE_BYTES)?,
        TransferList::pages(0..PAGES, (0..PAGES).rev(), PAGE_BYTES)?,
    );
    for scheme in ["rdma", "tcp"] {
        let server = Server::builder()
            .listen_all([end("B")?, end("D")?].map(|ip| format!("{scheme}://{ip}:0")))?;
        server.handle().publish(1, Memory::alloc(cache.len())?, Access::WRITE)?;
        let mut channels = Vec::new();
        for (source, address) in [end("A")?, end("C")?].iter().zip(server.local_addrs()) {
            channels.push(
                Channel::builder(&Client::builder().source(source.parse()?).build()?, [address])
                    .build()?,
            );
        }
        let rate = |channels: &[Channel]| {
            let (rails, start) = (Rails::from_channels(channels.to_vec())?, Instant::now());
            rails.write_list(&cache, 1, &list).wait().map(|()| 1.0 / start.elapsed().as_secs_f64())
        };
        rate(&channels)?;
        for [slow, fast] in [[40, 40], [20, 60]] {
            limit("va", slow).and(limit("vc", fast))?;
            let round = |_| Ok(rate(&channels)? / (rate(&channels[..1])? + rate(&channels[1..])?));
            let mut shares = (0..ROUNDS).map(round).collect::<coverb::Result<Vec<_>>>()?;
            shares.sort_by(f64::total_cmp);
            println!(
                "{scheme}, {slow} and {fast} Mbit/s: {:.2} of the sum of each alone",
                shares[ROUNDS / 2]
            );
        }
    }
    Ok(())
}
