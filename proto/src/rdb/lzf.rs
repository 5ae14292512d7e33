//! LZF, decompressed a stretch at a time: Redis compresses even a string of 512 MB as one.
//!
//! ```text
//! literal   000lllll | l + 1 bytes
//! copy      lllddddd | more of l (1), if it is 7 | more of d (1)     l + 2 bytes from d + 1 back
//! ```

use std::io::BufRead;

use super::error::Problem;
use super::input::Input;

const MALFORMED: Problem = Problem::Damaged("a compressed string is malformed");

pub(super) struct Inflater {
    compressed_left: u64,
    /// The bytes that are yet to come out.
    pub left: u64,
}

impl Inflater {
    /// How far back a copy can reach.
    pub const WINDOW_LEN: usize = 8192;

    pub fn new(compressed_len: u64, len: u64) -> Self {
        Self { compressed_left: compressed_len, left: len }
    }

    /// Appends to `out`, which ends with the window, until it is `enough` bytes long or a little
    /// more. Tells whether the string has ended.
    pub fn fill(
        &mut self,
        input: &mut Input<impl BufRead>,
        out: &mut Vec<u8>,
        enough: usize,
    ) -> Result<bool, Problem> {
        while self.compressed_left > 0 && out.len() < enough {
            let control = usize::from(input.byte()?);
            if control < 32 {
                self.account(control + 2, control + 1)?;
                input.append(control as u64 + 1, out)?;
                continue;
            }
            let is_long = control >> 5 == 7;
            let mut len = (control >> 5) + 2 + if is_long { input.byte()?.into() } else { 0 };
            let distance = ((control & 31) << 8) + usize::from(input.byte()?) + 1;
            self.account(2 + usize::from(is_long), len)?;
            let start = out.len().checked_sub(distance).ok_or(MALFORMED)?;
            // A copy may overlap its own result, which then repeats.
            while len > 0 {
                let step = len.min(out.len() - start);
                out.extend_from_within(start..start + step);
                len -= step;
            }
        }
        let has_ended = self.compressed_left == 0;
        if has_ended && self.left > 0 { Err(MALFORMED) } else { Ok(has_ended) }
    }

    #[inline]
    fn account(&mut self, read: usize, written: usize) -> Result<(), Problem> {
        self.compressed_left = self.compressed_left.checked_sub(read as u64).ok_or(MALFORMED)?;
        self.left = self.left.checked_sub(written as u64).ok_or(MALFORMED)?;
        Ok(())
    }
}
