use crate::support::*;
use coverb::{Server, Status};
use rustix::process::Signal;
use serde_json::Value;
use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// Runs a benchmark that must pass, and checks what holds for every report.
pub fn reports(address: &str, flags: &str) -> Vec<Value> {
    let ended = run(&format!("bench {address} --json {flags}"));
    ended.ok();
    let reports = ended.json();
    for report in &reports {
        let number =
            |name: &str| report[name].as_f64().unwrap_or_else(|| panic!("{name} in {report}"));
        assert_eq!(report["transport"], address.split_once(':').unwrap().0);
        assert!(
            number("errors") == 0.0 && number("ops") >= 1.0 && number("ops_per_sec") > 0.0,
            "{report}"
        );
        let bytes_per_sec = number("ops_per_sec") * number("size") * number("pieces");
        assert!(
            (number("bytes_per_sec") - bytes_per_sec).abs() <= bytes_per_sec * 1e-9,
            "{report}"
        );
        assert!(["min_ns", "p50_ns", "p99_ns", "p999_ns"].map(number).is_sorted(), "{report}");
        assert!(number("min_ns") > 0.0, "{report}");
    }
    reports
}

pub fn runs_every_operation(address: &str) {
    let operations = "--op echo,channel,memcpy,sleep,write,read,write-imm,faa,cas,connect";
    let all =
        reports(address, &format!("{operations} --size 0,32,100k --depth 1,8 --duration 10ms"));
    assert_eq!(all.len(), 6 * 3 * 2 + 3 * 2 + 1);
    for crowd in ["--threads 3 --connections 2", "--threads 2 --connections 5"] {
        assert_eq!(
            reports(address, &format!("{operations} {crowd} --depth 4 --duration 10ms")).len(),
            10
        );
    }
    let awaited = operations.trim_end_matches(",connect");
    for runtime in ["tokio", "coroutines", "tokio-multi --threads 2 --connections 2"] {
        let all =
            reports(address, &format!("{awaited} --runtime {runtime} --depth 1,8 --duration 10ms"));
        assert_eq!(all.len(), 9 * 2);
        assert_eq!(all[0]["runtime"], runtime.split(' ').next().unwrap());
    }
    reports(address, "--op echo,write,read --size 1M --depth 2 --duration 10ms");
}

/// The operations that need `serve --handlers`.
const HANDLED: &str = "at-once,yield,sleep-echo,lock,status,on-pool,on-tokio,nested,responder,\
                       fetch,typed-bytes,typed-floats";

pub fn runs_every_handler(place: &str) {
    let (server, address) = serve(&format!("{place} --handlers --intercept"));
    let all = reports(&address, &format!("--op {HANDLED} --size 100k,0 --depth 4 --duration 5ms"));
    assert_eq!(all.len(), 12 * 2);
    assert!(all.iter().all(|it| it["metadata"] == 0 && it["intercept"] == false));
    let flags = "--metadata 2 --intercept --servers 3 --depth 64 --duration 5ms";
    for runtime in ["threads", "tokio", "coroutines"] {
        let all =
            reports(&address, &format!("--op channel,keyed,{HANDLED} {flags} --runtime {runtime}"));
        assert!(all.iter().all(|it| it["metadata"] == 2 && it["intercept"] == true));
        assert_eq!([1, 2].map(|case| all[case]["servers"].as_u64()), [Some(3), Some(1)]);
    }
    assert_eq!(reports(&address, "--beside 1M --duration 20ms")[0]["beside"], 1 << 20);
    server.stop(Signal::TERM).ok();
}

pub fn runs_lists(place: &str) {
    let (_server, address) = serve(&format!("{place} --publish 2M"));
    let all =
        reports(&address, "--op write-list,read-list --size 0,100,8k --pieces 100 --duration 10ms");
    assert!(all.len() == 6 && all.iter().all(|it| it["pieces"] == 100));
    run(&format!("bench {address} --op write-list --size 8k --pieces 200"))
        .fails(1, "--publish 3268608 or more");
}

#[test]
fn every_operation_runs_on_shm_and_tcp() {
    for place in places() {
        let (_server, address) = serve(&place);
        runs_every_operation(&address);
    }
    places().iter().for_each(|place| runs_lists(place));
}

#[test]
fn every_handler_runs_on_shm_and_tcp() {
    places().iter().for_each(|place| runs_every_handler(place));
}

#[test]
fn a_server_without_the_handlers_is_told_apart() {
    let (_server, address) = serve(&shm());
    for flags in HANDLED.split(',').map(|op| format!("--op {op}")).chain(["--beside 1M".into()]) {
        run(&format!("bench {address} {flags}")).fails(1, "start the server with --handlers");
    }
}

#[test]
fn every_kind_of_call_carries_the_metadata() {
    let demand = |call: &mut coverb::Call<'_>| match call.metadata().len() {
        2 => call.reply(call.request()),
        count => Err(Status::new(401, format!("{count} pairs")).into()),
    };
    let (_server, address) =
        mock(Server::builder().register_rpc_func(2, demand).register_rpc_func(11, demand));
    for op in ["echo", "channel", "keyed", "yield"] {
        reports(&address, &format!("--op {op} --metadata 2 --duration 1ms"));
        run(&format!("bench {address} --op {op} --metadata 1")).fails(1, "1 pairs");
    }
}

#[test]
fn a_channel_calls_each_of_its_servers() {
    let called = Arc::new(Mutex::new(HashSet::new()));
    let seen = called.clone();
    let (_server, address) = mock(Server::builder().register_rpc_func(2, move |call| {
        seen.lock().unwrap().insert(call.conn().id());
        call.reply(call.request())
    }));
    // Each task makes a call, however short the run is.
    reports(&address, "--op channel --servers 128 --runtime tokio --depth 128 --duration 1ms");
    assert_eq!(called.lock().unwrap().len(), 128);
}

#[test]
fn only_the_expected_status_counts_as_ending_well() {
    for (code, cause) in [(None, "the result is wrong"), (Some(500), "went wrong")] {
        let calls = AtomicUsize::new(0);
        let (_server, address) = mock(Server::builder().register_rpc_func(14, move |call| {
            match if calls.fetch_add(1, Ordering::Relaxed) == 0 { Some(404) } else { code } {
                Some(code) => Err(Status::new(code, "no").into()),
                None => call.reply(&[]),
            }
        }));
        run(&format!("bench {address} --op status --duration 1ms")).fails(1, cause);
    }
}

#[test]
fn a_long_reply_is_checked_beside_the_echoes() {
    let (_honest, honest) = serve(&format!("{} --handlers", shm()));
    run(&format!("call {honest} 19 --data short")).fails(1, "8 bytes each");
    run(&format!("call {honest} 19 --data sixteen-letters!")).fails(1, "at most 16 MiB");
    let (honest, calls) = (coverb::connect(honest).unwrap(), AtomicUsize::new(0));
    let builder = Server::builder().register_rpc_func(2, |call| call.reply(call.request()));
    // Only its first long reply is right. The fourth is asked for once the second has been checked.
    let (_server, address) =
        mock(builder.register_rpc_func(
            19,
            move |call| match calls.fetch_add(1, Ordering::Relaxed) {
                0 => call.reply(honest.call(19, call.request()).wait()?),
                1 | 2 => call.reply(vec![0; 1024]),
                _ => call.conn().close().detach(),
            },
        ));
    run(&format!("bench {address} --beside 1k --duration 1h")).fails(1, "the result is wrong");
}

#[test]
fn sixteen_threads_share_one_core_and_one_connection() {
    let (server, address) = serve(&shm());
    let core = rustix::thread::sched_getcpu();
    assert_eq!(reports(&address, &format!("--threads 16 --cores {core} --duration 20ms")).len(), 1);
    assert_eq!(server.stop(Signal::TERM).stderr.matches(" connected").count(), 1);
}

#[test]
fn each_task_has_a_call_in_flight() {
    // No call after each task's first is answered until all eight tasks have one waiting.
    let calls = AtomicUsize::new(0);
    let (_server, address) = mock(Server::builder().register_rpc_func(2, move |call| {
        calls.fetch_add(1, Ordering::Relaxed);
        while (9..16).contains(&calls.load(Ordering::Relaxed)) {
            call.sleep(std::time::Duration::from_millis(1))?;
        }
        call.reply(call.request())
    }));
    let report = &reports(&address, "--runtime tokio --depth 8 --duration 1us")[0];
    assert!(report["ops"].as_u64() >= Some(8), "{report}");
}

#[test]
fn idle_connections_are_opened_and_closed() {
    let (server, address) = serve(&shm());
    reports(&address, "--idle-connections 100 --duration 1ms");
    assert_eq!(server.stop(Signal::TERM).stderr.matches("closed by the peer").count(), 101);
}

#[test]
fn one_call_is_measured_though_it_outlasts_the_duration() {
    let (_server, address) = serve(&format!("{} --max-message-size 80M", shm()));
    assert_eq!(reports(&address, "--size 65M --max-message-size 80M --duration 1us")[0]["ops"], 1);
    assert_eq!(reports(&address, "--rate 1 --threads 2 --duration 1us")[0]["ops"], 1);
}

#[test]
fn an_open_loop_offers_no_more_than_its_rate() {
    let (_server, address) = serve(&shm());
    for threads in [1, 2] {
        let report = &reports(
            &address,
            &format!("--rate 5 --depth 64 --threads {threads} --duration 700ms"),
        )[0];
        assert!(report["ops"].as_u64() <= Some(4), "{report}");
        assert!(report["elapsed_ns"].as_u64() >= Some(700_000_000), "{report}");
    }
}

#[test]
fn an_open_loop_times_calls_from_when_they_were_due() {
    let (_server, address) = mock(Server::builder().register_rpc_func(2, |call| {
        call.sleep(std::time::Duration::from_millis(10))?;
        call.reply(call.request())
    }));
    // All are due at once and go one by one, so the last has waited for the whole run.
    let report = &reports(&address, "--rate 50k --duration 500ms")[0];
    assert!(report["p999_ns"].as_u64() >= Some(400_000_000), "{report}");
}

#[test]
fn wrong_replies_are_counted_and_fail_the_run() {
    for (size, honest) in
        [("32", 0), ("32", 1), ("100k", 1), ("32 --runtime tokio", 1), ("32 --op channel", 1)]
    {
        let (calls, last) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        // After its honest replies, it answers with what it was asked the time before.
        let (_server, address) = mock(Server::builder().register_rpc_func(2, move |call| {
            let stale = std::mem::replace(&mut *last.lock().unwrap(), call.request().to_vec());
            match calls.fetch_add(1, Ordering::Relaxed) < honest {
                true => call.reply(call.request()),
                false => call.reply(stale),
            }
        }));
        let ended = run(&format!("bench {address} --size {size} --duration 10ms --json"));
        if honest == 0 {
            ended.fails(1, "the reply differs from the request");
        } else {
            assert!(ended.fails(1, "the result is wrong").json()[0]["errors"].as_u64() > Some(0));
        }
    }
}

#[test]
fn a_server_that_goes_away_ends_the_run() {
    let (builder, calls) = (Server::builder(), Arc::new(AtomicUsize::new(0)));
    let (_server, address) = mock(builder.register_rpc_func(2, move |call| {
        if calls.fetch_add(1, Ordering::Relaxed) == 100 {
            call.conn().close().detach()?;
        }
        call.reply(call.request())
    }));
    let ended = run(&format!("bench {address} --depth 4 --threads 2 --duration 1h --json"));
    assert!(ended.fails(1, "went wrong").json()[0]["p50_ns"].is_number());
    run(&format!("bench {}", shm())).fails(1, "nobody is listening");
    run(&format!("bench {address} --op write")).fails(1, "no handler for RPC 1");
}

#[test]
fn a_sweep_gives_a_table_csv_and_svg() {
    let (_server, address) = serve(&shm());
    let folder = tempfile::tempdir().unwrap();
    let (csv, svg) = (folder.path().join("a.csv"), folder.path().join("a.svg"));
    let files = format!("--duration 2ms --csv {} --svg {}", csv.display(), svg.display());
    let ended =
        run(&format!("bench {address} --op read,write,echo --size 64,4KiB --depth 1,4 {files}"));
    let table = ended.ok();
    assert_eq!((table.lines().count(), &ended.stderr[..]), (2 + 4, ""), "{table}");
    for part in ["read ops/s", "write ops/s", "echo ops/s", "4 KiB"] {
        holds(&table, part);
    }
    let mut rows = csv::Reader::from_path(&csv).unwrap();
    assert!(rows.headers().unwrap().iter().take(4).eq(["transport", "op", "size", "depth"]));
    assert_eq!(rows.records().map(Result::unwrap).count(), 12);
    holds(&std::fs::read_to_string(&svg).unwrap(), "write, depth 4");

    for few in ["--size 0", "--op connect", "--op sleep,echo --size 0,1"] {
        run(&format!("bench {address} {few} {files}")).ok();
        assert!(!std::fs::read_to_string(&svg).unwrap().contains("NaN"));
    }
    run(&format!("bench {address} --duration 1h --csv -")).fails(1, "/dev/stdout");
    run(&format!("bench {address} --duration 1h --csv /nonexistent/a.csv"))
        .fails(1, "cannot write");
}

#[test]
fn progress_shows_on_a_terminal() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let (_server, address) = serve(&shm());
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let line = format!("exec $COVERB bench {address} --size 1,2 --duration 1ms 2>&1");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &line]).env("COVERB", COVERB).env("TERM", "xterm");
    let _bench = Process::writing_to(&mut shell, terminal);
    Stream::new(Some(std::fs::File::from(screen))).until("0/2 measuring echo of 1 B");
}
