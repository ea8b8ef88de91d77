//! How many further attempts a channel may add to the load of servers that are struggling.

#[derive(Clone, Copy)]
pub(super) struct RetryBudget {
    /// What each call earns.
    pub share: f64,
    /// The most that is saved up.
    pub burst: u32,
    spent: f64,
}

impl RetryBudget {
    pub fn new(share: f64, burst: u32) -> RetryBudget {
        RetryBudget { share, burst, spent: 0.0 }
    }

    pub fn earn(&mut self) {
        self.spent = (self.spent - self.share).max(0.0);
    }

    /// Pays for one attempt, if it can.
    pub fn spend(&mut self) -> bool {
        let can_pay = self.spent + 1.0 <= self.burst.into();
        self.spent += f64::from(u8::from(can_pay));
        can_pay
    }
}
