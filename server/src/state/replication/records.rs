//! Which RDB version each Redis or Valkey replica has proved able to load. This outlasts its link.

use std::num::NonZero;

use lru::LruCache;
use parking_lot::Mutex;
use thermocline_proto::rdb::Version;

use super::Replica;

const RECORDS_MAX: NonZero<usize> = NonZero::new(256).unwrap();

/// What a replica's last link has shown.
#[derive(Clone, Copy)]
pub enum Record {
    /// The replica was offered a full copy, and has not loaded it.
    Copying,
    /// The replica has loaded a full copy of this RDB version.
    Loaded(Version),
    /// The replica may not resume. It must first load a full copy of at least this RDB version.
    Stopped(Version),
}

/// The latest record of each replica, by the address that it announces.
pub struct Records(Mutex<LruCache<String, Record>>);

impl Default for Records {
    fn default() -> Self {
        Self(LruCache::new(RECORDS_MAX).into())
    }
}

impl Records {
    pub fn put(&self, replica: &Replica, record: Record) {
        self.0.lock().put(replica.name(), record);
    }

    /// Removes a replica's [`Record::Stopped`], and returns the oldest version that its copy may
    /// have. The minimum applies to one attempt only, so that a replica which is too old can come
    /// back once the data fits an older version.
    pub fn take_stop(&self, replica: &Replica) -> Option<Version> {
        let (mut records, name) = (self.0.lock(), replica.name());
        let Some(Record::Stopped(version)) = records.peek(&name).copied() else { return None };
        records.pop(&name);
        Some(version)
    }

    /// Notes that a copy begins, and tells whether the replica failed to load the previous one.
    pub fn begin_copy(&self, replica: &Replica) -> bool {
        replica.replconf.may_skip_commands()
            && matches!(self.0.lock().put(replica.name(), Record::Copying), Some(Record::Copying))
    }

    pub fn loaded(&self, replica: &Replica) -> Version {
        match self.0.lock().get(&replica.name()) {
            Some(Record::Loaded(version)) => *version,
            _ => Version::OLDEST,
        }
    }
}
