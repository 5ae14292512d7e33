//! Builds a new data directory from a base copy and the journal that follows it.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use thermocline_proto::schema::{Bypass, Timed};

use super::recovery::{discard_unfinished, finish_replay, replay_record};
use crate::base::directory::{Directory, FORMAT_VERSION, locate_data, sync_directory};
use crate::base::disk::Disk;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::progress::Progress;
use crate::base::units::{Micros, Position};
use crate::cold::ColdTier;
use crate::engine::state::State;

/// A data directory that gets its name only once it is whole. Dropping it deletes it.
pub struct NewDirectory {
    draft: Directory,
    target: PathBuf,
}

impl NewDirectory {
    /// Begins the data directory for the setting `dir`, unless there is one.
    pub fn begin(dir: &Path) -> Result<Self, Failure> {
        let target = locate_data(dir)?;
        if target.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Failure::at(&target)(
                "holds data already, which is never overwritten: give another --dir",
            ));
        }
        fs::create_dir_all(dir).map_err(Failure::at(dir))?;
        let draft = Directory::open(&target.with_extension("unfinished"))?;
        // An attempt that was killed may have left files.
        let cold = draft.cold();
        fs::remove_dir_all(&cold)
            .and_then(|()| fs::create_dir(&cold))
            .map_err(Failure::at(&cold))?;
        Ok(Self { draft, target })
    }

    /// The folder for the files of a base copy.
    pub fn cold(&self) -> PathBuf {
        self.draft.cold()
    }

    pub(crate) fn open_cold(&self, options: &Options) -> Result<ColdTier, Failure> {
        let disk = Disk::estimate(&self.draft, None)?;
        ColdTier::open(&self.cold(), options.budget().within(disk))
    }

    /// Flushes and closes `cold`, and gives the directory its name, which is returned.
    pub(crate) fn publish(self, cold: ColdTier) -> Result<PathBuf, Failure> {
        cold.flush()?;
        cold.stop();
        drop(cold);
        fs::rename(self.draft.path(), &self.target).map_err(Failure::at(&self.target))?;
        sync_directory(&self.target.join(".."))?;
        Ok(self.target.clone())
    }
}

impl Drop for NewDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.draft.path());
    }
}

/// A base copy onto which the journal is being replayed.
pub struct Restoration {
    // This is closed before the directory is deleted.
    cold: ColdTier,
    directory: NewDirectory,
    state: State,
    seed: u64,
    time: Micros,
    /// The start of the next transactions, whose end has yet to come.
    pending: Vec<u8>,
}

impl Restoration {
    /// Opens and verifies the base copy whose files are in `directory`.
    pub fn open(directory: NewDirectory, format: &str, options: Options) -> Result<Self, Failure> {
        if format != FORMAT_VERSION {
            return Err(Failure::new(format_args!(
                "the base copy has format {format:?}, and this build restores {FORMAT_VERSION}"
            )));
        }
        let _progress = Progress::uncounted("verifying the base copy");
        sync_directory(&directory.cold())?;
        let cold = directory.open_cold(&options)?;
        cold.verify_files()?;
        cold.start_training();
        let stored = cold.catalog()?.ok_or_else(|| Failure::new("the base copy has no catalog"))?;
        let state = State::new(&stored, 0, options, cold.dictionaries().clone());
        Ok(Self { cold, directory, state, seed: stored.seed, time: 0, pending: Vec::new() })
    }

    /// How far the journal has been replayed.
    pub fn position(&self) -> Position {
        self.state.position()
    }

    /// When the latest transaction that was replayed had committed, or 0 if there is none.
    pub fn time(&self) -> Micros {
        self.time
    }

    /// Takes the journal's next bytes, which may end anywhere, and replays the transactions that had
    /// committed by `until`. Tells whether it has met a later one.
    pub fn replay(&mut self, bytes: &[u8], until: Micros) -> Result<bool, Failure> {
        let Self { cold, state, seed, pending, time: reached, .. } = self;
        pending.extend_from_slice(bytes);
        let mut rest = &pending[..];
        while let Some(Timed { effects, time, bypass }) = Timed::split_off(&mut rest) {
            if time > until {
                return Ok(true);
            }
            match bypass {
                Some(Bypass::Recovery) => finish_replay(state, cold, *seed)?,
                Some(Bypass::StagedLoad) => {
                    return Err(Failure::new("the data was replaced after this base copy"));
                }
                None => {}
            }
            let end = state.position() + effects.len() as u64;
            replay_record(state, cold, *seed, None, Bytes::copy_from_slice(effects), end)?;
            *reached = time;
        }
        pending.drain(..pending.len() - rest.len());
        Ok(false)
    }

    /// Returns the new data directory, and the number of its keys.
    pub fn finish(self) -> Result<(PathBuf, u64), Failure> {
        let _progress = Progress::uncounted("saving what was restored");
        let Self { directory, cold, mut state, seed, .. } = self;
        finish_replay(&mut state, &cold, seed)?;
        discard_unfinished(&mut state, &cold, seed)?;
        let keys = state.catalog().databases.iter().map(|database| database.keys).sum();
        Ok((directory.publish(cold)?, keys))
    }
}
