//! Both ends of a typed call with one reply.

use super::codec::{Coded, Fault, take_all};
use super::encoder::Encoder;
use super::target::{CallTarget, Runs};
use coverb_core::typed::{after_reply, returning};
use coverb_core::{Access, Call, Connection, Lent, Message, Op, RemoteRegion, Result, Source};

/// Calls `id` with the request that `put` encodes.
#[inline]
pub fn call<T: 'static>(
    target: &impl CallTarget,
    (id, runs): (u32, Runs),
    method: &str,
    put: impl FnOnce(&mut Encoder) -> Coded,
    decode: fn(Result<Message>) -> Result<T>,
) -> Op<T> {
    let mut request = Encoder::default();
    match put(&mut request) {
        Ok(()) => target.start(id, request.payload(), runs).decoded(decode),
        Err(fault) => Op::ready(Err(fault.of(method, "encode the request"))),
    }
}

/// Like [`call`], with buffers that come back beside the reply or in the error.
pub fn call_lending<T: 'static, S: Source, const N: usize>(
    conn: &Connection,
    id: u32,
    method: &'static str,
    put: impl FnOnce(&mut Encoder) -> Coded,
    buffers: [(S, Access); N],
    take: fn(&mut &[u8]) -> Coded<T>,
) -> Op<(T, [S; N])> {
    let mut request = Encoder::default();
    if let Err(fault) = put(&mut request) {
        let buffers = buffers.map(|(buffer, _)| buffer).into();
        return Op::ready(Err(returning(fault.of(method, "encode the request"), buffers)));
    }
    conn.call_lending(id, request.payload(), buffers).then(|call| async move {
        let Lent { reply, buffers, .. } = call.await.map_err(|error| error.context(method))?;
        match decode_reply(method, &reply, take) {
            Ok(value) => Ok((value, buffers.try_into().ok().expect("every buffer comes back"))),
            Err(error) => Err(returning(error, buffers)),
        }
    })
}

/// The result of a call to `method`, whose name any error gets.
#[inline]
pub fn finish_call<T>(
    method: &str,
    reply: Result<Message>,
    take: impl FnOnce(&mut &[u8]) -> Coded<T>,
) -> Result<T> {
    decode_reply(method, &reply.map_err(|error| error.context(method))?, take)
}

/// Decodes a whole reply.
#[inline]
pub(super) fn decode_reply<'de, T>(
    method: &str,
    reply: &'de [u8],
    take: impl FnOnce(&mut &'de [u8]) -> Coded<T>,
) -> Result<T> {
    take_all(reply, take).map_err(|it| after_reply(it.of(method, "decode the reply")))
}

/// Decodes a whole request.
#[inline]
pub fn decode_request<'de, T>(
    method: &str,
    request: &'de [u8],
    take: impl FnOnce(&mut &'de [u8]) -> Coded<T>,
) -> Result<T> {
    take_all(request, take).map_err(|fault| fault.of(method, "decode the request"))
}

/// The buffers of a call to a method that takes `N`.
pub fn lent<const N: usize>(method: &str, call: &Call<'_>) -> Result<[RemoteRegion; N]> {
    call.lent().try_into().map_err(|_| {
        let count = call.lent().len();
        Fault::new(format_args!("{count} buffers are lent, not {N}"))
            .of(method, "decode the request")
    })
}

/// Answers with the reply that `put` encodes.
#[inline]
pub fn reply(
    method: &str,
    call: &mut Call<'_>,
    put: impl FnOnce(&mut Encoder) -> Coded,
) -> Result<()> {
    let mut reply = Encoder::default();
    put(&mut reply).map_err(|fault| fault.of(method, "encode the reply"))?;
    call.reply(reply.payload())
}
