//! Recognising the dump that Redis had left when its data was imported. The first save renames that
//! dump rather than overwriting it.
//!
//! Any other file that this store did not write may be a backup that waits to be restored, or belong
//! to a Redis that still runs, and so keeps its name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ring::digest::{Context as Hasher, SHA256};
use thermocline_storage::Store;

use super::output::is_there;

/// The file in the data folder that holds the dump's fingerprint.
const RECORD: &str = "REDIS_DUMP";

/// How much of each end of a dump goes into its fingerprint. An RDB starts with the time of its
/// writing and ends with its checksum, so its ends identify it.
const SAMPLE_BYTES: u64 = 4096;

/// Records the fingerprint of `dump`, so that a later save may move this very file aside.
pub fn record(store: &Store, dump: &Path) -> Result<()> {
    // What cannot be read cannot be recognised later, and so is never moved.
    let Ok(fingerprint) = fingerprint(dump) else { return Ok(()) };
    let path = store.path().join(RECORD);
    let write = || {
        let mut file = File::create(&path)?;
        file.write_all(&fingerprint)?;
        file.sync_all()
    };
    write().with_context(|| path.display().to_string())
}

pub fn is_recorded(store: &Store, dump: &Path) -> bool {
    let Ok(recorded) = fs::read(store.path().join(RECORD)) else { return false };
    fingerprint(dump).is_ok_and(|fingerprint| fingerprint == recorded)
}

/// The name under which Redis's dump is kept, which must be free.
pub fn name_to_keep(dump: &Path) -> Result<PathBuf> {
    let kept = dump.canonicalize()?.with_added_extension("from-redis");
    ensure!(!is_there(&kept), "Redis's dump cannot be kept as {}, which exists", kept.display());
    Ok(kept)
}

/// Identifies a dump by its contents, which unlike its file times survive copying the directory.
fn fingerprint(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut sample = vec![0; len.min(SAMPLE_BYTES) as usize];
    let mut hasher = Hasher::new(&SHA256);
    hasher.update(&len.to_le_bytes());
    for offset in [0, len - sample.len() as u64] {
        file.read_exact_at(&mut sample, offset)?;
        hasher.update(&sample);
    }
    Ok(hasher.finish().as_ref().to_vec())
}
