//! The ways in which an operation ends without a result.

use std::fmt::Display;
use std::path::Path;

/// Why a transaction stopped. Whatever it had changed is rolled back.
#[derive(Debug)]
pub enum Stop {
    /// Rows are cold. Load them with [`crate::Store::load`], then run again.
    Miss,
    /// Too much work for the execution lock. Run again with [`crate::Store::run_detached`].
    Detach,
    /// Something is in the way. Run again after [`crate::Store::poll_unblocked`].
    Wait,
    /// The key holds another type.
    WrongType,
    Failed(Failure),
}

pub type Result<T, E = Stop> = std::result::Result<T, E>;

/// A fault of the disk or the data directory, worded for an operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(Box<str>);

impl Failure {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(message.to_string().into())
    }

    /// For `map_err` on an operation on `path`.
    pub(crate) fn at<E: Display>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format_args!("{}: {error}", path.display()))
    }

    /// Ends the process. After a failed write or sync, memory is ahead of the disk for good, so
    /// nothing more may be acknowledged; the next start recovers all that was.
    pub(crate) fn fatal(self) -> ! {
        tracing::error!("stopping, since data can no longer be saved: {self}");
        // Not `exit`: that would destroy RocksDB's globals under its running threads.
        std::process::abort()
    }
}

impl From<rocksdb::Error> for Failure {
    fn from(error: rocksdb::Error) -> Self {
        Self::new(error)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Stop {
    /// Rows that passed their checksums contradict each other.
    #[cold]
    pub(crate) fn inconsistent(what: &str) -> Self {
        Failure::new(format_args!("stored data is inconsistent: {what}")).into()
    }
}
