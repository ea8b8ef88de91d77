//! Connections and channels as services of [tower](https://docs.rs/tower), and its services as handlers.

use crate::{
    Call, Channel, Connection, Error, ErrorKind, Message, Metadata, Op, Payload, Result, Status,
};
use bytes::Bytes;
use std::future::poll_fn;
use std::sync::Mutex;
use std::task::{Context, Poll};
use tower_service::Service;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A call, as a service takes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The function's id.
    pub id: u32,
    /// The request's bytes.
    pub body: Bytes,
    /// What travels beside them. If it is empty, that of the connection's or channel's handle does.
    pub metadata: Metadata,
    /// A channel may run it more than once.
    pub idempotent: bool,
    /// For a handler's service: the connection that the call came on.
    pub conn: Option<Connection>,
}

impl Request {
    /// A call of the function `id`, with no metadata, that runs at most once.
    pub fn new(id: u32, body: impl Into<Bytes>) -> Request {
        Request { id, body: body.into(), metadata: Metadata::new(), idempotent: false, conn: None }
    }
}

/// What a handler's service answers with. Bytes and a [`Message`] convert into it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Response {
    /// The reply's bytes.
    pub body: Payload<'static>,
    /// What travels beside them.
    pub metadata: Metadata,
}

impl From<Message> for Response {
    fn from(message: Message) -> Response {
        Response { metadata: message.metadata().clone(), body: message.into() }
    }
}

macro_rules! response_from {
    ($($type:ty),*) => {$(
        impl From<$type> for Response {
            fn from(body: $type) -> Response {
                Response { body: body.into(), metadata: Metadata::new() }
            }
        }
    )*};
}

response_from!(Bytes, Vec<u8>, String, &'static str, crate::SharedBuffer);

macro_rules! service {
    ($($target:ty: |$this:ident, $request:ident| $call:expr;)*) => {$(
        /// It is always ready, since a call that finds no room waits its turn.
        impl Service<Request> for $target {
            type Response = Message;
            type Error = Error;
            type Future = Op<Message>;

            fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn call(&mut self, $request: Request) -> Op<Message> {
                let marked = (!$request.metadata.is_empty()).then(|| self.with_metadata($request.metadata));
                let $this = marked.as_ref().unwrap_or(self);
                $call
            }
        }
    )*};
}

service! {
    Connection: |conn, request| Connection::call(conn, request.id, request.body);
    Channel: |channel, request| channel.call_method(coverb_core::Method(request.id, None), request.idempotent, request.body.into());
}

/// A handler for `register_async_rpc_func` that gives each call to a clone of `service`. A service
/// that needs tokio, as tower's timeout does, goes on `Executor::tokio`.
///
/// A [`Status`] or an [`Error`] fails the call as a handler's does. Any other error is logged.
pub fn handler<S>(service: S) -> impl AsyncFn(&mut Call<'_>) -> Result<()> + Send + Sync + 'static
where
    S: Service<Request, Response: Into<Response>, Error: Into<BoxError>> + Clone + Send + 'static,
{
    // Many services are not `Sync`.
    let service = Mutex::new(service);
    async move |call| {
        let mut service = service.lock().unwrap_or_else(|it| it.into_inner()).clone();
        poll_fn(|context| service.poll_ready(context)).await.map_err(|it| failure(it.into()))?;
        let (metadata, conn) = (call.metadata().clone(), Some(call.conn().clone()));
        let request = Request { metadata, conn, ..Request::new(call.id(), call.request_owned()) };
        let Response { body, metadata } =
            service.call(request).await.map_err(|it| failure(it.into()))?.into();
        metadata.iter().try_for_each(|(key, value)| call.set_reply_metadata(key, value))?;
        call.reply(body)
    }
}

fn failure(error: BoxError) -> Error {
    match error.downcast::<Status>().map_err(|other| other.downcast::<Error>()) {
        Ok(status) => (*status).into(),
        Err(Ok(ours)) => *ours,
        Err(Err(foreign)) => Error::new(ErrorKind::Handler, foreign.to_string()),
    }
}
