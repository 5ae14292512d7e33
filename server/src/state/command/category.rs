//! A command's ACL categories, which follow from its group and its declaration.

use super::{Command, Flags};

bitflags::bitflags! {
    /// In the order in which Redis lists them.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Categories: u32 {
        const KEYSPACE = 1;
        const READ = 1 << 1;
        const WRITE = 1 << 2;
        const SET = 1 << 3;
        const SORTEDSET = 1 << 4;
        const LIST = 1 << 5;
        const HASH = 1 << 6;
        const STRING = 1 << 7;
        const BITMAP = 1 << 8;
        const HYPERLOGLOG = 1 << 9;
        const GEO = 1 << 10;
        const STREAM = 1 << 11;
        const PUBSUB = 1 << 12;
        const ADMIN = 1 << 13;
        const FAST = 1 << 14;
        const SLOW = 1 << 15;
        const BLOCKING = 1 << 16;
        const DANGEROUS = 1 << 17;
        const CONNECTION = 1 << 18;
        const TRANSACTION = 1 << 19;
        const SCRIPTING = 1 << 20;
        const BLOOM = 1 << 21;
        const JSON = 1 << 22;
    }
}

impl Categories {
    /// The one category of this name, which is in any letter case and has no `@`.
    pub fn named(name: &[u8]) -> Option<Self> {
        let mut all = Self::all().iter_names();
        all.find_map(|(known, category)| {
            name.eq_ignore_ascii_case(known.as_bytes()).then_some(category)
        })
    }

    /// In lower case, without the `@`.
    pub fn names(self) -> impl Iterator<Item = String> {
        self.iter_names().map(|(name, _)| name.to_ascii_lowercase())
    }
}

impl Command {
    pub fn categories(&self) -> Categories {
        let has = |flag| self.flags.contains(flag);
        let mut categories = self.subjects.unwrap_or(Categories::empty());
        // A script is not `@read`, since each command that it calls is checked separately.
        categories.set(Categories::READ, has(Flags::READONLY) && !has(Flags::RUNS_SCRIPT));
        categories.set(Categories::WRITE, has(Flags::WRITE));
        categories.set(Categories::BLOCKING, has(Flags::BLOCKING));
        categories |= if has(Flags::FAST) { Categories::FAST } else { Categories::SLOW };
        if has(Flags::ADMIN) {
            categories |= Categories::ADMIN | Categories::DANGEROUS;
        }
        categories
    }
}
