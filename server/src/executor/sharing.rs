//! Chooses between shared and exclusive holds of the lock for a client's requests.

use super::Executor;
use crate::state::command::{self, Command, Sharing};

/// After a command such as a script has had to leave a shared hold, this many more of its kind go
/// straight to an exclusive one. A client's scripts mostly write or mostly do not.
const PAUSE_LEN: u8 = 100;

impl Executor<'_> {
    /// Whether the next request should begin a shared hold.
    #[inline]
    pub(super) fn should_share(&self) -> bool {
        !self.session.is_retrying()
            && self.sharing_of(self.next) != Sharing::Never
            && self.may_share()
    }

    /// Whether an exclusive hold should end before the next request, which is `command`. A lone read
    /// between two writes is not worth two changes of hold.
    #[inline]
    pub(super) fn should_leave_for(&self, command: &Command) -> bool {
        matches!(self.sharing(command, self.next), Sharing::Reads | Sharing::MayRead)
            && (self.next + 1 == self.requests.len()
                || self.sharing_of(self.next + 1) != Sharing::Never)
            && self.may_share()
    }

    /// False if even reads have effects outside the data, or the client must wait. Only an exclusive
    /// hold changes that, so the answer is sure to last only within a hold.
    #[inline]
    pub(super) fn may_share(&self) -> bool {
        !self.client.caching.tracks_reads()
            && !self.server.stats.monitors.has_any()
            && self.server.pause.remaining().is_none()
    }

    /// How the request at `index` may run, which is `command`.
    #[inline]
    pub(super) fn sharing(&self, command: &Command, index: usize) -> Sharing {
        match command.sharing(self.requests.get(index), &self.client) {
            Sharing::MayRead if self.sharing_pause > 0 => Sharing::Never,
            sharing => sharing,
        }
    }

    #[inline]
    fn sharing_of(&self, index: usize) -> Sharing {
        let command = command::resolve(self.requests.get(index));
        command.map_or(Sharing::Indifferent, |command| self.sharing(command, index))
    }

    /// Notes that the next request, which is `command`, was tried in a shared hold in vain.
    pub(super) fn note_wasted_try(&mut self, command: &Command) {
        if self.sharing(command, self.next) == Sharing::MayRead {
            self.sharing_pause = PAUSE_LEN;
        }
    }

    /// Notes that the next request, which is `command`, has run in an exclusive hold.
    #[inline]
    pub(super) fn note_exclusive_run(&mut self, command: &Command) {
        if self.sharing_pause > 0
            && command.sharing(self.requests.get(self.next), &self.client) == Sharing::MayRead
        {
            self.sharing_pause -= 1;
        }
    }
}
