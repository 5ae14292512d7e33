//! Keeps all clients together within a sixth of `maxmemory`.
//!
//! Each connection says what it holds whenever it is about to wait. From a sixteenth of `maxmemory` on,
//! memory is *tight*: connections read less at a time, free their buffers before they wait, and move
//! what is in them to the disk. What cannot be moved, such as subscriptions, may reach the limit.
//! Then the clients that hold most are disconnected.
//!
//! The totals are statics, since a shared message must update them without access to the `Server`.

use std::cmp::Reverse;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::state::clients::mailbox::Mailbox;
use crate::state::server::Server;

static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Held by the one client at a time whose transaction or request may exceed the limit.
static EXCEPTION: Semaphore = Semaphore::const_new(1);

/// The memory for requests that are read back from a spool to run. Each takes shares by its size.
static RESTORED: Semaphore = Semaphore::const_new(RESTORED_SHARES);
const RESTORED_SHARES: usize = 1024;

pub fn set_maxmemory(maxmemory: u64) {
    LIMIT.store(maxmemory as usize / 6, Relaxed);
}

#[inline]
pub fn limit() -> usize {
    LIMIT.load(Relaxed)
}

#[inline]
pub fn held() -> usize {
    HELD.load(Relaxed)
}

/// What all clients may hold before memory is tight.
#[inline]
pub fn comfortable() -> usize {
    limit() / 8 * 3
}

/// A request that is larger than this waits on the disk until its end has arrived.
#[inline]
pub fn request_kept_max() -> usize {
    comfortable() / 4
}

#[inline]
pub fn is_tight() -> bool {
    held() > comfortable()
}

pub fn is_exceeded() -> bool {
    held() > limit()
}

/// What each connection's buffers may hold while memory is tight.
pub fn fair_share(server: &Server) -> usize {
    (comfortable() / server.seats_taken.load(Relaxed).max(1) as usize).max(1 << 10)
}

/// Waits for the memory to run a spooled request of `bytes`. One that is larger than
/// [`comfortable`] runs alone.
pub async fn reserve_for_restoring(bytes: usize) -> Option<SemaphorePermit<'static>> {
    let shares = bytes.div_ceil(comfortable() / RESTORED_SHARES).min(RESTORED_SHARES);
    RESTORED.acquire_many(shares as u32).await.ok()
}

/// Bytes that several clients share. They count once, for as long as any has them.
#[derive(Clone)]
pub struct SharedBytes(Arc<Counted>);

struct Counted(Vec<u8>);

impl From<Vec<u8>> for SharedBytes {
    fn from(mut bytes: Vec<u8>) -> Self {
        bytes.shrink_to_fit();
        HELD.fetch_add(bytes.capacity(), Relaxed);
        Self(Arc::new(Counted(bytes)))
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        HELD.fetch_sub(self.0.capacity(), Relaxed);
    }
}

/// One connection's part of the total.
pub struct Holding {
    mailbox: Arc<Mailbox>,
    exception: Option<SemaphorePermit<'static>>,
}

impl Holding {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        Self { mailbox, exception: None }
    }

    /// Updates the client's part, and disconnects clients if the total is then over the limit.
    /// `requests` is the memory of its input and its transaction, and `rest` all that it holds besides.
    #[inline]
    pub fn set(&mut self, server: &Server, requests: usize, rest: usize) {
        if requests <= comfortable() {
            self.exception = None;
        } else if self.exception.is_none() {
            self.exception = EXCEPTION.try_acquire().ok();
        }
        let new = rest + if self.exception.is_some() { 0 } else { requests };
        if new != self.mailbox.held.load(Relaxed) && !self.mailbox.is_killed() {
            let old = self.mailbox.held.swap(new, Relaxed);
            HELD.fetch_add(new.wrapping_sub(old), Relaxed);
            if new > old && is_exceeded() {
                disconnect_largest(server);
            }
        }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        HELD.fetch_sub(self.mailbox.held.swap(0, Relaxed), Relaxed);
    }
}

#[cold]
fn disconnect_largest(server: &Server) {
    let weigh = |client: &Arc<Mailbox>| (client.held.load(Relaxed), client.clone());
    let mut clients: Vec<_> = server.clients.lock().values().map(weigh).collect();
    // `held` would count shared messages too, which belong to no one client.
    let mut total: usize = clients.iter().map(|(bytes, _)| bytes).sum();
    if total <= limit() || !server.loading.has_store() {
        return;
    }
    // A script may keep the lock for long, but no client grows meanwhile.
    let Some(_locked) = server.store.try_lock_for(Duration::from_millis(100)) else { return };
    clients.retain(|(_, client)| !client.profile.state().no_evict);
    clients.sort_unstable_by_key(|(bytes, _)| Reverse(*bytes));
    for (bytes, client) in clients {
        // The total goes some way below the limit, so that this search is not soon repeated.
        if total <= limit() / 8 * 7 || bytes <= fair_share(server) {
            break;
        }
        tracing::warn!(client = client.id, bytes, "disconnecting a client to free memory");
        server.stats.traffic.connections_evicted.fetch_add(1, Relaxed);
        server.disconnect(&client);
        HELD.fetch_sub(client.held.swap(0, Relaxed), Relaxed);
        total -= bytes;
    }
}
