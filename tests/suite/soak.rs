//! Mixed traffic with faults, for as many seconds as `COVERB_TEST_SOAK` says. No reply may be
//! wrong, and the server's memory must stay flat.

use crate::faults::resident_bytes;
use crate::support::process::Process;
use crate::support::{Net, noise, soak_time};
use coverb::{Access, Connection, ErrorKind, Memory};
use rustix::process::Signal;
use std::time::{Duration, Instant};

tests![mixed_traffic_with_faults[Soak, Processes]];

const FILL: u32 = 1;
const PANIC: u32 = 2;

fn server_role(net: Net, _: &str) {
    let server = net
        .server()
        .silence_limit(Duration::from_secs(4))
        .register_rpc_func(PANIC, |_| panic!("on purpose"));
    let server = net.serve(server.register_rpc_func(FILL, |call| {
        call.sleep(Duration::from_micros(call.request()[0].into()))?;
        call.conn()
            .write(Memory::from(noise(call.request()[0].into(), 5000)), call.lent()[0].at(0))
            .wait()?;
        call.reply(&[])
    }));
    server.handle().publish(1, Memory::alloc(8).unwrap(), Access::HOST_ATOMIC).unwrap();
    println!("{}", server.local_addr());
    server.wait().unwrap();
}

/// A burst of operations, some of which are abandoned. Every result that comes is checked.
fn burst(conn: &Connection, random: &mut fastrand::Rng) -> coverb::Result<()> {
    let (word, seed) = (conn.open_region(1).wait()?.at(0), random.u8(..));
    let hasty = conn.with_timeout(Duration::from_micros(random.u64(1..20_000)));
    let requests =
        [(); 8].map(|()| noise(random.u64(..), random.usize(..400_000) >> random.u8(..14)));
    let echoes = requests.each_ref().map(|request| hasty.call(Net::ECHO, request));
    let fill = hasty.call_lending(FILL, &[seed], [(conn.buffer(5000).wait()?, Access::WRITE)]);
    let adds = [conn.fetch_add(word, 1), conn.fetch_add(word, 1)];
    for (echo, request) in echoes.into_iter().zip(&requests).filter(|_| random.u8(..4) > 0) {
        assert!(echo.wait().ok().is_none_or(|reply| reply == request));
    }
    assert!(fill.wait().ok().is_none_or(|lent| *lent.buffers[0] == noise(seed.into(), 5000)));
    let [first, second] = adds.map(coverb::Op::wait);
    assert!(first? < second?);
    assert!(matches!(
        conn.call(PANIC, &[]).wait().unwrap_err().kind(),
        ErrorKind::Handler | ErrorKind::Closed
    ));
    Ok(())
}

fn victim_role(net: Net, address: &str) {
    let (conn, mut random) = (net.client().connect(address).unwrap(), fastrand::Rng::with_seed(2));
    println!("ready");
    while burst(&conn, &mut random).is_ok() {}
}

fn mixed_traffic_with_faults(net: Net) {
    let mut server = Process::start(net, server_role, "");
    let (address, start, mut random) = (server.line(), Instant::now(), fastrand::Rng::with_seed(1));
    let (conn, mut frozen) =
        (net.client().connect(&address).unwrap(), std::collections::VecDeque::new());
    let (mut resident, mut bursts) = (Vec::new(), 0);
    while start.elapsed() < soak_time().unwrap() {
        let mut victim = Process::start(net, victim_role, &address);
        assert_eq!(victim.line(), "ready");
        for _ in 0..random.usize(1..200) {
            burst(&conn, &mut random).unwrap();
            bursts += 1;
        }
        // A victim is killed at once, or frozen and killed some rounds later.
        if random.u8(..4) == 0 {
            victim.signal(Signal::STOP);
            frozen.push_back(victim);
        }
        drop(frozen.drain(..frozen.len().saturating_sub(4)));
        resident.push(resident_bytes(&server));
    }
    let peaks: Vec<_> = resident
        .chunks(resident.len().div_ceil(4))
        .map(|part| *part.iter().max().unwrap())
        .collect();
    println!(
        "{}: {bursts} bursts, {} victims; the server's peak bytes by quarter: {peaks:?}",
        net.0,
        resident.len()
    );
    assert!(peaks[3] <= peaks[1] + peaks[1] / 4);
}
