//! The bytes of tree nodes.
//!
//! ```text
//! root   height (1) | items in the tree (6) | last node number (6) | leaf or inner
//! leaf   { length (varint) | item } ...
//! inner  { child's node number (6) | items under it (6) | length (varint) | separator } ...
//!        then, in a sorted tree, a directory: { child's offset (4) } ... | children (4)
//! ```
//!
//! Every item under a child is at least its separator, and less than the next child's. The first
//! child's separator means nothing. A positional tree's separators are all empty, so its children
//! have one size and need no directory. A node's *entries* are its bytes without the directory.

use std::cmp::Ordering;
use std::ops::Range;

use smallvec::SmallVec;

use super::Order;
use crate::base::row::{U48_LEN, U48_MAX, read_u48, read_u64, u48};

pub(crate) type Buffer = SmallVec<[u8; 128]>;

pub(super) const ROOT_HEADER_LEN: usize = 1 + 2 * U48_LEN;
pub(super) const CHILD_HEADER_LEN: usize = 2 * U48_LEN;
pub(super) const POSITIONAL_CHILD_LEN: usize = CHILD_HEADER_LEN + 1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct RootHeader {
    /// Zero when the root is a leaf.
    pub height: u8,
    pub len: u64,
    pub last_number: u64,
}

impl RootHeader {
    /// Decodes the header at the start of a root. An absent root reads as an empty tree.
    #[inline]
    pub fn read(root: &[u8]) -> Self {
        let Some((&height, rest)) = root.split_first() else { return Self::default() };
        Self { height, len: read_u48(rest), last_number: read_u48(&rest[U48_LEN..]) }
    }

    #[inline]
    pub fn bytes(self) -> [u8; ROOT_HEADER_LEN] {
        let mut bytes = [self.height; ROOT_HEADER_LEN];
        bytes[1..].copy_from_slice([u48(self.len), u48(self.last_number)].as_flattened());
        debug_assert!(Self::read(&bytes) == self, "a root's numbers fit in six bytes");
        bytes
    }
}

/// Appends the total length of `parts` as a varint, then the parts.
#[inline]
pub(crate) fn push_sized(buffer: &mut Buffer, parts: &[&[u8]]) {
    push_len(buffer, parts.iter().map(|part| part.len()).sum());
    for part in parts {
        buffer.extend_from_slice(part);
    }
}

#[inline]
pub(super) fn push_len(buffer: &mut Buffer, mut len: usize) {
    while len >= 0x80 {
        buffer.push(len as u8 | 0x80);
        len >>= 7;
    }
    buffer.push(len as u8);
}

/// Where the bytes lie that [`push_sized`] wrote at `offset`.
#[inline]
pub(crate) fn sized_at(bytes: &[u8], mut offset: usize) -> Range<usize> {
    if let len @ ..0x80 = bytes[offset] {
        return offset + 1..offset + 1 + usize::from(len);
    }
    let mut len = 0;
    let mut shift = 0;
    loop {
        let byte = bytes[offset];
        offset += 1;
        len |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return offset..offset + len;
        }
        shift += 7;
    }
}

/// All that [`push_sized`] has written to `bytes`.
#[inline]
pub(crate) fn sized_items(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let item = (!bytes.is_empty()).then(|| sized_at(bytes, 0))?;
        let (item, rest) = bytes[item.start..].split_at(item.len());
        bytes = rest;
        Some(item)
    })
}

/// The offset of a leaf's item that has `count` items before it.
#[inline]
pub(super) fn skip(leaf: &[u8], count: u64) -> usize {
    // Each step would have to wait for the length that the previous one has read. Many tiny items
    // often have one length, and checking that guess does not wait.
    if count >= 32
        && let len @ ..0x80 = leaf[0]
    {
        let stride = usize::from(len) + 1;
        let end = count as usize * stride;
        if leaf.get(..end).is_some_and(|items| items.chunks(stride).all(|item| item[0] == len)) {
            return end;
        }
    }
    (0..count).fold(0, |offset, _| sized_at(leaf, offset).end)
}

#[derive(Clone, Copy)]
pub(super) struct Child<'a> {
    pub number: u64,
    pub count: u64,
    pub separator: &'a [u8],
}

impl<'a> Child<'a> {
    /// The child at `offset`, and the offset of the next.
    #[inline]
    pub fn at(node: &'a [u8], offset: usize) -> (Self, usize) {
        let separator = sized_at(node, offset + CHILD_HEADER_LEN);
        let number = read_u48(&node[offset..]);
        let count = read_u48(&node[offset + U48_LEN..]);
        (Self { number, count, separator: &node[separator.clone()] }, separator.end)
    }

    pub fn push_to(self, buffer: &mut Buffer) {
        // `Tree::descend` asserts the same when it reads a child.
        debug_assert!(self.count > 0 && self.number != super::ROOT);
        buffer.extend_from_slice([u48(self.number), u48(self.count)].as_flattened());
        push_sized(buffer, &[self.separator]);
    }
}

/// The directory that follows a node's `entries`. Only the inner nodes of sorted trees have one.
pub(super) fn directory(entries: &[u8], height: u8, order: Order) -> Buffer {
    if height == 0 || order == Order::Positional || entries.is_empty() {
        return Buffer::new();
    }
    let word = |number: usize| (number as u32).to_be_bytes();
    let mut directory: Buffer = offsets(entries, height).flat_map(word).collect();
    directory.extend(word(directory.len() / 4));
    directory
}

/// An inner node, with its children by index.
#[derive(Clone, Copy)]
pub(super) struct Inner<'a> {
    pub entries: &'a [u8],
    pub len: usize,
    offsets: &'a [[u8; 4]],
}

impl<'a> Inner<'a> {
    #[inline]
    pub fn of(node: &'a [u8], order: Order) -> Self {
        match node.split_last_chunk().filter(|_| order == Order::Sorted) {
            Some((rest, len)) => {
                let len = u32::from_be_bytes(*len) as usize;
                let (entries, offsets) = rest.split_at(rest.len() - 4 * len);
                Self { entries, len, offsets: offsets.as_chunks().0 }
            }
            None => Self { entries: node, len: node.len() / POSITIONAL_CHILD_LEN, offsets: &[] },
        }
    }

    #[inline]
    pub fn offset(self, index: usize) -> usize {
        let listed = self.offsets.get(index).map(|offset| u32::from_be_bytes(*offset) as usize);
        listed.unwrap_or(index * POSITIONAL_CHILD_LEN)
    }

    #[inline]
    pub fn child(self, index: usize) -> Child<'a> {
        Child::at(self.entries, self.offset(index)).0
    }

    #[inline]
    pub fn count(self, index: usize) -> u64 {
        // Reading a whole word is cheaper than reading six bytes.
        read_u64(&self.entries[self.offset(index) + CHILD_HEADER_LEN - 8..]) & U48_MAX
    }

    /// The child under which `target` belongs.
    #[inline]
    pub fn child_for(self, target: &Target<'_>) -> usize {
        self.offsets[1..].partition_point(|offset| {
            let separator =
                sized_at(self.entries, u32::from_be_bytes(*offset) as usize + CHILD_HEADER_LEN);
            target.compare(self.entries, separator, Ordering::is_le)
        })
    }

    /// The items before a child, given the node's `total`. Counts from the nearer end.
    #[inline]
    pub fn items_before(self, index: usize, total: u64) -> u64 {
        let sum = |children: Range<usize>| children.map(|index| self.count(index)).sum::<u64>();
        if index <= self.len / 2 { sum(0..index) } else { total - sum(index..self.len) }
    }

    /// The child with the node's `nth` item, and the items before that child.
    #[inline]
    pub fn child_holding(self, nth: u64, total: u64) -> (usize, u64) {
        let mut index = 0;
        let mut before = 0;
        if nth > total / 2 {
            index = self.len - 1;
            before = total - self.count(self.len - 1);
        }
        while before > nth {
            before -= self.count(index - 1);
            index -= 1;
        }
        while index + 1 < self.len && before + self.count(index) <= nth {
            before += self.count(index);
            index += 1;
        }
        (index, before)
    }
}

/// The offset of each entry of a node, which is an item or a child.
pub(super) fn offsets(node: &[u8], height: u8) -> impl Iterator<Item = usize> {
    let header_len = if height == 0 { 0 } else { CHILD_HEADER_LEN };
    let within = |offset: &usize| *offset < node.len();
    let next = move |offset: &usize| Some(sized_at(node, offset + header_len).end).filter(within);
    std::iter::successors(Some(0).filter(within), next)
}

/// The number of items in or under a node.
pub(super) fn count(node: &[u8], height: u8) -> u64 {
    let items = |offset| if height == 0 { 1 } else { Child::at(node, offset).0.count };
    offsets(node, height).map(items).sum()
}

pub(super) fn last_item(leaf: &[u8]) -> &[u8] {
    &leaf[sized_at(leaf, offsets(leaf, 0).last().unwrap_or(0))]
}

/// The shortest prefix of `right` that is greater than `left`.
pub(super) fn separator<'a>(left: &[u8], right: &'a [u8]) -> &'a [u8] {
    let shared = left.iter().zip(right).take_while(|(a, b)| a == b).count();
    &right[..=shared]
}

/// Halves `span` of `content` until each piece fits `limit` or cannot be halved.
pub(super) fn divide(
    content: &[u8],
    span: Range<usize>,
    height: u8,
    limit: usize,
    pieces: &mut Vec<Range<usize>>,
) {
    // An inner node needs two children to be worth a level.
    let entries_min = if height == 0 { 1 } else { 2 };
    let starts: Vec<_> = offsets(&content[span.clone()], height).collect();
    let allowed = starts.get(entries_min..(starts.len() + 1).saturating_sub(entries_min));
    let middle = allowed.unwrap_or_default().iter().min_by_key(|at| at.abs_diff(span.len() / 2));
    match middle.filter(|_| span.len() > limit) {
        Some(middle) => {
            divide(content, span.start..span.start + middle, height, limit, pieces);
            divide(content, span.start + middle..span.end, height, limit, pieces);
        }
        None => pieces.push(span),
    }
}

/// An item to search for. Most comparisons end within one word, without a call to `memcmp`.
pub(super) struct Target<'a> {
    bytes: &'a [u8],
    word: u64,
}

impl<'a> Target<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        let word = bytes.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            padded
        });
        Self { bytes, word: u64::from_be_bytes(word) }
    }

    /// Whether the bytes at `range` of `node` are less than the target. This is tuned for a walk
    /// along a leaf, where they usually are.
    #[inline(always)]
    pub fn is_after(&self, node: &[u8], range: Range<usize>) -> bool {
        // The eight bytes read here may run past a short item. Extra bytes can only make the word
        // greater, so if the word is still less than the target's, the item is less too.
        node[range.start..].first_chunk().is_some_and(|word| u64::from_be_bytes(*word) < self.word)
            || self.compare(node, range, Ordering::is_lt)
    }

    /// Compares the bytes at `range` of `node` with the target, and applies `is_wanted` to the
    /// result. It branches only if the first eight bytes do not decide, so the processor can overlap two
    /// binary searches.
    #[inline(always)]
    fn compare(&self, node: &[u8], range: Range<usize>, is_wanted: fn(Ordering) -> bool) -> bool {
        // The word may run past a short item, and decides if it differs before that. Masking it instead
        // would make each step of a search wait for the item's length.
        if let Some(word) = node[range.start..].first_chunk().copied().map(u64::from_be_bytes)
            && ((word ^ self.word).leading_zeros() / 8) < range.len().min(8) as u32
        {
            return is_wanted(if word < self.word { Ordering::Less } else { Ordering::Greater });
        }
        is_wanted(self.compare_whole(&node[range]))
    }

    #[cold]
    fn compare_whole(&self, item: &[u8]) -> Ordering {
        item.cmp(self.bytes)
    }
}

/// Brings all of a node's cache lines into the processor's cache at once. A walk along the node
/// would otherwise wait for each in turn.
#[inline]
pub(crate) fn touch_lines(node: &[u8]) {
    let lines = node.as_chunks::<64>().0.iter().take(16);
    std::hint::black_box(lines.fold(0, |sum, line| sum ^ line[63]));
}
