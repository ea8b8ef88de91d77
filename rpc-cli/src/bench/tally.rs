//! The clock, and what a run has counted by it.

use hdrhistogram::Histogram;

/// Nanoseconds since it was made, from the CPU's counter where that can be trusted.
#[derive(Clone)]
pub struct Clock {
    counter: quanta::Clock,
    origin: u64,
}

impl Clock {
    pub fn new() -> Clock {
        let counter = quanta::Clock::new();
        Clock { origin: counter.raw(), counter }
    }

    #[inline]
    pub fn now_ns(&self) -> u64 {
        self.counter.delta_as_nanos(self.origin, self.counter.raw())
    }
}

pub struct Tally {
    /// Operations that ended well.
    pub done: u64,
    /// Operations that failed or gave a wrong result.
    pub errors: u64,
    pub first_error: Option<anyhow::Error>,
    /// Of a sample of the operations that ended well.
    pub latencies_ns: Histogram<u64>,
    pub elapsed_ns: u64,
}

impl Tally {
    pub fn new() -> Tally {
        // Sized up front, so that recording never allocates.
        let latencies_ns =
            Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid");
        Tally { done: 0, errors: 0, first_error: None, latencies_ns, elapsed_ns: 0 }
    }

    #[inline]
    pub fn time(&mut self, from_ns: u64, to_ns: u64) {
        self.latencies_ns.saturating_record(to_ns.saturating_sub(from_ns));
    }

    #[cold]
    pub fn fail(&mut self, error: impl Into<anyhow::Error>) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| error.into());
    }

    /// Takes in the tally of a thread that started at the same moment.
    pub fn merge(mut self, other: Tally) -> Tally {
        self.done += other.done;
        self.errors += other.errors;
        self.first_error = self.first_error.or(other.first_error);
        self.latencies_ns += other.latencies_ns;
        self.elapsed_ns = self.elapsed_ns.max(other.elapsed_ns);
        self
    }
}
