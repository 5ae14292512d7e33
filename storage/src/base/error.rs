//! The ways in which an operation ends without a result.

use std::fmt::Display;
use std::path::Path;

/// Why a transaction stopped. Whatever it had changed is rolled back.
#[derive(Debug)]
pub enum Stop {
    /// Rows are cold. The driver loads them, and runs the transaction again.
    Miss,
    /// This is too much work for the execution lock. The driver runs it again, detached or alone.
    Detach,
    /// A key lock, a write stall or the like blocks the transaction. The driver waits, and runs it
    /// again.
    Wait,
    /// The key holds another type.
    WrongType,
    /// The key's slot is not served here.
    ForeignSlot,
    Failed(Failure),
}

pub type Result<T, E = Stop> = std::result::Result<T, E>;

/// A fault of the disk or the data directory, worded for an operator.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    message: Box<str>,
    refusal: Option<Refusal>,
}

#[derive(Debug, PartialEq, Eq)]
enum Refusal {
    NoRoom,
    Damage,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string().into(), refusal: None }
    }

    pub(crate) fn no_room(message: &str) -> Self {
        Self { message: message.into(), refusal: Some(Refusal::NoRoom) }
    }

    /// Refuses a write to a store whose cold tier has stopped at `damage`.
    pub(crate) fn read_only(damage: &str) -> Self {
        let message = format!("writes are refused, since the data is damaged: {damage}");
        Self { message: message.into(), refusal: Some(Refusal::Damage) }
    }

    /// Whether a write was refused for lack of room, and nothing is wrong with the data.
    pub fn is_refusal(&self) -> bool {
        self.refusal == Some(Refusal::NoRoom)
    }

    /// Whether a write was refused because of damage, which the log has told of already.
    pub fn is_read_only(&self) -> bool {
        self.refusal == Some(Refusal::Damage)
    }

    /// Whether RocksDB has met a bad checksum, or a sector that cannot be read.
    pub(crate) fn is_damage(&self) -> bool {
        self.mentions(&["Corruption", "While pread"])
    }

    /// Whether the volume or a quota ran out of space. RocksDB tells that only in words.
    pub(crate) fn is_out_of_space(&self) -> bool {
        self.mentions(&["No space left on device", "Disk quota exceeded"])
    }

    /// Whether the process lacked a resource or a permission, which says nothing about the data.
    pub(crate) fn is_environmental(&self) -> bool {
        self.is_out_of_space()
            || self.mentions(&[
                "Too many open files",
                "Permission denied",
                "Cannot allocate memory",
            ])
    }

    fn mentions(&self, causes: &[&str]) -> bool {
        causes.iter().any(|cause| self.message.contains(cause))
    }

    /// For `map_err` on an operation on `path`.
    pub(crate) fn at<E: Display>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format_args!("{}: {error}", path.display()))
    }

    /// Ends the process. After a failed write or sync, memory is ahead of the disk for good, so
    /// nothing more may be acknowledged. The next start recovers every acknowledged write.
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
    /// The error for rows that passed their checksums but contradict each other.
    #[cold]
    pub(crate) fn inconsistent(what: &str) -> Self {
        Failure::new(format_args!("stored data is inconsistent: {what}")).into()
    }
}
