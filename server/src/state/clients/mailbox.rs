//! How other tasks reach a client. Only its own task writes to its socket.
//!
//! Letters are posted under the execution lock, and a client collects them before each command, so
//! pushes and replies reach it in the order in which they happened.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use thermocline_proto::reply::{Aggregate, Protocol, ReplyWriter};
use thermocline_storage::Position;

use crate::state::acl::Account;
use crate::state::clients::profile::Profile;
use crate::state::limits::client_memory::{self, SharedBytes};
use crate::sys::endpoints::Endpoints;

/// The bytes of pushes that may wait in a mailbox, whatever the client's output limit.
pub const LAG_MAX: usize = 32 << 20;

/// Replaces [`LAG_MAX`] while client memory is tight. One push may always wait, however large.
const TIGHT_LAG_MAX: usize = 1 << 20;

/// A message that was not asked for. Its receivers share the bytes, in either protocol.
#[derive(Clone)]
pub struct Push {
    form: Form,
    len: u32,
    elements: SharedBytes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Message,
    /// The push is sent only to RESP3 clients, since RESP2 has no form for it.
    Resp3Only,
    /// The elements are the invalidated keys. Without any, all keys are invalidated.
    Invalidation {
        is_redirected: bool,
    },
}

impl Push {
    pub fn of(words: &[&[u8]]) -> Self {
        Self::new(Form::Message, words.iter().copied())
    }

    fn new<'w>(form: Form, words: impl Iterator<Item = &'w [u8]>) -> Self {
        let mut elements = (Protocol::Resp2, Vec::new());
        let len = words.map(|word| elements.bulk(word)).count() as u32;
        Self { form, len, elements: elements.1.into() }
    }

    pub fn invalidation<'k>(keys: impl Iterator<Item = &'k [u8]>) -> Self {
        Self::new(Form::Invalidation { is_redirected: false }, keys)
    }

    pub fn invalidation_of_all() -> Self {
        Self::invalidation(std::iter::empty())
    }

    /// The same invalidation, for another client's cache.
    pub fn redirected(self) -> Self {
        Self { form: Form::Invalidation { is_redirected: true }, ..self }
    }

    pub fn broken_redirect(target: u64) -> Self {
        let mut elements = (Protocol::Resp3, Vec::new());
        elements.bulk("tracking-redir-broken");
        elements.integer(target);
        Self { form: Form::Resp3Only, len: 2, elements: elements.1.into() }
    }

    /// Writes the push, unless the receiver could mistake it for a reply.
    pub fn write(&self, out: &mut impl ReplyWriter, has_subscriptions: bool) {
        let heading: &[&str] = match (self.form, out.is_resp3()) {
            (Form::Message, _) | (Form::Resp3Only, true) => {
                out.aggregate(Aggregate::Push, self.len.into());
                return out.raw(&self.elements);
            }
            (Form::Invalidation { .. }, true) => &["invalidate"],
            (Form::Invalidation { is_redirected: true }, false) if has_subscriptions => {
                &["message", "__redis__:invalidate"]
            }
            _ => return,
        };
        out.aggregate(Aggregate::Push, heading.len() as u64 + 1);
        for word in heading {
            out.bulk(word);
        }
        if self.len == 0 {
            return out.null();
        }
        out.array(self.len.into());
        out.raw(&self.elements);
    }
}

pub enum Letter {
    Push(Push),
    /// Whole replies, for a monitor.
    Lines(SharedBytes),
    /// The reply to the command that the client is blocked in.
    Served(Vec<u8>),
    /// This key is reserved for the blocked client, which must run its command itself.
    Turn(Box<[u8]>),
    /// The blocked command is to be tried again at this time.
    Retry(tokio::time::Instant),
    /// The slot of this shard channel has left, and with it the subscription.
    ChannelGone(Box<[u8]>),
    /// The connection is to close, once its replies are sent.
    Dismissal,
}

#[derive(Default)]
pub struct Mail {
    pub letters: Vec<Letter>,
    /// No letter may be sent until the journal is safe up to here.
    pub position: Position,
    /// Pushes were dropped, so the connection must be closed.
    pub has_overflowed: bool,
    push_bytes: usize,
}

/// The part of a client that others may hold.
pub struct Mailbox {
    pub id: u64,
    pub endpoints: Endpoints,
    account: Mutex<Arc<Account>>,
    pub profile: Profile,
    /// The bytes that this client contributes to [`client_memory::held`].
    pub held: AtomicUsize,
    is_killed: AtomicBool,
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
    /// Wakes the connection's task.
    waker: Waker,
}

impl Mailbox {
    pub fn new(id: u64, endpoints: Endpoints, account: Arc<Account>, waker: Waker) -> Self {
        Self {
            id,
            endpoints,
            account: account.into(),
            profile: Profile::default(),
            held: AtomicUsize::new(0),
            is_killed: AtomicBool::new(false),
            mail: Mutex::default(),
            has_mail: AtomicBool::new(false),
            waker,
        }
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Acquire)
    }

    /// Queues a letter, to be sent once the journal is safe up to `position`. The journal must already
    /// have been handed that position: see `Locked::queue_log`.
    pub fn post(&self, letter: Letter, position: Position) {
        let mut mail = self.mail.lock();
        let is_too_late = mail.push_bytes > TIGHT_LAG_MAX && client_memory::is_exceeded();
        if let Letter::Push(Push { elements: bytes, .. }) | Letter::Lines(bytes) = &letter {
            mail.push_bytes += bytes.len() + size_of::<Letter>();
        }
        if mail.push_bytes > LAG_MAX || is_too_late {
            mail.letters = Vec::new();
            mail.has_overflowed = true;
        } else {
            mail.letters.push(letter);
            mail.position = mail.position.max(position);
        }
        if !self.has_mail.swap(true, Release) {
            self.waker.wake_by_ref();
        }
    }

    pub fn account(&self) -> Arc<Account> {
        self.account.lock().clone()
    }

    pub fn set_account(&self, account: Arc<Account>) {
        *self.account.lock() = account;
    }

    /// See `Server::disconnect`.
    pub fn kill(&self) {
        self.is_killed.store(true, Release);
        self.wake();
    }

    #[inline]
    pub fn is_killed(&self) -> bool {
        self.is_killed.load(Acquire)
    }

    /// Waits until the client is killed. Only its own task may call this, since a kill wakes no other.
    pub async fn killed(&self) {
        poll_fn(|_| if self.is_killed() { Poll::Ready(()) } else { Poll::Pending }).await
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
