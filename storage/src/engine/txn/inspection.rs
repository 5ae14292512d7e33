//! What a transaction can learn about the use of keys, without itself counting as a use.

use std::time::Duration;

use super::view::{Access, View};
use crate::base::error::{Result, Stop};
use crate::base::units::Millis;
use crate::cold::usage::{Usage, usage_row};
use crate::engine::entry::Entry;

/// Rather than wait longer for a checkpoint, an answer leaves out the uses that it is writing.
const CHECKPOINT_PATIENCE: Duration = Duration::from_secs(1);

/// How a key has been used, as far as the eviction policy has recorded that.
pub struct KeyUse {
    /// The time since its last use. If none is recorded, the time since recording began.
    pub idle: Millis,
    /// Its uses, of which each counts less as it ages.
    pub count: f64,
}

impl View<'_> {
    /// Like [`View::open`], but no use for the eviction policy. The hot tier still counts it as one.
    pub fn inspect(&mut self, name: &[u8]) -> Result<Entry> {
        self.notes.is_inspecting = true;
        let entry = self.open(name);
        self.notes.is_inspecting = false;
        entry
    }

    /// `None` unless the eviction policy ranks keys by their use. This reads the disk, so an inline
    /// transaction is detached first.
    pub fn use_of(&mut self, entry: &Entry) -> Result<Option<KeyUse>> {
        if !self.options().tracks_uses() {
            return Ok(None);
        }
        if self.is_inline() {
            return Err(Stop::Detach);
        }
        // The uses that a checkpoint is writing are in neither place.
        let store = self.store;
        let _checkpoints_held_off =
            self.is_detached().then(|| store.try_hold_checkpoints(CHECKPOINT_PATIENCE));
        let stored = store.cold.get(&usage_row(entry.row()))?.present();
        let (recent, since) =
            self.observe(|state| (state.recent_usage(entry.row()), state.records_uses_since()));
        let known = recent.into_iter().chain(stored.map(|row| Usage::read(&row)));
        Ok(Some(match known.reduce(Usage::and) {
            Some(usage) => KeyUse {
                idle: self.now.saturating_sub(usage.last),
                count: usage.count_at(self.now),
            },
            None => KeyUse { idle: self.now.saturating_sub(since), count: 0.0 },
        }))
    }

    /// Leaves the rows that a long command has read so far out of the hot tier's statistics.
    pub(crate) fn forget_disk_reads(&mut self) {
        if let Access::Detached(workspace) = &mut self.access {
            workspace.disk_reads = 0;
        }
    }
}
