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

use std::time::Duration;

use thermocline_proto::reply::ReplyWriter;
use thermocline_proto::request::OwnedRequest;
use thermocline_storage::Kind;
use tokio::time::Instant;

pub use self::timeout::Timeout;
pub use self::waiter::{Attempt, Waiter};
pub use self::waiters::Waiters;
use crate::state::clients::output::Output;
use crate::state::command::Outcome;
use crate::state::replication::AckWait;

/// What happens when a wait times out or is released without being served.
enum Lapse {
    NullArray,
    /// The reply is the count of replicas that have acknowledged. It is also sent once enough have.
    Acks(AckWait),
    /// The command was held back by `CLIENT PAUSE`, and has yet to run.
    Resume,
}

/// What a command waits for.
#[must_use]
pub struct Block {
    keys: OwnedRequest,
    kind: Kind,
    timeout: Timeout,
    rewritten: Option<OwnedRequest>,
    needs_keys: bool,
    retry_delay: Option<Duration>,
    is_null_if_nested: bool,
    lapse: Lapse,
}

impl Block {
    /// Waits for any of `keys`, in the selected database, to change and hold a `kind`.
    pub fn on<'k>(keys: impl IntoIterator<Item = &'k [u8]>, kind: Kind, timeout: Timeout) -> Self {
        let keys = keys.into_iter().collect();
        let lapse = Lapse::NullArray;
        Self {
            keys,
            kind,
            timeout,
            rewritten: None,
            needs_keys: false,
            retry_delay: None,
            is_null_if_nested: false,
            lapse,
        }
    }

    pub fn for_acks(wait: AckWait, timeout: Timeout) -> Self {
        Self::without_keys(timeout, Lapse::Acks(wait))
    }

    /// Waits for the end of a pause, before the command runs.
    pub fn paused(remaining: Duration) -> Self {
        Self::without_keys(Timeout::at_least(remaining), Lapse::Resume)
    }

    fn without_keys(timeout: Timeout, lapse: Lapse) -> Self {
        Self { lapse, ..Self::on([], Kind::String, timeout).rerun_as(OwnedRequest::default()) }
    }

    fn is_pause(&self) -> bool {
        matches!(self.lapse, Lapse::Resume)
    }

    fn acks(&self) -> Option<&AckWait> {
        if let Lapse::Acks(wait) = &self.lapse { Some(wait) } else { None }
    }

    fn write_lapse(&self, out: &mut impl ReplyWriter) {
        match &self.lapse {
            Lapse::NullArray => out.null_array(),
            Lapse::Acks(wait) => wait.write_reply(out),
            Lapse::Resume => {}
        }
    }

    /// Within `MULTI` or a script, replies with a null instead of a null array, as `BLMOVE` does.
    pub fn null_if_nested(self) -> Self {
        Self { is_null_if_nested: true, ..self }
    }

    /// Makes later attempts run `request`, a whole request for the same command. `XREAD` uses this
    /// to replace `$` with an id.
    pub fn rerun_as(self, request: OwnedRequest) -> Self {
        Self { rewritten: Some(request), ..self }
    }

    /// Also runs again once a key is gone or holds another type, so that `XREADGROUP` can fail.
    pub fn needs_keys(self) -> Self {
        Self { needs_keys: true, ..self }
    }

    /// Also runs again after `delay`, for a command that the passing of time alone can serve. Each
    /// attempt that blocks sets this anew.
    pub fn retried_after(self, delay: Option<Duration>) -> Self {
        Self { retry_delay: delay, ..self }
    }

    pub fn retry_time(&self) -> Option<Instant> {
        Instant::now().checked_add(self.retry_delay?)
    }

    /// Blocks the client. This must be the last thing that the handler does.
    pub fn wait(self, out: &mut Output) -> Outcome {
        if self.is_null_if_nested {
            out.null();
        } else {
            self.write_lapse(out);
        }
        out.block = Some(Box::new(self));
        Ok(())
    }
}
