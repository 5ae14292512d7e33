//! Finding the files in which Redis has left its data.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use thermocline_proto::aof::Manifest;
use thermocline_storage::Store;

use super::output::{is_foreign, is_there};
use crate::settings::Settings;

/// The places in `dir` that hold Redis's data. The store's own saves do not count.
pub struct RedisFiles<'s> {
    settings: &'s Settings,
    dump: Option<PathBuf>,
    /// The append-only file of Redis 6 and earlier.
    single: Option<PathBuf>,
    folder: Option<PathBuf>,
}

pub enum Source {
    Dump(PathBuf),
    /// In order, and at least one.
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

    /// Whether writing to `path` would change any of them.
    pub fn include(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let mut own = self.paths().into_iter().filter_map(|own| own.canonicalize().ok());
        own.any(|own| path.starts_with(own))
    }

    /// What Redis would load. Where it would pass over the only kind there is, that kind.
    pub fn source(&self) -> Result<Source> {
        let has_append_only = self.single.is_some() || self.folder.is_some();
        let is_wanted = self.settings.given("appendonly") == Some("yes");
        let Some(dump) = self.dump.clone().filter(|_| !(has_append_only && is_wanted)) else {
            return self.append_only().map(Source::AppendOnly);
        };
        if has_append_only {
            tracing::warn!(
                "as in Redis, the append-only files are passed over without 'appendonly yes'. If \
                 they are newer than {dump:?}, remove {:?} and start again with that setting",
                self.settings.dir.join(crate::startup::DATA_FOLDER)
            );
        }
        Ok(Source::Dump(dump))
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
        // Redis 7 lists a single file in a new manifest, and only then moves it to the folder.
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
