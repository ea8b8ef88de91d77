//! Memory that the application and its peers share.
#![allow(unsafe_code)]

use super::{Block, Span};
use crate::error::{Error, Result};
use std::fmt;
use std::fs::File;
use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::ptr::NonNull;

/// The methods of a type whose bytes are a span that peers may share. The type supplies `span`
/// and `writable_span`.
macro_rules! copy_methods {
    () => {
        /// The length in bytes.
        pub fn len(&self) -> usize {
            self.span().len()
        }

        /// Whether there are no bytes.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Copies `bytes` to `offset`.
        pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()> {
            self.writable_span()?.write(offset, bytes.into())
        }

        /// Fills `bytes` from `offset`.
        pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
            self.span().read(offset, bytes.len()).map(|raw| raw.copy_to(bytes))
        }

        /// Copies the bytes in `from` to offset `to`, like a slice's method. They may overlap.
        pub fn copy_within(
            &self,
            from: impl std::ops::RangeBounds<usize>,
            to: usize,
        ) -> Result<()> {
            self.writable_span()?.write(to, self.span().slice(from)?.raw())
        }

        /// A copy of all the bytes.
        pub fn to_vec(&self) -> Vec<u8> {
            self.span().raw().to_vec()
        }

        /// Adds to the 8-byte word at `offset` and returns its old value. This is atomic against
        /// peers only if they were given [`Access::HOST_ATOMIC`](crate::Access::HOST_ATOMIC).
        pub fn fetch_add(&self, offset: usize, addend: u64) -> Result<u64> {
            self.writable_span()?.atomic(offset, $crate::wire::Atomic::FetchAdd(addend))
        }

        /// Sets the word at `offset` to `new` if it is `expected`, and returns its old value.
        /// It is atomic as far as [`Self::fetch_add`] is.
        pub fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> Result<u64> {
            let update = $crate::wire::Atomic::CompareSwap { expected, new };
            self.writable_span()?.atomic(offset, update)
        }
    };
}

pub(crate) use copy_methods;

/// Bytes that any number of connections can use at once: as a source, as a destination, or
/// exposed to a peer. They are registered once per device, on first use.
///
/// Clones and slices refer to the same bytes. A peer may write those at any time, so they are
/// reached by copy, and a copy that races with a write may see part of it.
#[derive(Clone)]
pub struct Memory(pub(crate) Span);

impl Memory {
    /// Allocates `len` zeroed bytes, page-aligned. On shm, a peer reaches them by plain loads and
    /// stores. Each allocation holds one file descriptor, so slice a few large ones.
    pub fn alloc(len: usize) -> Result<Memory> {
        Block::passable(len).map(Span::whole).map(Memory)
    }

    /// Maps a whole file for reading. Shortening the file while it is mapped can end the process
    /// with `SIGBUS`.
    pub fn map_file(file: &File) -> Result<Memory> {
        Memory::map(file, false)
    }

    /// Like [`Memory::map_file`], and writes go to the file. For RDMA, Linux allows this only on
    /// file systems without write-back, such as tmpfs and hugetlbfs.
    pub fn map_file_mut(file: &File) -> Result<Memory> {
        Memory::map(file, true)
    }

    fn map(file: &File, writable: bool) -> Result<Memory> {
        let size = file.metadata().map_err(|cause| Error::os("cannot map the file", cause))?.len();
        Block::file(file.as_fd(), size as usize, writable).map(Span::whole).map(Memory)
    }

    /// Takes over a range that `owner` keeps alive. `owner` is dropped once no clone is left and no
    /// device can touch the range. That may be under a connection's lock, so its destructor must not
    /// use a connection or anything that belongs to one.
    ///
    /// # Safety
    /// Until then, `len` bytes at `start` must stay initialised, readable and writable, and no Rust
    /// reference to them may exist while an operation or a peer can use them.
    pub unsafe fn from_raw_parts(
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + 'static,
    ) -> Memory {
        // SAFETY: the caller owes the same.
        Memory(Span::whole(unsafe { Block::foreign(start, len, Box::new(owner)) }))
    }

    /// A part of the same bytes.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Memory> {
        self.0.slice(range).map(Memory)
    }

    fn span(&self) -> &Span {
        &self.0
    }

    fn writable_span(&self) -> Result<&Span> {
        Ok(&self.0)
    }

    copy_methods!();
}

impl From<Box<[u8]>> for Memory {
    fn from(bytes: Box<[u8]>) -> Memory {
        Memory(Span::whole(Block::boxed(bytes)))
    }
}

impl From<Vec<u8>> for Memory {
    fn from(bytes: Vec<u8>) -> Memory {
        bytes.into_boxed_slice().into()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len())
    }
}
