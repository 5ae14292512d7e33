//! Telling whether Redis's dump or its append-only files hold the newer data.
//!
//! An RDB records when it was begun, and that survives any copying. For an append-only file there is
//! only the time of its last change, which a copy may have moved forward, but never back.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use thermocline_proto::number::parse_u64;

use super::input::aux_field;

/// Writing an RDB is assumed to take at most this many seconds, plus one for each megabyte.
const SAVE_SECONDS_MAX: u64 = 10;

/// An allowance for `BGSAVE`, which reads the clock a moment after it forks. Its dump lacks the
/// writes made in between, although they are older than its recorded time.
const FORK_DELAY_MAX: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Newer {
    /// The dump was begun after the last append. If Redis wrote it at shutdown, the dump and the
    /// append-only files hold the same data.
    Dump,
    /// The append-only files were in use when the dump was begun, or later.
    AppendOnly,
    Unknown,
}

pub fn compare(dump: &Path, append_only: &[PathBuf]) -> Newer {
    let changes = append_only.iter().map(|path| changed_at(path)).collect::<Option<Vec<_>>>();
    let last_append = changes.and_then(|times| times.into_iter().max());
    let (Some(dump_begun), Some(last_append), Some(base)) =
        (begun_at(dump), last_append, append_only.first())
    else {
        return Newer::Unknown;
    };
    if last_append + FORK_DELAY_MAX < dump_begun {
        Newer::Dump
    } else if begun_at(base).is_some_and(|base_begun| base_begun > dump_begun) {
        Newer::AppendOnly
    } else if has_lost_its_time(dump) || is_copied_base(append_only) {
        Newer::Unknown
    } else {
        Newer::AppendOnly
    }
}

/// Whether the first append-only file seems to have been copied. This can be told only if other
/// files follow it, since it is then written once. A single file keeps growing after its RDB part.
fn is_copied_base(append_only: &[PathBuf]) -> bool {
    matches!(append_only, [base, _, ..] if has_lost_its_time(base))
}

/// Whether an RDB's modification time is too long after the start time recorded in it, which
/// suggests that the file was copied.
fn has_lost_its_time(rdb: &Path) -> bool {
    let (Some(begun), Some(changed), Ok(metadata)) =
        (begun_at(rdb), changed_at(rdb), fs::metadata(rdb))
    else {
        return false;
    };
    changed.duration_since(begun).unwrap_or_default().as_secs()
        > SAVE_SECONDS_MAX + (metadata.len() >> 20)
}

/// The start time that an RDB records, which is rounded down to a second.
fn begun_at(rdb: &Path) -> Option<SystemTime> {
    let seconds = parse_u64(&aux_field(File::open(rdb).ok()?, "ctime")?)?;
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

fn changed_at(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}
