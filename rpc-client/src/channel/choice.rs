//! The connection that an attempt goes to, and what the attempt's ending says about the server.

use super::health::{Ending, Health, Ticket};
use coverb_core::{Connection, Error, ErrorKind, Time};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// A call that had less time than this was its caller's to lose, and not the server's.
const FAIR_TIMEOUT: Duration = Duration::from_millis(1);

/// A ready connection, which its endpoint shares with the attempts on it.
pub(super) struct Connected {
    pub conn: Connection,
    pub health: Arc<Health>,
    /// Its server has been taken off the list, so it closes after the last attempt, whoever else
    /// has a handle.
    pub is_removed: AtomicBool,
}

impl Drop for Connected {
    fn drop(&mut self) {
        if self.is_removed.load(Relaxed) {
            self.conn.close_when_idle();
        }
    }
}

/// Where one attempt goes. Dropping it without [`Choice::end`] reports the attempt as abandoned.
pub(super) struct Choice {
    server: Arc<Connected>,
    ticket: Option<Ticket>,
}

impl Choice {
    pub fn new(server: Arc<Connected>) -> Choice {
        Choice { ticket: Some(server.health.begin(Time::now())), server }
    }

    /// One whose outcome the channel never learns, so it must not take the place of a trial.
    pub fn without_attempt(server: Arc<Connected>) -> Choice {
        Choice { ticket: None, server }
    }

    /// Whether its ending has yet to be reported.
    pub fn is_open(&self) -> bool {
        self.ticket.is_some()
    }

    pub fn started(&self) -> Time {
        self.ticket.map_or_else(Time::now, |it| it.started)
    }

    pub fn conn(&self) -> &Connection {
        &self.server.conn
    }

    /// Tells the server's health how the attempt ended. Only the first report counts, and an answer
    /// takes no lock.
    #[inline]
    pub fn end(&mut self, ending: Ending) {
        if self.ticket.take().is_some_and(|ticket| self.server.health.report(ticket, ending)) {
            let peer = self.conn().peer_addr();
            tracing::warn!(%peer, "a channel has ejected a server that fails or is slow");
        }
    }

    /// What `error` says about the server. The attempt had `timeout`, and the channel allows
    /// `attempt_timeout`, which is fair however short it is.
    pub fn ending_of(
        &self,
        error: &Error,
        timeout: Option<Duration>,
        attempt_timeout: Option<Duration>,
    ) -> Ending {
        use ErrorKind::*;
        // A deadline that was inherited from a handler's call may have been shorter than `timeout`.
        let waited = self.ticket.map_or(Duration::ZERO, |it| Time::now().since(it.started));
        let was_fair = waited.min(timeout.unwrap_or(waited))
            >= attempt_timeout.map_or(FAIR_TIMEOUT, |it| it.min(FAIR_TIMEOUT));
        match error.kind() {
            _ if error.was_held_back() => Ending::Inconclusive,
            Handler | Overloaded | Unavailable => Ending::Failed,
            DeadlineExceeded if was_fair && error.may_have_run() => Ending::Failed,
            // It never left, but it may have waited for a slot that the server does not free.
            DeadlineExceeded if was_fair && self.conn().load().is_ok_and(|calls| calls > 0) => {
                Ending::Abandoned
            }
            Cancelled => Ending::Abandoned,
            DeadlineExceeded | Closed | ShuttingDown => Ending::Inconclusive,
            Application | UnknownRpc => Ending::Answered,
            _ if error.may_have_run() => Ending::Answered,
            _ => Ending::Inconclusive,
        }
    }
}

impl Drop for Choice {
    fn drop(&mut self) {
        self.end(Ending::Abandoned);
    }
}
