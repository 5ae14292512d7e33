//! How far a `FAILOVER` has got.

use std::time::Instant;

use tokio::sync::watch;

use crate::settings::Primary;

#[derive(Clone, Default)]
pub enum State {
    #[default]
    Idle,
    WaitingForSync(Plan),
    /// This server is a replica of the target, which has yet to agree.
    InProgress {
        /// The target has been asked to take over and has not answered, so it may have done so.
        may_have_taken_over: bool,
    },
}

#[derive(Clone)]
pub struct Plan {
    pub target: Option<Primary>,
    pub deadline: Option<Instant>,
    pub is_forced: bool,
}

/// A failover begins and ends only under the execution lock.
#[derive(Default)]
pub struct Failover(watch::Sender<State>);

impl Failover {
    pub fn state(&self) -> State {
        self.0.borrow().clone()
    }

    /// Returns the previous state.
    pub fn enter(&self, state: State) -> State {
        self.0.send_replace(state)
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    pub fn is_on(&self) -> bool {
        !matches!(*self.0.borrow(), State::Idle)
    }

    /// The value of `master_failover_state` in `INFO`.
    pub fn state_name(&self) -> &'static str {
        match *self.0.borrow() {
            State::Idle => "no-failover",
            State::WaitingForSync(_) => "waiting-for-sync",
            State::InProgress { .. } => "failover-in-progress",
        }
    }

    pub fn is_in_progress(&self) -> bool {
        matches!(*self.0.borrow(), State::InProgress { .. })
    }

    /// Records whether the target may have become primary without this server knowing. Returns the
    /// previous value.
    pub fn note_doubt(&self, is_in_doubt: bool) -> bool {
        let mut was_in_doubt = false;
        self.0.send_modify(|state| {
            if let State::InProgress { may_have_taken_over } = state {
                was_in_doubt = std::mem::replace(may_have_taken_over, is_in_doubt);
            }
        });
        was_in_doubt
    }
}
