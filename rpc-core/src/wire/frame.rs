//! The frame header: `kind u8, flags u8, slot u16, payload length u32, a u32, b u32, c u64`.

use super::{Key, Malformed, Reader, Serial, VERSION, join};
use crate::time::Timeout;
use std::fmt;

pub(crate) const HEADER_BYTES: usize = 24;
pub(crate) type Head = [u8; HEADER_BYTES];

const MAGIC: u64 = u64::from_le_bytes(*b"coverb\r\n");

const ONE_WAY: u8 = 1;
const SYSTEM: u8 = 2;
const LENDS: u8 = 4;
const ANNOUNCED: u8 = 8;
const OF_REPLY: u8 = 16;
// Those of a stream's report.
const FINISHED: u8 = 1;
const SAW_END: u8 = 2;
const STOPPED: u8 = 4;

/// A call's number on its connection, chosen by the caller and free again with the last reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot(pub u16);

impl Slot {
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// One of the two messages of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Request(Slot),
    Reply(Slot),
}

/// What a request asks for. coverb's own calls have a separate space of ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rpc {
    /// A function that the application registered.
    App(u32),
    /// One of coverb's own.
    System(u32),
}

impl fmt::Display for Rpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Rpc::App(id) => write!(f, "RPC {id}"),
            Rpc::System(id) => write!(f, "built-in RPC {id}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RequestKind {
    pub rpc: Rpc,
    /// The caller wants no reply, only its slot back.
    pub one_way: bool,
    /// The message ends in descriptors of lent buffers.
    pub lends: bool,
}

/// Where the message of a request or reply is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Size {
    /// In this frame's payload.
    Whole,
    /// Still to come, this many bytes. The payload is empty or an [`Offer`].
    Announced(u32),
}

/// Where an announced message can be fetched by RDMA READ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Offer {
    pub addr: u64,
    pub key: u32,
}

impl Offer {
    pub const BYTES: usize = 12;

    pub fn encode(self) -> [u8; Self::BYTES] {
        join(&[&self.addr.to_le_bytes(), &self.key.to_le_bytes()])
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Offer, Malformed> {
        let mut fields = Reader(bytes);
        Ok(Offer { addr: fields.u64()?, key: fields.u32()? })
    }
}

/// An update of one 8-byte word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

impl Atomic {
    pub fn encode(self) -> [u8; 20] {
        let (operation, first, second) = match self {
            Atomic::FetchAdd(addend) => (0u32, addend, 0),
            Atomic::CompareSwap { expected, new } => (1, expected, new),
        };
        join(&[&operation.to_le_bytes(), &first.to_le_bytes(), &second.to_le_bytes()])
    }

    pub fn decode(bytes: Option<[u8; 20]>) -> Result<Atomic, Malformed> {
        let mut fields = Reader(bytes.as_ref().map_or(&[], |bytes| &bytes[..]));
        match (fields.u32()?, fields.u64()?, fields.u64()?) {
            (0, addend, _) => Ok(Atomic::FetchAdd(addend)),
            (1, expected, new) => Ok(Atomic::CompareSwap { expected, new }),
            _ => Err(Malformed::new("an atomic is neither fetch-add nor compare-swap")),
        }
    }
}

macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($(#[$note])* $variant = $code,)* }

        impl $name {
            #[inline]
            fn from_code(code: u32) -> Result<$name, Malformed> {
                match code {
                    $($code => Ok($name::$variant),)*
                    _ => Err(Malformed(format!("{code} is not a known {}", stringify!($name)))),
                }
            }
        }
    };
}

codes! {
    /// How a call ended at the callee. Unless it is `Ok`, the payload is text.
    Verdict {
        Ok = 0,
        Status = 1,
        Failed = 2,
        Cancelled = 3,
        Expired = 4,
        ReplyTooLarge = 5,
        Unencodable = 6,
        // From here on, the handler did not run.
        UnknownRpc = 16,
        Overloaded = 17,
        ShuttingDown = 18,
        Dropped = 19,
        Undecodable = 20,
    }
}

codes! {
    /// Why the sender ends the connection. The payload is text.
    Farewell {
        Closed = 0,
        Shutdown = 1,
        Protocol = 2,
        AccessRefused = 3,
        Refused = 4,
        Overloaded = 5,
        /// A shutdown after answering every call that was started.
        Drained = 6,
    }
}

codes! {
    /// Why one access fails, through no fault of its sender.
    Denial {
        Revoked = 0,
        /// A card does the atomics on that word.
        CardAtomics = 1,
        DamagedFile = 2,
    }
}

codes! {
    /// A ping's part in finding out whether everything before it has arrived.
    Probe {
        None = 0,
        Question = 1,
        Answer = 2,
    }
}

/// One end of a stream, in 48 bits: even where it was opened, and the next odd number where it was
/// accepted. A frame carries the key of the end that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamKey(pub u64);

impl StreamKey {
    pub fn other_end(self) -> StreamKey {
        StreamKey(self.0 ^ 1)
    }

    pub fn is_accepted(self) -> bool {
        self.0 & 1 == 1
    }
}

/// The state of one end of a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Report {
    pub received: u64,
    /// The bytes past those that it takes.
    pub room: u32,
    /// It writes no more.
    pub finished: bool,
    /// It has seen the other end finish.
    pub saw_end: bool,
    /// It reads no more.
    pub stopped: bool,
}

/// A heartbeat, with what its sender has received so far.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ping {
    pub probe: Probe,
    /// It wraps.
    pub replies: u32,
    /// Those of pings do not count.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Frame {
    Hello,
    Challenge,
    Proof,
    Welcome,
    Goodbye(Farewell),
    Ping(Ping),
    Request {
        slot: Slot,
        kind: RequestKind,
        size: Size,
        time_left: Timeout,
    },
    Reply {
        slot: Slot,
        verdict: Verdict,
        size: Size,
        code: u32,
    },
    Cancel(Slot),
    /// A one-way request is sure to run.
    Accepted(Slot),
    /// Replaces the deadline of a request.
    Deadline(Slot, Timeout),
    /// Asks for an announced message as `Data` frames.
    Pull(Part),
    Data(Part),
    /// An offered message has been read.
    Taken(Part),
    Write {
        region: Serial,
        addr: u64,
    },
    Read {
        region: Serial,
        addr: u64,
        bytes: u32,
    },
    /// The payload is an [`Atomic`].
    Atomic {
        region: Serial,
        addr: u64,
    },
    Written {
        frames: u32,
    },
    ReadData,
    OldValue(u64),
    Denied(Denial),
    Immediate {
        value: u32,
        /// The last this many `Write` frames carried its data.
        writes: u32,
    },
    /// The hooks of this many immediates have finished.
    ImmediatesDone(u32),
    Revoke(Serial),
    Revoked(Serial),
    /// A key that the descriptor lacks. Those of one region come in descending order.
    Key(Serial, Key),
    /// With the id of the handler. The first report accepts it, and an abort refuses it.
    StreamOpen(StreamKey, u32),
    StreamData(StreamKey),
    StreamReport(StreamKey, Report),
    /// With a status code. The payload is text.
    StreamAbort(StreamKey, Verdict, u32),
}

#[derive(Default)]
struct Fields {
    kind: u8,
    flags: u8,
    slot: u16,
    a: u32,
    b: u32,
    c: u64,
}

impl Fields {
    /// The fields, and the length of the payload.
    #[inline(always)]
    fn read(head: &Head) -> (Fields, usize) {
        let [first, second, c] = [0, 1, 2].map(|at| u64::from_le_bytes(head.as_chunks().0[at]));
        let (kind, flags, slot) = (first as u8, (first >> 8) as u8, (first >> 16) as u16);
        let (a, b) = (second as u32, (second >> 32) as u32);
        (Fields { kind, flags, slot, a, b, c }, (first >> 32) as usize)
    }

    #[inline(always)]
    fn size(&self) -> Size {
        if self.flags & ANNOUNCED == 0 { Size::Whole } else { Size::Announced(self.b) }
    }

    #[inline(always)]
    fn request(&self) -> Frame {
        let Fields { flags, slot, a, c, .. } = *self;
        let rpc = if flags & SYSTEM == 0 { Rpc::App(a) } else { Rpc::System(a) };
        let kind = RequestKind { rpc, one_way: flags & ONE_WAY != 0, lends: flags & LENDS != 0 };
        Frame::Request { slot: Slot(slot), kind, size: self.size(), time_left: time_left(c) }
    }

    #[inline(always)]
    fn reply(&self, verdict: Verdict) -> Frame {
        Frame::Reply { slot: Slot(self.slot), verdict, size: self.size(), code: self.c as u32 }
    }

    #[inline(always)]
    fn sized(self, size: Size) -> Fields {
        match size {
            Size::Whole => self,
            Size::Announced(b) => Fields { flags: self.flags | ANNOUNCED, b, ..self },
        }
    }

    fn about(self, part: Part) -> Fields {
        match part {
            Part::Request(Slot(slot)) => Fields { slot, ..self },
            Part::Reply(Slot(slot)) => Fields { slot, flags: OF_REPLY, ..self },
        }
    }
}

#[inline(always)]
fn time_left(nanos: u64) -> Timeout {
    if nanos == 0 { Timeout::NONE } else { Timeout(nanos) }
}

#[inline(always)]
fn nanos(time_left: Timeout) -> u64 {
    if time_left == Timeout::NONE { 0 } else { time_left.0.max(1) }
}

impl Frame {
    #[inline(always)]
    pub fn encode(self, payload_bytes: usize) -> Head {
        let of = |kind| Fields { kind, ..Fields::default() };
        let at = |kind, region: Serial, c| {
            let (slot, a) = region.split();
            Fields { slot, a, c, ..of(kind) }
        };
        let Fields { kind, flags, slot, a, b, c } = match self {
            Frame::Hello => Fields { a: VERSION, c: MAGIC, ..of(1) },
            Frame::Challenge => of(2),
            Frame::Proof => of(3),
            Frame::Welcome => of(4),
            Frame::Goodbye(why) => Fields { a: why as u32, ..of(5) },
            Frame::Ping(Ping { probe, replies, bytes }) => {
                Fields { a: replies, b: probe as u32, c: bytes, ..of(6) }
            }
            Frame::Request { slot: Slot(slot), kind, size, time_left } => {
                let (a, space) = match kind.rpc {
                    Rpc::App(id) => (id, 0),
                    Rpc::System(id) => (id, SYSTEM),
                };
                let flags =
                    space | (u8::from(kind.one_way) * ONE_WAY) | (u8::from(kind.lends) * LENDS);
                Fields { flags, slot, a, c: nanos(time_left), ..of(7) }.sized(size)
            }
            Frame::Reply { slot: Slot(slot), verdict, size, code } => {
                Fields { slot, a: verdict as u32, c: code.into(), ..of(8) }.sized(size)
            }
            Frame::Cancel(Slot(slot)) => Fields { slot, ..of(9) },
            Frame::Pull(part) => of(10).about(part),
            Frame::Data(part) => of(11).about(part),
            Frame::Taken(part) => of(12).about(part),
            Frame::Write { region, addr } => at(13, region, addr),
            Frame::Read { region, addr, bytes } => Fields { b: bytes, ..at(14, region, addr) },
            Frame::Atomic { region, addr } => at(15, region, addr),
            Frame::Written { frames } => Fields { a: frames, ..of(16) },
            Frame::ReadData => of(17),
            Frame::OldValue(c) => Fields { c, ..of(18) },
            Frame::Immediate { value, writes } => Fields { a: value, b: writes, ..of(19) },
            Frame::ImmediatesDone(a) => Fields { a, ..of(20) },
            Frame::Revoke(region) => at(21, region, 0),
            Frame::Revoked(region) => at(22, region, 0),
            Frame::Key(region, Key { from, key }) => Fields { b: key, ..at(23, region, from) },
            Frame::Denied(why) => Fields { a: why as u32, ..of(24) },
            Frame::Accepted(Slot(slot)) => Fields { slot, ..of(25) },
            Frame::Deadline(Slot(slot), left) => Fields { slot, c: nanos(left), ..of(26) },
            Frame::StreamOpen(key, b) => Fields { b, ..at(27, Serial(key.0), 0) },
            Frame::StreamData(key) => at(28, Serial(key.0), 0),
            Frame::StreamReport(key, Report { received, room, finished, saw_end, stopped }) => {
                let flags = (u8::from(finished) * FINISHED)
                    | (u8::from(saw_end) * SAW_END)
                    | (u8::from(stopped) * STOPPED);
                Fields { flags, b: room, ..at(29, Serial(key.0), received) }
            }
            Frame::StreamAbort(key, verdict, code) => {
                Fields { b: verdict as u32, ..at(30, Serial(key.0), code.into()) }
            }
        };
        // Whole words, because a load that spans several fresh stores stalls the processor.
        let first = u64::from(kind)
            | u64::from(flags) << 8
            | u64::from(slot) << 16
            | (payload_bytes as u64) << 32;
        let second = u64::from(a) | u64::from(b) << 32;
        join(&[&first.to_le_bytes(), &second.to_le_bytes(), &c.to_le_bytes()])
    }

    /// Like [`Frame::decode`], for only the frames of a small call that goes well.
    #[inline(always)]
    pub fn decode_plain(head: &Head) -> Option<(Frame, usize)> {
        let (fields, payload_bytes) = Fields::read(head);
        match (fields.kind, fields.flags) {
            (7, 0) => Some((fields.request(), payload_bytes)),
            (8, 0) if fields.a == Verdict::Ok as u32 => {
                Some((fields.reply(Verdict::Ok), payload_bytes))
            }
            _ => None,
        }
    }

    /// The frame and the length of its payload.
    pub fn decode(head: &Head) -> Result<(Frame, usize), Malformed> {
        let (fields, payload_bytes) = Fields::read(head);
        let Fields { kind, flags, a, b, c, .. } = fields;
        let slot = Slot(fields.slot);
        let part = if flags & OF_REPLY == 0 { Part::Request(slot) } else { Part::Reply(slot) };
        let region = Serial::join(fields.slot, a);
        let stream = StreamKey(region.0);
        let frame = match kind {
            1 if c != MAGIC => return Err(Malformed::new("the peer does not speak coverb")),
            1 if a != VERSION => return Err(Malformed::version(a)),
            1 => Frame::Hello,
            2 => Frame::Challenge,
            3 => Frame::Proof,
            4 => Frame::Welcome,
            5 => Frame::Goodbye(Farewell::from_code(a)?),
            6 => Frame::Ping(Ping { probe: Probe::from_code(b)?, replies: a, bytes: c }),
            7 => fields.request(),
            8 => fields.reply(Verdict::from_code(a)?),
            9 => Frame::Cancel(slot),
            10 => Frame::Pull(part),
            11 => Frame::Data(part),
            12 => Frame::Taken(part),
            13 => Frame::Write { region, addr: c },
            14 => Frame::Read { region, addr: c, bytes: b },
            15 => Frame::Atomic { region, addr: c },
            16 => Frame::Written { frames: a },
            17 => Frame::ReadData,
            18 => Frame::OldValue(c),
            19 => Frame::Immediate { value: a, writes: b },
            20 => Frame::ImmediatesDone(a),
            21 => Frame::Revoke(region),
            22 => Frame::Revoked(region),
            23 => Frame::Key(region, Key { from: c, key: b }),
            24 => Frame::Denied(Denial::from_code(a)?),
            25 => Frame::Accepted(slot),
            26 => Frame::Deadline(slot, time_left(c)),
            27 => Frame::StreamOpen(stream, b),
            28 => Frame::StreamData(stream),
            29 => {
                let [finished, saw_end, stopped] =
                    [FINISHED, SAW_END, STOPPED].map(|it| flags & it != 0);
                Frame::StreamReport(
                    stream,
                    Report { received: c, room: b, finished, saw_end, stopped },
                )
            }
            30 => Frame::StreamAbort(stream, Verdict::from_code(b)?, c as u32),
            _ => return Err(unknown(kind, flags)),
        };
        if flags >= OF_REPLY << 1 {
            return Err(unknown(kind, flags));
        }
        Ok((frame, payload_bytes))
    }
}

#[cold]
fn unknown(kind: u8, flags: u8) -> Malformed {
    Malformed(format!("not a coverb frame (kind {kind}, flags {flags:#04x})"))
}
