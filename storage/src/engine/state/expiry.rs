//! Where the expirer stands, and how it holds back clients that set deadlines faster than it can
//! delete keys.
//!
//! Deleting a cold key costs more than writing a new one, and there is one expirer for any number
//! of clients. So while it is behind, new deadlines are rationed: each key or field that it removes
//! allows a little less than one more. The backlog then shrinks at any rate of writes.

use crate::base::error::Result;
use crate::base::units::Millis;
use crate::engine::session::{Obstacle, Session};
use crate::engine::state::State;

/// The most deadlines that may be set ahead of the expirer. This covers its pauses for the disk, so
/// that clients who are slower than it never wait.
const ALLOWANCE_MAX: i64 = 32_768;

#[derive(Default)]
pub(super) struct Expiry {
    /// No row of the expiry index is due before this time.
    next_due: Millis,
    /// How many more deadlines may be set, or `None` while the expirer keeps up.
    allowance: Option<i64>,
}

impl State {
    /// Returns where a walk of the expiry index must start, if anything is due before `now`. The
    /// walker then owes a call of [`State::note_due`] with the earliest deadline that it leaves.
    pub fn take_due(&mut self, now: Millis) -> Option<Millis> {
        if self.expiry.next_due >= now {
            return None;
        }
        Some(std::mem::replace(&mut self.expiry.next_due, Millis::MAX))
    }

    #[inline]
    pub fn note_due(&mut self, due: Millis) {
        self.expiry.next_due = self.expiry.next_due.min(due);
    }

    /// Notes that the expirer is behind, and has removed `removed` more keys and fields.
    pub fn ration_deadlines(&mut self, removed: u64) {
        let allowance = self.expiry.allowance.get_or_insert(ALLOWANCE_MAX);
        *allowance = ALLOWANCE_MAX.min(*allowance + (removed - removed / 4) as i64);
    }

    pub fn stop_rationing_deadlines(&mut self) {
        self.expiry.allowance = None;
    }

    /// Counts the deadlines that a session has set since its last call, and stops it if they were
    /// too many.
    #[inline]
    pub fn await_expirer(&mut self, session: &mut Session) -> Result<()> {
        let count = std::mem::take(&mut session.new_deadlines);
        if count > 0
            && let Some(allowance) = &mut self.expiry.allowance
        {
            // One huge transaction must not hold the other clients back for long.
            *allowance = (*allowance - count as i64).max(-ALLOWANCE_MAX);
            if self.has_too_many_deadlines() {
                return Err(session.wait_for(Obstacle::Expiry));
            }
        }
        Ok(())
    }

    /// Whether clients that have set deadlines must wait for the expirer. On a full disk it cannot
    /// write, so they would wait for ever.
    #[inline]
    pub fn has_too_many_deadlines(&self) -> bool {
        self.expiry.allowance.is_some_and(|allowance| allowance < 0) && !self.is_out_of_space()
    }
}
