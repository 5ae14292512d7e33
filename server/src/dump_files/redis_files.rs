//! Finding the files in which Redis has left its data.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::aof::Manifest;
use thermocline_storage::Store;

use super::age::{self, Newer};
use super::output::{is_foreign, is_there};
use crate::settings::{ImportFrom, Settings};

const HOW_TO_CHOOSE: &str = "choose with --import-from aof or --import-from rdb";

/// The places in `dir` that hold Redis's data. The store's own saves do not count.
pub struct RedisFiles<'s> {
    settings: &'s Settings,
    pub dump: Option<PathBuf>,
    /// The append-only file of Redis 6 and earlier.
    single: Option<PathBuf>,
    folder: Option<PathBuf>,
}

pub enum Source {
    Dump(PathBuf),
    /// The append-only files in the order of replay. There is at least one.
    AppendOnly(Vec<PathBuf>),
}

impl<'s> RedisFiles<'s> {
    pub fn find(store: &Store, settings: &'s Settings) -> Self {
        let at = |name: &Path| Some(settings.dir.join(name));
        let is_used = |folder: &PathBuf| {
            fs::read_dir(folder).map_or_else(|_| is_there(folder), |mut it| it.next().is_some())
        };
        Self {
            settings,
            dump: at(&settings.dbfilename).filter(|path| is_foreign(store, path)),
            single: at(&settings.appendfilename).filter(|path| is_there(path)),
            folder: at(&settings.appenddirname).filter(is_used),
        }
    }

    pub fn paths(&self) -> Vec<&PathBuf> {
        [&self.dump, &self.single, &self.folder].into_iter().flatten().collect()
    }

    /// Whether writing to `path` would change any of Redis's files.
    pub fn include(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let mut own = self.paths().into_iter().filter_map(|own| own.canonicalize().ok());
        own.any(|own| path.starts_with(own))
    }

    /// Chooses the files to import: the kind that `import-from` names, or else the only kind that
    /// exists, or else the newer of the dump and the append-only files.
    pub fn source(&self) -> Result<Source> {
        let has_append_only = self.single.is_some() || self.folder.is_some();
        match (self.settings.import_from, self.dump.clone()) {
            (ImportFrom::Newer, Some(dump)) if has_append_only => self.newer(dump),
            (ImportFrom::Newer | ImportFrom::Dump, Some(dump)) => Ok(Source::Dump(dump)),
            (ImportFrom::Dump, None) => {
                bail!("import-from is rdb, but Redis has left no {:?}", self.settings.dbfilename)
            }
            (ImportFrom::Newer | ImportFrom::AppendOnly, _) => {
                self.append_only().map(Source::AppendOnly)
            }
        }
    }

    /// Chooses between a dump and append-only files.
    ///
    /// The `appendonly` setting alone cannot decide: Redis may have run with another value, from an
    /// option or from `CONFIG SET`. Nor can file times alone, which a quick copy resets without a
    /// trace. So the append-only files are chosen only if the setting and the times agree.
    fn newer(&self, dump: PathBuf) -> Result<Source> {
        let append_only = self.append_only().with_context(|| {
            format!("cannot compare {dump:?} with the append-only files ({HOW_TO_CHOOSE})")
        })?;
        match age::compare(&dump, &append_only) {
            Newer::Dump => {
                tracing::info!("the append-only files have not changed since {dump:?} was begun");
                Ok(Source::Dump(dump))
            }
            Newer::AppendOnly if self.settings.given("appendonly") == Some("yes") => {
                Ok(Source::AppendOnly(append_only))
            }
            Newer::AppendOnly => bail!(
                "the append-only files look newer than {dump:?}, but 'appendonly yes' is not set: \
                 {HOW_TO_CHOOSE}"
            ),
            Newer::Unknown => bail!(
                "the files' times do not show whether {dump:?} or the append-only files are newer, \
                 as happens after a copy: {HOW_TO_CHOOSE}"
            ),
        }
    }

    fn append_only(&self) -> Result<Vec<PathBuf>> {
        let Settings { dir, appenddirname, appendfilename, .. } = self.settings;
        let folder = dir.join(appenddirname);
        let path = folder.join(appendfilename).with_added_extension("manifest");
        let read = || anyhow::Ok(Manifest::parse(&fs::read(&path)?)?);
        let manifest = is_there(&path).then(read).transpose();
        let manifest = manifest.with_context(|| path.display().to_string())?.unwrap_or_default();
        let names = manifest.base.iter().chain(&manifest.increments);
        let files: Vec<_> = names.map(|name| folder.join(OsStr::from_bytes(name))).collect();
        // When Redis 7 upgrades a single append-only file, it first lists the file in a new
        // manifest and then moves it to the folder. It may have stopped between the two steps.
        let is_unmoved = files == [folder.join(appendfilename)] && !is_there(&files[0]);
        if let Some(single) = self.single.clone().filter(|_| files.is_empty() || is_unmoved) {
            return Ok(vec![single]);
        }
        ensure!(
            !files.is_empty(),
            "{} is missing, or lists nothing to load. Is appendfilename as it was for Redis?",
            path.display()
        );
        Ok(files)
    }
}
