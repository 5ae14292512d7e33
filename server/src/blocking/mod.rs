//! Commands that wait for data.
//!
//! A blocking command is an ordinary data handler. If it finds nothing, it writes no reply of its
//! own and ends with [`Block::wait`]:
//!
//! ```text
//! let timeout = Timeout::seconds(last_argument)?;
//! for key in keys.clone() { /* pop, reply and return, if there is anything */ }
//! Block::on(keys, Kind::List, timeout).wait(out)
//! ```
//!
//! - That is a success, so what the handler has written to the data commits.
//! - Whenever a transaction has changed one of the keys and it holds the awaited type, the handler
//!   runs again from its start. Its reply or its error ends the wait. If it blocks again, it keeps
//!   its place in line and its first deadline, keys and rewritten request.
//! - On timeout the reply is a null array. Within `MULTI` or a script nothing waits, and the reply
//!   is a null array at once, or see [`Block::null_if_nested`].

mod timeout;
mod waiter;
mod waiters;

use thermocline_proto::reply::ReplyWriter;
use thermocline_proto::request::OwnedRequest;
use thermocline_storage::Kind;

pub use self::timeout::Timeout;
pub use self::waiter::{Attempt, Waiter};
pub use self::waiters::Waiters;
use crate::command::Outcome;
use crate::output::Output;

/// What a command waits for.
#[must_use]
pub struct Block {
    keys: OwnedRequest,
    kind: Kind,
    timeout: Timeout,
    rewritten: Option<OwnedRequest>,
    needs_keys: bool,
    is_null_if_nested: bool,
}

impl Block {
    /// Waits for any of `keys`, in the selected database, to change and hold a `kind`.
    pub fn on<'k>(keys: impl IntoIterator<Item = &'k [u8]>, kind: Kind, timeout: Timeout) -> Self {
        let keys = keys.into_iter().collect();
        Self { keys, kind, timeout, rewritten: None, needs_keys: false, is_null_if_nested: false }
    }

    /// Where nothing may wait, replies with a plain null, as `BLMOVE` does.
    pub fn null_if_nested(self) -> Self {
        Self { is_null_if_nested: true, ..self }
    }

    /// Runs again as `request`, a whole request for the same command: `XREAD` with `$` resolved.
    pub fn rerun_as(self, request: OwnedRequest) -> Self {
        Self { rewritten: Some(request), ..self }
    }

    /// Also runs again once a key is gone or holds another type, so that `XREADGROUP` can fail.
    pub fn needs_keys(self) -> Self {
        Self { needs_keys: true, ..self }
    }

    /// The handler's last act.
    pub fn wait(self, out: &mut Output) -> Outcome {
        if self.is_null_if_nested {
            out.null();
        } else {
            out.null_array();
        }
        out.block = Some(Box::new(self));
        Ok(())
    }
}
