//! Start-up as clients see it. The port answers from the first moment, so that probes and Sentinel
//! can tell a server that is loading from one that hangs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use tokio::sync::Notify;

use crate::state::command::{Command, Error, Flags, Outcome};

const LOADING: Error = Error::fixed("LOADING Redis is loading the dataset in memory");

#[derive(Default)]
pub struct Loading {
    /// Recovery has ended, so the store may be used. An import may still be filling it.
    has_store: AtomicBool,
    store_opened: Notify,
    is_over: AtomicBool,
}

impl Loading {
    #[inline]
    pub fn is_on(&self) -> bool {
        !self.is_over.load(Acquire)
    }

    #[inline]
    pub fn has_store(&self) -> bool {
        self.has_store.load(Acquire)
    }

    pub fn note_store(&self) {
        self.has_store.store(true, Release);
        self.store_opened.notify_waiters();
    }

    pub async fn wait_for_store(&self) {
        let opened = self.store_opened.notified();
        if !self.has_store() {
            opened.await;
        }
    }

    pub fn end(&self) {
        self.is_over.store(true, Release);
    }

    pub fn admit(&self, command: &Command) -> Outcome {
        if self.is_on() && !command.flags.contains(Flags::WHILE_LOADING) {
            Err(LOADING)
        } else {
            Ok(())
        }
    }
}
