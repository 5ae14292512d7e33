//! How other tasks reach a client. Only its own task writes to its socket.
//!
//! Letters are posted under the execution lock, and a client collects them before each command, so
//! pushes and replies reach it in the order in which they happened.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;

use parking_lot::Mutex;
use thermocline_proto::reply::{Aggregate, Protocol, ReplyWriter};
use thermocline_storage::Position;

use crate::endpoints::Endpoints;

/// The pushes that may wait in memory for a client's task, whatever its output limit.
const LAG_MAX: usize = 32 << 20;

/// A message that was not asked for. Its receivers share the bytes, in either protocol.
#[derive(Clone)]
pub struct Push {
    len: u64,
    elements: Arc<[u8]>,
}

impl Push {
    pub fn of(words: &[&[u8]]) -> Self {
        let mut elements = (Protocol::Resp2, Vec::new());
        words.iter().for_each(|word| elements.bulk(word));
        Self { len: words.len() as u64, elements: elements.1.into() }
    }

    pub fn write(&self, out: &mut impl ReplyWriter) {
        out.aggregate(Aggregate::Push, self.len);
        out.raw(&self.elements);
    }
}

pub enum Letter {
    Push(Push),
    /// The reply to the command that the client is blocked in.
    Served(Vec<u8>),
    /// This key is reserved for the blocked client, which must run its command itself.
    Turn(Box<[u8]>),
}

#[derive(Default)]
pub struct Mail {
    pub letters: Vec<Letter>,
    /// No letter may be sent until the journal is safe up to here.
    pub position: Position,
    /// Pushes were dropped, so the connection must be.
    pub has_overflowed: bool,
    push_bytes: usize,
}

/// The part of a client that others may hold.
pub struct Mailbox {
    pub id: u64,
    pub endpoints: Endpoints,
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
    /// Wakes the connection's task.
    waker: Waker,
}

impl Mailbox {
    pub fn new(id: u64, endpoints: Endpoints, waker: Waker) -> Self {
        Self { id, endpoints, mail: Mutex::default(), has_mail: AtomicBool::new(false), waker }
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Acquire)
    }

    /// The journal must have been handed `position`: see `Locked::queue_log`.
    pub fn post(&self, letter: Letter, position: Position) {
        let mut mail = self.mail.lock();
        if let Letter::Push(push) = &letter {
            mail.push_bytes += push.elements.len() + size_of::<Letter>();
        }
        if mail.push_bytes > LAG_MAX {
            (mail.letters, mail.has_overflowed) = (Vec::new(), true);
        } else {
            mail.letters.push(letter);
            mail.position = mail.position.max(position);
        }
        if !self.has_mail.swap(true, Release) {
            self.waker.wake_by_ref();
        }
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    pub fn collect(&self) -> Mail {
        let mut mail = self.mail.lock();
        self.has_mail.store(false, Release);
        std::mem::take(&mut mail)
    }
}
