//! Reading and writing Redis's RDB and append-only files. Everything here blocks, and none of it may
//! be called under the execution lock.

mod age;
mod append_only;
mod first_start;
pub mod input;
mod load;
pub mod output;
mod redis_files;
mod saves;
pub mod takeover;
mod write;

use anyhow::anyhow;
use thermocline_storage::{Stop, TransferError};

pub use self::first_start::{Holding, import_redis_files, settle};
pub use self::load::{Expired, Loaded, load_rdb, load_slots};
pub use self::redis_files::RedisFiles;
pub use self::saves::{Save, discard_unfinished_save, save_at_exit, save_if_due, save_in_turn};
pub use self::write::{Contents, find_needs, write_rdb};

/// Turns an error into a message for an operator. No transaction here is ever retried, so every
/// `Stop` is a failure.
pub fn explain(error: impl Into<TransferError>) -> anyhow::Error {
    match error.into() {
        TransferError::Rdb(error) => error.into(),
        TransferError::Stop(Stop::Failed(failure)) if failure.is_refusal() => {
            anyhow!("the data does not fit on the disk, or within maxdisk")
        }
        TransferError::Stop(Stop::Failed(failure)) => failure.into(),
        TransferError::Stop(stop) => anyhow!("a transaction has stopped with {stop:?}"),
    }
}
