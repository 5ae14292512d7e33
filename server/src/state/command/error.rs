//! How a command fails.

use std::borrow::Cow;

use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::Stop;
use thermocline_storage::driver::{Retry, TaskError};

use crate::state::clients::output::Output;

pub type Outcome<T = ()> = Result<T, Error>;

/// Why a command did not finish. Whatever it had written, to the data or to its reply, is taken back.
#[derive(Debug)]
pub enum Error {
    /// The text of an error reply, starting with its code.
    Reply(Cow<'static, [u8]>),
    /// The wrong number of arguments, in a way that the declared arity cannot express.
    Arity,
    Stop(Stop),
}

impl Error {
    pub const SYNTAX: Self = Self::fixed("ERR syntax error");
    pub const NOT_INTEGER: Self = Self::fixed("ERR value is not an integer or out of range");
    pub const NOT_FLOAT: Self = Self::fixed("ERR value is not a valid float");
    pub const NO_SUCH_KEY: Self = Self::fixed("ERR no such key");
    pub const NOT_IN_TRANSACTION: Self =
        Self::fixed("ERR Command not allowed inside a transaction");

    pub const fn fixed(text: &'static str) -> Self {
        Self::Reply(Cow::Borrowed(text.as_bytes()))
    }

    /// An error that quotes a client's argument. As in Redis, a zero byte ends the quotation.
    pub fn quoting(before: &str, argument: &[u8], after: &str) -> Self {
        let argument = argument.split(|byte| *byte == 0).next().unwrap_or_default();
        let argument = &argument[..argument.len().min(4096)];
        Self::Reply([before.as_bytes(), argument, after.as_bytes()].concat().into())
    }

    /// An error that quotes two arguments.
    pub fn quoting_both([before, between, after]: [&str; 3], first: &[u8], second: &[u8]) -> Self {
        match (Self::quoting(before, first, between), Self::quoting("", second, after)) {
            (Self::Reply(start), Self::Reply(end)) => Self::Reply([start, end].concat().into()),
            (error, _) => error,
        }
    }

    /// Refuses a write from a primary whose result depends on `cause`, which differs here.
    pub fn unrepeatable(cause: &str) -> Self {
        format!("ERR its result cannot be repeated here, since it depends on {cause}").into()
    }

    pub(super) fn arity_of(command: &str) -> Self {
        format!("ERR wrong number of arguments for '{command}' command").into()
    }

    /// Whether the error also ends an enclosing `EXEC` or script, as a retry or a disk fault does.
    pub fn stops_transaction(&self) -> bool {
        self.is_retry() || matches!(self, Self::Stop(Stop::Failed(_)))
    }

    /// Whether the command is to run again, rather than be answered.
    pub fn is_retry(&self) -> bool {
        self.retry().is_some()
    }

    #[cold]
    pub fn reply(self, command: &str, out: &mut Output) {
        match self {
            Self::Reply(text) => out.error(text),
            Self::Arity => Self::arity_of(command).reply(command, out),
            Self::Stop(Stop::WrongType) => {
                out.error("WRONGTYPE Operation against a key holding the wrong kind of value");
            }
            Self::Stop(Stop::ForeignSlot) => {
                out.error("ERR This node does not serve the key's slot")
            }
            Self::Stop(Stop::Failed(failure)) if failure.is_refusal() => {
                out.error(format!("OOM {failure}"));
            }
            Self::Stop(Stop::Failed(failure)) if failure.is_read_only() => {
                out.error(format!("IOERR {failure}"));
            }
            Self::Stop(Stop::Failed(failure)) => {
                tracing::error!(command, "{failure}");
                out.error(format!("IOERR {failure}"));
            }
            Self::Stop(stop) => unreachable!("{command} must run again after {stop:?}"),
        }
    }
}

impl TaskError for Error {
    #[inline]
    fn retry(&self) -> Option<Retry> {
        if let Self::Stop(stop) = self { stop.retry() } else { None }
    }
}

impl From<Stop> for Error {
    #[inline]
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<&'static str> for Error {
    fn from(text: &'static str) -> Self {
        Self::fixed(text)
    }
}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self::Reply(text.into_bytes().into())
    }
}
