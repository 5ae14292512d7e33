//! The byte that starts a record: a value's type, or an opcode.

pub const STRING: u8 = 0;
pub const LIST: u8 = 1;
pub const SET: u8 = 2;
pub const SORTED_SET_TEXT_SCORES: u8 = 3;
pub const HASH: u8 = 4;
pub const SORTED_SET: u8 = 5;
pub const MODULE_EARLY: u8 = 6;
pub const MODULE: u8 = 7;
pub const HASH_ZIPMAP: u8 = 9;
pub const LIST_ZIPLIST: u8 = 10;
pub const SET_INTSET: u8 = 11;
pub const SORTED_SET_ZIPLIST: u8 = 12;
pub const HASH_ZIPLIST: u8 = 13;
pub const LIST_QUICKLIST: u8 = 14;
pub const STREAM: u8 = 15;
pub const HASH_LISTPACK: u8 = 16;
pub const SORTED_SET_LISTPACK: u8 = 17;
pub const LIST_QUICKLIST_2: u8 = 18;
/// Adds the stream's history, and the entries that each group has read.
pub const STREAM_2: u8 = 19;
pub const SET_LISTPACK: u8 = 20;
/// Adds the time at which each consumer was last active.
pub const STREAM_3: u8 = 21;

// From here on, Valkey 9 and Redis differ.

pub const VALKEY_EXPIRING_HASH: u8 = 22;
pub const EXPIRING_HASH_EARLY: u8 = 22;
pub const EXPIRING_HASH_LISTPACK_EARLY: u8 = 23;
pub const EXPIRING_HASH: u8 = 24;
pub const EXPIRING_HASH_LISTPACK: u8 = 25;
/// Adds the ids by which `XADD IDMP` spots a repeated entry.
pub const STREAM_4: u8 = 26;
/// Adds the pending entries that `XNACK` has released.
pub const STREAM_5: u8 = 27;
pub const ARRAY: u8 = 28;
/// A compact hash brings its template along, and a templated one refers to one of its file.
pub const COMPACT_HASH_LISTPACK: u8 = 29;
pub const TEMPLATED_HASH_LISTPACK: u8 = 30;
pub const COMPACT_HASH: u8 = 31;
pub const TEMPLATED_HASH: u8 = 32;
pub const VALKEY_PATH_HASH: u8 = 23;

/// Our own, and only between the nodes of a cluster: keys in the form in which they are stored.
pub const SHIPMENT: u8 = 200;
pub const HASH_TEMPLATE: u8 = 242;
pub const VALKEY_SLOT_IMPORT: u8 = 243;
pub const KEY_METADATA: u8 = 243;
pub const SLOT_INFO: u8 = 244;
pub const LIBRARY: u8 = 245;
/// Written only by release candidates of Redis 7.0.
pub const FUNCTION_EARLY: u8 = 246;
pub const MODULE_AUX: u8 = 247;
pub const IDLE_TIME: u8 = 248;
pub const FREQUENCY: u8 = 249;
pub const AUX: u8 = 250;
pub const DATABASE_SIZE: u8 = 251;
pub const DEADLINE: u8 = 252;
pub const DEADLINE_SECONDS: u8 = 253;
pub const SELECT: u8 = 254;
pub const END: u8 = 255;
