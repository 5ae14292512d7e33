//! Guards RocksDB's files against faults that it would take for something harmless.
//!
//! Without `CURRENT` it starts anew, and with a cut-off `MANIFEST` it goes back to an earlier state.
//! Either way it then deletes the tables that it no longer knows. So it gets to write only after a
//! read-only look has shown that nothing durable is missing.

use std::ffi::{CStr, c_char};
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use librocksdb_sys::{rocksdb_free, rocksdb_verify_checksum};
use prost::Message;
use rocksdb::{AsRawPtr, DB};
use tempfile::TempDir;
use thermocline_proto::schema::Catalog;

use super::manifest::find_tear;
use super::{CATALOG_KEY, ColdTier, FLUSH_KEY, culprit, durable_reads, families};
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::row::Table;
use crate::base::watermark::Watermark;

/// The name of the file that records the highest [`durable_level`] known to have been reached.
pub(super) const WATERMARK: &str = "FLUSHED";

/// Whether the file holds rows. RocksDB never changes such a file.
fn holds_rows(file: &Path) -> bool {
    is_table(file) || is_blob(file)
}

pub(super) fn is_blob(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "blob")
}

pub(super) fn is_table(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "sst")
}

/// Fails unless the folder is new, or still holds everything that was flushed to it. Truncates the
/// `MANIFEST` if a power cut tore its end.
pub(super) fn inspect(folder: &Path, options: &rocksdb::Options) -> Result<(), Failure> {
    let flushed = Watermark::read(&folder.join(WATERMARK))?;
    let mut files = fs::read_dir(folder).map_err(Failure::at(folder))?.flatten();
    let is_new = flushed == 0 && !files.any(|file| holds_rows(&file.path()));
    if is_new && !folder.join("CURRENT").exists() {
        return Ok(());
    }
    let manifest = &current_manifest(folder)?;
    let verify = || {
        let db = DB::open_cf_descriptors_read_only(options, folder, families(options), false);
        if durable_level(&db.map_err(|error| blame(manifest, &error))?)? < flushed {
            return Err(Failure::at(manifest)(
                "damaged or cut short: it lacks tables that were saved",
            ));
        }
        Ok(())
    };
    // The first start may have ended before it had created every family.
    let verify = || if is_new { Ok(()) } else { verify() };
    let file = fs::File::options().read(true).write(true).open(manifest);
    let mut file = file.map_err(Failure::at(manifest))?;
    let Some(tear) = find_tear(&file).map_err(Failure::at(manifest))? else { return verify() };
    let mut tail = Vec::new();
    let mut cut_off = || {
        file.seek(SeekFrom::Start(tear))?;
        file.read_to_end(&mut tail)?;
        file.set_len(tear)
    };
    cut_off().map_err(Failure::at(manifest))?;
    if let Err(failure) = verify() {
        // Flushed data is missing, so this was damage and not a torn write. The tail is put back,
        // since it may help a manual repair.
        file.write_all_at(&tail, tear).map_err(Failure::at(manifest))?;
        return Err(failure);
    }
    tracing::warn!(
        file = &*manifest.file_name().unwrap_or_default().to_string_lossy(),
        "dropped the torn end of the list of tables"
    );
    Ok(())
}

/// Names the file that caused `error`. RocksDB's message blames the `MANIFEST` even when a table
/// file is at fault.
fn blame(manifest: &Path, error: &rocksdb::Error) -> Failure {
    let text = error.as_ref().split(" The file ").next().unwrap_or_default().trim_end();
    if text.contains(".sst") && !text.contains("No such file") {
        return Failure::new(text);
    }
    let table = culprit::find(&manifest.with_file_name(""), text);
    Failure::at(table.as_deref().unwrap_or(manifest))(text)
}

/// A number that rises with each checkpoint and each [`ColdTier::flush`] that reaches the disk.
fn durable_level(db: &DB) -> Result<u64, Failure> {
    let read = |key| db.get_opt(key, &durable_reads()).map(Option::unwrap_or_default);
    let catalog = Catalog::decode(&*read(CATALOG_KEY)?).map_err(Failure::at(db.path()))?;
    Ok(catalog.position + read(FLUSH_KEY)?.try_into().map_or(0, u64::from_be_bytes))
}

/// Makes a *shadow* of the tier at the absolute path `cold`: a temporary folder with links to the
/// files that hold rows, and copies of the rest.
pub(crate) fn create_shadow(cold: &Path) -> Result<TempDir, Failure> {
    let shadow =
        TempDir::with_prefix("thermocline-shadow-").map_err(Failure::at(&std::env::temp_dir()))?;
    // A crash during the first start may leave no cold tier.
    if !cold.exists() {
        return Ok(shadow);
    }
    for entry in fs::read_dir(cold).map_err(Failure::at(cold))? {
        let entry = entry.map_err(Failure::at(cold))?;
        let file = entry.path();
        let twin = shadow.path().join(entry.file_name());
        // A link is enough for a file that RocksDB never changes.
        if holds_rows(&file) {
            std::os::unix::fs::symlink(&file, twin).map_err(Failure::at(&file))?;
        } else if file.is_file() {
            // Avoid `fs::copy`, which would make the copy read-only if the original is.
            let copy = || std::io::copy(&mut fs::File::open(&file)?, &mut fs::File::create(twin)?);
            copy().map_err(Failure::at(&file))?;
        }
    }
    Ok(shadow)
}

/// The catalog of the copy of a tier in `folder`.
pub(crate) fn catalog_in(folder: &Path) -> Result<Catalog, Failure> {
    let mut options = rocksdb::Options::default();
    options.set_max_open_files(32);
    let db = DB::open_for_read_only(&options, folder, false)?;
    let stored = db.get(CATALOG_KEY)?.ok_or_else(|| Failure::at(folder)("it has no catalog"))?;
    Catalog::decode(&*stored).map_err(Failure::at(folder))
}

pub(super) fn current_manifest(folder: &Path) -> Result<PathBuf, Failure> {
    let current = folder.join("CURRENT");
    let line = fs::read_to_string(&current).map_err(Failure::at(&current))?;
    let name = line.strip_suffix('\n').ok_or_else(|| Failure::at(&current)("damaged"))?;
    let manifest = folder.join(name);
    if !manifest.is_file() {
        return Err(Failure::at(&current)(format_args!("it names {name:?}, which is missing")));
    }
    Ok(manifest)
}

/// The message that a call of RocksDB's C interface has left in `error`, if any.
///
/// # Safety
/// `error` must be null or such a message, and must not be used again.
pub(super) unsafe fn take_error(error: *mut c_char) -> Option<String> {
    if error.is_null() {
        return None;
    }
    // SAFETY: an error is a C string that the caller must free.
    unsafe {
        let message = CStr::from_ptr(error).to_string_lossy().into_owned();
        rocksdb_free(error.cast());
        Some(message)
    }
}

impl ColdTier {
    /// Opens a folder of links to another tier's table files. Compactions would copy those files,
    /// so they are off for all but the small table of pending work.
    pub fn open_shadow(path: &Path, budget: Budget) -> Result<Self, Failure> {
        let mut tier = Self::open_without_compactions(path, budget)?;
        tier.blob_search_max = Duration::MAX;
        let compacts = [("disable_auto_compactions", "false")];
        tier.db.set_options_cf(tier.family(Table::PendingWork), &compacts)?;
        Ok(tier)
    }

    /// Opens a shadow even if some of its table files are missing or cannot be opened.
    pub fn open_damaged(path: &Path, budget: Budget) -> Result<Self, Failure> {
        Self::open_with(path, budget, |options| {
            options.set_disable_auto_compactions(true);
            options.set_paranoid_checks(false);
        })
    }

    /// Raises the watermark to what is durable now. Call this before relying on a flush, as
    /// deleting journal files does.
    pub fn note_flushed(&self) -> Result<(), Failure> {
        self.flushed.raise(durable_level(&self.db)?);
        self.remove_spent_drafts()
    }

    /// Reads every table file, and verifies its checksums. A blob is verified as its row is read.
    pub fn verify_files(&self) -> Result<(), Failure> {
        let mut error = std::ptr::null_mut();
        // SAFETY: the database is open.
        let error = unsafe {
            rocksdb_verify_checksum(self.db.as_raw_ptr(), &raw mut error);
            take_error(error)
        };
        error.map_or(Ok(()), |error| Err(self.explain(error)))
    }
}
