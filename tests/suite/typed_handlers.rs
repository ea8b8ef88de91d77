//! Typed methods that share bytes, reply later, run on tokio, and see a shutdown begin.

use crate::support::{Events, Net, PATIENCE, fails, noise};
use bytes::Bytes;
use coverb::{Call, ErrorKind, Executor, ReplySender, Result, SharedBuffer, TypedResponder};
use futures_lite::future::or;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

tests![
    bytes_and_shared_buffers_travel_without_a_copy,
    method_replies_later_from_another_thread,
    async_methods_use_the_applications_tokio,
    tokio_executor_refuses_past_its_limit[Shm],
    subscriber_sees_the_shutdown_begin,
];

#[derive(Serialize, Deserialize)]
struct Page {
    number: u32,
    data: Option<SharedBuffer>,
    checked: bool,
}

#[coverb::service]
trait Store {
    /// Also says whether `data` lies in the request.
    fn wrap(&self, call: &Call<'_>, data: Bytes, second: Bytes) -> (Page, bool, Bytes);
    fn look(&self, data: SharedBuffer) -> Vec<u8>;
    fn halve(&self, number: u32, reply: TypedResponder<Result<u32, String>>);
    async fn nap(&self) -> bool;
    async fn ticks(&self, replies: &ReplySender<u32>) -> Result<()>;
    async fn subscribe(&self, news: &ReplySender<String>) -> Result<()>;
}

struct Stored(Events<(u32, TypedResponder<Result<u32, String>>)>);

impl Store for Stored {
    fn wrap(&self, call: &Call<'_>, data: Bytes, second: Bytes) -> (Page, bool, Bytes) {
        call.set_reply_metadata("served", "yes").unwrap();
        let is_shared = call.request().as_ptr_range().contains(&data.as_ptr());
        (Page { number: 7, data: Some(data.into()), checked: true }, is_shared, second)
    }

    fn look(&self, data: SharedBuffer) -> Vec<u8> {
        data.to_vec()
    }

    fn halve(&self, number: u32, reply: TypedResponder<Result<u32, String>>) {
        self.0.send((number, reply));
    }

    async fn nap(&self) -> bool {
        let not_send = std::rc::Rc::new(true);
        tokio::time::sleep(Duration::from_millis(1)).await;
        tokio::spawn(async {}).await.is_ok() && *not_send
    }

    async fn ticks(&self, replies: &ReplySender<u32>) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        replies.send(&1).await
    }

    async fn subscribe(&self, news: &ReplySender<String>) -> Result<()> {
        news.send(&"hello".into()).await?;
        or(news.conn().shutting_down(), std::future::pending()).await?;
        assert!(news.conn().is_shutting_down());
        news.send(&"go elsewhere".into()).await
    }
}

fn service() -> coverb::TypedService {
    Stored(Events::new()).into_service()
}

fn bytes_and_shared_buffers_travel_without_a_copy(net: Net) {
    let (_server, conn) = net.pair(net.server().register_service(service()));
    let store = StoreClient::new(conn.clone());
    for (len, second_len) in [(0, 0), (100, 5), (65_537, 3), (1 << 20, 0), (300_000, 200_000)] {
        let (data, second) = (Bytes::from(noise(1, len)), Bytes::from(noise(2, second_len)));
        let mut call = store.wrap(data.clone(), second.clone());
        crate::support::eventually("it has ended, if that is asked", || {
            len != 100 || call.has_ended()
        });
        let call = call.with_metadata();
        let ((page, is_shared, echoed), metadata) = call.wait().unwrap();
        assert!(
            page.data.unwrap()[..] == data && echoed == second && page.number == 7 && page.checked
        );
        assert_eq!((is_shared, metadata.get_str("served")), (len > 65_536, Some("yes")));
        assert!(store.look(conn.buffer_from(&data).unwrap().freeze()).wait().unwrap() == data);
    }
    // A request that has not left keeps the caller's own bytes.
    let data = Bytes::from(noise(3, 1 << 20));
    let call = conn.batch(|batch| {
        let call = StoreClient::new(batch.clone()).wrap(data.clone(), Bytes::new());
        assert!(!data.is_unique());
        call
    });
    call.wait().unwrap();
}

fn method_replies_later_from_another_thread(net: Net) {
    let waiting = Events::new();
    let (server, conn) =
        net.pair(net.server().register_service(Stored(waiting.clone()).into_service()));
    let [even, odd, dropped] = [8, 3, 0].map(|number| StoreClient::new(conn.clone()).halve(number));
    for (number, reply) in [waiting.next(), waiting.next()] {
        reply.reply(if number % 2 == 0 { Ok(number / 2) } else { Err("odd".into()) }).unwrap();
    }
    drop(waiting.next());
    assert_eq!([even.wait().unwrap(), odd.wait().unwrap()], [Ok(4), Err("odd".into())]);
    fails(dropped.wait(), ErrorKind::Handler, "without replying");
    let halve = server
        .handle()
        .stats()
        .rpcs
        .into_iter()
        .find(|it| it.method.as_deref() == Some("Store.halve"));
    assert_eq!(halve.map(|it| (it.calls, it.errors)), Some((3, 2)));
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap()
}

fn async_methods_use_the_applications_tokio(net: Net) {
    let runtime = runtime();
    let tasks = Executor::tokio(runtime.handle(), 64).unwrap();
    let (_server, conn) = net.pair(net.server().register_service_on(&tasks, service()));
    let store = StoreClient::new(conn);
    assert!(Vec::from_iter((0..32).map(|_| store.nap())).into_iter().all(|it| it.wait().unwrap()));
    assert_eq!(store.look(Bytes::from("plain").into()).wait().unwrap(), b"plain");
    assert_eq!(store.ticks().wait().unwrap().iter().collect::<Result<Vec<_>>>().unwrap(), [1]);
}

fn tokio_executor_refuses_past_its_limit(net: Net) {
    let (runtime, started) = (runtime(), Events::new());
    fails(Executor::tokio(runtime.handle(), 0), ErrorKind::InvalidInput, "max_handlers");
    let (tasks, report) = (Executor::tokio(runtime.handle(), 1).unwrap(), started.clone());
    let (_server, conn) =
        net.pair(net.server().register_async_rpc_func_on(&tasks, 1, async move |call| {
            report.send(());
            if call.request() == b"stay" {
                std::future::pending::<()>().await;
            }
            call.reply(&[])
        }));
    let staying = conn.call(1, "stay");
    started.next();
    assert!(!fails(conn.call(1, &[]).wait(), ErrorKind::Overloaded, "full").may_have_run());
    drop(staying);
    crate::support::eventually("the cancelled handler has made room", || {
        conn.call(1, &[]).wait().is_ok()
    });
}

fn subscriber_sees_the_shutdown_begin(net: Net) {
    let (server, conn) =
        net.pair(net.server().drain_timeout(2 * PATIENCE).register_service(service()));
    let mut news = StoreClient::new(conn).subscribe().wait().unwrap();
    assert_eq!(news.iter().next().unwrap().unwrap(), "hello");
    let start = Instant::now();
    server.handle().shutdown();
    assert_eq!(news.iter().collect::<Result<Vec<_>>>().unwrap(), ["go elsewhere"]);
    drop(server);
    assert!(start.elapsed() < 2 * PATIENCE);
}
