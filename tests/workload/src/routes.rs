//! A group's client, and the connection, channel or rails that it opens.

use crate::choices::{Answer, Interceptor, Route};
use crate::plan::Group;
use crate::scene::{NAP, REGION, Scene, Style, configured};
use crate::servers::ALWAYS_UNAVAILABLE;
use coverb::{
    CallOutcome, Channel, Client, Connection, Intercepted, Op, Pool, Rails, RemoteRegion, Result,
};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone)]
pub enum Target {
    Connection(Connection, RemoteRegion),
    Channel(Channel),
    Rails(Rails),
}

impl Target {
    pub fn close(&self) -> Op<()> {
        match self {
            Target::Connection(conn, _) => conn.close(),
            Target::Channel(channel) => channel.close(),
            Target::Rails(rails) => rails.close(),
        }
    }
}

impl Scene {
    pub fn client(self: &Arc<Self>, group: &Group, pool: &Pool) -> Result<Client> {
        let mut client = configured!(self.world.client(), self, pool);
        if group.has_own_thread {
            client = client.background_threads(1);
        }
        if group.interceptor != Interceptor::None {
            let (this, kind) = (self.clone(), group.interceptor);
            client = client.intercept(move |call| this.clone().intercept_at_client(kind, call));
        }
        client.build()
    }

    async fn intercept_at_client(
        self: Arc<Self>,
        kind: Interceptor,
        call: Intercepted,
    ) -> Result<CallOutcome> {
        if kind == Interceptor::Waits {
            coverb::sleep(NAP).await?;
        }
        let answer = self.step_in(call.metadata()).map(|it| it.answer);
        let conn = call.conn().with_metadata(coverb::Metadata::new());
        let outcome = call.proceed().await;
        if answer == Some(Answer::InterceptorError) {
            conn.call(ALWAYS_UNAVAILABLE, &[]).await?;
        }
        Ok(outcome)
    }

    pub async fn open(&self, style: Style, client: &Client, group: &Group) -> Result<Target> {
        let entrances = self.ledger.entrances.each_ref().map(|it| it.get().expect("it listens"));
        let entrance = &entrances[group.server];
        // The pauses between all attempts of one call must not add up to a hang.
        let channel = Channel::builder(client, &entrances)
            .backoff(Duration::from_millis(1), Duration::from_secs(2));
        Ok(match group.route {
            Route::Connection => {
                let conn = style.op(client.connect(entrance)).await?;
                let region = style.op(conn.open_region(REGION)).await?;
                Target::Connection(conn, region)
            }
            Route::Channel | Route::KeyedChannel => Target::Channel(channel.build()?),
            Route::HedgedChannel => Target::Channel(channel.hedge_after(NAP).build()?),
            Route::EjectingChannel => {
                Target::Channel(channel.eject_after(1, Duration::from_millis(1)).build()?)
            }
            Route::Rails => {
                // A cut wire takes only one of the two.
                let direct = self.ledger.addresses[group.server].get().expect("it listens");
                let is_gone = self.plan.is_gone(group);
                Target::Rails(Rails::new(
                    client,
                    [entrance, if is_gone { entrance } else { &direct }],
                )?)
            }
        })
    }
}
