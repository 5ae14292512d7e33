//! The items of a listpack. Each is followed by its own size, for walking backwards.
//!
//! ```text
//! integer   0xxxxxxx  |  110xxxxx (1)  |  0xf1 (2)  |  0xf2 (3)  |  0xf3 (4)  |  0xf4 (8)
//! string    10xxxxxx bytes  |  1110xxxx (1) bytes  |  0xf0 (4) bytes
//! size      seven bits to a byte, highest first, with the top bit set in all but the first
//! ```

use super::packed::{END, Item, take, take_integer};
use crate::number::parse_i64;

const HEADER_LEN: usize = 6;

fn size_bytes(size: usize) -> impl Iterator<Item = u8> {
    let count = size.ilog2() / 7 + 1;
    let byte = move |index| (size >> (7 * index)) as u8 & 127 | u8::from(index + 1 < count) << 7;
    (0..count).rev().map(byte)
}

#[inline]
pub(super) fn take_item<'a>(rest: &mut &'a [u8]) -> Option<Item<'a>> {
    let len_before = rest.len();
    let [marker] = take(rest)?;
    let item = match marker {
        ..0x80 => Item::Integer(marker.into()),
        0x80..0xc0 => Item::Bytes(rest.split_off(..usize::from(marker & 0x3f))?),
        0xc0..0xe0 => {
            Item::Integer((i16::from_be_bytes([marker, take::<1>(rest)?[0]]) << 3 >> 3).into())
        }
        0xe0..0xf0 => {
            let len = u16::from_be_bytes([marker & 0x0f, take::<1>(rest)?[0]]);
            Item::Bytes(rest.split_off(..len.into())?)
        }
        0xf0 => {
            let len = u32::from_le_bytes(take(rest)?);
            Item::Bytes(rest.split_off(..len as usize)?)
        }
        0xf1..=0xf3 => Item::Integer(take_integer(rest, usize::from(marker - 0xf1) + 2)?),
        0xf4 => Item::Integer(take_integer(rest, 8)?),
        _ => return None,
    };
    // Redis 7.4 and earlier put a zero before a size of 2^14 - 1, 2^21 - 1 or 2^28 - 1.
    let size = len_before - rest.len();
    let mut stated = usize::from(take::<1>(rest)?[0]);
    while stated < size {
        stated = stated << 7 | usize::from(take::<1>(rest)?[0].checked_sub(128)?);
    }
    (stated == size).then_some(item)
}

/// Items on their way into a listpack.
#[derive(Default)]
pub(super) struct Listpack {
    items: Vec<u8>,
    count: usize,
}

impl Listpack {
    pub fn push_integer(&mut self, number: i64) {
        let bytes = number.to_le_bytes();
        let (marker, width) = match number {
            0..0x80 => (bytes[0], 0),
            -0x1000..0x1000 => (0xc0 | bytes[1] & 0x1f, 1),
            -0x8000..0x8000 => (0xf1, 2),
            -0x80_0000..0x80_0000 => (0xf2, 3),
            -0x8000_0000..0x8000_0000 => (0xf3, 4),
            _ => (0xf4, 8),
        };
        self.push(&[&[marker], &bytes[..width]]);
    }

    pub fn push_text(&mut self, text: &[u8]) {
        let len = (text.len() as u32).to_le_bytes();
        match (parse_i64(text), text.len()) {
            (Some(number), _) => self.push_integer(number),
            (_, ..64) => self.push(&[&[0x80 | len[0]], text]),
            (_, ..4096) => self.push(&[&[0xe0 | len[1], len[0]], text]),
            _ => self.push(&[&[0xf0], &len, text]),
        }
    }

    fn push(&mut self, parts: &[&[u8]]) {
        let start = self.items.len();
        for part in parts {
            self.items.extend_from_slice(part);
        }
        self.items.extend(size_bytes(self.items.len() - start));
        self.count += 1;
    }

    /// Passes to `write` the parts of the listpack that holds these items and then `more`. `None`
    /// if no listpack can be that large.
    pub fn joined<T>(&self, more: &Self, write: impl FnOnce(&[&[u8]]) -> T) -> Option<T> {
        let size = u32::try_from(HEADER_LEN + self.items.len() + more.items.len() + 1).ok()?;
        let count = u16::try_from(self.count + more.count).unwrap_or(u16::MAX);
        Some(write(&[&size.to_le_bytes(), &count.to_le_bytes(), &self.items, &more.items, &[END]]))
    }
}
