//! Serves the standard service until a client calls RPC 5.
//!
//!     cargo run --example standard_service -- shm://standard

mod service;

fn main() -> coverb::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let address = std::env::args().nth(1).unwrap_or("shm://standard".into());
    let server = service::register(coverb::Server::builder(), true).listen(address)?;
    println!("listening on {}", server.local_addr());
    server.wait()
}
