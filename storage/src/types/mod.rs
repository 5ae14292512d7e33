//! The data types, a folder each. Each wraps an open key: a missing key reads as an empty value, the
//! first write creates it, and a collection's key goes with its last element.
//!
//! A type's folder has its operations, and in `data_type.rs` what every type must provide. The
//! modules beside the folders serve them all.

mod bloom;
mod hash;
pub mod json;
mod list;
mod set;
mod sorted_set;
pub mod stream;
mod string;

mod algebra;
pub(crate) mod data_type;
pub(crate) mod digest;
pub mod footprint;
pub(crate) mod names;
pub(crate) mod rdb;
mod size;
#[cfg(test)]
mod tests;
pub mod value;
pub(crate) mod verify;

pub use self::algebra::{Algebra, Combine, Operation};
pub use self::bloom::{Addition, Bloom};
pub use self::hash::{Hash, Picker, Span};
pub use self::list::{Elements, List, ListWriter};
pub use self::set::{Members, Set, SetBuilder};
pub use self::sorted_set::{
    LexBound, ScoreBound, ScoredMembers, SortedSet, SortedSetBuilder, encode as sortable_score, geo,
};
pub use self::string::StringValue;
pub use self::string::bitmap::{BitOperation, combine_bitmaps};
