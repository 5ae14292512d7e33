//! The bytes of a row.

use std::ops::{Deref, Range};
use std::sync::Arc;

use ecow::EcoBytes;

/// glibc copies longer stretches with an instruction that crawls on some of AMD's processors if the
/// target lies just after the source within their pages, as a large value does after RocksDB's buffer.
const COPIED_AT_ONCE: usize = 2048;

/// A row's bytes, shared copy-on-write. No row is empty: an empty value stands for an absent row.
#[derive(Clone, Debug)]
pub(crate) struct Value(Bytes);

#[derive(Clone, Debug)]
enum Bytes {
    Own(EcoBytes),
    /// A range of a hot-tier segment. The whole segment stays in memory while this value exists.
    Lent {
        segment: Arc<[u8]>,
        start: u32,
        end: u32,
    },
}

impl Default for Value {
    fn default() -> Self {
        Self::ABSENT
    }
}

impl Value {
    pub const ABSENT: Self = Self(Bytes::Own(EcoBytes::new()));

    /// A placeholder value, for rows that carry all their information in their key.
    pub const MARK: Self = Self(Bytes::Own(EcoBytes::inline(&[0])));

    /// Part of `segment`, without a copy unless it is tiny.
    #[inline]
    pub fn within(segment: &Arc<[u8]>, range: Range<usize>) -> Self {
        if let Some(tiny) = EcoBytes::try_inline(&segment[range.clone()]) {
            return Self(Bytes::Own(tiny));
        }
        let [start, end] = [range.start, range.end].map(|offset| offset as u32);
        Self(Bytes::Lent { segment: segment.clone(), start, end })
    }

    /// Copies the bytes if they are borrowed from a segment, so that keeping the value does not
    /// keep the whole segment in memory.
    #[inline]
    pub fn into_owned(self) -> Self {
        match self.0 {
            Bytes::Own(_) => self,
            Bytes::Lent { .. } => Self::from(&*self),
        }
    }

    #[inline]
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        Self::with_slack(parts, 0)
    }

    /// An empty value to which `len` bytes can be appended without a copy.
    pub fn with_capacity(len: usize) -> Self {
        Self::with_slack(&[], len)
    }

    pub fn append(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Bytes::Own(own) => own.extend_from_slice(bytes),
            Bytes::Lent { .. } => *self = Self::from_parts(&[self, bytes]),
        }
    }

    #[inline]
    fn with_slack(parts: &[&[u8]], slack: usize) -> Self {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let mut bytes = EcoBytes::with_capacity(len + slack);
        for part in parts {
            for piece in part.chunks(COPIED_AT_ONCE) {
                bytes.extend_from_slice(piece);
            }
        }
        Self(Bytes::Own(bytes))
    }

    #[inline]
    pub fn present(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }

    /// Replaces `range`, in place unless the bytes are shared or the buffer no longer fits them.
    #[inline]
    pub fn splice(&mut self, range: Range<usize>, inserted: &[u8]) {
        let old_len = self.len();
        let new_len = old_len - range.len() + inserted.len();
        match &mut self.0 {
            Bytes::Own(own) if new_len == old_len => {
                own.make_mut()[range].copy_from_slice(inserted)
            }
            Bytes::Own(own) if new_len <= own.capacity() && new_len + 256 >= own.capacity() / 2 => {
                // Any bytes will do to make room: they are overwritten below.
                own.extend_from_slice(&inserted[..new_len.saturating_sub(old_len)]);
                let bytes = own.make_mut();
                let end = range.start + inserted.len();
                bytes.copy_within(range.end..old_len, end);
                bytes[range.start..end].copy_from_slice(inserted);
                own.truncate(new_len);
            }
            _ => {
                let slack = if new_len == old_len { 0 } else { (new_len / 4).min(4096) };
                let parts = [&self[..range.start], inserted, &self[range.end..]];
                *self = Self::with_slack(&parts, slack);
            }
        }
    }

    /// The heap memory that the value takes, with its buffer's header and the allocator's rounding.
    #[inline]
    pub fn heap_size(&self) -> usize {
        match &self.0 {
            Bytes::Own(own) if own.is_inline() => 0,
            Bytes::Own(own) => (own.capacity() + 16) * 9 / 8,
            Bytes::Lent { .. } => self.len(),
        }
    }
}

impl From<&[u8]> for Value {
    fn from(bytes: &[u8]) -> Self {
        Self::from_parts(&[bytes])
    }
}

impl Deref for Value {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Bytes::Own(own) => own,
            Bytes::Lent { segment, start, end } => &segment[*start as usize..*end as usize],
        }
    }
}

/// Stored bytes, lent without a copy. Drop them before changing their key, or the change has to
/// copy the row.
#[derive(Clone, Debug, Default)]
pub struct Slice {
    value: Value,
    range: Range<usize>,
}

impl Slice {
    pub(crate) fn new(value: Value, range: Range<usize>) -> Self {
        Self { value, range }
    }

    pub(crate) fn narrow(self, range: Range<usize>) -> Self {
        Self { range: self.range.start + range.start..self.range.start + range.end, ..self }
    }

    /// The same bytes without the first `len`.
    pub(crate) fn skip(mut self, len: usize) -> Self {
        self.range.start += len;
        self
    }
}

impl From<Value> for Slice {
    fn from(value: Value) -> Self {
        Self { range: 0..value.len(), value }
    }
}

impl Deref for Slice {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.value[self.range.clone()]
    }
}

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splices_match_a_vector_and_spare_other_holders() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut value, mut model) = (Value::ABSENT, Vec::new());
        for _ in 0..5000 {
            let start = rng.usize(..=model.len());
            let range = start..rng.usize(start..=model.len());
            let longest = *rng.choice(&[3, 40, 2000]).unwrap();
            let inserted: Vec<u8> = (0..rng.usize(..longest)).map(|_| rng.u8(..)).collect();
            if rng.u8(..8) == 0 {
                value =
                    Value::within(&[&[1, 2], &model[..], &[3]].concat().into(), 2..model.len() + 2);
            }
            let held = rng.bool().then(|| (value.clone(), model.clone()));
            value.splice(range.clone(), &inserted);
            model.splice(range, inserted);
            assert_eq!(*value, *model);
            assert!(held.is_none_or(|(value, model)| *value == *model));
        }
    }
}
