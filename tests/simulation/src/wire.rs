//! A TCP relay that delays bytes by seeded times, passes them on in pieces, and can be cut.

use coverb_workload::Wire;
use fastrand::Rng;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub struct Relay {
    listener: Arc<TcpListener>,
    /// Both sockets of each connection.
    sockets: Arc<Mutex<Vec<Arc<TcpStream>>>>,
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, mut random: Rng) {
    let (mut bytes, delay_us) = (vec![0; 64 << 10], random.choice([20, 300, 3000]).unwrap());
    loop {
        let most = if random.u8(..4) == 0 { random.usize(1..100) } else { bytes.len() };
        let Ok(len @ 1..) = from.read(&mut bytes[..most]) else { break };
        // The delay grows with the size, so that a small socket buffer does not slow the wire down.
        let delay_us = delay_us * (len as u64 + 4096) / bytes.len() as u64;
        std::thread::sleep(Duration::from_micros(random.u64(..=delay_us)));
        if to.write_all(&bytes[..len]).is_err() {
            return drop(from.shutdown(Shutdown::Read));
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

impl Relay {
    pub fn start(server: SocketAddr) -> Relay {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").expect("a free port"));
        let relay = Relay { listener: listener.clone(), sockets: Arc::default() };
        let sockets = relay.sockets.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().map_while(Result::ok).map(Arc::new) {
                let Ok(far) = TcpStream::connect(server).map(Arc::new) else { continue };
                sockets.lock().unwrap().extend([near.clone(), far.clone()]);
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    std::thread::spawn(move || forward(&from, &to, Rng::new()));
                }
            }
        });
        relay
    }
}

impl Wire for Relay {
    fn address(&self) -> String {
        format!("tcp://{}", self.listener.local_addr().expect("it is bound"))
    }

    fn cut(&self) {
        for socket in self.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn cut_for_good(&self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.cut();
    }
}
