//! The server's side of [`Connection::fence`].

use super::Service;
use crate::connection::{Connection, FenceToken};
use crate::error::{CloseReason, Error};
use crate::wire::{FENCE, FENCE_TOKEN};
use dashmap::DashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

type Fenceable = Arc<DashMap<FenceToken, Connection>>;

/// Kept in a connection's context, which outlives its link.
struct Issued(FenceToken, Fenceable);

impl Drop for Issued {
    fn drop(&mut self) {
        self.1.remove(&self.0);
    }
}

/// Lets the service's peers ask for tokens, and use them.
pub fn serve_fences(service: &mut Service) {
    // A keyed hash, whose key the system has drawn.
    let (secrets, all) = (RandomState::new(), Fenceable::default());
    let (server, issued) = (secrets.hash_one(()), all.clone());
    service.add_async(FENCE_TOKEN, None, async move |call| {
        let conn = call.conn();
        let [high, low] = [0, 1].map(|half| u128::from(secrets.hash_one((conn.id(), half))));
        let token = FenceToken { server, secret: high << 64 | low };
        conn.inner.contexts.get_or_insert(|| {
            issued.insert(token, conn.borrowed());
            Issued(token, issued.clone())
        });
        call.reply(token.encode())
    });
    service.add_async(FENCE, None, async move |call| {
        let token = FenceToken::decode(call.request()).map_err(Error::for_caller)?;
        if let Some(conn) = all.get(&token).map(|it| it.clone()) {
            let reason = CloseReason::Lost("it has fenced this connection off".into());
            conn.inner.submit(|session, _| session.lose(reason));
            conn.closed().await?;
        }
        call.reply(&[u8::from(token.server == server)])
    });
}
