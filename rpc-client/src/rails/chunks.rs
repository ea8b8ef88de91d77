//! Cutting a list into the parts that rails take one at a time.

use coverb_core::TransferList;

/// A rail takes about this many, so that the last one on a slow rail holds little up.
const PER_RAIL: u64 = 64;
const LEAST_BYTES: u64 = 128 << 10;
const MOST_BYTES: u64 = 4 << 20;

pub(super) fn chunks(
    list: &TransferList,
    rails: usize,
) -> impl Iterator<Item = TransferList> + Send + use<> {
    let bytes =
        (list.bytes() / (PER_RAIL * rails as u64)).clamp(LEAST_BYTES, MOST_BYTES) as usize & !4095;
    let cut = move |(local, remote, len): (usize, usize, usize)| {
        (0..len).step_by(bytes).map(move |at| (local + at, remote + at, bytes.min(len - at)))
    };
    let mut pieces = list.iter().flat_map(cut).peekable();
    std::iter::from_fn(move || {
        let mut taken = 0;
        pieces.peek()?;
        let some =
            std::iter::from_fn(|| pieces.next_if(|_| taken < bytes).inspect(|it| taken += it.2));
        Some(
            TransferList::new(some.take(TransferList::MAX_PIECES))
                .expect("the count is within the limit"),
        )
    })
}
