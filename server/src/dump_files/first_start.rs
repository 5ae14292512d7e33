//! Taking over Redis's data when the server first starts in its directory.
//!
//! An RDB is swapped in whole, but append-only files are replayed in many transactions. So an empty
//! file in the data folder marks an import that has begun, and another marks a store that must not
//! import again, even once it is empty.

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use thermocline_storage::{Intent, Session, Stop, Store, keyspace, libraries, sync_directory};

use super::input::{len_of, watched};
use super::output::is_there;
use super::redis_files::{RedisFiles, Source};
use super::{Expired, append_only, explain, load_rdb, takeover};
use crate::settings::Settings;
use crate::state::server::Server;

const BEGUN: &str = "IMPORTING";
const SETTLED: &str = "IMPORTED";

/// What a store holds at start-up, before any client has used it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holding {
    Nothing,
    /// No key and no library, or only what an unfinished import left, while Redis's data waits.
    AwaitsImport,
    Data,
}

impl Holding {
    pub fn of(store: &Store, files: &RedisFiles<'_>) -> Result<Self> {
        let has = |mark| is_there(&store.path().join(mark));
        let has_data = store.lock().run(&mut Session::default(), Intent::Read, |txn| {
            let has_keys =
                (0..txn.database_count()).any(|db| keyspace::key_counts(txn, db).keys > 0);
            Ok::<_, Stop>(has_keys || !libraries::all(txn)?.is_empty())
        });
        Ok(match has_data.map_err(explain)? {
            _ if has(BEGUN) => Self::AwaitsImport,
            true => Self::Data,
            false if has(SETTLED) || files.paths().is_empty() => Self::Nothing,
            false => Self::AwaitsImport,
        })
    }
}

/// Imports Redis's files if that is due. Nothing else may change the data meanwhile.
pub fn import_redis_files(server: &Server) -> Result<()> {
    let (store, settings) = (&server.store, server.settings());
    let files = RedisFiles::find(store, &settings);
    let paths = files.paths();
    if Holding::of(store, &files)? == Holding::AwaitsImport {
        ensure!(
            !paths.is_empty(),
            "an import of Redis's data has not finished, and its files are not found. Start with \
             the same settings as then, or remove {} to start empty",
            store.path().display()
        );
        if let Some(dump) = &files.dump {
            takeover::record(store, dump)?;
        }
        let started = Instant::now();
        (files.source().and_then(|source| import(server, &settings, source)))
            .context("cannot import Redis's data, which is left as it is")?;
        crate::scripting::load_libraries(server);
        tracing::info!(seconds = started.elapsed().as_secs(), "Redis's data is imported");
    } else if !paths.is_empty() {
        tracing::warn!(
            paths = listed(&paths),
            "Redis's files are left alone and not loaded: only a first start imports them"
        );
    }
    if let Some(dump) = files.dump.as_ref().filter(|_| settings.save.is_empty()) {
        tracing::warn!("without save points, nothing keeps {dump:?} up to date: it is no backup");
    }
    settle(store, &files)
}

fn import(server: &Server, settings: &Settings, source: Source) -> Result<()> {
    let store = &server.store;
    match source {
        Source::Dump(path) => {
            tracing::info!(path = &*path.to_string_lossy(), "importing Redis's RDB");
            let load = || {
                let file = File::open(&path)?;
                let len = len_of(&file);
                load_rdb(store, settings, watched(file, "reading the RDB", len), Expired::Drop)
            };
            load().with_context(|| path.display().to_string())?.adopt(store)
        }
        Source::AppendOnly(paths) => {
            tracing::info!(paths = listed(&paths), "importing Redis's append-only files");
            let (base, runs) = append_only::prepare(store, settings, &paths)?;
            mark(store.path(), BEGUN)?;
            base.adopt(store)?;
            runs.iter().try_for_each(|run| run.replay(server))
        }
    }
}

/// Syncs the store's data and marks it as final, so that Redis's `files` are never imported over
/// it.
pub fn settle(store: &Store, files: &RedisFiles<'_>) -> Result<()> {
    let (folder, begun) = (store.path(), store.path().join(BEGUN));
    store.sync();
    if !files.paths().is_empty() && !is_there(&folder.join(SETTLED)) {
        mark(folder, SETTLED)?;
    }
    if is_there(&begun) {
        fs::remove_file(&begun).with_context(|| begun.display().to_string())?;
        sync_directory(folder)?;
    }
    Ok(())
}

fn listed(paths: &[impl AsRef<Path>]) -> String {
    paths.iter().map(|path| path.as_ref().to_string_lossy()).collect::<Vec<_>>().join(", ")
}

fn mark(folder: &Path, name: &str) -> Result<()> {
    let path = folder.join(name);
    let create = File::create(&path).and_then(|file| file.sync_all());
    create.with_context(|| path.display().to_string())?;
    Ok(sync_directory(folder)?)
}
