//! The task that keeps one address of a channel connected.

use super::shared::Hook;
use super::shared::Shared;
use coverb_core::event_loop::sleep_until;
use coverb_core::{Address, Connection, Error, ErrorKind, Result, Time};
use futures_lite::future::or;
use std::sync::Arc;

/// Runs until the channel closes.
pub(super) async fn keep(shared: Arc<Shared>, index: usize) {
    or(shared.endpoints.closed(), reconnect(&shared, index)).await;
}

async fn reconnect(shared: &Shared, index: usize) {
    let (endpoints, mut backoff) = (&shared.endpoints, shared.options.backoff);
    while let Some(address) = endpoints.mark_connecting(index) {
        match connect(shared, address).await {
            Ok(conn) => {
                backoff = shared.options.backoff;
                endpoints.mark_ready(index, &conn);
                let lost = async {
                    let ending = conn.closed().await;
                    endpoints
                        .retire(conn.id(), ending.map_or_else(|it| it, |it| Error::closed(&it)));
                };
                or(lost, endpoints.retired(index)).await;
            }
            Err(error) => {
                tracing::debug!("a channel will try again: {error}");
                endpoints.mark_failed(index, error);
            }
        }
        // Also after a connection that worked: all the clients of a server lose it at once.
        if sleep_until(Time::now().after(backoff.next_pause()), false).await.is_err() {
            return;
        }
    }
}

async fn connect(shared: &Shared, address: Address) -> Result<Connection> {
    let conn = shared.client.0.connect(address).await?;
    if let Some(hook) = &shared.options.on_connect
        && let Err(error) = run_hook(hook.clone(), conn.clone()).await
    {
        // The hook may have kept a handle, or a region that has one.
        drop(conn.close());
        return Err(error.context("the channel's connect hook failed"));
    }
    Ok(conn)
}

/// The hook waits, which a task on a loop must not, so it gets a thread.
async fn run_hook(hook: Hook, conn: Connection) -> Result<()> {
    let (sender, receiver) = async_channel::bounded(1);
    coverb_core::spawn_thread("hook", move || sender.try_send(hook(&conn)).is_ok())?;
    receiver.recv().await.map_err(|_| Error::new(ErrorKind::Handler, "it panicked"))?
}
