//! The name of a command, as a key that ignores letter case.

use std::hash::{Hash, Hasher};

use ref_cast::RefCast;

#[derive(RefCast)]
#[repr(transparent)]
pub struct Name([u8]);

impl Name {
    #[inline]
    pub fn of(word: &[u8]) -> &Self {
        Self::ref_cast(word)
    }
}

impl PartialEq for Name {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }
}

impl Eq for Name {}

impl Hash for Name {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // The two cases of a letter differ only in this bit. The ends of a name tell it apart well.
        const CASE: u8 = 0x20;
        let fold = |word: u64, byte: &u8| word << 8 | u64::from(byte | CASE);
        state.write_u64(match (self.0.first_chunk::<4>(), self.0.last_chunk::<4>()) {
            (Some(start), Some(end)) => start.iter().chain(end).fold(0, fold) ^ self.0.len() as u64,
            _ => self.0.iter().fold(0, fold),
        });
    }
}
