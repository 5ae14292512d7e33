//! Takes the fields of a row off its front, and fails rather than run past its end.

use crate::base::error::Failure;
use crate::base::row::U48_LEN;
use crate::types::verify::require;

#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Failure> {
        self.0.split_off(..len).ok_or_else(|| Failure::new("a row ends within a field"))
    }

    /// A big-endian number of `len` bytes.
    pub fn number(&mut self, len: usize) -> Result<u64, Failure> {
        Ok(self.bytes(len)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn byte(&mut self) -> Result<u8, Failure> {
        Ok(self.bytes(1)?[0])
    }

    pub fn u48(&mut self) -> Result<u64, Failure> {
        self.number(U48_LEN)
    }

    pub fn word(&mut self) -> Result<u64, Failure> {
        self.number(8)
    }

    /// The bytes that follow a varint with their length.
    pub fn sized(&mut self) -> Result<&'a [u8], Failure> {
        let mut len = 0;
        for shift in (0..42).step_by(7) {
            let byte = self.byte()?;
            len |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return self.bytes(len);
            }
        }
        Err(Failure::new("a length has no end"))
    }

    pub fn end(self) -> Result<(), Failure> {
        require!(self.is_empty(), "a row has {} bytes too many", self.0.len());
        Ok(())
    }
}
