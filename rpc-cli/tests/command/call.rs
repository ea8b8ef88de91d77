use crate::support::*;
use coverb::{Server, Status};
use rustix::process::Signal;

pub fn echoes_a_file(address: &str) {
    let mut bytes = vec![0; 300_000];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &bytes).unwrap();
    let ended =
        run(&format!("call {address} 2 --timeout 1min --data-file {}", file.path().display()));
    ended.ok();
    assert!(ended.stdout == bytes);
}

#[test]
fn the_reply_comes_out_raw() {
    for place in places() {
        let (_server, address) = serve(&place);
        assert_eq!(run(&format!("call {address} 2")).ok(), "");
        assert_eq!(run(&format!("call {address} 0x2 --data -x")).ok(), "-x");
        assert_eq!(
            shell(&format!("echo piped | $COVERB call {address} 2 --data-file -")).end().ok(),
            "piped\n"
        );
        echoes_a_file(&address);
    }
}

#[test]
fn failures_go_to_standard_error() {
    for place in places() {
        let (server, address) = serve(&format!("{place} --max-message-size 1k"));
        let fails = |rest: &str, cause| {
            assert_eq!(run(&format!("call {address} {rest}")).fails(1, cause).text(), "")
        };
        fails("99", "no handler for RPC 99");
        fails("3 --data short", "status 400");
        fails(&format!("2 --data {}", "x".repeat(2000)), "1024");
        fails("2 --data-file /nonexistent", "cannot read");
        fails("2 --data-file /dev/zero --max-message-size 4k", "limit of 4 KiB");
        server.stop(Signal::TERM).ok();
    }
    run(&format!("call {} 2", shm())).fails(1, "nobody is listening");
}

#[test]
fn the_timeout_covers_the_call_and_connecting() {
    let (_server, address) =
        mock(Server::builder().register_rpc_func(1, |call| call.sleep(PATIENCE)));
    run(&format!("call {address} 1 --timeout 2s")).fails(1, "deadline");
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    run(&format!("call tcp://{} 1 --timeout 50ms", mute.local_addr().unwrap()))
        .fails(1, "no answer");
}

#[test]
fn a_peers_text_cannot_steer_the_terminal() {
    let rude =
        Server::builder().register_rpc_func(1, |_| Err(Status::new(7, "a\n\x1b[2Jb").into()));
    let (_server, address) = mock(rude);
    run(&format!("call {address} 1")).fails(1, r"status 7: a\n\u{1b}[2Jb");
}

#[test]
fn metadata_is_sent_and_its_echo_is_printed_as_text() {
    let (_server, address) = serve(&shm());
    let mut call =
        crate::support::command(&format!("call {address} 2 --data hi --meta Trace=a=b --meta e="));
    let output = call.args(["--meta", "odd=é\n\x1b"]).output().unwrap();
    assert_eq!(output.stdout, b"hi");
    assert_eq!(String::from_utf8(output.stderr).unwrap(), "Trace=a=b\ne=\nodd=é\\n\\u{1b}\n");
    for (flags, fault) in
        [("a", "not KEY=VALUE"), ("=1", "bad metadata key"), ("a=1 --meta A=2", "twice")]
    {
        run(&format!("call {address} 2 --meta {flags}")).fails(2, fault);
    }
}
