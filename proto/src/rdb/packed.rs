//! Reading the containers in which Redis packs small collections into one string.
//!
//! ```text
//! listpack   size (4) | items (2) | item ... | 0xff                      see `listpack`
//! ziplist    size (4) | last item's offset (4) | items (2) | { previous size | item } ... | 0xff
//! zipmap     pairs (1) | { length | field | length | padding (1) | value | padding } ... | 0xff
//! intset     width (4) | items (4) | integer ...                         ascending
//! ```
//!
//! A count of items that has all its bits set is unknown.

use std::ops::Deref;

use super::error::Problem;
use super::listpack;
use crate::number::parse_i64;

pub(super) const END: u8 = 0xff;

/// In a ziplist or a zipmap, announces a size of four bytes.
const LONG: u8 = 0xfe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Container {
    Listpack,
    Ziplist,
    Zipmap,
    Intset,
}

impl Container {
    pub fn malformed(self) -> Problem {
        Problem::Damaged(match self {
            Self::Listpack => "a listpack is malformed",
            Self::Ziplist => "a ziplist is malformed",
            Self::Zipmap => "a zipmap is malformed",
            Self::Intset => "an intset is malformed",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Item<'a> {
    Bytes(&'a [u8]),
    Integer(i64),
}

impl<'a> Item<'a> {
    #[inline]
    pub fn text(self) -> Text<'a> {
        match self {
            Self::Bytes(bytes) => bytes.into(),
            Self::Integer(number) => {
                let mut buffer = itoa::Buffer::new();
                let mut digits = [0; 20];
                let text = buffer.format(number).as_bytes();
                digits[..text.len()].copy_from_slice(text);
                Text(Form::Digits(digits, text.len() as u8))
            }
        }
    }
}

/// Bytes that are borrowed, or the digits of an integer.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a>(Form<'a>);

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Borrowed(&'a [u8]),
    Digits([u8; 20], u8),
}

impl<'a> From<&'a [u8]> for Text<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Form::Borrowed(bytes))
    }
}

impl Deref for Text<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Form::Borrowed(bytes) => bytes,
            Form::Digits(digits, len) => &digits[..usize::from(*len)],
        }
    }
}

#[inline]
pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// A signed integer of `width` bytes.
#[inline]
pub(super) fn take_integer(bytes: &mut &[u8], width: usize) -> Option<i64> {
    let mut word = [0; 8];
    word[8 - width..].copy_from_slice(bytes.split_off(..width)?);
    Some(i64::from_le_bytes(word) >> (64 - 8 * width))
}

fn take_size(bytes: &mut &[u8]) -> Option<usize> {
    match take(bytes)? {
        [END] => None,
        [LONG] => Some(u32::from_le_bytes(take(bytes)?) as usize),
        [size] => Some(size.into()),
    }
}

/// A walk through a container, which checks it on the way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Items<'a> {
    container: Container,
    rest: &'a [u8],
    read: u64,
    declared: Option<u64>,
    /// A ziplist's previous item's size, or an intset's width.
    size: usize,
    previous: Option<i64>,
}

impl<'a> Items<'a> {
    pub fn of(container: Container, bytes: &'a [u8]) -> Result<Self, Problem> {
        let mut items =
            Self { container, rest: bytes, read: 0, declared: None, size: 0, previous: None };
        items.take_header().ok_or(container.malformed())?;
        Ok(items)
    }

    fn take_header(&mut self) -> Option<()> {
        let len = self.rest.len();
        let rest = &mut self.rest;
        if self.container == Container::Intset {
            self.size = u32::from_le_bytes(take(rest)?) as usize;
            self.declared = Some(u32::from_le_bytes(take(rest)?).into());
            return matches!(self.size, 2 | 4 | 8).then_some(());
        }
        *rest = rest.strip_suffix(&[END])?;
        if self.container == Container::Zipmap {
            let [pairs] = take(rest)?;
            self.declared = (pairs < LONG).then_some(2 * u64::from(pairs));
            return Some(());
        }
        let size = u32::from_le_bytes(take(rest)?);
        if self.container == Container::Ziplist {
            take::<4>(rest)?;
        }
        let count = u16::from_le_bytes(take(rest)?);
        self.declared = (count != u16::MAX).then_some(count.into());
        (size as usize == len).then_some(())
    }

    #[inline]
    pub fn next(&mut self) -> Result<Option<Item<'a>>, Problem> {
        if self.rest.is_empty() && self.declared.is_none_or(|declared| declared == self.read) {
            return Ok(None);
        }
        self.expect().map(Some)
    }

    /// The next item, which must exist.
    #[inline]
    pub fn expect(&mut self) -> Result<Item<'a>, Problem> {
        let item = match self.container {
            Container::Listpack => listpack::take_item(&mut self.rest),
            Container::Ziplist => self.take_from_ziplist(),
            Container::Zipmap => self.take_from_zipmap(),
            Container::Intset => self.take_from_intset(),
        };
        self.read += 1;
        item.ok_or_else(|| self.container.malformed())
    }

    #[inline]
    pub fn integer(&mut self) -> Result<i64, Problem> {
        match self.expect()? {
            Item::Integer(number) => Ok(number),
            Item::Bytes(bytes) => parse_i64(bytes).ok_or_else(|| self.container.malformed()),
        }
    }

    /// Checks the next `count` items, and returns them.
    pub fn run(&mut self, count: usize) -> Result<Texts<'a>, Problem> {
        let items = *self;
        (0..count).try_for_each(|_| self.expect().map(drop)).map(|()| Texts { items, left: count })
    }

    fn take_from_ziplist(&mut self) -> Option<Item<'a>> {
        let len_before = self.rest.len();
        let rest = &mut self.rest;
        take_size(rest).filter(|previous| *previous == self.size)?;
        let [marker] = take(rest)?;
        let item = match marker {
            ..0x40 => Item::Bytes(rest.split_off(..marker.into())?),
            0x40..0x80 => {
                let len = u16::from_be_bytes([marker & 0x3f, take::<1>(rest)?[0]]);
                Item::Bytes(rest.split_off(..len.into())?)
            }
            0x80..0xc0 => {
                let len = u32::from_be_bytes(take(rest)?);
                Item::Bytes(rest.split_off(..len as usize)?)
            }
            0xfe => Item::Integer(take_integer(rest, 1)?),
            0xc0 => Item::Integer(take_integer(rest, 2)?),
            0xf0 => Item::Integer(take_integer(rest, 3)?),
            0xd0 => Item::Integer(take_integer(rest, 4)?),
            0xe0 => Item::Integer(take_integer(rest, 8)?),
            0xf1..0xfe => Item::Integer((marker - 0xf1).into()),
            _ => return None,
        };
        self.size = len_before - rest.len();
        Some(item)
    }

    fn take_from_zipmap(&mut self) -> Option<Item<'a>> {
        let is_value = self.read % 2 == 1;
        let rest = &mut self.rest;
        let len = take_size(rest)?;
        let [padding] = if is_value { take(rest)? } else { [0] };
        Some(Item::Bytes(&rest.split_off(..len + usize::from(padding))?[..len]))
    }

    fn take_from_intset(&mut self) -> Option<Item<'a>> {
        let number = take_integer(&mut self.rest, self.size)?;
        (self.previous.replace(number) < Some(number)).then_some(Item::Integer(number))
    }
}

/// Items that have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Texts<'a> {
    items: Items<'a>,
    left: usize,
}

impl<'a> Iterator for Texts<'a> {
    type Item = Text<'a>;

    #[inline]
    fn next(&mut self) -> Option<Text<'a>> {
        self.left = self.left.checked_sub(1)?;
        self.items.expect().ok().map(Item::text)
    }
}
