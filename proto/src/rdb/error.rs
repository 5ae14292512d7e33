//! Why an RDB cannot be read or written.

use std::fmt::{self, Display};
use std::io;

/// Bytes of a key's name that a message shows.
const NAME_SHOWN_MAX: usize = 200;

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("{0}")]
    Io(io::Error),
    #[error("not an RDB file")]
    NotRdb,
    #[error("RDB version {0} is unknown: those of Redis up to 8.10 and Valkey up to 9.2 are read")]
    Version(u16),
    #[error("the RDB is cut off")]
    CutOff,
    #[error("the RDB is damaged: its checksum is wrong")]
    Checksum,
    #[error("the RDB is damaged: {0}")]
    Damaged(&'static str),
    #[error("the RDB is damaged or of a newer kind: type {0} is unknown")]
    UnknownType(u8),
    #[error("Thermocline cannot hold {0}")]
    Unsupported(String),
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::CutOff } else { Self::Io(error) }
    }
}

/// Displays as a message for an operator, with the key and the byte where those are known.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    problem: Problem,
    key: Option<Vec<u8>>,
    offset: Option<u64>,
}

impl Error {
    #[cold]
    pub(super) fn new(problem: Problem, key: Option<&[u8]>, offset: Option<u64>) -> Self {
        let key = key.map(|name| name[..name.len().min(NAME_SHOWN_MAX)].to_vec());
        Self(Box::new(Details { problem, key, offset }))
    }

    /// The error for a value whose pieces are each well formed, but contradict each other.
    pub fn inconsistent(key: &[u8], what: &'static str) -> Self {
        Self::new(Problem::Damaged(what), Some(key), None)
    }

    /// What the RDB holds and Thermocline cannot, if that is the error.
    pub fn unsupported(&self) -> Option<&str> {
        if let Problem::Unsupported(what) = &self.0.problem { Some(what) } else { None }
    }

    /// The fault of the source or the sink, if the error is no fault of the data.
    pub fn io(&self) -> Option<&io::Error> {
        if let Problem::Io(error) = &self.0.problem { Some(error) } else { None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(Problem::Io(error), None, None)
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { problem, key, offset } = &*self.0;
        write!(out, "{problem}")?;
        if let Some(key) = key {
            write!(out, ", in key \"{}\"", key.escape_ascii())?;
        }
        if let Some(offset) = offset {
            write!(out, ", at byte {offset}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// Why a walk through a value ended early.
pub(super) enum Halt<E> {
    Input(Problem),
    Visitor(E),
}

impl<E> From<Problem> for Halt<E> {
    fn from(problem: Problem) -> Self {
        Self::Input(problem)
    }
}
