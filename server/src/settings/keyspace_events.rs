//! The value of `notify-keyspace-events`.

use std::fmt;

bitflags::bitflags! {
    /// Which events are published, and on which channels.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Classes: u16 {
        const GENERIC = 1;
        const STRING = 1 << 1;
        const LIST = 1 << 2;
        const SET = 1 << 3;
        const HASH = 1 << 4;
        const SORTED_SET = 1 << 5;
        const EXPIRED = 1 << 6;
        /// A key was deleted to keep the data within `maxdisk`.
        const EVICTED = 1 << 7;
        const STREAM = 1 << 8;
        /// A write to a type that Redis has in a module.
        const MODULE = 1 << 9;
        const NEW = 1 << 10;
        const KEYSPACE = 1 << 11;
        const KEYEVENT = 1 << 12;
        const MISS = 1 << 13;
    }
}

/// The letter of each bit, lowest first.
const LETTERS: &[u8] = b"g$lshzxetdnKEm";

/// What `A` stands for: all below [`Classes::NEW`].
const USUAL: Classes = Classes::from_bits_retain(Classes::NEW.bits() - 1);

impl Classes {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let class = |letter: &u8| match letter {
            b'A' => Some(USUAL),
            _ => Self::from_bits(1 << LETTERS.iter().position(|known| known == letter)?),
        };
        text.iter().map(class).collect()
    }

    /// Whether any event is published.
    pub fn are_on(self) -> bool {
        let channels = Self::KEYSPACE | Self::KEYEVENT;
        self.intersects(channels) && !channels.contains(self)
    }
}

impl fmt::Display for Classes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = if self.contains(USUAL) { ("A", *self - USUAL) } else { ("", *self) };
        let letter = |class: Self| char::from(LETTERS[class.bits().trailing_zeros() as usize]);
        write!(f, "{start}{}", rest.iter().map(letter).collect::<String>())
    }
}
