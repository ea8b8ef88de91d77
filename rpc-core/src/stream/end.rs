//! One end of a stream as its handles, its pump and the peer's calls share it, and the table in
//! which those calls find it.

use super::state::State;
use crate::connection::Connection;
use crate::error::{CloseReason, Error, ErrorKind, Result};
use crate::wire::Malformed;
use crate::wire::stream::{CHUNK_HEADER_BYTES, Intake, Key};
use event_listener::{Event, EventListener};
use futures_lite::FutureExt;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

/// Streams that each side of a connection may have opened. One counts until it is dropped.
const MAX_STREAMS: usize = 1024;
const WINDOW_BYTES: u32 = 256 << 10;
/// Small enough to follow its announcement unasked.
const CHUNK_BYTES: usize = 32 << 10;

/// The ends on one connection. It is kept in the connection's context.
#[derive(Default)]
struct Table(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    // Keys come from the peer, so the hash is keyed.
    ends: HashMap<Key, Weak<End>>,
    accepted: usize,
    last_opened: u64,
}

pub(super) struct End {
    pub key: Key,
    pub intake: Intake,
    table: Arc<Table>,
    guarded: Mutex<Guarded>,
    changed: Event,
}

struct Guarded {
    state: State,
    pump: Option<Waker>,
}

impl End {
    /// A new end: the one that the peer asks for as `accepted`, or else one to open.
    pub fn register(conn: &Connection, accepted: Option<Key>) -> Result<Arc<End>> {
        let gone = || Error::closed(&conn.close_reason().unwrap_or(CloseReason::Local));
        let table = conn.core.contexts.get_or_insert(Table::default).ok_or_else(gone)?;
        let mut entries = table.0.lock();
        let (key, count) = match accepted {
            Some(key) => (key, entries.accepted),
            None => (Key(entries.last_opened + 2), entries.ends.len() - entries.accepted),
        };
        if entries.ends.contains_key(&key) {
            drop(entries);
            return Err(violation(conn, Malformed::new("a stream was opened twice")));
        }
        if count == MAX_STREAMS {
            let fault = format!("{MAX_STREAMS} streams are open on the connection already");
            return Err(Error::new(ErrorKind::Overloaded, fault));
        }
        match accepted {
            Some(_) => entries.accepted += 1,
            None => entries.last_opened = key.0,
        }
        let chunk_bytes =
            CHUNK_BYTES.min(conn.core.settings.max_message_bytes - CHUNK_HEADER_BYTES);
        let intake = Intake { window_bytes: WINDOW_BYTES, chunk_bytes: chunk_bytes as u32 };
        let guarded = Mutex::new(Guarded { state: State::new(key, intake), pump: None });
        let end =
            Arc::new(End { key, intake, table: table.clone(), guarded, changed: Event::new() });
        entries.ends.insert(key, Arc::downgrade(&end));
        Ok(end)
    }

    pub fn find(conn: &Connection, key: Key) -> Option<Arc<End>> {
        conn.context::<Table>()?.0.lock().ends.get(&key)?.upgrade()
    }

    pub fn all(conn: &Connection) -> Vec<Arc<End>> {
        let Some(table) = conn.context::<Table>() else { return Vec::new() };
        table.0.lock().ends.values().filter_map(Weak::upgrade).collect()
    }

    /// Lets this end write, now that it knows what the peer takes.
    pub fn start(&self, peer: Intake) {
        self.with(|state| state.outbound.start(peer, self.intake.chunk_bytes));
    }

    /// Runs `body` under the lock, then wakes the pump if that has given it work.
    pub fn with<R>(&self, body: impl FnOnce(&mut State) -> R) -> R {
        let mut guarded = self.guarded.lock();
        let Guarded { state, pump } = &mut *guarded;
        let result = body(state);
        let pump = pump.take_if(|_| state.needs_pump());
        drop(guarded);
        pump.into_iter().for_each(Waker::wake);
        result
    }

    /// Like [`End::with`], for a change that a reader or writer may be waiting for.
    pub fn change<R>(&self, body: impl FnOnce(&mut State) -> R) -> R {
        let result = self.with(body);
        self.announce();
        result
    }

    pub fn announce(&self) {
        self.changed.notify(usize::MAX);
    }

    /// Like [`End::with`], for the pump, which `waker` wakes.
    pub fn pump<R>(&self, waker: &Waker, body: impl FnOnce(&mut State) -> R) -> R {
        let mut guarded = self.guarded.lock();
        guarded.pump.get_or_insert_with(|| waker.clone());
        body(&mut guarded.state)
    }

    /// Tries `attempt` until it gives a result, again after each change.
    pub fn poll<T>(
        &self,
        listener: &mut Option<EventListener>,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Poll<T> {
        loop {
            if let Some(result) = self.with(&mut attempt) {
                *listener = None;
                return Poll::Ready(result);
            }
            match listener {
                Some(waiting) => {
                    ready!(waiting.poll(context));
                    *listener = None;
                }
                None => *listener = Some(self.changed.listen()),
            }
        }
    }

    /// [`End::poll`] as a future.
    pub async fn until<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        let mut listener = None;
        std::future::poll_fn(|context| self.poll(&mut listener, context, &mut attempt)).await
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let mut entries = self.table.0.lock();
        entries.ends.remove(&self.key);
        entries.accepted -= usize::from(self.key.is_accepted());
    }
}

/// Ends the connection of a peer that has broken the stream protocol.
pub(super) fn violation(conn: &Connection, fault: Malformed) -> Error {
    let reason = CloseReason::from(fault);
    let error = Error::closed(&reason);
    conn.core.submit(|session, _| session.end(reason));
    error
}
