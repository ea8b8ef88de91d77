//! Finds text, bytes and lists that serde's buffer has taken for each other.
//!
//! serde reads an `untagged` enum, an internally tagged one and a `flatten` field from a buffer of
//! its own. There a `String` accepts any bytes that are UTF-8 and a `Bytes` accepts text or any
//! list of numbers below 256, and the decoder is not asked. So the strings of such a value are
//! compared with those that were sent.

use super::{BREAK, Decoder, Item};
use crate::__private::fault::{Coded, Fault};
use serde::ser::{self, Serialize, Serializer};
use std::collections::{BTreeSet, HashMap};

/// Strings of one length that start with the same so many bytes count as the same.
const COMPARED_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Bytes,
    /// Its elements are not given.
    List,
}

type Visit<'a> = &'a mut dyn FnMut(Kind, &[u8]);

/// Gives each string and list among the items in `sent` to `visit`.
fn each_sent(sent: &[u8], visit: Visit<'_>) {
    let mut input = Decoder::new(sent);
    while !input.rest.is_empty() {
        if input.take([BREAK]) {
            continue;
        }
        match input.item() {
            Ok(Item::Text(text)) => visit(Kind::Text, text.as_bytes()),
            Ok(Item::Bytes(bytes)) => visit(Kind::Bytes, &bytes),
            Ok(Item::Array(_) | Item::Numbers(..)) => visit(Kind::List, &[]),
            Ok(_) => {}
            Err(_) => return,
        }
    }
}

/// A quick test, which is false if `value` has as many bytes in as many byte strings as were `sent`,
/// and either as many lists or no byte string.
pub(super) fn may_be_confused(
    value: &impl Serialize,
    sent: &[u8],
    has_buffered_bytes: bool,
) -> bool {
    let add = |(size, lists): &mut (usize, usize), kind, bytes: &[u8]| match kind {
        Kind::Text => {}
        Kind::Bytes => *size += 1 + bytes.len(),
        Kind::List => *lists += 1,
    };
    let (mut in_value, mut in_sent) = ((0, 0), (0, 0));
    let listed = value.serialize(&mut Strings(&mut |kind, bytes| add(&mut in_value, kind, bytes)));
    if !has_buffered_bytes && in_value.0 == 0 {
        return false;
    }
    each_sent(sent, &mut |kind, bytes| add(&mut in_sent, kind, bytes));
    listed.is_ok() && in_value != in_sent
}

/// How often one string occurs as text and as bytes.
#[derive(Clone, Copy, Default)]
struct Counts {
    text: usize,
    bytes: usize,
}

/// How often each string was sent and how often the decoded value has it, and the same for all lists.
#[derive(Default)]
pub(super) struct Tally {
    strings: HashMap<(usize, [u8; COMPARED_BYTES]), [Counts; 2]>,
    lists: [usize; 2],
}

impl Tally {
    /// `None` if `value` cannot be serialized.
    pub fn of(value: &impl Serialize, sent: &[u8]) -> Option<Tally> {
        let mut tally = Tally::default();
        each_sent(sent, &mut |kind, bytes| tally.add(0, kind, bytes));
        value.serialize(&mut Strings(&mut |kind, bytes| tally.add(1, kind, bytes))).ok()?;
        Some(tally)
    }

    fn add(&mut self, side: usize, kind: Kind, bytes: &[u8]) {
        let start = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
        let string = (bytes.len(), start);
        match kind {
            Kind::Text => self.strings.entry(string).or_default()[side].text += 1,
            Kind::Bytes => self.strings.entry(string).or_default()[side].bytes += 1,
            Kind::List => self.lists[side] += 1,
        }
    }

    /// The lengths of the value's byte strings that were not sent as strings. An empty one may be
    /// the default of a field that was not sent, so it counts only if a list is missing.
    pub fn lengths_of_new_bytes(&self) -> BTreeSet<usize> {
        let lacks_a_list = self.lists[1] < self.lists[0];
        let new = self.strings.iter().filter(|(_, [sent, kept])| {
            kept.bytes > 0 && kept.text + kept.bytes > sent.text + sent.bytes
        });
        new.map(|(&(len, _), _)| len).filter(|&len| len > 0 || lacks_a_list).collect()
    }

    pub fn byte_strings_kept(&self) -> usize {
        self.strings.values().map(|[_, kept]| kept.bytes).sum()
    }

    /// This may also be true of bytes in a field that the receiver lacks.
    pub fn has_bytes_as_text(&self) -> bool {
        self.strings.values().any(|[sent, kept]| kept.bytes < sent.bytes && kept.text > 0)
    }

    /// Fails if bytes that the `earlier` value had as a string of either kind are now something else.
    pub fn check_keeps_bytes_of(&self, earlier: &Tally) -> Coded {
        let is_lost = |(string, [sent, before]): (_, &[Counts; 2])| {
            let [_, now] = self.strings.get(string).copied().unwrap_or_default();
            sent.bytes > 0 && now.text + now.bytes < before.text + before.bytes
        };
        if earlier.strings.iter().any(is_lost) {
            return Err(confused("bytes would be read as text or as a list"));
        }
        Ok(())
    }

    /// Empty bytes are left out, since they may be the default of a field that was not sent.
    pub fn check_no_text_as_bytes(&self) -> Coded {
        let is_confused = |(&(len, _), [sent, kept]): (&(usize, _), &[Counts; 2])| {
            len > 0 && kept.text < sent.text && kept.bytes > sent.bytes
        };
        if self.strings.iter().any(is_confused) {
            return Err(confused("text would be read as bytes"));
        }
        Ok(())
    }
}

pub(super) fn confused(cause: &str) -> Fault {
    let remedy = "give it the same type at both ends, and in an `untagged` enum put bytes after \
        text or after lists; an enum with all three needs a tag";
    Fault::new(cause, remedy)
}

/// A serializer that only visits lists and strings, the names of fields and variants included.
struct Strings<'a>(Visit<'a>);

impl Strings<'_> {
    fn name(&mut self, name: &str) -> &mut Self {
        (self.0)(Kind::Text, name.as_bytes());
        self
    }

    fn list(&mut self) -> &mut Self {
        (self.0)(Kind::List, &[]);
        self
    }
}

macro_rules! methods {
    ($($method:ident($($argument:tt: $type:ty),*) -> $output:ty = |$this:ident| $body:expr;)*) => {$(
        fn $method(self, $($argument: $type),*) -> Coded<$output> {
            let $this = self;
            Ok($body)
        }
    )*};
}

macro_rules! ignored {
    ($($method:ident($($type:ty)?))*) => {
        methods! { $($method($(_: $type)?) -> () = |_this| ();)* }
    };
}

impl Serializer for &mut Strings<'_> {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    ignored! {
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64) serialize_bool(bool) serialize_char(char)
        serialize_none() serialize_unit() serialize_unit_struct(&str)
    }

    methods! {
        serialize_str(text: &str) -> () = |this| (this.0)(Kind::Text, text.as_bytes());
        serialize_bytes(bytes: &[u8]) -> () = |this| (this.0)(Kind::Bytes, bytes);
        serialize_unit_variant(_: &str, _: u32, name: &str) -> () = |this| _ = this.name(name);
        serialize_seq(_: Option<usize>) -> Self = |this| this.list();
        serialize_tuple(_: usize) -> Self = |this| this.list();
        serialize_tuple_struct(_: &str, _: usize) -> Self = |this| this.list();
        serialize_tuple_variant(_: &str, _: u32, name: &str, _: usize) -> Self = |this| this.name(name).list();
        serialize_map(_: Option<usize>) -> Self = |this| this;
        serialize_struct(_: &str, _: usize) -> Self = |this| this;
        serialize_struct_variant(_: &str, _: u32, name: &str, _: usize) -> Self = |this| this.name(name);
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Coded {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Coded {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        name: &str,
        value: &T,
    ) -> Coded {
        value.serialize(self.name(name))
    }
}

macro_rules! compounds {
    ($($kind:ident: $($method:ident($($name:ident)?))*;)*) => {$(
        impl ser::$kind for &mut Strings<'_> {
            type Ok = ();
            type Error = Fault;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &str,)? value: &T) -> Coded {
                $(self.name($name);)?
                value.serialize(&mut **self)
            })*

            fn end(self) -> Coded {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key() serialize_value();
    SerializeStruct: serialize_field(name);
    SerializeStructVariant: serialize_field(name);
}
