//! Error replies, counted by their codes.

use std::collections::BTreeMap;

/// Scripts can make up codes, so those beyond this many are counted together.
const CODES_MAX: usize = 128;
const OTHER_CODES: &str = "OTHER";

const CODE_LEN_MAX: usize = 32;

#[derive(Default)]
pub struct ErrorCounts(BTreeMap<String, u64>);

impl ErrorCounts {
    /// Counts an error under its first word, which is made safe for a field's name in `INFO`.
    pub fn count(&mut self, text: &[u8]) {
        let code = match text.iter().take(CODE_LEN_MAX).position(|byte| *byte == b' ') {
            Some(len @ 1..) => &text[..len],
            _ => b"ERR",
        };
        let plain = |byte: &u8| if byte.is_ascii_alphanumeric() { char::from(*byte) } else { '_' };
        self.add(code.iter().map(plain).collect(), 1);
    }

    pub fn merge(&mut self, other: Self) {
        for (code, count) in other.0 {
            self.add(code, count);
        }
    }

    fn add(&mut self, code: String, count: u64) {
        let fits = self.0.len() < CODES_MAX || self.0.contains_key(&code);
        *self.0.entry(if fits { code } else { OTHER_CODES.into() }).or_default() += count;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(code, count)| (code.as_str(), *count))
    }
}
