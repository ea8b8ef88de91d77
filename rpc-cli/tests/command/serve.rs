use crate::support::*;
use rustix::process::Signal;

#[test]
fn it_names_each_address_and_serves_on_all() {
    let named = shm();
    let (mut server, first) = serve(&format!("{named} {TCP} --threads 2 --poll sleep"));
    let second = server.address();
    assert_eq!(first, named);
    assert!(second.starts_with("tcp://127.0.0.1:") && second != TCP, "{second}");
    for address in [&first, &second] {
        assert_eq!(run(&format!("call {address} 2 --data hi")).ok(), "hi");
    }
    let ended = server.stop(Signal::TERM);
    assert_eq!(ended.ok(), format!("listening on {first}\nlistening on {second}\n"));
    assert_eq!(ended.stderr.matches(" connected").count(), 2, "{}", ended.stderr);
    assert_eq!(ended.stderr.matches("disconnected: closed by the peer").count(), 2);
}

pub fn ends_on_a_signal(place: &str) {
    for signal in [Signal::INT, Signal::TERM] {
        let (server, address) = serve(place);
        let conn = coverb::connect(address).unwrap();
        server.stop(signal).ok();
        assert_eq!(conn.closed().wait().unwrap(), coverb::CloseReason::Shutdown);
    }
}

#[test]
fn a_signal_ends_it_cleanly_and_tells_its_clients() {
    places().iter().for_each(|place| ends_on_a_signal(place));
}

pub fn stops_on_rpc_5_if_allowed(place: &str) {
    let (server, address) = serve(place);
    run(&format!("call {address} 5")).fails(1, "--allow-shutdown");
    run(&format!("call {address} 2")).ok();
    server.stop(Signal::TERM).ok();

    let (server, address) = serve(&format!("{place} --allow-shutdown"));
    run(&format!("call {address} 5")).ok();
    server.end().ok();
}

#[test]
fn rpc_5_stops_it_only_if_allowed() {
    places().iter().for_each(|place| stops_on_rpc_5_if_allowed(place));
}

pub fn refuses_an_address_in_use(place: &str) {
    let (_server, address) = serve(place);
    let ended = run(&format!("serve {} {address}", shm()));
    assert_eq!(ended.fails(1, &format!("cannot listen on {address}")).text(), "");
}

#[test]
fn an_address_in_use_fails_before_any_is_announced() {
    places().iter().for_each(|place| refuses_an_address_in_use(place));
}

#[test]
fn it_raises_its_limit_on_descriptors() {
    let mut server = shell(&format!("ulimit -Sn 64; exec $COVERB serve {}", shm()));
    server.address();
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", server.id())).unwrap();
    let line = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
    let words: Vec<_> = line.split_whitespace().collect();
    assert_eq!(words[3], words[4], "{line}");
}

#[test]
fn it_serves_on_though_its_log_cannot_be_written() {
    let mut server = shell(&format!("exec $COVERB serve {} 2>/dev/full", shm()));
    run(&format!("call {} 2", server.address())).ok();
    server.stop(Signal::TERM).ok();
}
