//! The engine joins the tiers under one lock, and runs transactions on them. It knows keys and
//! rows, but no data type.
//!
//! | Module | Job |
//! |---|---|
//! | [`store`], [`state`], [`lock`], [`shared`] | What all threads share, the part that the execution lock guards, and exclusive and shared holds of that lock |
//! | [`txn`], [`entry`] | Transactions in their four modes, and the open key through which all writes go |
//! | [`driver`], [`session`], [`loading`] | Running a transaction again until its rows are loaded and its way is clear |
//! | [`key_locks`], [`pattern`] | Keeping a long writer's keys still while it runs off the lock |
//! | [`read_view`] | Showing a long reader the data as it was when the reader began |
//! | [`slot_table`], [`slots`] | Where the slots of a cluster node lie, who may use them, and replacing them whole |
//! | [`checkpoint`], [`space`], [`memory`] | Moving dirty rows to the cold tier, and staying within the disk and `maxmemory` |
//! | [`working_set`], [`preload`], [`forecast`] | Listing the hot rows, bringing rows in ahead of need, and sizing the hit-rate curve |

pub mod average_ttl;
pub mod catalog;
pub mod changes;
pub mod checkpoint;
pub mod dead_ranges;
pub mod driver;
pub mod entry;
pub mod external;
mod forecast;
mod garbage;
pub mod key_locks;
mod key_set;
pub mod keyspace;
pub mod libraries;
pub mod loading;
pub mod lock;
pub mod memory;
pub mod pattern;
pub mod preload;
pub mod random_key;
mod ration;
pub mod read_view;
pub mod session;
pub mod shared;
pub mod slot_table;
pub mod slots;
pub mod sorter;
pub mod space;
pub mod state;
pub mod store;
pub mod txn;
pub mod working_set;
