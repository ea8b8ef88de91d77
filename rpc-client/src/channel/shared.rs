//! What a channel's handles, calls and tasks have in common.

use super::backoff::Backoff;
use super::endpoints::Endpoints;
use crate::client::Client;
use coverb_core::{Connection, Result};
use std::sync::Arc;

pub(super) struct Shared {
    pub client: Client,
    pub options: Options,
    pub endpoints: Arc<Endpoints>,
}

pub(super) type Hook = Arc<dyn Fn(&Connection) -> Result<()> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Options {
    pub backoff: Backoff,
    pub max_attempts: u32,
    pub max_waiting_calls: usize,
    pub on_connect: Option<Hook>,
}
