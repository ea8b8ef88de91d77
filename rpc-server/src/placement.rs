//! Which receiver thread a new connection goes to.

use crate::receiver::Receiver;
use coverb_core::meters::ThreadStats;
use coverb_core::{Address, Time};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

/// The application's choice, from the address that was dialled and from how each thread stands.
pub(crate) type Chooser = Box<dyn Fn(&Address, &[ThreadStats]) -> usize + Send + Sync>;

/// Threads whose load differs by less than this are equally busy.
const STEP_PERCENT: u8 = 10;
/// A new connection takes this long to show in its thread's load. Until then it counts as one step.
const SETTLING: Duration = Duration::from_millis(500);

/// The connections that each thread has been given lately.
#[derive(Default)]
pub(crate) struct Placement {
    fresh: Vec<usize>,
    until: Time,
}

impl Placement {
    pub fn choose(
        &mut self,
        receivers: &[Receiver],
        address: &Address,
        chooser: Option<&Chooser>,
    ) -> usize {
        let threads = Vec::from_iter(receivers.iter().map(Receiver::stats));
        match chooser.map(|choose| catch_unwind(AssertUnwindSafe(|| choose(address, &threads)))) {
            Some(Ok(thread)) if thread < threads.len() => return thread,
            Some(Ok(thread)) => {
                tracing::warn!(
                    "choose_thread gave {thread}, but there are {} threads",
                    threads.len()
                )
            }
            // The panic hook has reported it.
            Some(Err(_)) | None => {}
        }
        let standing = |(receiver, thread): (&Receiver, &ThreadStats)| {
            // What a thread without connections has done, such as building its state, is over.
            match Arc::strong_count(&receiver.load) - 1 {
                0 => (0, 0),
                count => (usize::from(thread.busy_percent / STEP_PERCENT), count),
            }
        };
        self.least_busy(&Vec::from_iter(receivers.iter().zip(&threads).map(standing)), Time::now())
    }

    /// Each thread comes with its load in steps and its count of connections.
    fn least_busy(&mut self, threads: &[(usize, usize)], now: Time) -> usize {
        if now >= self.until || threads.iter().all(|it| it.0 == 0) {
            (self.fresh, self.until) = (vec![0; threads.len()], now.after(SETTLING));
        }
        let rank = |&index: &usize| (threads[index].0 + self.fresh[index], threads[index].1);
        (0..threads.len()).min_by_key(rank).expect("a server has a receiver thread")
    }

    /// A connection has gone to `thread`.
    pub fn note_given(&mut self, thread: usize) {
        self.fresh.get_mut(thread).into_iter().for_each(|count| *count += 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn burst(mut threads: [(usize, usize); 2], connections: usize) -> [usize; 2] {
        let mut placement = Placement::default();
        for _ in 0..connections {
            let thread = placement.least_busy(&threads, Time::default());
            placement.note_given(thread);
            threads[thread].1 += 1;
        }
        threads.map(|it| it.1)
    }

    #[test]
    fn load_decides_before_the_count_and_a_burst_is_spread() {
        assert_eq!(burst([(9, 1), (0, 5)], 4), [1, 9]);
        assert_eq!(burst([(0, 6), (0, 0)], 8), [7, 7]);
        assert_eq!(burst([(3, 0), (1, 0)], 100), [49, 51]);
    }
}
