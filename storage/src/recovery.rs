//! Start-up: replays the journal onto the cold tier, which then holds everything.

use prost::Message;
use thermocline_proto::schema::{self, Record};

use crate::catalog::Catalog;
use crate::cold::ColdTier;
use crate::cut::Cut;
use crate::directory::Directory;
use crate::error::Failure;
use crate::feed::Feed;
use crate::hot::DirtyRows;
use crate::options::Options;
use crate::progress::Progress;
use crate::row::{Chore, Id, read_u48};
use crate::state::State;
use crate::{journal, sweeper};

/// Returns the state, its stream and the directory's seed. Afterwards the journal can be deleted.
pub(crate) fn recover(
    directory: &Directory,
    cold: &ColdTier,
    databases: u32,
    options: Options,
) -> Result<(State, Feed, u64), Failure> {
    let stored = cold.catalog()?.and_then(|catalog| catalog.replication).unwrap_or_default();
    let feed = Feed::open(directory.backlog(), &stored, &options)?;
    let (mut state, seed) = replay(directory, cold, databases, options, Some(&feed))?;
    discard_unfinished(&mut state, cold, seed)?;
    let _progress = Progress::uncounted("saving what was replayed");
    crate::txn::remove_drafts(directory.path())?;
    cold.flush()?;
    state.durable_at = state.position();
    // The positions of replayed effects are long since safe.
    state.catalog.rebound_at = 0;

    let beyond = &state.catalog.databases[databases as usize..];
    if let Some(database) = beyond.iter().rfind(|database| database.keys > 0) {
        let number = database.number;
        return Err(Failure::new(format_args!(
            "database {number} holds keys, so 'databases' must be at least {}",
            number + 1
        )));
    }
    Ok((state, feed, seed))
}

/// Brings the cold tier to the end of the journal, and any `feed` with it, though not yet durably.
pub(crate) fn replay(
    directory: &Directory,
    cold: &ColdTier,
    databases: u32,
    options: Options,
    feed: Option<&Feed>,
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
    let mut state = State::new(Catalog::new(&stored, databases), stored.position, options);
    state.tap.restore(&stored.replication.unwrap_or_default());

    journal::replay(directory, seed, stored.position, |record, end| {
        let unreadable = || Failure::at(&directory.journal())("a record cannot be read");
        let record = Record::decode(bytes::Bytes::from(record)).map_err(|_| unreadable())?;
        if record.effects.iter().any(|effect| effect.change.is_none()) {
            return Err(unreadable());
        }
        state.replay(cold, record.effects.iter().filter_map(schema::Effect::borrowed), end)?;
        match feed {
            Some(feed) => feed.rebuild(&mut state.tap, end),
            None => state.tap.discard_bytes(),
        }
        if state.hot.dirty_bytes() >= state.budget.dirty {
            cut(&mut state, cold, seed)?;
        }
        Ok(())
    })?;
    cut(&mut state, cold, seed)?;
    Ok((state, seed))
}

/// Makes garbage of loads and results that were never attached. The journal may lack their ids.
pub(crate) fn discard_unfinished(
    state: &mut State,
    cold: &ColdTier,
    seed: u64,
) -> Result<(), Failure> {
    for first in chore_ids(cold, Chore::Staging, 0)? {
        crate::txn::condemn_block(cold, first)?;
    }
    sweeper::condemn(cold, chore_ids(cold, Chore::Construction, 0)?.into_iter())?;
    if let Some(last) = chore_ids(cold, Chore::DeadCollection, state.catalog.next_id)?.last() {
        state.catalog.next_id = last + 1;
        cut(state, cold, seed)?;
    }
    Ok(())
}

/// The ids from `first` up that have such a chore, ascending.
fn chore_ids(cold: &ColdTier, chore: Chore, first: Id) -> Result<Vec<Id>, Failure> {
    let prefix = chore.prefix();
    let rows = cold.rows(&prefix, &chore.row(first), usize::MAX)?;
    Ok(rows.iter().map(|(row, _)| read_u48(&row[prefix.len()..])).collect())
}

fn cut(state: &mut State, cold: &ColdTier, seed: u64) -> Result<(), Failure> {
    let mut cut = Cut::freeze(state, seed, DirtyRows::default());
    cut.assume_uses(crate::clock());
    cut.write(cold)?;
    state.hot.advance_epoch();
    state.hot.thaw(0..cut.len());
    state.hot.end_cut();
    state.hot.shrink(usize::MAX);
    Ok(())
}
