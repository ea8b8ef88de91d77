//! Two paged caches, and a list that scatters the first over the second.

use super::noise;
use coverb::{Memory, TransferList};

pub const PAGE: usize = 8 << 10;
const SENTINEL: u8 = 0xee;

pub struct Pages {
    pub source: Memory,
    pub target: Memory,
    pub list: TransferList,
}

impl Pages {
    pub fn new(count: usize) -> Pages {
        let [source, target] = [(); 2].map(|()| Memory::alloc(count * PAGE).unwrap());
        source.copy_in(0, &noise(1, count * PAGE)).unwrap();
        Pages { source, target, list: Pages::scattered(0..count) }
    }

    /// A shuffle of these pages among themselves, which is its own inverse.
    pub fn scattered(pages: std::ops::Range<usize>) -> TransferList {
        let mut order = Vec::from_iter(pages);
        fastrand::Rng::with_seed(2).shuffle(&mut order);
        TransferList::pages(order.iter().copied(), order.iter().rev().copied(), PAGE).unwrap()
    }

    pub fn has_landed(&self, list: &TransferList) -> bool {
        let (source, target) = (self.source.to_vec(), self.target.to_vec());
        list.iter().all(|(from, to, len)| source[from..from + len] == target[to..to + len])
    }

    /// Gives the target's first `len` bytes to a new owner.
    pub fn reuse(&self, len: usize) {
        self.target.copy_in(0, &vec![SENTINEL; len]).unwrap();
    }

    #[track_caller]
    pub fn assert_reused(&self, len: usize) {
        let late = self.target.to_vec()[..len].iter().position(|&it| it != SENTINEL);
        assert_eq!(late, None, "a byte landed after the abort");
    }
}
