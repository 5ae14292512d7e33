//! The value of `notify-keyspace-events`.

use std::fmt;

bitflags::bitflags! {
    /// Which events are published, and on which channels.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Classes: u32 {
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
        /// Never happens: there are no arrays.
        const ARRAY = 1 << 10;
        const NEW = 1 << 11;
        const OVERWRITTEN = 1 << 12;
        const TYPE_CHANGED = 1 << 13;
        const KEYSPACE = 1 << 14;
        const KEYEVENT = 1 << 15;
        const MISS = 1 << 16;
        const SUBKEYSPACE = 1 << 17;
        const SUBKEYEVENT = 1 << 18;
        const SUBKEYSPACE_ITEM = 1 << 19;
        const SUBKEYSPACE_EVENT = 1 << 20;
    }
}

/// The letter of each bit, lowest first.
const LETTERS: &[u8] = b"g$lshzxetdanocKEmSTIV";

/// What `A` stands for: all below [`Classes::NEW`].
const USUAL: Classes = Classes::from_bits_retain(Classes::NEW.bits() - 1);

/// The channels that name hash fields.
const FIELD_CHANNELS: Classes = Classes::SUBKEYSPACE
    .union(Classes::SUBKEYEVENT)
    .union(Classes::SUBKEYSPACE_ITEM)
    .union(Classes::SUBKEYSPACE_EVENT);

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
        let channels = Self::KEYSPACE | Self::KEYEVENT | FIELD_CHANNELS;
        self.intersects(channels) && !channels.contains(self)
    }

    /// Whether events are published with the hash fields that they concern.
    pub fn name_fields(self) -> bool {
        self.contains(Self::HASH) && self.intersects(FIELD_CHANNELS)
    }
}

impl fmt::Display for Classes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = if self.contains(USUAL) { ("A", *self - USUAL) } else { ("", *self) };
        let letter = |class: Self| char::from(LETTERS[class.bits().trailing_zeros() as usize]);
        write!(f, "{start}{}", rest.iter().map(letter).collect::<String>())
    }
}
