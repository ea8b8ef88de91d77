//! A wire for TCP and TLS, on loopback.

use coverb::Transport;
use coverb_workload::Wire;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Relay {
    address: String,
    listener: Arc<TcpListener>,
    sockets: Arc<Mutex<Vec<Arc<TcpStream>>>>,
}

fn forward(from: Arc<TcpStream>, to: Arc<TcpStream>) {
    from.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut &*from, &mut &*to);
        let _ = to.shutdown(Shutdown::Write);
    });
}

impl Relay {
    pub fn new(transport: Transport, server: SocketAddr) -> Relay {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").unwrap());
        let address = format!("{transport}://{}", listener.local_addr().unwrap());
        let relay = Relay { address, listener: listener.clone(), sockets: Arc::default() };
        let sockets = relay.sockets.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().map_while(Result::ok).map(Arc::new) {
                let Ok(far) = TcpStream::connect(server).map(Arc::new) else { continue };
                sockets.lock().unwrap().extend([near.clone(), far.clone()]);
                forward(near.clone(), far.clone());
                forward(far, near);
            }
        });
        relay
    }
}

impl Wire for Relay {
    fn address(&self) -> String {
        self.address.clone()
    }

    fn cut(&self) {
        self.sockets.lock().unwrap().drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both));
    }

    fn cut_for_good(&self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.cut();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut_for_good();
    }
}
