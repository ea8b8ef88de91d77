//! The examples, each as its own process. They check their own results.

use crate::support::process::{Process, example, example_command};
use crate::support::{Net, fails, noise};
use coverb::{CloseReason, Connection, ErrorKind, RemoteRegion};
use std::process::Stdio;

tests![
    hello_write_prints_the_greeting[Processes, Clear],
    standard_service_serves_until_rpc_5[Processes, Clear],
    free_list_hands_out_every_frame_once[Processes, Clear],
    hash_table_loses_no_update_and_outlives_a_lock_holder[Processes, Clear],
    kv_transfer_reuses_the_pages_of_an_aborted_request[Processes, Clear],
    page_cache_delivers_every_page[Processes, Clear],
    replicated_log_ends_with_equal_logs[Processes, Clear],
    may_clients_get_their_own_replies[Processes, Clear],
    traced_calls_check_the_token_and_keep_one_trace[Processes, Clear],
    replicated_kv_is_upgraded_under_load_with_no_failed_call[Processes],
    examples_need_no_address[Shm, Processes],
    examples_fail_on_a_bad_command_line[Shm, Processes],
];

const REGISTER: u32 = 1;
const ECHO: u32 = 2;
const MEMCPY: u32 = 3;
const SLEEP: u32 = 4;
const SHUTDOWN: u32 = 5;

#[track_caller]
fn prints(name: &str, arguments: &[&str], text: &str) {
    let output = example(name, arguments);
    assert!(output.contains(text), "{name} printed {output:?}");
}

fn hello_write_prints_the_greeting(net: Net) {
    prints("hello_write", &[&net.address()], "Hello from the server's RDMA Write");
}

fn traced_calls_check_the_token_and_keep_one_trace(net: Net) {
    let output = example("traced_calls", &[&net.address()]);
    let hops: Vec<_> =
        output.lines().filter(|it| it.contains("trace=4bf92f3577b34da6a3ce929d0e0e4736")).collect();
    assert!(
        hops.iter().any(|it| it.contains("front")) && hops.iter().any(|it| it.contains("back")),
        "{output}"
    );
    assert!(output.contains("without a token: status 401"), "{output}");
}

fn replicated_kv_is_upgraded_under_load_with_no_failed_call(net: Net) {
    let calls = Net::scale(300, 30).to_string();
    prints(
        "replicated_kv",
        &[&net.address(), "--calls", &calls],
        "3 replicas upgraded; no call failed",
    );
}

fn kv_transfer_reuses_the_pages_of_an_aborted_request(net: Net) {
    prints(
        "kv_transfer",
        &[&net.address(), "--pages", &Net::scale(2048, 512).to_string()],
        "request 3 has its pages, and all are right",
    );
}

fn memcpy_request(offset: u64, len: u64) -> Vec<u8> {
    [offset, len].map(u64::to_le_bytes).concat()
}

#[track_caller]
fn memcpy_is_refused(conn: &Connection, request: &[u8], code: u32) {
    let error = fails(conn.call(MEMCPY, request).wait(), ErrorKind::Application, "");
    assert_eq!(error.status().unwrap().code(), code, "{error}");
}

fn standard_service_serves_until_rpc_5(net: Net) {
    let mut command = example_command("standard_service");
    let mut service = Process::spawn(command.arg(net.address()).stderr(Stdio::null()));
    let address = service.line().strip_prefix("listening on ").unwrap().to_owned();
    let [conn, other] = [(); 2].map(|()| net.client().connect(&address).unwrap());

    memcpy_is_refused(&conn, &memcpy_request(0, 8), 404);
    let register = || RemoteRegion::from_bytes(&conn.call(REGISTER, &[]).wait().unwrap()).unwrap();
    let region = register();
    assert_eq!(region.len(), 1 << 20);
    assert_eq!(register().to_bytes(), region.to_bytes());
    memcpy_is_refused(&other, &memcpy_request(0, 8), 404);

    for len in [0, 32, 100_000] {
        let request = noise(1, len);
        assert_eq!(conn.call(ECHO, &request).wait().unwrap(), request);
    }

    let bytes = noise(2, 1000);
    conn.write_with_imm(conn.buffer_from(&bytes).unwrap(), region.at(24), 7).wait().unwrap();
    conn.call(MEMCPY, memcpy_request(24, 1000)).wait().unwrap();
    let copy = conn.read(conn.buffer(1000).wait().unwrap(), region.at(1024)).wait().unwrap();
    assert_eq!(copy[..], bytes);

    let half = 1 << 19;
    conn.call(MEMCPY, memcpy_request(0, half)).wait().unwrap();
    for (offset, len) in [(1, half), (0, half + 1), (u64::MAX, 1), (1, u64::MAX)] {
        memcpy_is_refused(&conn, &memcpy_request(offset, len), 400);
    }
    for len in [0, 8, 15, 17, 24] {
        memcpy_is_refused(&conn, &vec![0; len], 400);
    }
    fails(conn.call(6, &[]).wait(), ErrorKind::UnknownRpc, "");

    let sleeps: Vec<_> = (0..20).map(|_| conn.call(SLEEP, &[])).collect();
    sleeps.into_iter().for_each(|sleep| assert!(sleep.wait().unwrap().is_empty()));

    assert!(conn.call(SHUTDOWN, &[]).wait().unwrap().is_empty());
    for conn in [conn, other] {
        assert_eq!(conn.closed().wait().unwrap(), CloseReason::Shutdown);
    }
    service.succeeds();
}

fn free_list_hands_out_every_frame_once(net: Net) {
    prints("free_list", &[&net.address()], "4 clients claimed 40960 frames");
}

fn hash_table_loses_no_update_and_outlives_a_lock_holder(net: Net) {
    let coroutines = Net::scale(64, 8);
    let arguments = [&net.address(), "--coroutines", &coroutines.to_string()];
    prints("hash_table", &arguments, &format!("{coroutines}0 updates counted, 1 lock taken over"));
}

/// Each dimension at its full size in turn. Both at once move 3 GiB.
fn page_cache_delivers_every_page(net: Net) {
    for (clients, pages) in [(Net::scale(50, 3), 4), (1, Net::scale(2000, 40))] {
        let (clients, pages) = (clients.to_string(), pages.to_string());
        prints(
            "page_cache",
            &[&net.address(), "--clients", &clients, "--pages", &pages],
            &format!("{clients} clients each got {pages} pages"),
        );
    }
}

fn replicated_log_ends_with_equal_logs(net: Net) {
    prints("replicated_log", &[&net.address()], "the same 32 entries");
}

fn may_clients_get_their_own_replies(net: Net) {
    let count = Net::scale(10_000, 100).to_string();
    let arguments = [&net.address(), "--coroutines", &count];
    prints("may_clients", &arguments, &format!("{count} coroutines"));
}

fn examples_need_no_address(_: Net) {
    for name in ["hello_write", "free_list", "replicated_log"] {
        example(name, &[]);
    }
    example("page_cache", &["--clients", "1", "--pages", "1"]);
    example("may_clients", &["--coroutines", "1"]);
}

fn examples_fail_on_a_bad_command_line(_: Net) {
    for (name, argument) in [
        ("free_list", "pigeon://loft"),
        ("replicated_log", "pigeon://loft"),
        ("page_cache", "--pages"),
        ("may_clients", "--threads"),
    ] {
        let output = example_command(name).arg(argument).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{name} {argument}");
    }
}
