//! Start-up: replays the journal onto the cold tier, which then holds everything.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use thermocline_proto::schema::{self, EffectRef, Record};

use super::archiving::remove_base_copy;
use crate::base::directory::Directory;
use crate::base::disk::Disk;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::progress::Progress;
use crate::base::row::{Id, PendingWork, read_u48};
use crate::base::units::Position;
use crate::cold::{ColdTier, format_1, mark_dead};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::state::State;
use crate::engine::store::Recovered;
use crate::engine::txn::spill::Spill;
use crate::engine::txn::staging::{mark_block_dead, remove_staging_folder};
use crate::journal;
use crate::journal::Journal;
use crate::replication::ReplicationLog;

/// Opens the tiers of `directory`, with every write that was acknowledged, and starts a new journal.
pub(super) fn recover(
    directory: Directory,
    databases: u32,
    options: Options,
) -> Result<Recovered, Failure> {
    let opening = Progress::uncounted("opening the table files");
    let disk = Disk::estimate(&directory, options.disk_max)?;
    let budget = options.budget().within(disk);
    let mut cold = Arc::new(ColdTier::open(&directory.cold(), budget)?);
    drop(opening);
    if directory.is_of_previous_format {
        format_1::upgrade(&directory, &cold)?;
    }
    let (replication, state, seed) = match catch_up(&directory, &cold, databases, &options) {
        // A compaction has met damage. Without compactions, what is readable can still be served.
        Err(failure) if cold.damage().is_some() => {
            drop(cold);
            cold = Arc::new(ColdTier::open_without_compactions(&directory.cold(), budget)?);
            let recovered = catch_up(&directory, &cold, databases, &options)?;
            cold.note_damage(&failure);
            recovered
        }
        outcome => outcome?,
    };

    let beyond = &state.catalog().databases[databases as usize..];
    if let Some(database) = beyond.iter().rfind(|database| database.keys > 0) {
        let number = database.number;
        return Err(Failure::new(format_args!(
            "database {number} holds keys, so 'databases' must be at least {}",
            number + 1
        )));
    }
    cold.start_training();
    cold.warm_up()?;
    // The old journal is deleted next, so the cold tier must hold all of it.
    let durable_at = cold.durable_catalog()?.map(|catalog| catalog.position);
    assert_eq!(durable_at, Some(state.position()));
    let Options { fsync, is_archived, .. } = options;
    let journal =
        Journal::create(&directory, seed, state.position(), fsync, disk.unit(), is_archived)?;
    Ok(Recovered { directory, cold, journal, replication, state, seed })
}

/// Durably brings the cold tier to the end of the journal. Returns what [`replay`] does, and the
/// replication log.
fn catch_up(
    directory: &Directory,
    cold: &Arc<ColdTier>,
    databases: u32,
    options: &Options,
) -> Result<(ReplicationLog, State, u64), Failure> {
    let stored = cold.catalog()?.and_then(|catalog| catalog.replication).unwrap_or_default();
    let replication = ReplicationLog::open(directory.backlog(), cold.clone(), &stored, options)?;
    let (mut state, seed) =
        replay(directory, cold, databases, options.clone(), Some(&replication))?;
    discard_unfinished(&mut state, cold, seed)?;

    let _saving = Progress::uncounted("saving what was replayed");
    remove_staging_folder(directory.path())?;
    remove_base_copy(directory)?;
    cold.flush()?;
    state.note_durable(state.position());
    Ok((replication, state, seed))
}

/// Brings the cold tier, and any replication log, to the end of the journal, though not yet durably.
/// Returns the state and the directory's seed.
pub(crate) fn replay(
    directory: &Directory,
    cold: &ColdTier,
    databases: u32,
    options: Options,
    replication: Option<&ReplicationLog>,
) -> Result<(State, u64), Failure> {
    cold.add_drafts()?;
    let stored = match cold.catalog()? {
        Some(stored) => stored,
        // The catalog is durable before the first segment exists.
        None if journal::exists(&directory.journal())? => {
            return Err(Failure::at(&directory.cold())("missing, although there is a journal"));
        }
        None => schema::Catalog { seed: fastrand::u64(..), ..Default::default() },
    };
    let seed = stored.seed;
    let mut state = State::new(&stored, databases, options, cold.dictionaries().clone());
    journal::replay(directory, seed, stored.position, |record, end| {
        replay_record(&mut state, cold, seed, replication, record.into(), end)
    })?;
    finish_replay(&mut state, cold, seed)?;
    Ok((state, seed))
}

pub(crate) fn decode_record(record: Bytes) -> Result<Record, Failure> {
    let is_known = |it: &Record| it.effects.iter().all(|effect| effect.borrowed().is_some());
    let record = Record::decode(record).ok().filter(is_known);
    record.ok_or_else(|| Failure::new("a record of the journal cannot be read"))
}

/// Applies a record that ends at `end`.
pub(super) fn replay_record(
    state: &mut State,
    cold: &ColdTier,
    seed: u64,
    replication: Option<&ReplicationLog>,
    record: Bytes,
    end: Position,
) -> Result<(), Failure> {
    let record = decode_record(record)?;
    let effects = record.effects.iter().filter_map(schema::Effect::borrowed);
    state.replay(cold, replication, effects, end)?;
    checkpoint_if_due(state, cold, seed)
}

/// Moves what was replayed to the cold tier, and completes the commits that came in steps.
pub(crate) fn finish_replay(state: &mut State, cold: &ColdTier, seed: u64) -> Result<(), Failure> {
    Checkpoint::take_in_recovery(state, cold, seed)?;
    for id in pending_ids(cold, PendingWork::Commit, 0)? {
        finish_commit(state, cold, seed, Spill(id))?;
    }
    Ok(())
}

pub(crate) fn checkpoint_if_due(
    state: &mut State,
    cold: &ColdTier,
    seed: u64,
) -> Result<(), Failure> {
    if state.hot().dirty_bytes() >= state.budget().dirty {
        Checkpoint::take_in_recovery(state, cold, seed)?;
    }
    Ok(())
}

/// Applies all the rows of a spilled transaction that has committed. Its keys were hidden until the
/// crash, so no later write is overwritten.
fn finish_commit(
    state: &mut State,
    cold: &ColdTier,
    seed: u64,
    spill: Spill,
) -> Result<(), Failure> {
    let _progress = Progress::uncounted("finishing a large transaction");
    spill.apply(cold, |rows| {
        let effects = rows.iter().map(|(row, value)| EffectRef::Put { row, value });
        state.replay(cold, None, effects, state.position())?;
        checkpoint_if_due(state, cold, seed)
    })?;
    Checkpoint::take_in_recovery(state, cold, seed)
}

/// Marks as dead the staged loads and spilled collections that never committed. The journal may
/// lack the allocation of their ids, so the next free id is raised past them.
pub(crate) fn discard_unfinished(
    state: &mut State,
    cold: &ColdTier,
    seed: u64,
) -> Result<(), Failure> {
    for first in pending_ids(cold, PendingWork::Staging, 0)? {
        mark_block_dead(cold, first)?;
    }
    mark_dead(cold, pending_ids(cold, PendingWork::Construction, 0)?.into_iter())?;
    let unjournaled = pending_ids(cold, PendingWork::DeadCollection, state.catalog().next_id)?;
    if let Some(last) = unjournaled.last() {
        state.skip_ids_below(last + 1);
        Checkpoint::take_in_recovery(state, cold, seed)?;
    }
    Ok(())
}

/// The ids from `first` up that have such work pending, ascending.
fn pending_ids(cold: &ColdTier, work: PendingWork, first: Id) -> Result<Vec<Id>, Failure> {
    let prefix = work.prefix();
    let rows = cold.rows(&prefix, &work.row(first), usize::MAX)?;
    Ok(rows.iter().map(|(row, _)| read_u48(&row[prefix.len()..])).collect())
}
