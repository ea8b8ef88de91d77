//! Counts handshakes and connections against their limits.

use coverb_core::dispatch::AdmissionPermit;
use coverb_core::{CloseReason, Connection};
use event_listener::Event;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub(crate) struct State {
    pub handshakes: usize,
    /// By id. A connection stays until its last handler and hook have finished.
    pub connections: BTreeMap<u64, Connection>,
    closed: bool,
}

/// Who is at the server.
#[derive(Default)]
pub(crate) struct Admissions {
    state: Mutex<State>,
    changed: Event,
}

impl Admissions {
    pub fn connections(&self) -> Vec<Connection> {
        self.state.lock().connections.values().cloned().collect()
    }

    /// Admits nobody from now on.
    pub fn close(&self) {
        self.state.lock().closed = true;
    }

    pub async fn until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.listen();
            if holds(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Counts a new handshake. `load` counts the connection for its receiver thread.
    pub fn permit(
        self: &Arc<Self>,
        max_connections: usize,
        load: Arc<()>,
    ) -> Box<dyn AdmissionPermit> {
        self.state.lock().handshakes += 1;
        Box::new(Permit {
            admissions: self.clone(),
            max_connections,
            connection: OnceLock::new(),
            _load: load,
        })
    }
}

struct Permit {
    admissions: Arc<Admissions>,
    max_connections: usize,
    connection: OnceLock<u64>,
    _load: Arc<()>,
}

impl AdmissionPermit for Permit {
    fn claim(&self, conn: &Connection) -> Result<(), CloseReason> {
        let mut state = self.admissions.state.lock();
        if state.closed {
            return Err(CloseReason::Shutdown);
        }
        if state.connections.len() >= self.max_connections {
            return Err(CloseReason::Overloaded);
        }
        state.connections.insert(*self.connection.get_or_init(|| conn.id()), conn.clone());
        state.handshakes -= 1;
        self.admissions.changed.notify(usize::MAX);
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.admissions.state.lock();
        match self.connection.get() {
            Some(id) => drop(state.connections.remove(id)),
            None => state.handshakes -= 1,
        }
        self.admissions.changed.notify(usize::MAX);
    }
}
