//! Connections and channels as services of [tower](https://docs.rs/tower), and its services as handlers.

use crate::{
    Call, Channel, ChannelState, Connection, Error, ErrorKind, Message, Metadata, Op, Payload,
    Result, Status,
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

/// It is ready while it takes calls, since one that finds no room waits its turn. Once the connection
/// has ended, or has learnt that its server is shutting down, `poll_ready` fails.
impl Service<Request> for Connection {
    type Response = Message;
    type Error = Error;
    type Future = Op<Message>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(self.load().map(drop))
    }

    fn call(&mut self, Request { id, body, metadata, .. }: Request) -> Op<Message> {
        let marked = (!metadata.is_empty()).then(|| self.with_metadata(metadata));
        Connection::call(marked.as_ref().unwrap_or(self), id, body)
    }
}

/// It is ready until it is closed, since a call that finds no connection waits for one.
impl Service<Request> for Channel {
    type Response = Message;
    type Error = Error;
    type Future = Op<Message>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(match self.state() {
            ChannelState::Closed => Err(Error::new(ErrorKind::Closed, "the channel is closed")),
            _ => Ok(()),
        })
    }

    fn call(&mut self, Request { id, body, metadata, idempotent, .. }: Request) -> Op<Message> {
        let marked = (!metadata.is_empty()).then(|| self.with_metadata(metadata));
        let method = coverb_core::Method(id, None);
        marked.as_ref().unwrap_or(self).call_method(method, idempotent, body.into())
    }
}

/// A handler for `register_async_rpc_func` that gives each call to a clone of `service`. A service
/// that needs tokio, as tower's timeout does, goes on `Executor::tokio`.
///
/// A [`Status`] or an [`Error`] fails the call as a handler's does, and an [`Error`]'s metadata goes
/// back with the failure. Any other error is logged.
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
        let (metadata, body) = match service.call(request).await {
            Ok(response) => {
                let Response { body, metadata } = response.into();
                (metadata, Ok(body))
            }
            Err(error) => {
                let error = failure(error.into());
                (error.metadata().clone(), Err(error))
            }
        };
        let set = metadata.iter().try_for_each(|(key, value)| call.set_reply_metadata(key, value));
        let body = body?;
        set.and_then(|()| call.reply(body))
    }
}

fn failure(error: BoxError) -> Error {
    match error.downcast::<Status>().map_err(|other| other.downcast::<Error>()) {
        Ok(status) => (*status).into(),
        Err(Ok(ours)) => *ours,
        Err(Err(foreign)) => Error::new(ErrorKind::Handler, foreign.to_string()),
    }
}
