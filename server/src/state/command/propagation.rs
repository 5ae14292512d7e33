//! What replicas are told of each command, and what a replica refuses.
//!
//! A command that writes is repeated as it came, under its declared name. One that depends on the
//! clock, on chance or on how data is laid out says what to send instead: see [`Rewrite`] and
//! [`propagate_as`].

use thermocline_proto::number::{format_f64, parse_f64};
use thermocline_proto::request::{OwnedRequest, Request};
use thermocline_storage::{Stop, Txn};

use crate::state::command::{Command, Error, Flags, Outcome};

pub const READ_ONLY: Error = Error::fixed("READONLY You can't write against a read only replica.");

/// A longer request is detached before it is drafted, since its draft can then wait on the disk.
const INLINE_DRAFT_MAX: usize = 2 << 20;

/// How a request is changed on its way to replicas.
#[derive(Clone, Copy)]
pub enum Rewrite {
    None,
    /// A blocking command that succeeded is sent under this name, without its final timeout.
    WithoutTimeout(&'static str),
    /// Its floats go in decimal, since Redis takes hexadecimal and Valkey does not. The function
    /// tells which arguments are floats, counting from the first number after the key.
    InDecimal(fn(Request<'_>, usize) -> bool),
}

/// The commands that go to replicas. Scripts and `EXEC` do not: the commands inside them do.
const PROPAGATED: Flags = Flags::WRITE.union(Flags::CACHES).union(Flags::PUBLISHES);

/// Refuses a write on a replica, and drafts the command for replicas. It runs before every handler.
#[inline]
pub fn begin(command: &Command, request: Request<'_>, txn: &mut Txn<'_>) -> Outcome {
    if command.is_write() && txn.is_read_only() {
        return Err(READ_ONLY);
    }
    if txn.is_propagating() && command.flags.intersects(PROPAGATED) {
        if command.flags.contains(Flags::PUBLISHES) {
            // The replication stream is journaled, so even `PUBLISH` has to wait out a write stall.
            txn.admit_writer()?;
        }
        if request.encoded_len_bound() > INLINE_DRAFT_MAX && command.is_data() && txn.is_inline() {
            return Err(Stop::Detach.into());
        }
        draft(command, request, txn);
    }
    Ok(())
}

/// Adds the drafted command to the replication stream, once the handler has succeeded. A data
/// command's draft is dropped if the command wrote nothing.
#[inline]
pub fn end(command: &Command, txn: &mut Txn<'_>) {
    if txn.is_propagating() && command.flags.intersects(PROPAGATED) {
        txn.replication().end_command(!command.is_data());
    }
}

/// Notes the words that replicas get if the command turns out to write.
fn draft(command: &Command, request: Request<'_>, txn: &mut Txn<'_>) {
    let (name, arguments) = match command.rewrite {
        Rewrite::WithoutTimeout(name) => (name, request.slice(1..request.len() - 1)),
        Rewrite::InDecimal(is_float) if request.iter().any(looks_hexadecimal) => {
            let rewritten = in_decimal(command, request, is_float);
            txn.replication().begin_command(rewritten.as_request().iter());
            return;
        }
        Rewrite::None | Rewrite::InDecimal(_) => (command.container(), request.slice(1..)),
    };
    txn.replication().begin_command([name.as_bytes()].into_iter().chain(arguments.iter()));
}

pub fn looks_hexadecimal(word: &[u8]) -> bool {
    matches!(word, [b'0', b'x' | b'X', ..] | [b'+' | b'-', b'0', b'x' | b'X', ..])
}

/// Rewrites a request's scores, coordinates or weights in decimal. A name that merely looks like a
/// number is left alone.
fn in_decimal(
    command: &Command,
    request: Request<'_>,
    is_float: fn(Request<'_>, usize) -> bool,
) -> OwnedRequest {
    let first_number = request.iter().skip(2).position(|word| parse_f64(word).is_some());
    let first_number = 2 + first_number.unwrap_or(0);
    let is_float = |index: usize| index >= first_number && is_float(request, index - first_number);
    let mut rewritten = OwnedRequest::from_iter([command.name]);
    for (index, word) in request.iter().enumerate().skip(1) {
        match parse_f64(word).filter(|_| is_float(index)) {
            Some(number) => rewritten.push(&format_f64(number)),
            None => rewritten.push(word),
        }
    }
    rewritten
}

/// A number as a word of a command.
pub struct Digits {
    bytes: [u8; 20],
    len: usize,
}

#[inline]
pub fn digits(number: u64) -> Digits {
    let (mut buffer, mut bytes) = (itoa::Buffer::new(), [0; 20]);
    let text = buffer.format(number);
    bytes[..text.len()].copy_from_slice(text.as_bytes());
    Digits { bytes, len: text.len() }
}

impl std::ops::Deref for Digits {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Has replicas run `words` in place of the running command, if that writes. The words are worked
/// out only for a server that has a stream.
macro_rules! propagate_as {
    ($txn:expr, $($word:expr),+ $(; $rest:expr)?) => {
        if $txn.is_propagating() {
            $txn.replication().draft([$(&$word[..]),+].into_iter()$(.chain($rest.map(|word| &word[..])))?);
        }
    };
}
pub(crate) use propagate_as;
