//! Typed services whose two ends differ, and requests that are made to be costly to decode.

use crate::support::{Counter, Net, fails};
use coverb::{Call, Connection, ErrorKind, Executor, RemoteRegion, ReplySender, Server};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::HashSet;

tests![
    fields_variants_and_arguments_go_by_name,
    lent_buffers_go_by_name,
    undecodable_request_says_why_and_did_not_run,
    reply_that_cannot_be_coded_has_run,
    codec_error_of_a_nested_call_is_not_the_callers,
    different_codecs_say_so,
    protobuf_arguments_go_by_name,
    claimed_length_is_refused_at_once,
    deep_request_is_refused_on_any_stack,
    deep_reply_is_refused_on_any_stack,
    values_as_deep_as_json_allows_arrive_on_the_default_stack,
    large_lists_of_numbers_arrive_in_any_width,
];

#[derive(Serialize, Deserialize)]
#[serde(try_from = "u32")]
struct Even(u32);

impl TryFrom<u32> for Even {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Even, &'static str> {
        if number.is_multiple_of(2) { Ok(Even(number)) } else { Err("it must be even") }
    }
}

mod served {
    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    pub struct Transfer {
        from: u32,
        to: u32,
        note: Option<String>,
        kind: Kind,
    }

    #[derive(Debug, Serialize, Deserialize)]
    pub enum Kind {
        Slow,
        Fast,
    }

    #[derive(Serialize, Deserialize)]
    pub enum Secret {
        #[serde(skip)]
        Kept,
    }

    #[coverb::service]
    pub trait Bank {
        fn runs(&self) -> usize;
        fn pay(&self, transfer: Transfer, r#type: u8, _day: u8, tip: Option<u8>) -> String {
            format!("{transfer:?} {type} {_day} {tip:?}", type = r#type)
        }
        fn first_bytes(
            &self,
            call: &Call<'_>,
            #[lent(READ)] from: RemoteRegion,
            #[lent(READ)] to: RemoteRegion,
        ) -> coverb::Result<[u8; 2]> {
            let conn = call.conn();
            let first = |it: RemoteRegion| conn.read(conn.buffer(1).wait()?, it.at(0)).wait();
            Ok([first(from)?[0], first(to)?[0]])
        }
        fn halve(&self, number: Even, label: String) -> Result<u32, String>;
        fn halves(&self, number: Even, out: &ReplySender<u32>);
        fn secret(&self) -> Secret {
            Secret::Kept
        }
        fn secrets(&self, out: &ReplySender<Secret>) -> coverb::Result<()> {
            out.send(&Secret::Kept).wait()
        }
        fn relay(&self, call: &Call<'_>) -> coverb::Result<()> {
            let bank = BankClient::new(call.conn().clone());
            bank.halve(Even(1), String::new()).wait().map(drop)
        }
    }

    impl Bank for Counter {
        fn runs(&self) -> usize {
            self.get()
        }

        fn halve(&self, number: Even, label: String) -> Result<u32, String> {
            self.add();
            if label.is_empty() { Ok(number.0 / 2) } else { Err(label) }
        }

        fn halves(&self, _: Even, _: &ReplySender<u32>) {
            self.add();
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Transfer {
    kind: Kind,
    to: u32,
    fee: Vec<u32>,
    from: u32,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Fast,
    Instant,
}

/// Another version of the service, in which everything has moved.
#[coverb::service]
#[allow(dead_code)]
trait Bank {
    fn pay(&self, day: u8, extra: Vec<String>, _type: u8, transfer: Transfer) -> String;
    fn first_bytes(
        &self,
        #[lent(READ)] spare: RemoteRegion,
        #[lent(READ)] to: RemoteRegion,
        #[lent(READ)] from: RemoteRegion,
    ) -> [u8; 2];
    fn halve(&self, number: u32, label: Option<&str>) -> u32;
    fn runs(&self) -> String;
}

#[coverb::service(name = "Bank")]
#[allow(dead_code)]
trait Renamed {
    fn halve(&self, n: u32, label: &str) -> u32;
    fn first_bytes(&self, #[lent(READ)] from: RemoteRegion, #[lent(READ)] target: RemoteRegion);
}

#[coverb::service(name = "Bank", codec = "prost")]
#[allow(dead_code)]
trait ProtobufBank {
    fn runs(&self) -> u64;
    fn halves(&self, number: u32, out: &ReplySender<u32>);
}

fn bank(net: Net) -> (Server, Connection) {
    let service = || served::Bank::into_service(Counter::default());
    let server = net.serve(net.server().register_service(service()));
    let conn = net.client().register_service(service()).connect(server.local_addr()).unwrap();
    (server, conn)
}

#[track_caller]
fn did_not_run<T>(outcome: coverb::Result<T>, words: &str) {
    assert!(!fails(outcome.map(drop), ErrorKind::Codec, words).may_have_run());
}

fn fields_variants_and_arguments_go_by_name(net: Net) {
    let (_server, conn) = bank(net);
    let pay = |kind| {
        let transfer = Transfer { kind, to: 2, fee: vec![9], from: 1 };
        BankClient::new(conn.clone()).pay(4, vec!["unknown".into()], 3, transfer).wait()
    };
    let seen = "Transfer { from: 1, to: 2, note: None, kind: Fast } 3 4 None";
    assert_eq!(pay(Kind::Fast).unwrap(), seen);
    did_not_run(pay(Kind::Instant), "`transfer.kind`: unknown variant `Instant`");
}

fn lent_buffers_go_by_name(net: Net) {
    let (_server, conn) = bank(net);
    let [spare, to, from] = [[0], [2], [1]].map(|byte| conn.buffer_from(&byte).unwrap());
    let (seen, [_, to, from]) =
        BankClient::new(conn.clone()).first_bytes(spare, to, from).wait().unwrap();
    assert_eq!(seen, [1, 2]);
    did_not_run(RenamedClient::new(conn).first_bytes(from, to).wait(), "missing argument `to`");
}

fn undecodable_request_says_why_and_did_not_run(net: Net) {
    let (_server, conn) = bank(net);
    let (same, other) = (served::BankClient::new(conn.clone()), BankClient::new(conn.clone()));
    let odd = "cannot decode the request: `number`: it must be even; send a value that";
    did_not_run(other.halve(3, Some("")).wait(), odd);
    did_not_run(same.halves(Even(3)).wait().unwrap().iter().next().unwrap(), odd);
    did_not_run(other.halve(2, None).wait(), "`label`: invalid type: `None`, expected a string");
    let renamed = RenamedClient::new(conn).halve(2, "").wait();
    did_not_run(renamed, "missing argument `number`; give it the same name at both ends");
    assert_eq!(same.runs().wait().unwrap(), 0);
    assert_eq!(other.halve(4, Some("")).wait().unwrap(), 2);
}

fn reply_that_cannot_be_coded_has_run(net: Net) {
    let (_server, conn) = bank(net);
    let (same, other) = (served::BankClient::new(conn.clone()), BankClient::new(conn));
    let streamed = same.secrets().wait().unwrap().iter().next().unwrap();
    for (outcome, words) in [
        (other.runs().wait().map(drop), "Bank.runs: cannot decode the reply: invalid type"),
        (other.halve(2, Some("no")).wait().map(drop), "the caller's method has no error type"),
        (same.secret().wait().map(drop), "cannot encode the reply: the enum variant Secret::Kept"),
        (streamed.map(drop), "cannot encode a reply: the enum variant Secret::Kept"),
    ] {
        assert!(fails(outcome, ErrorKind::Codec, words).may_have_run());
    }
}

fn codec_error_of_a_nested_call_is_not_the_callers(net: Net) {
    let (_server, conn) = bank(net);
    let error = fails(served::BankClient::new(conn).relay().wait(), ErrorKind::Handler, "");
    assert!(error.may_have_run() && !error.to_string().contains("even"), "{error:?}");
}

fn different_codecs_say_so(net: Net) {
    let (_server, conn) = bank(net);
    let (bank, words) =
        (ProtobufBankClient::new(conn), "codec is prost and the receiver's is cbor");
    did_not_run(bank.runs().wait(), words);
    did_not_run(bank.halves(2).wait().unwrap().iter().next().unwrap(), words);
}

#[derive(Clone, PartialEq, prost::Message)]
struct Node {
    #[prost(message, optional, boxed, tag = "1")]
    next: Option<Box<Node>>,
}

#[coverb::service(codec = "prost")]
trait Protobuf {
    fn pay(&self, from: u32, to: u32, tip: Option<u32>) -> String {
        format!("{from} {to} {tip:?}")
    }
    #[rpc(id = 10)]
    fn node(&self, _value: Node) {}
}

impl Protobuf for () {}

#[coverb::service(name = "Protobuf", codec = "prost")]
#[allow(dead_code)]
trait MovedProtobuf {
    fn pay(&self, to: u32, extra: String, from: u32) -> String;
}

fn protobuf_arguments_go_by_name(net: Net) {
    let (_server, conn) = net.pair(net.server().register_service(Protobuf::into_service(())));
    let (same, moved) = (ProtobufClient::new(conn.clone()), MovedProtobufClient::new(conn));
    assert_eq!(moved.pay(2, "unknown".into(), 1).wait().unwrap(), "1 2 None");
    assert_eq!(same.pay(1, 2, Some(0)).wait().unwrap(), "1 2 Some(0)");
    assert_eq!(same.pay(1, 2, None).wait().unwrap(), "1 2 None");
}

#[derive(Serialize, Deserialize)]
struct Tree(Vec<Tree>);

/// Each level takes much more stack than the reserve that is kept.
#[derive(Serialize, Deserialize)]
struct Wide(Vec<Wide>, [[u64; 32]; 8]);

/// Any item but `null` is `Some` of this again, so decoding goes down without reading.
#[derive(Serialize, Deserialize)]
struct Chain(Option<Box<Chain>>);

/// serde buffers this, and then goes through it a second time.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
#[allow(clippy::large_enum_variant)]
enum Buffered {
    Number(u64),
    Record { name: String, tags: Vec<String>, weights: [u64; 32] },
    List(Vec<Buffered>),
}

#[coverb::service]
trait Costly {
    #[rpc(id = 1)]
    fn tree(&self, _value: Tree) {}
    #[rpc(id = 2)]
    fn buffered(&self, _value: Buffered) {}
    #[rpc(id = 3)]
    fn wide(&self, _value: Box<Wide>) {}
    #[rpc(id = 4)]
    fn chain(&self, _value: Chain) {}
    #[rpc(id = 5)]
    fn set(&self, _value: HashSet<()>) {}
    #[rpc(id = 6)]
    fn nothing(&self) {}
    #[rpc(id = 7)]
    async fn task(&self, _value: Tree) {}
}

impl Costly for () {}

/// Calls `id` with these bytes as its argument `value`.
fn send(conn: &Connection, id: u32, value: &[u8]) -> coverb::Result<()> {
    conn.call(id, [b"c\xa1\x65value", value].concat()).wait().map(drop)
}

fn send_protobuf(conn: &Connection, message: &[u8]) -> coverb::Result<()> {
    let len = (message.len() as u32).to_be_bytes();
    conn.call(10, [&b"p\xa1\x65value\x5a"[..], &len, message].concat()).wait().map(drop)
}

/// An empty array in `levels` others.
fn nested(levels: usize) -> Vec<u8> {
    [vec![0x81; levels], vec![0x80]].concat()
}

fn costly(server: coverb::ServerBuilder) -> coverb::ServerBuilder {
    server.register_service(Costly::into_service(())).register_service(Protobuf::into_service(()))
}

fn claimed_length_is_refused_at_once(net: Net) {
    let (_server, conn) = net.pair(costly(net.server()));
    let claim = |head: u8| [&[head][..], &[0xff; 8]].concat();
    did_not_run(send(&conn, 5, &claim(0x9b)), "18446744073709551615 elements are more than");
    for head in [0x5b, 0x7b, 0x9b, 0xbb] {
        did_not_run(send(&conn, 2, &claim(head)), "`value`");
        did_not_run(send(&conn, 6, &claim(head)), "`value`");
    }
    did_not_run(conn.call(6, [&b"c"[..], &claim(0xbb)].concat()).wait(), "end of input");
    did_not_run(send_protobuf(&conn, b"\x0a\xff\xff\xff\xff\x0f"), "underflow");
    CostlyClient::new(conn).set([()].into()).wait().unwrap();
}

fn deep_request_is_refused_on_any_stack(net: Net) {
    const TOO_DEEP: &str = "nests too deeply";
    let on = |executor: Executor| {
        let server = net.server().stack_size(64 << 10);
        let server = server.register_service_on(&executor, Costly::into_service(()));
        server.register_service_on(&executor, Protobuf::into_service(()))
    };
    let small = costly(net.server().stack_size(32 << 10));
    let pool = on(Executor::thread_pool(1, 8).unwrap());
    for (server, is_roomy) in [(small, false), (costly(net.server()), true), (pool, true)] {
        let (_server, conn) = net.pair(server);
        for id in [1, 2, 7] {
            send(&conn, id, &nested(if is_roomy { 12 } else { 0 })).unwrap();
            // Whatever passes the check must fit, so try the depths up to the first refusal.
            let mut depths =
                (0..20).chain((0..100).map(|step| (20.0 * 1.1f64.powi(step)) as usize));
            let refusal = depths.find_map(|levels| send(&conn, id, &nested(levels)).err());
            did_not_run(Err::<(), _>(refusal.unwrap()), TOO_DEEP);
        }
        if is_roomy {
            did_not_run(send(&conn, 3, &[0x82, 0x81].repeat(10_000)), TOO_DEEP);
        }
        did_not_run(send(&conn, 4, &[1]), TOO_DEEP);
        send(&conn, 6, &nested(100_000)).unwrap();

        let chain =
            |levels| (0..levels).fold(Node::default(), |next, _| Node { next: Some(next.into()) });
        send_protobuf(&conn, &prost::Message::encode_to_vec(&chain(2))).unwrap();
        did_not_run(send_protobuf(&conn, &prost::Message::encode_to_vec(&chain(101))), "`value`");
        // The starts of groups, in a field that the message does not have.
        did_not_run(send_protobuf(&conn, &[0x13; 10_000]), "`value`");
    }
}

#[coverb::service]
#[allow(dead_code)]
trait Deep {
    #[rpc(id = 1)]
    fn tree(&self) -> Tree;
}

#[allow(unsafe_code)]
fn deep_reply_is_refused_on_any_stack(net: Net) {
    let server = net.server().register_rpc_func(1, |call| {
        call.reply([&b"c\xa1\x65value"[..], &nested(10_000)].concat())
    });
    let (_server, conn) = net.pair(server);
    let deep = DeepClient::new(conn);
    let ask = move || deep.tree().wait().map(drop);
    let thread = std::thread::Builder::new().stack_size(64 << 10).spawn(ask.clone()).unwrap();
    let builder = may::coroutine::Builder::new().stack_size((64 << 10) / size_of::<usize>());
    // SAFETY: it keeps no thread-local, and the test is that it fits its stack.
    let coroutine = unsafe { builder.spawn(ask) }.unwrap();
    for outcome in [thread.join().unwrap(), coroutine.join().unwrap()] {
        fails(outcome, ErrorKind::Codec, "nests too deeply for the stack that is left");
    }
}

/// serde buffers this, with the value in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Event {
    Changed { value: Value },
}

#[coverb::service]
trait Echo {
    fn plain(&self, value: Value) -> Value {
        value
    }
    async fn task(&self, value: Value) -> Value {
        value
    }
    fn event(&self, event: Event) -> Event {
        event
    }
    /// Has the caller's own handler echo `value`, so that a reply is decoded on a coroutine.
    fn relay(&self, call: &Call<'_>, value: Value) -> coverb::Result<Value> {
        EchoClient::new(call.conn().clone()).plain(value).wait()
    }
    fn floats(&self, numbers: Vec<f32>) -> Vec<f32> {
        numbers
    }
}

impl Echo for () {}

fn values_as_deep_as_json_allows_arrive_on_the_default_stack(net: Net) {
    let server = net.serve(net.server().register_service(Echo::into_service(())));
    let client = net.client().register_service(Echo::into_service(()));
    let echo = EchoClient::new(client.connect(server.local_addr()).unwrap());
    let wrappers: [fn(Value) -> Value; 2] =
        [|it| Value::Object([("a".into(), it)].into_iter().collect()), |it| vec![it].into()];
    for wrap in wrappers {
        let value = (0..127).fold(json!("leaf"), |inner, _| wrap(inner));
        assert!(echo.plain(value.clone()).wait().unwrap() == value);
        assert!(echo.task(value.clone()).wait().unwrap() == value);
        assert!(echo.relay(value.clone()).wait().unwrap() == value);
        let event = Event::Changed { value };
        assert!(echo.event(event.clone()).wait().unwrap() == event);
    }
}

#[coverb::service(name = "Echo")]
#[allow(dead_code)]
trait WiderEcho {
    fn floats(&self, numbers: Vec<f64>) -> Vec<Option<f64>>;
}

fn large_lists_of_numbers_arrive_in_any_width(net: Net) {
    let (_server, conn) = net.pair(net.server().register_service(Echo::into_service(())));
    let (same, wider) = (EchoClient::new(conn.clone()), WiderEchoClient::new(conn));
    let numbers: Vec<f32> = (0..40_000u16).map(|it| f32::from(it) / 3.0).collect();
    assert!(same.floats(numbers.clone()).wait().unwrap() == numbers);
    let wide: Vec<f64> = numbers.into_iter().map(f64::from).collect();
    assert!(wider.floats(wide.clone()).wait().unwrap().into_iter().eq(wide.into_iter().map(Some)));
    did_not_run(wider.floats(vec![0.5, 0.1]).wait(), "`numbers[1]`: invalid type");
}
