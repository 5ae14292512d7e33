//! Strings as arrays of bits. Bit 0 is the highest bit of the first byte, and every bit past the end
//! is clear. Nothing here spends time on stretches that are not stored.

use std::ops::{ControlFlow, Range};

use thermocline_proto::bits::count_ones;

use super::{BYTES_PER_WORK, StringValue};
use crate::base::error::Result;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// The bytes of its result that [`combine_bitmaps`] works on at a time.
const WINDOW: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BitOperation {
    And,
    Or,
    Xor,
    /// Bits that are clear in the only source.
    Not,
    /// Bits that are set in the first source, and in none of the others.
    Diff,
    /// Bits that are set in any of the other sources, and not in the first.
    Diff1,
    /// Bits that are set in the first source, and in any of the others.
    AndOr,
    /// Bits that are set in exactly one source.
    One,
}

impl StringValue {
    /// Reads up to 64 bits as a number.
    #[inline]
    pub fn bits(&self, view: &mut View<'_>, bits: Range<u64>) -> Result<u64> {
        let (shift, mask) = place_in_word(&bits);
        Ok(((self.word(view, bytes_of(&bits))? & mask) >> shift) as u64)
    }

    /// Replaces up to 64 bits with the low bits that `change` returns for them, and returns the old
    /// bits. The string grows to hold them. Nothing is written if the string stays the same.
    #[inline]
    pub fn change_bits(
        &mut self,
        txn: &mut Txn<'_>,
        bits: Range<u64>,
        change: impl FnOnce(u64) -> u64,
    ) -> Result<u64> {
        let bytes = bytes_of(&bits);
        let (shift, mask) = place_in_word(&bits);
        let word = self.word(txn, bytes.clone())?;
        let old = ((word & mask) >> shift) as u64;
        let changed = word & !mask | u128::from(change(old)) << shift & mask;
        if changed != word || bytes.end > self.len() {
            let len = (bytes.end - bytes.start) as usize;
            self.write(txn, bytes.start, &changed.to_be_bytes()[..len])?;
        }
        Ok(old)
    }

    /// Reads up to 16 bytes into the high end of a word.
    #[inline]
    fn word(&self, view: &mut View<'_>, bytes: Range<u64>) -> Result<u128> {
        let mut word = [0; 16];
        self.read_stored(view, bytes.clone(), |offset, piece| {
            word[(offset - bytes.start) as usize..][..piece.len()].copy_from_slice(piece);
        })?;
        Ok(u128::from_be_bytes(word))
    }

    pub fn count_set_bits(&self, view: &mut View<'_>, bits: Range<u64>) -> Result<u64> {
        let mut count = 0;
        self.read_stored(view, bytes_of(&bits), |offset, piece| {
            count += count_ones(piece);
            // Only the first and the last byte can lie partly outside the range.
            let last = piece.len() - 1;
            for index in std::iter::once(0).chain((last > 0).then_some(last)) {
                let outside = piece[index] & !bits_within(&bits, offset + index as u64);
                count -= u64::from(outside.count_ones());
            }
        })?;
        Ok(count)
    }

    /// The position of the first of `bits` that is set, or that is clear if not `is_set`.
    pub fn find_bit(
        &self,
        view: &mut View<'_>,
        bits: Range<u64>,
        is_set: bool,
    ) -> Result<Option<u64>> {
        let unwanted = if is_set { 0 } else { 0xff };
        // The first bit that has not been ruled out.
        let mut next = bits.start;
        let found = self.search_stored(view, bytes_of(&bits), |offset, piece| {
            if !is_set && offset * 8 > next {
                return ControlFlow::Break(next);
            }
            next = (offset + piece.len() as u64) * 8;
            let find = |index: usize| {
                let at = offset + index as u64;
                let wanted = (piece[index] ^ unwanted) & bits_within(&bits, at);
                (wanted != 0).then(|| at * 8 + u64::from(wanted.leading_zeros()))
            };
            let blocks = piece[1..].as_chunks::<32>().0.iter();
            let skipped = blocks.take_while(|block| **block == [unwanted; 32]).count() * 32;
            let found = find(0).or_else(|| (1 + skipped..piece.len()).find_map(find));
            found.map_or(ControlFlow::Continue(()), ControlFlow::Break)
        })?;
        Ok(found.or((!is_set && next < bits.end).then_some(next)))
    }

    /// The first offset from `from` on at which a byte is stored.
    fn next_stored(&self, view: &mut View<'_>, from: u64) -> Result<Option<u64>> {
        self.search_stored(view, from..self.len(), |offset, _| ControlFlow::Break(offset))
    }
}

/// An input of [`combine_bitmaps`]. It is opened anew for each window, since holding a great
/// many of them open would take memory for each one's bytes.
struct Source<'k> {
    key: &'k [u8],
    /// Where the next stored byte lies after the windows so far, or `None` if only zeros follow.
    next_stored: Option<u64>,
}

/// Stores in `target` the combination of the strings at `keys`, which count as padded to the
/// longest, and returns the result's length. An empty result deletes `target`.
pub fn combine_bitmaps<'k>(
    txn: &mut Txn<'_>,
    operation: BitOperation,
    target: &[u8],
    keys: impl Iterator<Item = &'k [u8]>,
) -> Result<u64> {
    let mut sources = Vec::new();
    let mut len = 0;
    let mut old_target = None;
    for key in keys {
        let text = StringValue::open(txn, key)?;
        len = len.max(text.len());
        sources.push(Source { key, next_stored: (!text.is_empty()).then_some(0) });
        if key == target {
            // Keep the target's old value as a source. Its rows stay readable until the transaction
            // ends.
            old_target = Some(text);
        }
    }
    let mut entry = txn.open_target(target)?;
    if len == 0 {
        return entry.delete(txn).map(|_| 0);
    }
    txn.expect_to_journal(len as usize)?;
    let mut result = StringValue::set(txn, entry, &[], None)?;
    let mut done = 0;
    let mut combined = Vec::new();
    let mut bytes = Vec::new();
    // Holds the first source for operations that treat it specially, or for `One` the bits that
    // were seen twice.
    let mut aside = Vec::new();
    while let Some(start) = operation.next_offset(&sources, done).filter(|start| *start < len) {
        let window = start - start % WINDOW..len.min(start - start % WINDOW + WINDOW);
        combined.clear();
        aside.clear();
        for (index, source) in sources.iter_mut().enumerate() {
            bytes.clear();
            if source.next_stored.is_some_and(|next| next < window.end) {
                let text = match old_target.as_ref().filter(|_| source.key == target) {
                    Some(text) => text,
                    None => &StringValue::open(txn, source.key)?,
                };
                text.read_stored(txn, window.clone(), |offset, piece| {
                    bytes.resize((offset - window.start) as usize, 0);
                    bytes.extend_from_slice(piece);
                })?;
                source.next_stored = text.next_stored(txn, window.end)?;
            }
            if index > 0 {
                operation.fold(&mut combined, &mut aside, &bytes);
            } else if operation.sets_first_aside() {
                std::mem::swap(&mut aside, &mut bytes);
            } else {
                std::mem::swap(&mut combined, &mut bytes);
            }
        }
        operation.finish(&mut combined, &mut aside);
        if operation == BitOperation::Not {
            combined.resize((window.end - window.start) as usize, 0);
            for byte in &mut combined {
                *byte = !*byte;
            }
        }
        txn.spend(sources.len() as u64 + combined.len() as u64 / BYTES_PER_WORK)?;
        result.write(txn, window.start, &combined)?;
        done = window.end;
    }
    result.grow(txn, len).map(|()| len)
}

impl BitOperation {
    /// The first offset from `done` on at which the result may have a bit set.
    fn next_offset(self, sources: &[Source<'_>], done: u64) -> Option<u64> {
        let mut offsets = sources.iter().map(|source| source.next_stored);
        match self {
            Self::And => offsets.try_fold(done, |latest, offset| Some(latest.max(offset?))),
            Self::Not => Some(done),
            _ => offsets.flatten().min(),
        }
    }

    fn sets_first_aside(self) -> bool {
        matches!(self, Self::Diff | Self::Diff1 | Self::AndOr)
    }

    /// Combines a window's result with the bytes that were kept `aside`.
    fn finish(self, combined: &mut Vec<u8>, aside: &mut Vec<u8>) {
        if matches!(self, Self::And | Self::Or | Self::Xor | Self::Not) {
            return;
        }
        combined.resize(combined.len().max(aside.len()), 0);
        aside.resize(combined.len(), 0);
        let pairs = combined.iter_mut().zip(aside);
        match self {
            Self::Diff => pairs.for_each(|(others, first)| *others = *first & !*others),
            Self::AndOr => pairs.for_each(|(others, first)| *others &= *first),
            _ => pairs.for_each(|(combined, aside)| *combined &= !*aside),
        }
    }

    /// Combines one more source's `bytes` into `combined`. Shorter operands count as padded with
    /// zeros.
    fn fold(self, combined: &mut Vec<u8>, aside: &mut Vec<u8>, bytes: &[u8]) {
        if self == Self::And {
            combined.truncate(bytes.len());
        } else {
            combined.resize(combined.len().max(bytes.len()), 0);
        }
        let pairs = combined.iter_mut().zip(bytes);
        match self {
            Self::And => pairs.for_each(|(into, byte)| *into &= byte),
            Self::Or | Self::Diff | Self::Diff1 | Self::AndOr => {
                pairs.for_each(|(into, byte)| *into |= byte)
            }
            Self::One => {
                aside.resize(aside.len().max(bytes.len()), 0);
                for ((into, byte), twice) in pairs.zip(aside) {
                    *twice |= *into & byte;
                    *into |= byte;
                }
            }
            Self::Xor | Self::Not => pairs.for_each(|(into, byte)| *into ^= byte),
        }
    }
}

#[inline]
fn bytes_of(bits: &Range<u64>) -> Range<u64> {
    if bits.is_empty() { 0..0 } else { bits.start / 8..bits.end.div_ceil(8) }
}

/// Where `bits` lie in [`StringValue::word`]: how far from its low end, and as a mask.
#[inline]
fn place_in_word(bits: &Range<u64>) -> (u64, u128) {
    let width = bits.end - bits.start;
    let shift = 128 - bits.start % 8 - width;
    (shift, ((1 << width) - 1) << shift)
}

/// The bits of the byte at `offset` that are among `bits`.
#[inline]
fn bits_within(bits: &Range<u64>, offset: u64) -> u8 {
    let from = |bit: u64| (0xff_u16 >> bit.saturating_sub(offset * 8).min(8)) as u8;
    from(bits.start) & !from(bits.end)
}
