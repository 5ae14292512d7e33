//! Every setting, declared once. `config/thermocline.conf` explains them to users.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

use super::format::{Addresses, Budget, Choice, Directory, Format, Integer, Size};
use super::{BindAddress, Fsync, machine};

/// What `CONFIG SET` may do with a setting.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Changeable,
    Immutable,
    /// Immutable, and refused in other words: it would let a client choose where files go.
    Protected,
}

pub(super) struct Setting {
    /// The name, then its aliases.
    pub names: &'static [&'static str],
    pub access: Access,
    /// Whether the value is a list of words.
    pub is_list: bool,
    /// Stores a value, or says what is wrong with it.
    pub parse: fn(&mut Settings, &[u8]) -> Result<(), String>,
    pub print: fn(&Settings) -> String,
}

/// The setting with this name or alias in any letter case, and the table's spelling of that name.
pub(super) fn find(name: &[u8]) -> Option<(&'static str, &'static Setting)> {
    SETTINGS.iter().find_map(|setting| {
        let known = setting.names.iter().find(|known| name.eq_ignore_ascii_case(known.as_bytes()));
        Some((*known?, setting))
    })
}

/// Derives the struct, its defaults and the table from one list. A row is
/// `"name" | "alias" => field: Type = default, access, format;`.
macro_rules! settings {
    (
        $($(#[$doc:meta])* $($name:literal)|+ =>
            $field:ident: $type:ty = $default:expr, $access:ident, $format:expr;)*
        fixed { $($fixed_name:literal = $fixed_value:literal, $reason:literal;)* }
    ) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        pub(super) static SETTINGS: &[Setting] = &[
            $(Setting {
                names: &[$($name),+],
                access: Access::$access,
                is_list: is_list::<$type, _>(&$format),
                parse: |settings, text| $format.parse(text).map(|value| settings.$field = value),
                print: |settings| $format.print(&settings.$field),
            },)*
            $(Setting {
                names: &[$fixed_name],
                access: Access::Changeable,
                is_list: true,
                parse: |_, text| {
                    let agrees = text.eq_ignore_ascii_case($fixed_value.as_bytes());
                    if agrees { Ok(()) } else { Err($reason.to_owned()) }
                },
                print: |_| $fixed_value.to_owned(),
            },)*
        ];
    };
}

const fn is_list<T, F: Format<T>>(_: &F) -> bool {
    F::IS_LIST
}

const KB: i64 = 1 << 10;
const MB: i64 = 1 << 20;

const COUNT: Integer = Integer(0..=i64::MAX);
const SIZE: Size = Size(0..=i64::MAX);

const LOOPBACK: [BindAddress; 2] = [
    BindAddress { ip: IpAddr::V4(Ipv4Addr::LOCALHOST), optional: false },
    BindAddress { ip: IpAddr::V6(Ipv6Addr::LOCALHOST), optional: true },
];

const FSYNC_POLICIES: Choice<Fsync> =
    Choice(&[("everysec", Fsync::EverySecond), ("always", Fsync::Always), ("no", Fsync::Never)]);

const LOG_LEVELS: Choice<LevelFilter> = Choice(&[
    ("debug", LevelFilter::TRACE),
    ("verbose", LevelFilter::DEBUG),
    ("notice", LevelFilter::INFO),
    ("warning", LevelFilter::WARN),
    ("nothing", LevelFilter::OFF),
]);

settings! {
    "port" => port: u16 = 6379, Immutable, Integer(0..=65535);
    "bind" => bind: Vec<BindAddress> = LOOPBACK.into(), Immutable, Addresses;
    "dir" => dir: PathBuf = ".".into(), Protected, Directory;
    /// The memory of the whole process, in bytes. Never 0: that is resolved as it is read.
    "maxmemory" => maxmemory: u64 = machine::default_maxmemory(), Changeable, Budget;
    "appendfsync" => appendfsync: Fsync = Fsync::Always, Changeable, FSYNC_POLICIES;
    "databases" => databases: u32 = 16, Immutable, Integer(1..=65536);
    "loglevel" => loglevel: LevelFilter = LevelFilter::INFO, Changeable, LOG_LEVELS;
    /// 0 means chosen from the core count.
    "io-threads" => io_threads: usize = 0, Immutable, Integer(0..=128);
    "multi-max-size" => multi_max_size: usize = 1 << 30, Changeable, Size(KB..=i64::MAX);

    "hash-max-listpack-entries" | "hash-max-ziplist-entries" =>
        hash_max_listpack_entries: usize = 512, Changeable, COUNT;
    "hash-max-listpack-value" | "hash-max-ziplist-value" =>
        hash_max_listpack_value: usize = 64, Changeable, SIZE;
    "zset-max-listpack-entries" | "zset-max-ziplist-entries" =>
        zset_max_listpack_entries: usize = 128, Changeable, COUNT;
    "zset-max-listpack-value" | "zset-max-ziplist-value" =>
        zset_max_listpack_value: usize = 64, Changeable, SIZE;
    "set-max-listpack-entries" => set_max_listpack_entries: usize = 128, Changeable, COUNT;
    "set-max-listpack-value" => set_max_listpack_value: usize = 64, Changeable, COUNT;
    "set-max-intset-entries" => set_max_intset_entries: usize = 512, Changeable, COUNT;
    /// A number of elements, or if negative a size: -1 is 4 KB, doubling up to -5.
    "list-max-listpack-size" | "list-max-ziplist-size" => list_max_listpack_size: i64 = -2,
        Changeable, Integer(i32::MIN as i64..=i32::MAX as i64);
    "stream-node-max-entries" => stream_node_max_entries: u64 = 100, Changeable, COUNT;
    "stream-node-max-bytes" => stream_node_max_bytes: u64 = 4096, Changeable, SIZE;

    /// The bytes in one node of the on-disk index of a large collection.
    "index-node-size" => index_node_size: usize = 1024, Changeable, Size(32..=64 * KB);
    /// Longer strings are stored in chunks.
    "string-max-inline-size" => string_max_inline_size: usize = 32 << 10, Changeable, Size(0..=MB);
    "string-chunk-size" => string_chunk_size: usize = 8 << 10, Changeable, Size(4..=MB);
    /// The bytes of changed rows that trigger a cut. 0 means derived from `maxmemory`.
    "max-dirty-size" => max_dirty_size: usize = 0, Changeable, SIZE;
    /// The rows that a command may touch before it moves off the execution lock.
    "inline-work-limit" => inline_work_limit: usize = 8192, Changeable, Integer(1..=i64::MAX);

    // Redis's tools ask for these. Each has the one value that is true of this server.
    fixed {
        "save" = "", "argument must be empty: the data is always on disk, without snapshots";
        "appendonly" = "yes", "argument must be 'yes': the journal cannot be turned off";
    }
}
