//! Keys and values that travel beside a request, a reply or a failure.

use super::bytes::Malformed;
use crate::error::{Error, ErrorKind, Result, escape};
use crate::reuse::{Reuse, Reused, Spares};
use std::fmt;
use std::ops::Range;
use std::thread::LocalKey;

/// What a pair takes on the wire beside its key and value.
const PAIR_BYTES: usize = 3;

/// Pairs of a key and a value, such as a token or a trace id, in the order of their insertion.
///
/// A key is 1 to 255 visible ASCII characters other than `=`, and its case does not count. A value
/// is any bytes. `Debug` shows only the keys.
pub struct Metadata(Reused<Encoded>);

/// Pairs as they travel, each as `key length u8, value length u16, key, value`.
#[derive(Default)]
struct Encoded(Vec<u8>);

thread_local! {
    static SPARE: Spares<Encoded> = const { Spares::new() };
}

impl Reuse for Encoded {
    const SPARES: &'static LocalKey<Spares<Self>> = &SPARE;

    fn reset(&mut self) -> usize {
        self.0.clear();
        self.0.capacity()
    }
}

/// The keys and values of `bytes`, up to the first pair that is cut short.
#[inline]
fn pairs(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (&[key_bytes, low, high], rest) = bytes.split_first_chunk()?;
        let (key, rest) = rest.split_at_checked(key_bytes.into())?;
        let (value, rest) = rest.split_at_checked(u16::from_le_bytes([low, high]).into())?;
        bytes = rest;
        Some((key, value))
    })
}

/// Where the pair with `key` lies in `bytes`.
#[inline]
fn find(bytes: &[u8], key: &[u8]) -> Option<Range<usize>> {
    let mut end = 0;
    pairs(bytes).find_map(|(other, value)| {
        let start = end;
        end += PAIR_BYTES + other.len() + value.len();
        other.eq_ignore_ascii_case(key).then_some(start..end)
    })
}

#[inline]
fn is_key(key: &[u8]) -> bool {
    (1..=255).contains(&key.len()) && key.iter().all(|&c| c.is_ascii_graphic() && c != b'=')
}

impl Metadata {
    /// The most that all keys and values may take, with 3 more bytes for each pair.
    pub const MAX_BYTES: usize = 8192;
    /// The most pairs.
    pub const MAX_PAIRS: usize = 128;
    pub(crate) const EMPTY: &Metadata = &Metadata::new();

    /// No pairs.
    pub const fn new() -> Metadata {
        Metadata(Reused::UNSET)
    }

    /// These pairs. It fails as [`Metadata::insert`] does.
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Result<Metadata> {
        let mut all = Metadata::new();
        pairs.into_iter().try_for_each(|(key, value)| all.insert(key.as_ref(), value)).map(|()| all)
    }

    pub(crate) fn check_key(key: &str) -> Result<()> {
        if is_key(key.as_bytes()) {
            return Ok(());
        }
        let shown = escape(&key.as_bytes()[..key.len().min(300)]);
        Err(Error::invalid(format!(
            "bad metadata key \"{shown}\": use 1 to 255 visible ASCII characters other than '='"
        )))
    }

    /// Sets `key` to `value`. It fails, and changes nothing, if the key is bad or a limit is passed.
    pub fn insert(&mut self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        Metadata::check_key(key)?;
        let (value, old) = (value.as_ref(), find(self.encoded(), key.as_bytes()).unwrap_or(0..0));
        let bytes = self.encoded().len() - old.len() + PAIR_BYTES + key.len() + value.len();
        let pairs = self.len() + usize::from(old.is_empty());
        if bytes > Self::MAX_BYTES || pairs > Self::MAX_PAIRS {
            let (most_bytes, most_pairs) = (Self::MAX_BYTES, Self::MAX_PAIRS);
            let fault = format!(
                "with `{key}`, metadata has {bytes} bytes in {pairs} pairs; the limits are \
                 {most_bytes} bytes and {most_pairs} pairs"
            );
            return Err(Error::new(ErrorKind::TooLarge, fault));
        }
        self.0.get_or_take().0.drain(old);
        self.push(key.as_bytes(), value);
        Ok(())
    }

    fn push(&mut self, key: &[u8], value: &[u8]) {
        let (bytes, [low, high]) =
            (&mut self.0.get_or_take().0, (value.len() as u16).to_le_bytes());
        bytes.extend_from_slice(&[key.len() as u8, low, high]);
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(value);
    }

    /// Inserts each pair of `other`, up to the first that fails.
    pub fn merge(&mut self, other: &Metadata) -> Result<()> {
        other.iter().try_for_each(|(key, value)| self.insert(key, value))
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        pairs(self.encoded()).find(|it| it.0.eq_ignore_ascii_case(key.as_bytes())).map(|it| it.1)
    }

    /// The value of `key`, if it is UTF-8.
    pub fn get_str(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.get(key)?).ok()
    }

    /// Removes `key`, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Vec<u8>> {
        let pair = find(self.encoded(), key.as_bytes())?;
        Some(self.0.get_or_take().0.drain(pair).skip(PAIR_BYTES + key.len()).collect())
    }

    /// Each key with its value.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        pairs(self.encoded()).map(|(key, value)| (str::from_utf8(key).expect("it is ASCII"), value))
    }

    /// The number of pairs.
    pub fn len(&self) -> usize {
        pairs(self.encoded()).count()
    }

    /// Whether there are no pairs.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.encoded().is_empty()
    }

    /// The pairs that have one of `keys`.
    pub(crate) fn only(&self, keys: &[String]) -> Metadata {
        let is_chosen = |key: &[u8]| keys.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(key));
        let mut chosen = Metadata::new();
        pairs(self.encoded()).filter(|it| is_chosen(it.0)).for_each(|it| chosen.push(it.0, it.1));
        chosen
    }

    /// The pairs as they travel.
    #[inline]
    pub(crate) fn encoded(&self) -> &[u8] {
        self.0.get().map_or(&[], |it| &it.0)
    }

    /// Removes all pairs, and returns the capacity that it keeps.
    #[inline]
    pub(crate) fn clear(&mut self) -> usize {
        self.0.get_mut().map_or(0, Encoded::reset)
    }

    /// Replaces its pairs with those that a peer has sent as `bytes`.
    pub(crate) fn decode(&mut self, bytes: &[u8]) -> Result<(), Malformed> {
        let mut checked = 0;
        for (key, value) in pairs(bytes).take(Self::MAX_PAIRS) {
            if !is_key(key) || find(&bytes[..checked], key).is_some() {
                break;
            }
            checked += PAIR_BYTES + key.len() + value.len();
        }
        if checked < bytes.len() || checked > Self::MAX_BYTES {
            return Err(Malformed::new("metadata is cut short, repeats a key, or breaks a limit"));
        }
        self.set_encoded(bytes);
        Ok(())
    }

    #[inline]
    fn set_encoded(&mut self, bytes: &[u8]) {
        self.clear();
        if !bytes.is_empty() {
            self.0.get_or_take().0.extend_from_slice(bytes);
        }
    }
}

impl Default for Metadata {
    #[inline]
    fn default() -> Metadata {
        Metadata::new()
    }
}

impl Clone for Metadata {
    #[inline]
    fn clone(&self) -> Metadata {
        let mut clone = Metadata::new();
        clone.set_encoded(self.encoded());
        clone
    }
}

impl PartialEq for Metadata {
    fn eq(&self, other: &Metadata) -> bool {
        self.encoded() == other.encoded()
    }
}

impl Eq for Metadata {}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|it| it.0)).finish()
    }
}

impl Error {
    /// What the handler or an interceptor sent along with this failure.
    pub fn metadata(&self) -> &Metadata {
        self.attachment().unwrap_or(Metadata::EMPTY)
    }

    pub(crate) fn with_metadata(self, metadata: Metadata) -> Error {
        if metadata.is_empty() { self } else { self.attaching(metadata) }
    }
}
