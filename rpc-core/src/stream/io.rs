//! The I/O traits of the standard library, `futures-io` and tokio.
//!
//! In all three, flushing ends when the peer's end has every byte, and closing is a half-close.

use super::{End, Stream};
use crate::connection::Op;
use crate::error::Result;
use crate::event_loop::scope;
use crate::session::StreamState;
use crate::time::Time;
use std::io::{self, IoSlice, IoSliceMut};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

fn flushed(state: &mut StreamState) -> Option<Result<()>> {
    state.written_when(state.is_flushed())
}

impl End {
    /// Like [`End::until`], with the wait kept in `change`. Nothing but the stream itself ends it.
    fn poll<T>(
        &self,
        change: &mut Option<Op<()>>,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(&mut StreamState) -> Option<Result<T>>,
    ) -> Poll<io::Result<T>> {
        loop {
            // The caller may want something else than it did when the last wait began. That wait ends
            // at the next change all the same, and a new one would start to spin anew.
            let outcome = match change {
                Some(_) => self.with(&mut attempt),
                None => self
                    .attempt((Time::NEVER, None), &mut attempt)
                    .map_err(|next| *change = Some(next))
                    .ok(),
            };
            if let Some(result) = outcome {
                *change = None;
                return Poll::Ready(Ok(result?));
            }
            let wait = change.as_mut().expect("there is a result or a wait");
            let outcome = ready!(scope::set_aside(|| Pin::new(wait).poll(context)));
            *change = None;
            outcome?;
        }
    }
}

impl Stream {
    fn block<T>(
        &self,
        mut attempt: impl FnMut(&mut StreamState) -> Option<Result<T>>,
    ) -> io::Result<T> {
        let deadline = self.conn.deadline();
        loop {
            match self.end.attempt((deadline, None), &mut attempt) {
                Ok(result) => return Ok(result?),
                Err(change) => change.wait()?,
            }
        }
    }

    fn poll_reading<T>(
        &mut self,
        context: &mut Context<'_>,
        attempt: impl FnMut(&mut StreamState) -> Option<Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.end.poll(self.reading.get_mut(), context, attempt)
    }

    fn poll_writing<T>(
        &mut self,
        context: &mut Context<'_>,
        attempt: impl FnMut(&mut StreamState) -> Option<Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.end.poll(self.writing.get_mut(), context, attempt)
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
