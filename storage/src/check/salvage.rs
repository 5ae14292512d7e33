//! Copies every intact key of a damaged data directory to a new one, and changes nothing in the old.
//!
//! Rows are copied as they are, under the same ids and seed. A key's own row comes last, once the
//! copy of its other rows has passed the checks of `thermocline check`.

use std::collections::HashSet;
use std::iter::once;
use std::path::{Path, PathBuf};

use thermocline_proto::bloom::Chain;
use thermocline_proto::schema::{self, Database, EffectRef};

use super::keys::split_header;
use crate::base::directory::Directory;
use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::options::Options;
use crate::base::progress::Progress;
use crate::base::row::{Id, Part, PendingWork, RowKey, Table, U48_LEN, Value, u48};
use crate::base::units::MB;
use crate::cold::files::create_shadow;
use crate::cold::sifting::{Hole, Sifter};
use crate::cold::{Batch, ColdTier, format_1, mark_dead};
use crate::compression::Compressor;
use crate::engine::catalog::Catalog;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::external::Link;
use crate::engine::libraries::LIBRARIES;
use crate::engine::slot_table::{KeyCounts, SlotTable};
use crate::engine::state::State;
use crate::journal;
use crate::lifecycle::recovery::{checkpoint_if_due, decode_record, finish_replay};
use crate::lifecycle::restore::NewDirectory;
use crate::types::value;
use crate::types::verify::fields::Fields;
use crate::types::verify::{Parts, Stored, each_row, quoted};

pub struct Salvaged {
    /// The new data directory.
    pub path: PathBuf,
    pub keys: u64,
    pub lost_keys: u64,
}

/// Salvages the data directory at `path` into a new one for the setting `dir`. It passes `tell` a
/// line for each thing that is lost.
pub fn salvage(
    path: &Path,
    dir: &Path,
    options: Options,
    tell: &mut dyn FnMut(&str),
) -> Result<Salvaged, Failure> {
    let damaged = Directory::open_existing(path)?;
    let new = NewDirectory::begin(dir)?;
    let original = std::path::absolute(damaged.cold()).map_err(Failure::at(path))?;
    let shadow = create_shadow(&original)?;
    let in_original =
        |text: &str| text.replace(&*shadow.path().to_string_lossy(), &original.to_string_lossy());
    let mut tell = |text: &str| tell(&in_original(text));
    let mut losses = Losses { tell: &mut tell, named: HashSet::new() };
    // There are two cold tiers.
    let options = Options { memory: (options.memory / 2).max(48 * MB), ..options };
    ColdTier::open_damaged(shadow.path(), options.budget())
        .and_then(|source| copy(&damaged, &source, new, options, &mut losses))
        .map_err(|failure| Failure::new(in_original(&format!("cannot salvage: {failure}"))))
}

struct Losses<'a> {
    tell: &'a mut dyn FnMut(&str),
    /// The hashes of the keys that have been named.
    named: HashSet<u64>,
}

impl Losses<'_> {
    /// Reports that `what` is lost. It fails instead if the machine is at fault, not the data.
    fn note(&mut self, what: &str, cause: Failure) -> Result<(), Failure> {
        if cause.is_environmental() {
            return Err(cause);
        }
        (self.tell)(&format!("lost {what}: {cause}"));
        Ok(())
    }

    fn name(&mut self, db: u32, key: &RowKey, cause: Failure) -> Result<(), Failure> {
        if !self.named.insert(key.hash_word()) {
            return Ok(());
        }
        self.note(&format!("key \"{}\" in database {db}", key.key_name().escape_ascii()), cause)
    }
}

fn copy(
    damaged: &Directory,
    source: &ColdTier,
    new: NewDirectory,
    options: Options,
    losses: &mut Losses<'_>,
) -> Result<Salvaged, Failure> {
    if damaged.is_of_previous_format
        && let Err(failure) = format_1::upgrade_shadow(source)
    {
        losses.note("some keys and elements with long names", failure)?;
    }
    let mut lost_copies = HashSet::new();
    let stored = recover(damaged, source, options.clone(), &mut lost_copies, losses)?;
    let target = new.open_cold(&options)?;
    target.start_training();
    let total = stored.databases.iter().map(|database| database.keys).sum::<u64>();
    let rows = total + source.estimate_rows(Table::Elements);
    let mut copier = Copier {
        source,
        elements: Sifter::new(source, Table::Elements),
        writer: Writer { cold: &target, batch: target.batch(0), compressor: target.compressor() },
        seed: stored.seed,
        progress: Progress::start("copying keys", "rows", Some(rows)),
        lost_removals: None,
        lost_copies,
    };
    copier.libraries(losses)?;

    let mut keys = Sifter::new(source, Table::Keys);
    let old = Catalog::new(&stored, 0);
    let mut catalog = old.clone();
    let mut holes = Vec::new();
    for db in old.databases.iter().filter(|it| it.keys > 0).map(|it| it.number) {
        let found = copier.database(&mut keys, &mut catalog, db, losses)?;
        holes.extend(found.into_iter().map(|hole| (db, hole)));
    }
    if let Some(cause) = copier.lost_removals.take() {
        losses.note("the rest of any bulk removal that a crash had interrupted", cause)?;
    }
    // The copy has no replication history, since its data is not what that led to.
    copier.writer.batch.put_catalog(&catalog.stored(stored.seed, stored.position));
    copier.writer.commit()?;
    drop(copier);
    let path = new.publish(target)?;

    // RocksDB reads damaged bytes here, so this comes once the new directory is safe.
    for (db, hole) in holes {
        let mut outcome = Ok(());
        keys.guess_keys(&hole, |row| {
            if is_key_of(&row, stored.seed, &old, db)
                && let Err(cause) = source.get(&row)
                && let Err(failure) = losses.name(db, &row, cause)
            {
                outcome = Err(failure);
            }
        });
        outcome?;
        let what = format!("any other keys of database {db} in one damaged range");
        losses.note(&what, hole.cause)?;
    }
    let keys = catalog.databases.iter().map(|database| database.keys).sum();
    Ok(Salvaged { path, keys, lost_keys: total.saturating_sub(keys) })
}

/// A key's position is a hash of its name, so a damaged name does not pass.
fn is_key_of(row: &RowKey, seed: u64, catalog: &Catalog, db: u32) -> bool {
    row.len() > 2 * U48_LEN && *row == catalog.key_row(seed, db, row.key_name())
}

/// Replays as much of the journal as can be read, flushes, and returns the catalog. `lost_copies`
/// gets the collections that were to have a duplicate of an unreadable row.
fn recover(
    directory: &Directory,
    cold: &ColdTier,
    options: Options,
    lost_copies: &mut HashSet<Id>,
    losses: &mut Losses<'_>,
) -> Result<schema::Catalog, Failure> {
    let stored = cold.catalog()?.ok_or_else(|| Failure::new("the catalog is missing"))?;
    // The journal's splices would garble rows that are older than the checkpoint.
    if let Err(failure) = cold.add_drafts() {
        let what = "the latest writes, so some keys may be as they were before those";
        return losses.note(what, failure).map(|()| stored);
    }
    let mut state = State::new(&stored, 0, options, cold.dictionaries().clone());
    let replayed = journal::replay(directory, stored.seed, stored.position, |record, end| {
        let record = decode_record(record.into())?;
        for effect in record.effects.iter().filter_map(schema::Effect::borrowed) {
            let is_lost = |row: &[u8]| {
                let row = RowKey::from_parts(&[row]);
                (row.table() == Table::Elements && lost_copies.contains(&row.owner()))
                    || (!state.hot().contains(&row) && cold.get(&row).is_err())
            };
            match effect {
                // An unreadable row stays so without its splice, and its key is reported later.
                EffectRef::Splice { row, .. } if is_lost(row) => {}
                EffectRef::Duplicate { row, source } if is_lost(source) => {
                    lost_copies.insert(RowKey::from_parts(&[row]).owner());
                }
                _ => state.replay(cold, None, once(effect), end)?,
            }
        }
        checkpoint_if_due(&mut state, cold, stored.seed)
    });
    if let Err(failure) = replayed {
        losses.note("the latest writes", failure)?;
    }
    if let Err(failure) = finish_replay(&mut state, cold, stored.seed) {
        losses.note("the rest of any large transaction that was being committed", failure)?;
        Checkpoint::take_in_recovery(&mut state, cold, stored.seed)?;
    }
    cold.flush()?;
    Ok(cold.catalog()?.unwrap_or(stored))
}

struct Writer<'a> {
    cold: &'a ColdTier,
    batch: Batch<'a>,
    compressor: Compressor,
}

impl Writer<'_> {
    fn put(&mut self, row: &RowKey, value: &[u8]) -> Result<(), Failure> {
        self.cold.learn_from([(row.table(), value)], |_| {})?;
        self.batch.put(row, self.compressor.stored_form(row.table(), value));
        if self.batch.size() > MB {
            self.cold.pace();
            self.commit()?;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<(), Failure> {
        std::mem::replace(&mut self.batch, self.cold.batch(0)).commit()
    }
}

struct Copier<'a> {
    source: &'a ColdTier,
    elements: Sifter<'a>,
    writer: Writer<'a>,
    seed: u64,
    progress: Progress,
    /// Why it is not known of some key whether a bulk removal was interrupted.
    lost_removals: Option<Failure>,
    /// See [`recover`].
    lost_copies: HashSet<Id>,
}

/// Whether something was intact, or else why not. An error around it ends the salvage.
type Verdict<T = ()> = Result<T, Failure>;

impl Copier<'_> {
    fn libraries(&mut self, losses: &mut Losses<'_>) -> Result<(), Failure> {
        let prefix = RowKey::collection(LIBRARIES);
        let holes = self.elements.scan(&prefix, &mut |row, value| match value {
            Ok(value) => self.writer.put(&row, value),
            Err(cause) => losses.note(&format!("library {}", quoted(&row[prefix.len()..])), cause),
        })?;
        for hole in holes {
            losses.note("any function libraries in one damaged range", hole.cause)?;
        }
        Ok(())
    }

    /// Copies the keys of a database, and sets its counts in `catalog` to those of the copy.
    fn database(
        &mut self,
        keys: &mut Sifter<'_>,
        catalog: &mut Catalog,
        db: u32,
        losses: &mut Losses<'_>,
    ) -> Result<Vec<Hole>, Failure> {
        let (mut counts, mut slot_counts) = (KeyCounts::default(), KeyCounts::by_slot());
        let mut holes = Vec::new();
        for (stretch, _) in catalog.served_stretches(db) {
            let rows = stretch.rows();
            let end = rows.end.in_table().into();
            holes.extend(keys.scan_between(&rows.start, end, &mut |row, value| {
                self.progress.advance(1);
                if !is_key_of(&row, self.seed, catalog, db) {
                    return Ok(());
                }
                match self.key(&row, value)? {
                    Ok(header) => {
                        counts += KeyCounts::of(header);
                        slot_counts[usize::from(row.slot())] += KeyCounts::of(header);
                        Ok(())
                    }
                    Err(cause) => losses.name(db, &row, cause),
                }
            })?);
        }
        let KeyCounts { keys, expiring_keys } = counts;
        catalog.set(Database { keys, expiring_keys, ..catalog.databases[db as usize] });
        if let Some(slots) = catalog.slots_of(db) {
            catalog.slots = Some(SlotTable::new((*slots.map).clone(), slot_counts));
        }
        Ok(holes)
    }

    /// Copies a key, if it is intact.
    fn key(&mut self, row: &RowKey, value: Verdict<&[u8]>) -> Result<Verdict<Header>, Failure> {
        let (value, (header, body)) = match value.and_then(|it| Ok((it, split_header(it)?))) {
            Ok(parsed) => parsed,
            Err(cause) => return Ok(Err(cause)),
        };
        if let Err(cause) = self.parts(row, header, body)? {
            mark_dead(self.writer.cold, header.id.into_iter())?;
            return Ok(Err(cause));
        }
        if let Some(due) = header.due() {
            self.writer.put(&RowKey::expiry(due, row), &Value::MARK)?;
        }
        self.writer.put(row, value).map(|()| Ok(header))
    }

    /// Copies and verifies all that belongs to a key, except its own row.
    fn parts(&mut self, key: &RowKey, header: Header, body: &[u8]) -> Result<Verdict, Failure> {
        let target = self.writer.cold;
        let work = PendingWork::Removal.prefix().join(&[key]);
        let mut removal = Value::ABSENT;
        let mut cause = None;
        if let Some(id) = header.id {
            if self.lost_copies.contains(&id) {
                return Ok(Err(Failure::new("it is a recent copy of a damaged key")));
            }
            cause = self.collection(id)?;
            each_row(target, &Link::prefix(id), |row, value| {
                if let Some(link) = Link::parse(row, value) {
                    let found = self.collection(link.id)?;
                    cause = cause.take().or(found);
                }
                Ok(())
            })?;
            // Nothing counts a stream's groups, so its checks would not miss them.
            if let Some(cause) = cause.take_if(|_| header.kind == Kind::Stream) {
                return Ok(Err(cause));
            }
            if cause.is_some()
                && let Err(cause) = self.probe_chunks(id, header, body)
            {
                return Ok(Err(cause));
            }
            match self.source.get(&work) {
                Ok(found) => removal = found,
                // There is seldom a removal, and the collection is sound between its steps.
                Err(cause) => self.lost_removals = Some(cause),
            }
        }
        let parts = Parts::new(target, self.seed, header.id, &self.progress)?;
        let verdict = value::verify(&parts, Stored { header, body, removal: removal.get(16..) });
        if verdict.is_ok() && !removal.is_empty() {
            self.writer.put(&work, &removal)?;
        }
        Ok(verdict.map_err(|inconsistency| cause.unwrap_or(inconsistency)))
    }

    /// Copies the rows under `id`. If any may be missing, it returns why.
    fn collection(&mut self, id: Id) -> Result<Option<Failure>, Failure> {
        let mut cause = None;
        let holes = self.elements.scan(&RowKey::collection(id), &mut |row, value| match value {
            Ok(value) => self.writer.put(&row, value),
            Err(failure) => {
                cause = Some(failure);
                Ok(())
            }
        })?;
        self.writer.commit()?;
        Ok(cause.or(holes.into_iter().next().map(|hole| hole.cause)))
    }

    /// Looks up every chunk that a string or a Bloom filter can have. Their checks would take a
    /// missing one for zeros.
    fn probe_chunks(&self, id: Id, header: Header, body: &[u8]) -> Verdict {
        let len = match header.kind {
            Kind::String => Fields(body).u48()?,
            Kind::Bloom => Chain::decode(body).map_or(0, |chain| chain.bytes()),
            _ => return Ok(()),
        };
        let chunk_size = Fields(&body[body.len().saturating_sub(U48_LEN)..]).u48()?;
        for index in 0..len.div_ceil(chunk_size.max(1)) {
            let row = Part::Chunk.row(id, &u48(index), &[]);
            if *self.source.get(&row)? != *self.writer.cold.get(&row)? {
                return Err(Failure::new(format_args!("chunk {index} cannot be found by a scan")));
            }
        }
        Ok(())
    }
}
