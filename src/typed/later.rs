//! A typed method's reply that is given after the method has returned.

use super::encoder::Encoder;
use super::fault::Coded;
use super::unary::encode_reply;
use coverb_core::{Call, Error, Op, Responder, Result};
use std::fmt;
use std::time::Instant;

/// The duty to answer a typed call with a `T`, later and from any thread. A method that has one as
/// an argument returns nothing. Dropping it fails the call.
pub struct TypedResponder<T> {
    method: &'static str,
    responder: Responder,
    /// It says whether the reply is the method's own error.
    put: fn(&T, &mut Encoder) -> Coded<bool>,
}

pub fn respond_later<T>(
    method: &'static str,
    call: &mut Call<'_>,
    put: fn(&T, &mut Encoder) -> Coded<bool>,
) -> Result<TypedResponder<T>> {
    Ok(TypedResponder { method, responder: call.responder()?, put })
}

impl<T> TypedResponder<T> {
    /// Like [`Responder::reply`]. If `reply` cannot be encoded, the caller gets the same error.
    pub fn reply(mut self, reply: T) -> Result<()> {
        let mut output = Encoder::default();
        match encode_reply(self.method, (self.put)(&reply, &mut output)) {
            Ok(is_error) => {
                is_error.then(|| self.responder.count_error());
                self.responder.reply(output.payload())
            }
            Err(error) => {
                let own = Error::new(error.kind(), error.to_string());
                self.responder.fail(error);
                Err(own)
            }
        }
    }

    /// Like [`Responder::fail`].
    pub fn fail(self, error: impl Into<Error>) {
        self.responder.fail(error);
    }

    /// Like [`Call::set_reply_metadata`].
    pub fn set_reply_metadata(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.responder.set_reply_metadata(key, value)
    }

    /// Like [`Call::deadline`].
    pub fn deadline(&self) -> Option<Instant> {
        self.responder.deadline()
    }

    /// Like [`Call::is_cancelled`].
    pub fn is_cancelled(&self) -> bool {
        self.responder.is_cancelled()
    }

    /// Like [`Responder::cancelled`].
    pub fn cancelled(&self) -> Op<()> {
        self.responder.cancelled()
    }
}

impl<T> fmt::Debug for TypedResponder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TypedResponder({})", self.method)
    }
}
