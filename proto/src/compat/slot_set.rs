//! Sets of cluster slots.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::slot::SLOT_COUNT;

const WORDS: usize = SLOT_COUNT as usize / 64;

/// A set of slots. As text it is a list of slots and ranges, such as `0-100,205`.
#[derive(Clone, PartialEq, Eq)]
pub struct SlotSet(Box<[u64; WORDS]>);

#[derive(Debug, thiserror::Error)]
#[error("slots are numbers from 0 to 16383, given as in 0-100,205")]
pub struct InvalidSlots;

impl Default for SlotSet {
    fn default() -> Self {
        Self(Box::new([0; WORDS]))
    }
}

impl SlotSet {
    pub fn all() -> Self {
        Self(Box::new([u64::MAX; WORDS]))
    }

    #[inline]
    pub fn contains(&self, slot: u16) -> bool {
        self.0[usize::from(slot / 64)] >> (slot % 64) & 1 == 1
    }

    #[inline]
    pub fn insert(&mut self, slot: u16) {
        self.0[usize::from(slot / 64)] |= 1 << (slot % 64);
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    /// The slots, ascending.
    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.ranges().flatten()
    }

    /// The runs of consecutive slots, ascending.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u16>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let first = self.next(end, true)?;
            end = self.next(first, false).unwrap_or(SLOT_COUNT);
            Some(first..=end - 1)
        })
    }

    /// The first slot from `from` on that is in the set, or else the first that is not.
    fn next(&self, mut from: u16, is_in_set: bool) -> Option<u16> {
        while from < SLOT_COUNT {
            let word = self.0[usize::from(from / 64)];
            let wanted = if is_in_set { word } else { !word } >> (from % 64);
            if wanted != 0 {
                return Some(from + wanted.trailing_zeros() as u16);
            }
            from = (from / 64 + 1) * 64;
        }
        None
    }

    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, |own, others| own | others)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, |own, others| own & others)
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.combine(other, |own, others| own & !others)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.difference(other).is_empty()
    }

    fn combine(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        Self(Box::new(std::array::from_fn(|index| combine(self.0[index], other.0[index]))))
    }
}

impl FromIterator<u16> for SlotSet {
    fn from_iter<I: IntoIterator<Item = u16>>(slots: I) -> Self {
        let mut set = Self::default();
        for slot in slots {
            set.insert(slot);
        }
        set
    }
}

impl fmt::Display for SlotSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, range) in self.ranges().enumerate() {
            let separator = if index == 0 { "" } else { "," };
            write!(formatter, "{separator}{}", range.start())?;
            if range.len() > 1 {
                write!(formatter, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for SlotSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "[{self}]")
    }
}

impl FromStr for SlotSet {
    type Err = InvalidSlots;

    fn from_str(text: &str) -> Result<Self, InvalidSlots> {
        let parse = |text: &str| text.parse().ok().filter(|slot| *slot < SLOT_COUNT);
        let mut set = Self::default();
        for range in text.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let ends = parse(first).zip(parse(last)).filter(|(first, last)| first <= last);
            let (first, last) = ends.ok_or(InvalidSlots)?;
            for slot in first..=last {
                set.insert(slot);
            }
        }
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_gives_back_the_same_set_and_bad_text_is_refused() {
        for text in ["", "0", "0-16383", "3-4,63-64,205,16383"] {
            assert_eq!(text.parse::<SlotSet>().unwrap().to_string(), text);
        }
        assert_eq!("9,1-3,2-4".parse::<SlotSet>().unwrap().to_string(), "1-4,9");
        for text in ["16384", "5-4", "-1", "1-", ",", "1,,2", "a"] {
            assert!(text.parse::<SlotSet>().is_err(), "{text}");
        }
    }
}
