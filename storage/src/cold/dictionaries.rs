//! Keeps the dictionaries in the default column family, and compresses rows on their way to disk.
//!
//! A dictionary is written before any row that needs it. Batches become durable in order, so only
//! table files that are added whole have to wait for a flush.

use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use rocksdb::ReadOptions;

use super::ColdTier;
use crate::base::error::Failure;
use crate::base::row::Table;
use crate::compression::{Compressor, DICTIONARIES_MAX, Dictionaries, SHORT_ROW_LEN_MAX, Trainer};

/// The rows that a search of the stored keys looks at.
const SEARCHED_ROWS_MAX: usize = 100_000;

fn key_of(number: u8) -> Vec<u8> {
    [b"dictionary".as_slice(), &[number]].concat()
}

#[derive(Default)]
pub(super) struct StoredDictionaries {
    all: Arc<Dictionaries>,
    /// Absent until [`ColdTier::start_training`].
    trainer: Mutex<Option<Trainer>>,
}

impl ColdTier {
    /// Reads the dictionaries of a tier that has just been opened. If it holds no key they are deleted
    /// instead, since they are made of fragments of values.
    pub(super) fn load_dictionaries(&self) -> Result<(), Failure> {
        let mut stored = Vec::new();
        while let Some(bytes) = self.db.get(key_of(stored.len() as u8))? {
            stored.push(bytes);
        }
        if !stored.is_empty() && !self.awaits_drafts()? && self.is_surely_without_keys() {
            let mut batch = self.batch(0);
            for number in 0..stored.len() {
                batch.rows.delete(key_of(number as u8));
            }
            return batch.commit();
        }
        for (number, bytes) in (0..).zip(stored) {
            self.dictionaries().add(number, &bytes);
        }
        Ok(())
    }

    fn is_surely_without_keys(&self) -> bool {
        let mut options = ReadOptions::default();
        options.set_max_skippable_internal_keys(SEARCHED_ROWS_MAX as u64);
        let keys = Table::Keys.prefix();
        let search = self.scan_with(options, &keys, &keys, |_, _| ControlFlow::Break(()));
        search.is_ok_and(|end| end.is_continue())
    }

    pub fn dictionaries(&self) -> &Arc<Dictionaries> {
        &self.dictionaries.all
    }

    /// It leaves long strings as they are, since reading one takes less time than decompressing it.
    pub fn compressor(&self) -> Compressor {
        Compressor::new(self.dictionaries().clone()).up_to(SHORT_ROW_LEN_MAX)
    }

    /// Lets dictionaries be added from now on.
    pub fn start_training(&self) {
        let has_one = self.dictionaries().latest_number().is_some();
        let trainer = if has_one { Trainer::for_replacing } else { Trainer::default };
        self.dictionaries.trainer.lock().get_or_insert_with(trainer);
    }

    /// Passes the trainer uncompressed rows that are about to be written. This may add a
    /// dictionary, and then first calls `make_way_for` with the memory that training takes.
    pub fn learn_from<'a>(
        &self,
        rows: impl IntoIterator<Item = (Table, &'a [u8])>,
        make_way_for: impl Fn(usize),
    ) -> Result<(), Failure> {
        let mut trainer = self.dictionaries.trainer.lock();
        let Some(trainer) = &mut *trainer else { return Ok(()) };
        for (table, row) in rows {
            if trainer.observe(table, row) {
                self.train(trainer, &make_way_for)?;
            }
        }
        Ok(())
    }

    /// Trains on the stored keys if there is no dictionary yet. The hot tier needs one even if the
    /// data is never written to again.
    pub fn learn_from_stored_keys(&self) -> Result<(), Failure> {
        if self.dictionaries().latest_number().is_some() {
            return Ok(());
        }
        let mut trainer = Trainer::for_existing_data();
        let mut rows_left = SEARCHED_ROWS_MAX;
        let keys = Table::Keys.prefix();
        let end = self.scan(&keys, &keys, |_, row| {
            rows_left -= 1;
            let is_ready = trainer.observe(Table::Keys, row);
            if is_ready || rows_left == 0 {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        if end.is_break() {
            let _only_adder = self.dictionaries.trainer.lock();
            self.train(&mut trainer, |_| {})?;
        }
        Ok(())
    }

    /// The number of another store's dictionary in this one, to which it is added if need be. It is
    /// refused once half the numbers are taken, so that training can go on.
    pub fn adopt_dictionary(&self, bytes: &[u8]) -> Result<Option<u8>, Failure> {
        let mut trainer = self.dictionaries.trainer.lock();
        let (dictionaries, half) = (self.dictionaries(), DICTIONARIES_MAX as u8 / 2);
        if let Some(known) = (0..2 * half).find(|it| dictionaries.bytes_of(*it) == Some(bytes)) {
            return Ok(Some(known));
        }
        let Some(number) = dictionaries.next_number().filter(|number| *number < half) else {
            return Ok(None);
        };
        self.add_dictionary(number, bytes)?;
        // New rows now get this dictionary, so the next ones must show whether it suits them.
        if let Some(trainer) = &mut *trainer {
            *trainer = Trainer::for_existing_data();
        }
        Ok(Some(number))
    }

    fn train(&self, trainer: &mut Trainer, make_way_for: impl Fn(usize)) -> Result<(), Failure> {
        let trained = trainer.train(self.dictionaries(), make_way_for);
        let Some((number, bytes)) = self.dictionaries().next_number().zip(trained) else {
            return Ok(());
        };
        tracing::debug!(number, bytes = bytes.len(), "trained a dictionary");
        self.add_dictionary(number, &bytes)
    }

    fn add_dictionary(&self, number: u8, bytes: &[u8]) -> Result<(), Failure> {
        let mut batch = self.batch(0);
        batch.rows.put(key_of(number), bytes);
        batch.commit()?;
        self.dictionaries().add(number, bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Stop;
    use crate::base::row::key_row;
    use crate::compression::is_compressed;
    use crate::compression::tests::document;
    use crate::engine::keyspace;
    use crate::engine::txn::staging::Staging;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    const KEYS: u64 = 4000;

    fn compressed_rows(cold: &ColdTier) -> u64 {
        let rows = cold.db.iterator_cf(cold.family(Table::Keys), rocksdb::IteratorMode::Start);
        rows.filter(|row| is_compressed(Table::Keys, &row.as_ref().unwrap().1)).count() as u64
    }

    fn assert_documents(store: &TestStore) {
        for number in 0..KEYS {
            let name = number.to_be_bytes();
            let value = store.write(|txn| Ok(StringValue::open(txn, &name)?.bytes(txn)?.to_vec()));
            assert_eq!(value, document(number));
        }
    }

    #[test]
    fn checkpoints_compress_rows_and_a_store_without_keys_forgets_its_dictionaries() {
        let store = TestStore::with(|_| {});
        for number in 0..KEYS {
            store.write(|txn| {
                let entry = txn.open(&number.to_be_bytes())?;
                StringValue::set(txn, entry, &document(number), None).map(drop)
            });
        }
        let store = store.reopen();
        assert!(compressed_rows(&store.cold) > KEYS / 2);
        assert_documents(&store);

        store.write_locked(|txn| keyspace::flush(txn, 0));
        store.sweep_now().unwrap();
        assert_eq!(store.reopen().cold.dictionaries().latest_number(), None);
    }

    #[test]
    fn a_staged_load_makes_its_dictionary_durable_before_its_files() {
        let store = TestStore::with(|_| {});
        let mut staging = Staging::new(&store);
        for number in 0..KEYS {
            let value = document(number);
            staging
                .add(0, &number.to_be_bytes(), |txn, entry| {
                    StringValue::set(txn, entry, &value, None).map(drop)
                })
                .unwrap();
        }
        let staged = staging.finish().unwrap();
        assert!(compressed_rows(&store.cold) > KEYS / 2);
        assert!(
            store.cold.db.get_opt(key_of(0), &super::super::durable_reads()).unwrap().is_some()
        );
        drop(staged.commit(&store, |_| Ok::<_, Stop>(())).unwrap());
        assert_documents(&store.reopen());
    }

    #[test]
    fn rows_that_were_stored_without_a_dictionary_are_learned_from() {
        let directory = tempfile::tempdir().unwrap();
        let cold = ColdTier::open(directory.path(), crate::Options::default().budget()).unwrap();
        let mut batch = cold.batch(0);
        for number in 0..30_000_u64 {
            batch.put(&key_row(1, 1, &number.to_be_bytes()), &document(number));
        }
        batch.commit().unwrap();
        cold.learn_from_stored_keys().unwrap();
        let row = document(1 << 20);
        assert!(cold.compressor().stored_form(Table::Keys, &row).len() < row.len() / 2);
    }
}
