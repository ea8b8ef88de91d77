//! Which receiver thread a connection goes to.

use crate::support::{Gate, Net, eventually};
use coverb::{Connection, ServerBuilder};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

tests![new_connections_avoid_a_busy_thread, application_chooses_the_thread];

const THREAD: u32 = 1;
const HOG: u32 = 2;

fn two_threads(net: Net) -> ServerBuilder {
    let server = net.server().recv_threads(2).thread_state(|thread| Ok(thread as u8));
    server.register_rpc_func(THREAD, |call| call.reply(&[*call.thread_state::<u8>()?]))
}

fn thread_of(conn: &Connection) -> u8 {
    conn.call(THREAD, &[]).wait().unwrap()[0]
}

fn new_connections_avoid_a_busy_thread(net: Net) {
    let gate = Gate::new();
    let own = gate.clone();
    let (server, busy) = net.pair(two_threads(net).register_rpc_func(HOG, move |call| {
        own.hog();
        call.reply(&[])
    }));
    let (taken, hogging) = (thread_of(&busy), busy.call(HOG, &[]));
    let mut others = Vec::new();
    for _ in 0..3 {
        eventually("only one thread is busy", || {
            let threads = server.handle().stats().threads;
            let percent = |thread: u8| threads[usize::from(thread)].busy_percent;
            percent(taken) >= 90 && percent(1 - taken) < 10
        });
        others.push(net.client().connect(server.local_addr()).unwrap());
    }
    assert!(others.iter().all(|conn| thread_of(conn) != taken));
    gate.open();
    hogging.wait().unwrap();
}

fn application_chooses_the_thread(net: Net) {
    let asked = AtomicUsize::new(0);
    let server = net.serve(two_threads(net).choose_thread(move |_, threads| {
        assert_eq!(threads.len(), 2);
        [1, 1, 0, 1, 7][asked.fetch_add(1, Relaxed).min(4)]
    }));
    let all = [(); 5].map(|()| net.client().connect(server.local_addr()).unwrap());
    assert_eq!(Vec::from_iter(all[..4].iter().map(thread_of)), [1, 1, 0, 1]);
    // A number that no thread has costs nobody a connection.
    Net::echoes(&all[4]);
}
