//! The list of data types. After adding one here, follow the compiler's errors.

macro_rules! kinds {
    ($($kind:ident = $number:literal, $name:literal;)*) => {
        /// The type of a key's value. Its number is stored in the key's header.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($kind = $number,)*
        }

        impl Kind {
            /// In the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// As `TYPE` gives it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }

        const _: () = {
            $(assert!(matches!(Kind::ALL[$number], Kind::$kind), "the numbers must count from 0");)*
        };
    };
}

kinds! {
    String = 0, "string";
    Hash = 1, "hash";
    SortedSet = 2, "zset";
    List = 3, "list";
    Set = 4, "set";
    Stream = 5, "stream";
    Bloom = 6, "MBbloom--";
    Json = 7, "ReJSON-RL";
}
