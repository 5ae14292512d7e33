//! The share of the process's file descriptors that clients may take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::ensure;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use thermocline_storage::reserved_descriptors;

/// How many descriptors spools may take beyond [`clients_max`]. They come out of the store's
/// reserve.
const SPARE_SPOOLS: u64 = 128;

static DESCRIPTORS_TAKEN: AtomicU64 = AtomicU64::new(0);

/// The highest `maxclients` at which clients cannot starve the storage of file descriptors.
pub fn clients_max() -> u64 {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptors.saturating_sub(reserved_descriptors())
}

/// Takes all the file descriptors that the system allows, since the usual soft limit is 1024.
pub fn raise_open_files_limit() -> anyhow::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let least = reserved_descriptors();
    ensure!(clients_max() > 0, "the limit on open files (ulimit -n) must be above {least}");
    Ok(())
}

/// A file descriptor that is taken on behalf of a client.
pub struct Descriptor(());

impl Descriptor {
    fn take(most: u64) -> Option<Self> {
        let descriptor = Self(());
        (DESCRIPTORS_TAKEN.fetch_add(1, Relaxed) < most).then_some(descriptor)
    }

    pub fn for_client() -> Option<Self> {
        Self::take(clients_max())
    }

    pub fn for_spool() -> Option<Self> {
        Self::take(clients_max() + SPARE_SPOOLS)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        DESCRIPTORS_TAKEN.fetch_sub(1, Relaxed);
    }
}
