//! Error replies, counted by their codes.

use std::collections::BTreeMap;

/// Scripts can make up codes, so those beyond this many are counted together.
const CODES_MAX: usize = 128;
const OTHER_CODES: &str = "OTHER";

const CODE_LEN_MAX: usize = 32;

#[derive(Default)]
pub struct ErrorCounts(BTreeMap<String, u64>);

impl ErrorCounts {
    /// The code is the first word of a longer text. It becomes part of a field's name in `INFO`.
    pub fn count(&mut self, text: &[u8]) {
        let code = match text.iter().take(CODE_LEN_MAX).position(|byte| *byte == b' ') {
            Some(len @ 1..) => &text[..len],
            _ => b"ERR",
        };
        let plain = |byte: &u8| if byte.is_ascii_alphanumeric() { char::from(*byte) } else { '_' };
        self.add(code.iter().map(plain).collect(), 1);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(code, count)| self.add(code, count));
    }

    fn add(&mut self, code: String, count: u64) {
        let has_room = self.0.len() < CODES_MAX || self.0.contains_key(&code);
        *self.0.entry(if has_room { code } else { OTHER_CODES.into() }).or_default() += count;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(code, count)| (code.as_str(), *count))
    }
}
