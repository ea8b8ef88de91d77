//! The handlers of the built-in calls that carry streams. Only the application's own ever waits.

use super::Stream;
use super::end::{End, violation};
use super::pump::Pump;
use crate::connection::Connection;
use crate::error::{ErrorKind, Result, contain};
use crate::wire::stream::{Abort, Chunk, Open, Opened, Receipt, Update};
use std::sync::Arc;

pub(crate) type StreamHandler = dyn Fn(Stream) -> Result<()> + Send + Sync;

/// Accepts a stream and runs the handler that `find` gives for its id, if there is `room` for one.
pub(crate) fn on_open(
    conn: &Connection,
    request: &[u8],
    reply: impl FnOnce(&[u8]) -> Result<()>,
    room: bool,
    find: impl FnOnce(u32) -> Option<Arc<StreamHandler>>,
) -> Result<()> {
    let Open { key, id, intake } = Open::decode(request).map_err(|it| violation(conn, it))?;
    let Some(handler) = find(id) else { return reply(&Opened::UnknownId.encode()) };
    let end = match room.then(|| End::register(conn, Some(key))) {
        Some(Ok(end)) => end,
        Some(Err(error)) if error.kind() != ErrorKind::Overloaded => return Err(error),
        _ => return reply(&Opened::TooMany.encode()),
    };
    end.start(intake);
    Pump::spawn(end.clone(), conn);
    // This handle outlives the handler's, so that the peer hears of its error and not of a drop.
    let stream = Stream::new(end.clone(), conn.clone());
    reply(&Opened::Accepted(end.intake).encode())?;
    let Err(error) = contain("its handler", || handler(stream.clone())).flatten() else {
        return Ok(());
    };
    let failed = || {
        Abort::HandlerFailed(error.text_for_caller(format_args!("stream {id}"), conn.peer_addr()))
    };
    let abort = error.status().cloned().map_or_else(failed, Abort::Status);
    end.change(|state| state.abort(abort));
    Ok(())
}

pub(crate) fn on_chunk(
    conn: &Connection,
    request: &[u8],
    reply: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    let chunk = Chunk::decode(request).map_err(|it| violation(conn, it))?;
    let Some(end) = End::find(conn, chunk.key) else {
        return reply(&Receipt::Discarded.encode());
    };
    // The answer goes first, since a reader that has all it wants may close the connection.
    let replied = reply(&end.with(|state| state.receipt()).encode());
    end.change(|state| state.on_chunk(&chunk)).map_err(|it| violation(conn, it)).and(replied)
}

pub(crate) fn on_update(
    conn: &Connection,
    request: &[u8],
    reply: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    let update = Update::decode(request).map_err(|it| violation(conn, it))?;
    let Some(end) = End::find(conn, update.key) else { return reply(&[]) };
    let replied = reply(&[]);
    end.change(|state| state.on_update(&update)).map_err(|it| violation(conn, it)).and(replied)
}
