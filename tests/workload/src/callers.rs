//! The callers. Each plays its script on a thread of its own, in the surroundings that it was drawn with.

use crate::choices::{Caller, Delay, Departure, Ending, Waiting};
use crate::failure::FaultKind;
use crate::ledger::cut;
use crate::operations::{Started, start};
use crate::plan::Batch;
use crate::routes::Target;
use crate::scene::{NAP, NEVER, Scene, Style};
use async_channel::{Receiver, Sender};
use coverb::{Client, Result, Runtime};
use futures_lite::future::Boxed;
use futures_util::future::{join_all, select_all};
use std::sync::Arc;

/// How a caller gets its route.
enum Part {
    /// It opens the route, hands it to the others, and ends it.
    First { client: Client, share: Sender<Target>, others: Receiver<()> },
    /// It says that it has finished by dropping the sender.
    Other { shared: Receiver<Target>, _playing: Sender<()> },
}

pub struct Player {
    scene: Arc<Scene>,
    script: usize,
    part: Part,
}

impl Player {
    /// One for each caller of the group.
    pub fn all(scene: &Arc<Scene>, group: usize, client: &Client) -> Vec<Player> {
        let ((share, shared), (playing, others)) =
            (async_channel::unbounded(), async_channel::unbounded());
        let other = || Part::Other { shared: shared.clone(), _playing: playing.clone() };
        let first = Part::First { client: client.clone(), share, others };
        let parts = std::iter::once(first).chain(std::iter::repeat_with(other));
        let player = |(script, part)| Player { scene: scene.clone(), script, part };
        scene.plan.groups[group].scripts.clone().zip(parts).map(player).collect()
    }

    /// Blocks until the script has been played.
    pub fn run(self) -> Result<()> {
        let (scene, is_first) = (self.scene.clone(), matches!(self.part, Part::First { .. }));
        let script = &scene.plan.scripts[self.script];
        let runtime = Runtime::new().poll_mode(scene.plan.setup.poll_mode);
        let report = match script.caller {
            Caller::Thread => return Style::block(self.play(Style::Blocking)),
            Caller::Tokio => {
                let tokio = tokio::runtime::Builder::new_current_thread().build()?;
                return tokio.block_on(tokio.spawn(self.play(Style::Async))).expect("it ends well");
            }
            Caller::Handler | Caller::AsyncHandler => return self.run_in_handler(script.caller),
            Caller::Coroutine => runtime.run(|| Ok(Style::block(self.play(Style::Blocking)))),
            Caller::Task => runtime.block_on(async { Ok(self.play(Style::Async).await) }),
        };
        if !is_first {
            return report?;
        }
        scene.ledger.groups[script.group].runtime.set(report.as_ref().err().map(cut));
        report.unwrap_or(Ok(()))
    }

    fn run_in_handler(self, caller: Caller) -> Result<()> {
        let (scene, (put, take)) = (self.scene.clone(), async_channel::bounded(1));
        assert!(put.try_send(self).is_ok());
        let play = async move |style| {
            let this: Player = take.try_recv().expect("it is called once");
            let scene = this.scene.clone();
            if let Err(error) = this.play(style).await {
                scene.report(FaultKind::UnexplainedError, format!("a caller failed: {error}"));
            }
        };
        let server = scene.world.server().silence_limit(NEVER).handshake_timeout(NEVER);
        let server = match caller {
            Caller::Handler => server.register_rpc_func(1, move |call| {
                Style::block(play(Style::Blocking));
                call.reply(&[])
            }),
            _ => server.register_async_rpc_func(1, async move |call| {
                play(Style::Async).await;
                call.reply(&[])
            }),
        };
        let server = server.listen(scene.world.address())?;
        let client = scene.world.client().timeout(None).silence_limit(NEVER);
        client.handshake_timeout(NEVER).connect(server.local_addr())?.call(1, &[]).wait().map(drop)
    }

    async fn play(self, style: Style) -> Result<()> {
        let (scene, script) = (&self.scene, &self.scene.plan.scripts[self.script]);
        let group = &scene.plan.groups[script.group];
        let target = match &self.part {
            Part::First { client, share, .. } => {
                let target = scene.open(style, client, group).await?;
                group.scripts.clone().skip(1).for_each(|_| _ = share.try_send(target.clone()));
                scene.ledger.open_routes.add(1);
                target
            }
            Part::Other { shared, .. } => match style.future(shared.recv()).await? {
                Ok(target) => target,
                // The first caller reports why it has none.
                Err(_) => return Ok(()),
            },
        };
        let mut kept = Vec::new();
        for batch in &script.batches {
            kept.extend(self.play_batch(style, &target, batch).await?);
            scene.ledger.batches[self.script].add(1);
        }
        for wait in kept {
            style.future(wait).await?;
        }
        scene.ledger.batches[self.script].add(1);

        let Part::First { others, .. } = &self.part else { return Ok(()) };
        if group.departure != Departure::CloseEarly {
            let _ = style.future(others.recv()).await?;
        }
        match group.departure {
            Departure::Drop => return Ok(()),
            Departure::Exit => {
                std::mem::forget(target);
                return Ok(());
            }
            Departure::CloseLast | Departure::Kill => {
                style.future(scene.last_gate.opened()).await?
            }
            Departure::Close | Departure::CloseEarly => {}
        }
        let closed = style.op(target.close()).await;
        scene.ledger.groups[script.group].close.set(closed.err().map(cut));
        Ok(())
    }

    /// Returns the waits that are kept for later.
    async fn play_batch(
        &self,
        style: Style,
        target: &Target,
        batch: &Batch,
    ) -> Result<Vec<Boxed<()>>> {
        let mut started: Vec<Box<dyn Started>> =
            batch.steps.clone().map(|id| start(&self.scene, target, id)).collect();
        match batch.delay {
            Delay::None => {}
            Delay::Look => started.iter_mut().for_each(|it| it.look()),
            Delay::Sleep => style.op(coverb::sleep(NAP)).await?,
        }
        let each = if batch.waiting == Waiting::InOrder { style } else { Style::Async };
        let mut waits = Vec::new();
        for (id, mut op) in batch.steps.clone().zip(started) {
            match self.scene.plan.steps[id].ending {
                Ending::Waited => waits.push(op.wait(each)),
                Ending::Detached => op.detach(),
                Ending::Dropped => op.discard(),
                Ending::Cancelled => {
                    op.cancel();
                    waits.push(op.wait(each));
                }
                Ending::Aborted => waits.push(op.abort(each)),
            }
        }
        match batch.waiting {
            Waiting::InOrder => {
                for wait in waits {
                    wait.await;
                }
            }
            Waiting::Join => _ = style.future(join_all(waits)).await?,
            Waiting::Select if waits.is_empty() => {}
            Waiting::Select => return Ok(style.future(select_all(waits)).await?.2),
        }
        Ok(Vec::new())
    }
}
