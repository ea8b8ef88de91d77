//! A key-value store of three replicas, which are upgraded one at a time while old and new clients
//! write and read. Each call carries a token, a channel balances and hedges them, and a `tls://`
//! address encrypts them.
//!
//!     cargo run --example replicated_kv [-- ADDRESS --calls 1000]

#[path = "../options/mod.rs"]
mod options;
mod replica;

use coverb::{
    Balance, CallOutcome, Channel, Client, Connection, Intercepted, Result, Server, Status, Tls,
};
use replica::{Members, Replica, v1, v2};
use std::error::Error;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

const TOKEN: &str = "open sesame";
const KEYS: u32 = 16;

async fn add_token(mut call: Intercepted) -> Result<CallOutcome> {
    call.metadata_mut().insert("token", TOKEN)?;
    Ok(call.proceed().await)
}

async fn check_token(call: Intercepted) -> Result<CallOutcome> {
    match call.metadata().get_str("token") {
        Some(TOKEN) => Ok(call.proceed().await),
        _ => Err(Status::new(401, "the token is missing or wrong").into()),
    }
}

/// A certificate that is its own authority, for every end.
fn self_signed(folder: &std::path::Path) -> Result<Tls, Box<dyn Error>> {
    let (own, file) = (rcgen::generate_simple_self_signed(["kv".into()])?, folder.join("kv.pem"));
    std::fs::write(&file, own.cert.pem() + &own.signing_key.serialize_pem())?;
    Ok(Tls::new().identity(&file, &file).authority(&file).server_name("kv"))
}

/// Writes and reads back the keys from `first` on, until `is_over`.
fn load(channel: &Channel, first: u32, calls: &AtomicUsize, is_over: &AtomicBool) -> Result<()> {
    for version in (1..).take_while(|_| !is_over.load(SeqCst)) {
        let (key, value) = (first + version as u32 % KEYS, format!("value {version}"));
        let (owner, any) = (channel.with_key(key.to_le_bytes()), channel.clone());
        let read = if first == 0 {
            v1::KvClient::new(owner)
                .put(key, v1::Entry { version, value: value.clone() })
                .wait()?;
            v1::KvClient::new(any).get(key).wait()?.map(|it| it.value)
        } else {
            let entry = v2::Entry { value: value.clone(), writer: Some("new".into()), version };
            v2::KvClient::new(owner).put(entry, key).wait()?;
            v2::KvClient::new(any).get(key, None).wait()?.map(|it| it.value)
        };
        assert_eq!(read, Some(value));
        calls.fetch_add(2, SeqCst);
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (address, [calls_per_step]) = options::parse("replicated_kv", [("--calls", 1000)])?;
    let (folder, members) = (tempfile::tempdir()?, Members::default());
    let tls = address.starts_with("tls:").then(|| self_signed(folder.path())).transpose()?;
    let client = tls
        .iter()
        .fold(Client::builder(), |it, tls| it.tls(tls.clone()))
        .intercept(add_token)
        .build()?;
    let start = |number: usize| -> Result<(Server, Connection, Replica)> {
        let replica = Replica::new(&members);
        let service = match number {
            ..3 => v1::Kv::into_service(replica.clone()),
            _ => v2::Kv::into_service(replica.clone()),
        };
        let builder = tls.iter().fold(Server::builder(), |it, tls| it.tls(tls.clone()));
        let place = if address.starts_with("shm:") {
            format!("{address}-{number}")
        } else {
            address.clone()
        };
        let server = builder.intercept(check_token).register_service(service).listen(place)?;
        let conn = client.connect(server.local_addr()).wait()?;
        Ok((server, conn, replica))
    };
    let mut cluster = (0..3).map(start).collect::<Result<Vec<_>>>()?;
    cluster.iter().try_for_each(|(_, conn, replica)| replica.join(conn.clone()))?;
    let addresses = |cluster: &[(Server, _, _)]| {
        Vec::from_iter(cluster.iter().map(|it| it.0.local_addr().clone()))
    };
    let channel = Channel::builder(&client, addresses(&cluster)).balance(Balance::LeastLoad);
    let channel = channel.hedge_after(Duration::from_millis(50)).build()?;

    let (calls, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| -> Result<()> {
        let (channel, calls, is_over) = (&channel, &calls, &is_over);
        let clients =
            [0, KEYS].map(|first| scope.spawn(move || load(channel, first, calls, is_over)));
        let under_load = || {
            let until = calls.load(SeqCst) + calls_per_step;
            while calls.load(SeqCst) < until && !clients.iter().any(|it| it.is_finished()) {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        let upgraded = (3..6).try_for_each(|number| {
            under_load();
            // The old replica stops before its clients hear of that.
            let (old, conn, replica) = cluster.remove(0);
            replica.leave(&conn);
            drop(old);
            cluster.push(start(number)?);
            channel.set_addresses(addresses(&cluster))?;
            under_load();
            cluster[2].2.join(cluster[2].1.clone())?;
            // Only the new version has this method.
            let count = v2::KvClient::new(channel.clone()).count().wait()?;
            println!("replica {} is upgraded, and has {count} keys", number - 3);
            Ok(())
        });
        under_load();
        is_over.store(true, SeqCst);
        clients
            .into_iter()
            .try_for_each(|it| it.join().expect("a client read what it wrote"))
            .and(upgraded)
    })?;
    println!("3 replicas upgraded; no call failed, of {}", calls.into_inner());
    Ok(())
}
