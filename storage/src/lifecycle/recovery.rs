//! Start-up: replays the journal onto the cold tier, which then holds everything.

use std::sync::Arc;

use prost::Message;
use thermocline_proto::schema::{self, EffectRef, Record};

use crate::base::directory::Directory;
use crate::base::disk::Disk;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::progress::Progress;
use crate::base::row::{Id, PendingWork, read_u48};
use crate::cold::{ColdTier, format_1, mark_dead};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::state::State;
use crate::engine::store::Recovered;
use crate::engine::txn::spill::Spill;
use crate::engine::txn::staging::{mark_block_dead, remove_drafts};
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
    let cold = Arc::new(ColdTier::open(&directory.cold(), options.budget().within(disk))?);
    drop(opening);
    if directory.is_of_previous_format {
        format_1::upgrade(&directory, &cold)?;
    }

    let fsync = options.fsync;
    let stored = cold.catalog()?.and_then(|catalog| catalog.replication).unwrap_or_default();
    let replication = ReplicationLog::open(directory.backlog(), cold.clone(), &stored, &options)?;
    let (mut state, seed) = replay(&directory, &cold, databases, options, Some(&replication))?;
    discard_unfinished(&mut state, &cold, seed)?;

    let saving = Progress::uncounted("saving what was replayed");
    remove_drafts(directory.path())?;
    cold.flush()?;
    state.note_durable(state.position());
    drop(saving);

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
    let journal = Journal::create(&directory, seed, state.position(), fsync, disk.unit())?;
    Ok(Recovered { directory, cold, journal, replication, state, seed })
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
        let unreadable = || Failure::at(&directory.journal())("a record cannot be read");
        let record = Record::decode(bytes::Bytes::from(record)).map_err(|_| unreadable())?;
        if record.effects.iter().any(|effect| effect.change.is_none()) {
            return Err(unreadable());
        }
        let effects = record.effects.iter().filter_map(schema::Effect::borrowed);
        state.replay(cold, replication, effects, end)?;
        checkpoint_if_due(&mut state, cold, seed)
    })?;
    Checkpoint::take_in_recovery(&mut state, cold, seed)?;
    for id in pending_ids(cold, PendingWork::Commit, 0)? {
        finish_commit(&mut state, cold, seed, Spill(id))?;
    }
    Ok((state, seed))
}

fn checkpoint_if_due(state: &mut State, cold: &ColdTier, seed: u64) -> Result<(), Failure> {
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
