//! Lists of scattered pieces.

use crate::error::{Outcome, invalid};
use pyo3::prelude::*;

/// Native 64-bit integers, as Python has packed them.
struct Column<'a>(&'a str, &'a [[u8; 8]]);

impl Column<'_> {
    /// A column of one number has it in every row.
    fn get(&self, index: usize) -> Outcome<usize> {
        let number = i64::from_ne_bytes(self.1[index.min(self.1.len() - 1)]);
        usize::try_from(number).map_err(|_| {
            invalid(format!(
                "piece {index}: its {} is {number}; it must be from 0 to {}",
                self.0,
                i64::MAX
            ))
        })
    }
}

#[pyclass(frozen, module = "coverb._native")]
pub struct TransferList(pub Vec<(usize, usize, usize)>);

#[pymethods]
impl TransferList {
    #[new]
    fn new(local: &[u8], remote: &[u8], lengths: &[u8]) -> Outcome<TransferList> {
        let local = Column("local offset", local.as_chunks().0);
        let remote = Column("remote offset", remote.as_chunks().0);
        let lengths = Column("length", lengths.as_chunks().0);
        let count = local.1.len();
        if remote.1.len() != count || ![1, count].contains(&lengths.1.len()) {
            let (remote, lengths) = (remote.1.len(), lengths.1.len());
            return Err(invalid(format!(
                "the lists differ in length: {count} local, {remote} remote and {lengths} lengths"
            )));
        }
        let piece = |index| Ok((local.get(index)?, remote.get(index)?, lengths.get(index)?));
        Ok(TransferList((0..count).map(piece).collect::<Outcome<_>>()?))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }
}
