//! Writing `dbfilename`: on request, at a save point, or at shutdown.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use thermocline_storage::{Snapshot, Store};

use super::output::{Draft, is_foreign, signed};
use super::{takeover, write_rdb};
use crate::state::saves::SaveSlot;
use crate::state::server::Server;

/// Starts a background save if a save point has been reached.
pub fn save_if_due(server: &Server) {
    if server.saves.is_due(&server.settings().save)
        && let Some(save) = Save::begin(server)
        && let Err(error) = save.write_in_background()
    {
        tracing::error!("cannot save: {error:#}");
    }
}

/// Saves, once any other save has ended.
pub fn save_in_turn(server: &Server) -> Result<()> {
    loop {
        server.saves.wait_until_idle();
        if let Some(save) = Save::begin(server) {
            return save.write();
        }
    }
}

/// Brings the file up to date if the shutdown wants that, and otherwise gives up a running save.
/// No client may be served any more.
pub fn save_at_exit(server: &Server) -> Result<()> {
    let saves = &server.saves;
    if !saves.is_wanted_at_exit() {
        discard_unfinished_save(server);
        return Ok(());
    }
    // The shutdown's own save may still be running. And a long command or a primary may have
    // written after that save took its snapshot, in which case another save is needed.
    saves.wait_until_idle();
    let figures = saves.figures();
    if figures.has_failed || figures.last_duration.is_none() || saves.unsaved_changes() > 0 {
        return save_in_turn(server);
    }
    Ok(())
}

pub fn discard_unfinished_save(server: &Server) {
    Draft::discard(&server.saves.path);
}

/// One save. It counts as a failure unless [`Save::write`] succeeds.
pub struct Save {
    store: Arc<Store>,
    slot: SaveSlot,
    /// The snapshot, with the number of changes that it holds.
    snapshot: Option<(Snapshot, u64)>,
}

impl Save {
    /// Returns `None` while another save runs.
    pub fn begin(server: &Server) -> Option<Self> {
        let slot = server.saves.take_slot()?;
        Some(Self { store: server.store.clone(), slot, snapshot: None })
    }

    /// Fails if the target file was not written by this store, unless it is the dump that was
    /// imported from Redis. In that case, returns the name under which to keep the dump.
    fn check_target(&self) -> Result<Option<PathBuf>> {
        let path = &self.slot.saves.path;
        if !is_foreign(&self.store, path) {
            return Ok(None);
        }
        ensure!(
            takeover::is_recorded(&self.store, path),
            "{} was not written by this server, which therefore never overwrites it: move it away, \
             or start with another dbfilename",
            path.display()
        );
        takeover::name_to_keep(path).map(Some)
    }

    /// Takes the snapshot now, rather than when the writing begins.
    pub fn fix_moment(&mut self) -> Result<()> {
        self.snapshot = Some(self.take_snapshot()?);
        Ok(())
    }

    fn take_snapshot(&self) -> Result<(Snapshot, u64)> {
        self.check_target()?;
        Ok(Snapshot::take(&self.store, |_| self.slot.saves.changes())?)
    }

    pub fn write(mut self) -> Result<()> {
        let (snapshot, changes) = self.snapshot.take().map_or_else(|| self.take_snapshot(), Ok)?;
        let path = &self.slot.saves.path;
        let write = || {
            let mut draft = Draft::new(path)?;
            write_rdb(&snapshot, &signed(&self.store), &mut draft)?;
            let Some(kept) = self.check_target()? else { return draft.publish() };
            draft.publish_keeping(&kept)?;
            tracing::info!(
                path = &*kept.to_string_lossy(),
                "Redis's dump is kept under another name"
            );
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        tracing::info!(path = &*path.to_string_lossy(), "the data is saved as an RDB");
        drop(snapshot);
        self.slot.succeed(changes);
        Ok(())
    }

    pub fn write_in_background(self) -> Result<()> {
        let thread = std::thread::Builder::new().name("save".into());
        thread.spawn(|| {
            if let Err(error) = self.write() {
                tracing::error!("BGSAVE: {error:#}");
            }
        })?;
        Ok(())
    }
}
