//! A command's ACL categories, which follow from its family, its flags and its name.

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
    /// Searches the table, so it is not for the path of every request.
    pub fn categories(&self) -> Categories {
        let has = |flag| self.flags.contains(flag);
        let mut categories = self.categories_by_subject();
        let is_script = self.name.starts_with("eval") || self.name.starts_with("fcall");
        categories.set(Categories::READ, has(Flags::READONLY) && !is_script);
        categories.set(Categories::WRITE, has(Flags::WRITE) && !is_script);
        categories |= if has(Flags::FAST) { Categories::FAST } else { Categories::SLOW };
        if has(Flags::ADMIN) {
            categories |= Categories::ADMIN | Categories::DANGEROUS;
        }
        categories
    }

    fn categories_by_subject(&self) -> Categories {
        use Categories as C;
        let of_family = match self.family() {
            "generic" => C::KEYSPACE,
            "sorted-set" => C::SORTEDSET,
            "transactions" => C::TRANSACTION,
            name => C::named(name.as_bytes()).unwrap_or(C::empty()),
        };
        match self.name {
            "blmove" | "blmpop" | "blpop" | "brpop" | "brpoplpush" | "bzmpop" | "bzpopmax"
            | "bzpopmin" | "xread" | "xreadgroup" => of_family | C::BLOCKING,
            "wait" | "waitaof" => C::CONNECTION | C::BLOCKING,
            "sort" | "sort_ro" => C::SET | C::SORTEDSET | C::LIST | C::DANGEROUS,
            "flushall" | "flushdb" | "keys" | "migrate" | "restore" | "swapdb" => {
                C::KEYSPACE | C::DANGEROUS
            }
            "dbsize" => C::KEYSPACE,
            "lastsave" | "role" => C::ADMIN | C::DANGEROUS,
            "info" => C::DANGEROUS,
            "pubsub|help" => C::empty(),
            "asking" | "readonly" | "readwrite" => C::CONNECTION,
            name if name.starts_with("command") => C::CONNECTION,
            _ => of_family,
        }
    }
}
