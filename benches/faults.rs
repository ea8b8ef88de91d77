//! How soon a killed server's calls fail, and what a frozen one costs the calls to a healthy one.
//!
//!     cargo bench --bench faults [ADDRESS]
//!
//! Both servers are processes of their own, and listen on `ADDRESS`, which needs port 0. The default
//! is shm.

use coverb::{Client, Connection, Op, Result, Server};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const ECHO: u32 = 1;
const PARK: u32 = 2;
const ROUNDS: usize = 21;
const ROUND: Duration = Duration::from_millis(200);
const STUCK_CALLS: usize = 100;

/// Serves until its standard input closes.
fn serve(address: &str) -> Result<()> {
    let address = address.replace("shm://", &format!("shm://{}-", std::process::id()));
    let server = Server::builder()
        .pin_to([0])
        .register_rpc_func(ECHO, |call| call.reply(call.request()))
        .register_rpc_func(PARK, |call| call.sleep(Duration::MAX))
        .listen(address)?;
    println!("{}", server.local_addr());
    Ok(std::io::stdin().read(&mut [0]).map(drop)?)
}

/// Dropping it kills the server.
struct Peer {
    server: Child,
    conn: Connection,
}

impl Peer {
    fn start(address: &str) -> Result<Peer> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut server = command
            .args(["serve", address])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut listening = String::new();
        BufReader::new(server.stdout.take().expect("it is piped")).read_line(&mut listening)?;
        Ok(Peer { conn: Client::default().connect(listening).wait()?, server })
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.server), signal).expect("the server is our child");
    }

    fn calls_per_second(&self) -> Result<f64> {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < ROUND {
            (0..64).try_for_each(|_| self.conn.call(ECHO, &[7; 32]).wait().map(drop))?;
            calls += 64;
        }
        Ok(f64::from(calls) / start.elapsed().as_secs_f64())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// The healthy rate beside a frozen server as a share of that without, and then the milliseconds
/// from killing the frozen one until its calls have failed.
fn round(healthy: &Peer, address: &str) -> Result<(f64, f64)> {
    let (before, victim) = (healthy.calls_per_second()?, Peer::start(address)?);
    let stuck: Vec<_> = (0..STUCK_CALLS).map(|_| victim.conn.call(PARK, &[])).collect();
    victim.conn.call(ECHO, &[]).wait()?;
    victim.signal(Signal::STOP);
    let share = healthy.calls_per_second()? / before;
    let killed = Instant::now();
    victim.signal(Signal::KILL);
    assert!(
        stuck.into_iter().map(Op::wait).all(|it| it.is_err_and(|it| it.close_reason().is_some()))
    );
    Ok((share, killed.elapsed().as_secs_f64() * 1e3))
}

fn compare(address: &str) -> Result<()> {
    let healthy = Peer::start(address)?;
    let rounds = (0..ROUNDS).map(|_| round(&healthy, address)).collect::<Result<Vec<_>>>()?;
    let (shares, delays) = rounds.into_iter().unzip();
    let report = |name, mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        let [low, median, high, most] =
            [1, 2, 3, 4].map(|quarter| values[(ROUNDS - 1) * quarter / 4]);
        println!("{name}: {median:.2}; quartiles {low:.2} to {high:.2}; at most {most:.2}");
    };
    report("rate beside a frozen server, to that without", shares);
    report("ms from SIGKILL until its calls have failed", delays);
    Ok(())
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).filter(|it| it != "--bench").collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(address),
        [address] => compare(address),
        _ => compare("shm://faults"),
    }
}
