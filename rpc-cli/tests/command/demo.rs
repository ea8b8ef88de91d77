use crate::support::*;

pub fn passes(address: &str, transport: &str) {
    let told = run(&format!("demo {address}")).ok();
    holds(&told, &format!("Connected over {transport}."));
    assert_eq!(told.matches("    ok: ").count(), 10, "{told}");
    for part in ["the word is 4", "immediate 0x123", "Hello from the server", "Every step passed."]
    {
        holds(&told, part);
    }
}

#[test]
fn every_step_passes_on_shm_and_tcp() {
    passes("", "shm");
    passes(TCP, "tcp");
}

#[test]
fn an_address_in_use_is_reported_and_its_server_left_alone() {
    for place in places() {
        let (_server, address) = serve(&format!("{place} --allow-shutdown"));
        run(&format!("demo {address}")).fails(1, "did not start: cannot listen on");
        run(&format!("call {address} 2")).ok();
    }
}

#[test]
fn a_failure_shows_its_cause_from_the_servers_log() {
    // The server's region of 1 MiB is a file in memory.
    let ended = shell(&format!("ulimit -f 512; exec $COVERB demo {TCP}")).end();
    ended.fails(1, "step 1 failed").fails(1, "raise it with `ulimit -f`");
}

#[test]
fn its_server_ends_when_the_demo_has_gone() {
    // Standard input is at its end from the start, as it is once the first process has died.
    run(&format!("demo --be-server {}", shm())).ok();
}
