//! The I/O traits of the standard library, `futures-io` and tokio.
//!
//! In all three, flushing ends when the peer's end has every byte, and closing is a half-close.

use super::Stream;
use super::state::State;
use crate::connection::within;
use crate::error::Result;
use crate::reactor::wait;
use std::io::{self, IoSlice, IoSliceMut};
use std::pin::Pin;
use std::task::{Context, Poll};

fn flushed(state: &mut State) -> Option<Result<()>> {
    state.written_when(state.outbound.taken == state.outbound.written)
}

impl Stream {
    fn block<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<Result<T>>) -> io::Result<T> {
        match self.end().with(&mut attempt) {
            Some(result) => Ok(result?),
            None => Ok(wait(within(self.conn.deadline(), self.end().until(attempt)))???),
        }
    }

    fn poll_reading<T>(
        &mut self,
        context: &mut Context<'_>,
        attempt: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.owner.0.poll(&mut self.reading, context, attempt).map_err(Into::into)
    }

    fn poll_writing<T>(
        &mut self,
        context: &mut Context<'_>,
        attempt: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.owner.0.poll(&mut self.writing, context, attempt).map_err(Into::into)
    }

    fn poll_finish(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_writing(context, |state| {
            state.finish();
            state.finished()
        })
    }
}

impl io::Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.block(|state| state.read(buffers))
    }
}

impl io::Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.block(|state| state.write(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.block(flushed)
    }
}

impl futures_io::AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_read_vectored(context, &mut [IoSliceMut::new(buffer)])
    }

    fn poll_read_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_reading(context, |state| state.read(buffers))
    }
}

/// The methods that the two `AsyncWrite` traits share.
macro_rules! async_write {
    ($close:ident) => {
        fn poll_write(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(context, &[IoSlice::new(bytes)])
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            context: &mut Context<'_>,
            slices: &[IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            self.poll_writing(context, |state| state.write(slices))
        }

        fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_writing(context, flushed)
        }

        fn $close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_finish(context)
        }
    };
}

impl futures_io::AsyncWrite for Stream {
    async_write!(poll_close);
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_reading(context, |state| {
            // Only as much is zeroed as there is to read, or one byte to tell waiting from the end.
            let len = state.inbound.readable().max(1).min(buffer.remaining());
            let count = state.read(&mut [IoSliceMut::new(buffer.initialize_unfilled_to(len))])?;
            Some(count.map(|count| buffer.advance(count)))
        })
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncWrite for Stream {
    async_write!(poll_shutdown);

    fn is_write_vectored(&self) -> bool {
        true
    }
}
