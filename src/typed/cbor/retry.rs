//! Reads one argument or reply, and reads it again where the first attempt shows a need:
//!
//! - on a larger stack, if it has no more than [`SURE_LEVELS`] and the stack at hand ran out;
//! - with types such as `IpAddr` in their compact form, which other writers of CBOR choose;
//! - with byte strings as lists, if serde's buffer took one for text (see [`super::strings`]);
//! - with some lists hidden, to learn whether an `untagged` enum took one for bytes.
//!
//! Each of these is tried at most once for a value, and no other value pays for them.

use super::strings::{Tally, confused, may_be_confused};
use super::{Decoder, Item};
use crate::__private::depth::{Depth, SURE_LEVELS};
use crate::__private::fault::Coded;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::collections::BTreeSet;

/// How a value is being read, and what has been seen in it.
#[derive(Default)]
pub(super) struct Attempt {
    /// A type that has a readable and a compact form is told to read the compact one.
    pub is_compact: bool,
    /// serde's buffer gets each byte string that could be text as a list of `u8`.
    pub lists_bytes: bool,
    /// serde's buffer gets `true` in place of each list that has one of these lengths, or may have.
    pub hidden_lengths: Option<BTreeSet<usize>>,
    /// Some type has asked which form to read.
    pub form_matters: Cell<bool>,
    pub has_buffered_text: bool,
    pub has_buffered_bytes: bool,
    pub has_buffered_list: bool,
}

impl Attempt {
    #[inline]
    fn needs_comparing(&self) -> bool {
        self.has_buffered_text | self.has_buffered_bytes | self.has_buffered_list
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn read<'de, T: Deserialize<'de> + Serialize>(input: &mut Decoder<'de>) -> Coded<T> {
    let start = input.rest;
    input.depth.expect::<T>();
    let mut outcome = T::deserialize(&mut *input);
    if outcome.is_err() || input.attempt.needs_comparing() {
        outcome = review(outcome, start, input);
    }
    outcome
}

/// The outcome for the value at `start`, given that of the `first` attempt.
#[cold]
#[inline(never)]
fn review<'de, T: Deserialize<'de> + Serialize>(
    first: Coded<T>,
    start: &'de [u8],
    input: &mut Decoder<'de>,
) -> Coded<T> {
    let seen = std::mem::take(&mut input.attempt);
    let same = Attempt { is_compact: seen.is_compact, ..Attempt::default() };
    let outcome = match first {
        Ok(value)
            if seen.needs_comparing()
                && may_be_confused(&value, read_since(start, input), seen.has_buffered_bytes) =>
        {
            keep_strings_apart(value, start, input, same)
        }
        Err(fault) if input.depth.has_run_out() => {
            let mut depth = std::mem::replace(&mut input.depth, Depth::new());
            let again = |spare| {
                input.depth = spare;
                review(read_again(start, input, same), start, input)
            };
            let outcome = depth.on_spare_stack(levels(start), again);
            input.depth = depth;
            outcome.unwrap_or(Err(fault))
        }
        Err(fault) if seen.form_matters.get() && !seen.is_compact => {
            let compact = Attempt { is_compact: true, ..same };
            review(read_again(start, input, compact), start, input).map_err(|_| fault)
        }
        settled => settled,
    };
    input.attempt = Attempt::default();
    outcome
}

#[inline(never)]
fn read_again<'de, T: Deserialize<'de>>(
    start: &'de [u8],
    input: &mut Decoder<'de>,
    attempt: Attempt,
) -> Coded<T> {
    input.attempt = attempt;
    input.rewind(start);
    input.depth.expect::<T>();
    T::deserialize(input)
}

fn read_since<'de>(start: &'de [u8], input: &Decoder<'de>) -> &'de [u8] {
    &start[..start.len() - input.rest.len()]
}

/// `value`, or what it should have been if serde's buffer took a byte string for text.
fn keep_strings_apart<'de, T: Deserialize<'de> + Serialize>(
    mut value: T,
    start: &'de [u8],
    input: &mut Decoder<'de>,
    same: Attempt,
) -> Coded<T> {
    let sent = read_since(start, input);
    let Some(mut tally) = Tally::of(&value, sent) else { return Ok(value) };
    let (is_compact, lists_bytes) = (same.is_compact, tally.has_bytes_as_text());
    let attempt = || Attempt { is_compact, lists_bytes, ..Attempt::default() };
    if lists_bytes {
        drop(value);
        value = read_again(start, input, attempt())?;
        let Some(second) = Tally::of(&value, sent) else { return Ok(value) };
        second.check_keeps_bytes_of(&tally)?;
        tally = second;
    }
    tally.check_no_text_as_bytes()?;
    let lengths = tally.lengths_of_new_bytes();
    if lengths.is_empty() {
        return Ok(value);
    }
    // A field may change from a list to bytes, but a variant may not. Without the lists, such a
    // field says what it expects, while an `untagged` enum takes another variant or finds none.
    drop(value);
    let hiding = Attempt { hidden_lengths: Some(lengths), ..attempt() };
    let is_harmless = match read_again::<T>(start, input, hiding) {
        Ok(other) => Tally::of(&other, sent)
            .is_some_and(|it| it.byte_strings_kept() == tally.byte_strings_kept()),
        Err(fault) => fault.to_string().contains("byte array"),
    };
    if !is_harmless {
        return Err(confused("a list would be read as bytes"));
    }
    read_again(start, input, attempt())
}

/// How deeply the value at the start of `bytes` nests, unless that is over [`SURE_LEVELS`] or the
/// value is malformed.
fn levels(bytes: &[u8]) -> Option<usize> {
    let mut input = Decoder::new(bytes);
    // For the value and each open level of it: how many items it has, and how many were read.
    let (mut open, mut most) = (vec![(Some(1), 0)], 0);
    while let Some((len, count)) = open.last_mut() {
        if input.take_end(*len, *count) {
            open.pop();
            continue;
        }
        *count += 1;
        let len = match input.item().ok()? {
            Item::Array(len) => len,
            Item::Map(len) => len.map(|entries| 2 * entries),
            Item::Some | Item::Tag(_) => Some(1),
            _ => continue,
        };
        most = Some(most.max(open.len())).filter(|most| *most <= SURE_LEVELS)?;
        open.push((len, 0));
    }
    Some(most)
}
