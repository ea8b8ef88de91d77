use crate::support::*;
use coverb::Server;
use rustix::process::Signal;

pub fn counts_replies(address: &str) {
    let told = run(&format!("ping {address} -c 3 -i 0.001 -W 60")).ok();
    for part in ["seq=3 time=", "3 sent, 3 received, 0% lost", "rtt min/avg/max/mdev"] {
        holds(&told, part);
    }
    holds(&run(&format!("ping {address} -c 1 -s 4k -W 60")).ok(), "4096 bytes from");
}

#[test]
fn it_counts_replies_on_shm_and_tcp() {
    for place in places() {
        let (_server, address) = serve(&place);
        counts_replies(&address);
    }
}

#[test]
fn it_needs_no_handler_unless_given_a_size() {
    let (_server, address) = mock(Server::builder());
    assert!(!run(&format!("ping {address} -c 1 -q")).ok().contains("seq="));
    holds(
        &run(&format!("ping {address} -c 2 -i 1ms -s 1")).fails(1, "nothing was answered").text(),
        "100% lost",
    );
    run(&format!("ping {}", shm())).fails(1, "nobody is listening");
}

#[test]
fn a_signal_brings_the_statistics() {
    let (_server, address) = serve(&shm());
    for signal in [Signal::INT, Signal::TERM] {
        let mut ping = start(&format!("ping {address} -i 1h"));
        ping.stdout.until("seq=1");
        holds(&ping.stop(signal).ok(), "1 sent, 1 received");
    }
}

#[test]
fn it_finds_a_server_that_comes_back() {
    let (server, address) = serve(&shm());
    let mut ping = start(&format!("ping {address} -i 5ms"));
    ping.stdout.until("reply from");
    server.stop(Signal::KILL);
    ping.stdout.until("nobody is listening");
    let _server = serve(&address);
    ping.stdout.until("reply from");
    assert!(!ping.stop(Signal::INT).ok().contains(" 0% lost"));
}
