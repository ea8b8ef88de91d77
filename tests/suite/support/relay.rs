//! A loopback TCP link that is slow, can be cut off, and records what passes.

use coverb::Server;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Default)]
struct Lane {
    passed: Mutex<Vec<u8>>,
    swallows: AtomicBool,
    /// What is on its way waits.
    stalls: AtomicBool,
}

/// Carries any number of connections.
pub struct Relay {
    pub address: String,
    /// Towards the server, and back.
    lanes: [Arc<Lane>; 2],
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, lane: &Lane, bytes_per_second: f64) {
    let mut chunk = [0; 8192];
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        super::eventually("the link is back", || !lane.stalls.load(SeqCst));
        if !lane.swallows.load(SeqCst) {
            std::thread::sleep(Duration::from_secs_f64(len as f64 / bytes_per_second));
            lane.passed.lock().unwrap().extend(&chunk[..len]);
            if to.write_all(&chunk[..len]).is_err() {
                break;
            }
        }
    }
    // As on a real link, what is still on its way is lost when either end hangs up.
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}

impl Relay {
    pub fn new(server: &Server) -> Relay {
        Relay::slow(server, f64::INFINITY)
    }

    pub fn slow(server: &Server, bytes_per_second: f64) -> Relay {
        let (listener, lanes) = (TcpListener::bind("127.0.0.1:0").unwrap(), Default::default());
        let relay = Relay { address: format!("tcp://{}", listener.local_addr().unwrap()), lanes };
        let (target, [up, down]) =
            (server.local_addr().socket_addr().unwrap(), relay.lanes.clone());
        let carry = move |near: TcpStream| {
            let Ok(far) = TcpStream::connect(target) else { return };
            near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| forward(&near, &far, &up, bytes_per_second));
                forward(&far, &near, &down, bytes_per_second);
            });
        };
        std::thread::spawn(move || {
            for (near, carry) in listener.incoming().flatten().zip(std::iter::repeat(carry)) {
                std::thread::spawn(move || carry(near));
            }
        });
        relay
    }

    /// From now on nothing reaches the server.
    pub fn swallow_requests(&self) {
        self.lanes[0].swallows.store(true, SeqCst);
    }

    /// From now on nothing reaches the client.
    pub fn swallow_replies(&self) {
        self.lanes[1].swallows.store(true, SeqCst);
    }

    /// Holds up all that passes, in both directions, or lets it go on.
    pub fn stall(&self, stalls: bool) {
        self.lanes.iter().for_each(|lane| lane.stalls.store(stalls, SeqCst));
    }

    /// The bytes that have gone to the server, and those that have come back.
    pub fn passed(&self) -> [Vec<u8>; 2] {
        self.lanes.each_ref().map(|lane| lane.passed.lock().unwrap().clone())
    }
}
