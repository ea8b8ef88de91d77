//! A channel's settings, with their defaults and ranges.

use super::backoff::Backoff;
use super::call::Owner;
use super::endpoints::Endpoints;
use super::handle::Channel;
use super::shared::{Options, Shared};
use crate::client::Client;
use coverb_core::event_loop::Handle;
use coverb_core::{Connection, Result, check_range};
use std::fmt;
use std::sync::{Arc, Once};
use std::time::Duration;

const MAX_ADDRESSES: usize = 1024;

/// Builds a [`Channel`].
#[derive(Clone)]
#[must_use]
pub struct ChannelBuilder {
    client: Client,
    addresses: Vec<String>,
    options: Options,
}

impl Channel {
    /// A builder for a channel that connects to `addresses` with the settings and handlers of
    /// `client`. An address that is given twice gets two connections.
    pub fn builder(
        client: &Client,
        addresses: impl IntoIterator<Item = impl fmt::Display>,
    ) -> ChannelBuilder {
        // One more than the limit is enough to be refused, and an endless iterator must end.
        let addresses = addresses.into_iter().take(MAX_ADDRESSES + 1);
        ChannelBuilder {
            client: client.clone(),
            addresses: addresses.map(|address| address.to_string()).collect(),
            options: Options {
                backoff: Backoff {
                    step: Duration::from_millis(20),
                    longest: Duration::from_secs(2),
                },
                max_attempts: 8,
                max_waiting_calls: 16_384,
                on_connect: None,
            },
        }
    }
}

impl ChannelBuilder {
    /// The pause before connecting to an address again, and before calling an overloaded server
    /// again. It starts at `first` and doubles with each failure up to `longest`, and a random part
    /// of up to half is left out. Default 20 ms and 2 s; 1 ms to 1 hour.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.options.backoff = Backoff { step: first, longest };
        self
    }

    coverb_core::setters! { options:
        /// How often one call may be submitted to a connection, so 1 means no retries. Waiting for
        /// a connection is not an attempt. Default 8; 1 to 1,000.
        max_attempts(attempts: u32) => max_attempts = attempts;
        /// The calls that may wait for a connection at once. Past it, calls fail as overloaded.
        /// Default 16,384; 1 to 16,777,216.
        max_waiting_calls(calls: usize) => max_waiting_calls = calls;
    }

    /// Runs `hook` for each new connection before any call goes there: the place to open regions
    /// again and keep them with [`Connection::set_context`]. If it fails or panics, the connection
    /// is closed, and the channel connects again after a pause.
    ///
    /// The hook runs on a thread of its own, and may wait for operations on the connection.
    pub fn on_connect(
        mut self,
        hook: impl Fn(&Connection) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.options.on_connect = Some(Arc::new(hook));
        self
    }

    /// Checks the settings and the 1 to 1,024 addresses. It does not connect yet.
    pub fn build(self) -> Result<Channel> {
        let ChannelBuilder { client, addresses, options } = self;
        let (Backoff { step, longest }, hour) = (options.backoff, Duration::from_secs(3600));
        check_range("the number of addresses", addresses.len(), 1..=MAX_ADDRESSES)?;
        check_range("the first backoff", step, Duration::from_millis(1)..=hour)?;
        check_range("the longest backoff", longest, step..=hour)?;
        check_range("max_attempts", options.max_attempts, 1..=1000)?;
        check_range("max_waiting_calls", options.max_waiting_calls, 1..=1 << 24)?;
        let addresses = addresses.iter().map(|address| address.parse()).collect::<Result<_>>()?;
        let endpoints = Arc::new(Endpoints::new(addresses, options.max_waiting_calls));
        let timeout = client.0.settings().timeout;
        let shared = Arc::new(Shared { client, options, endpoints });
        let owner = Owner { shared, home: Handle::background()?, started: Once::new() };
        Ok(Channel { owner: Arc::new(owner), timeout })
    }
}

impl fmt::Debug for ChannelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelBuilder").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}
