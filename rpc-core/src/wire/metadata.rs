//! Keys and values that travel beside a request, a reply or a failure.

use super::bytes::{Malformed, Reader};
use crate::error::{Error, ErrorKind, Result, escape};
use std::fmt;

/// What a pair takes on the wire beside its key and value.
const PAIR_BYTES: usize = 3;

/// Pairs of a key and a value, such as a token or a trace id, in the order of their insertion.
///
/// A key is 1 to 255 visible ASCII characters other than `=`, and its case does not count. A value
/// is any bytes. `Debug` shows only the keys.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Metadata(Vec<(String, Vec<u8>)>);

impl Metadata {
    /// The most that all keys and values may take, with 3 more bytes for each pair.
    pub const MAX_BYTES: usize = 8192;
    /// The most pairs.
    pub const MAX_PAIRS: usize = 128;
    pub(crate) const EMPTY: &Metadata = &Metadata::new();

    /// No pairs.
    pub const fn new() -> Metadata {
        Metadata(Vec::new())
    }

    /// These pairs. It fails as [`Metadata::insert`] does.
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Result<Metadata> {
        let mut all = Metadata::new();
        pairs.into_iter().try_for_each(|(key, value)| all.insert(key.as_ref(), value)).map(|()| all)
    }

    pub(crate) fn check_key(key: &str) -> Result<()> {
        if (1..=255).contains(&key.len()) && key.bytes().all(|c| c.is_ascii_graphic() && c != b'=')
        {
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
        let others = || self.iter().filter(|it| !it.0.eq_ignore_ascii_case(key));
        let all = others().chain([(key, value.as_ref())]);
        let bytes: usize = all.map(|(key, value)| PAIR_BYTES + key.len() + value.len()).sum();
        let pairs = others().count() + 1;
        if bytes > Self::MAX_BYTES || pairs > Self::MAX_PAIRS {
            let (most_bytes, most_pairs) = (Self::MAX_BYTES, Self::MAX_PAIRS);
            let fault = format!(
                "with `{key}`, metadata has {bytes} bytes in {pairs} pairs; the limits are \
                 {most_bytes} bytes and {most_pairs} pairs"
            );
            return Err(Error::new(ErrorKind::TooLarge, fault));
        }
        self.remove(key);
        self.0.push((key.into(), value.as_ref().into()));
        Ok(())
    }

    /// Inserts each pair of `other`, up to the first that fails.
    pub fn merge(&mut self, other: &Metadata) -> Result<()> {
        other.iter().try_for_each(|(key, value)| self.insert(key, value))
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.iter().find(|it| it.0.eq_ignore_ascii_case(key)).map(|it| it.1)
    }

    /// The value of `key`, if it is UTF-8.
    pub fn get_str(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.get(key)?).ok()
    }

    /// Removes `key`, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Vec<u8>> {
        let at = self.0.iter().position(|it| it.0.eq_ignore_ascii_case(key))?;
        Some(self.0.remove(at).1)
    }

    /// Each key with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    /// The number of pairs.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no pairs.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The pairs that have one of `keys`.
    pub(crate) fn only(&self, keys: &[String]) -> Metadata {
        let chosen = |key: &str| keys.iter().any(|it| it.eq_ignore_ascii_case(key));
        Metadata(self.0.iter().filter(|it| chosen(&it.0)).cloned().collect())
    }

    /// Each pair as `key length u8, value length u16, key, value`.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (key, value) in self.iter() {
            bytes.push(key.len() as u8);
            bytes.extend((value.len() as u16).to_le_bytes());
            bytes.extend(key.bytes().chain(value.iter().copied()));
        }
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Metadata, Malformed> {
        let (mut fields, mut all) = (Reader(bytes), Metadata::new());
        let bad = || Malformed::new("metadata is cut short, repeats a key, or breaks a limit");
        while !fields.0.is_empty() {
            let ([key_bytes], value_bytes) = (fields.array()?, fields.u16()?);
            let key = fields.0.split_off(..key_bytes.into()).and_then(|it| str::from_utf8(it).ok());
            let pair = key.zip(fields.0.split_off(..value_bytes.into()));
            let (key, value) = pair.filter(|it| all.get(it.0).is_none()).ok_or_else(bad)?;
            all.insert(key, value).map_err(|_| bad())?;
        }
        Ok(all)
    }
}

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
}
