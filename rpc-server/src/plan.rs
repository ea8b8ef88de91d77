//! What a server is started from.

use crate::placement::Chooser;
use coverb_core::dispatch::Service;
use coverb_core::settings::Settings;
use coverb_core::{Budget, Result};
use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub(crate) type StateMaker = Box<dyn Fn(usize) -> Result<Rc<dyn Any>> + Send + Sync>;

/// The settings that only a server has.
pub(crate) struct Options {
    pub threads: Option<usize>,
    pub cores: Option<Vec<usize>>,
    pub max_connections: usize,
    pub max_handshakes: usize,
    pub drain_timeout: Duration,
    pub state_makers: Vec<StateMaker>,
    pub chooser: Option<Chooser>,
    pub serve_stats: bool,
}

/// What the threads of a running server share, and nothing changes.
pub(crate) struct Plan {
    pub options: Options,
    pub settings: Arc<Settings>,
    pub service: Arc<Service>,
    pub budget: Budget,
    pub threads: usize,
}
