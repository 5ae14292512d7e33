//! Finds rows for a detached transaction: among its own writes and earlier reads, or in its base.

use std::sync::atomic::Ordering::Relaxed;

use super::{Base, Workspace};
use crate::base::error::{Failure, Result};
use crate::base::row::{RowKey, Table, Value};
use crate::cold::{ColdSnapshot, NEIGHBOURS_MIN};
use crate::engine::session::Session;
use crate::engine::store::Store;
use crate::engine::txn::batches::Found;
use crate::engine::txn::reader::Reader;
use crate::engine::txn::scan::Page;
use crate::engine::txn::writes::weight;
use crate::hot::CommandId;

impl Workspace {
    /// The read view, if the transaction has one.
    pub fn reader(&self) -> Option<&Reader> {
        match &self.base {
            Base::View(reader) => Some(reader),
            _ => self.lent.as_ref().map(|lent| &lent.reader),
        }
    }

    /// The read view in which to find `row`. Private rows may have spilled since any view began.
    fn reader_of(&self, row: &RowKey) -> Option<&Reader> {
        self.reader().filter(|_| !self.writes.is_private(row))
    }

    /// See [`crate::engine::txn::lending`].
    pub fn is_spoiled(&self) -> bool {
        self.lent.as_ref().is_some_and(|lent| lent.is_spoiled.load(Relaxed))
    }

    /// The row's value, unless only the base has it.
    fn known(&mut self, store: &Store, row: &RowKey) -> Result<Option<Value>, Failure> {
        if let Some(value) = self.writes.in_memory(row).or_else(|| self.reads.get(row).cloned()) {
            return Ok(Some(value));
        }
        let spilled = self.writes.on_disk(store, row)?;
        if let Some(value) = &spilled {
            self.remember(row.clone(), value.clone());
        }
        Ok(spilled)
    }

    pub fn get(&mut self, store: &Store, session: &mut Session, row: &RowKey) -> Result<Value> {
        if let Some(value) = self.known(store, row)? {
            return Ok(value);
        }
        if self.is_spoiled() {
            return Err(session.keep_sources());
        }
        let (value, is_from_disk) = match (self.reader_of(row), &self.base) {
            (Some(reader), _) => reader.get(store, session, row)?,
            (None, Base::Live(_) | Base::View(_)) => {
                // The row's key is locked, so a row that the hot tier lacks is current on disk.
                let held = store.look().hot().get(row, CommandId::NONE);
                match held {
                    Some((value, position)) => {
                        session.observe(position);
                        (value, false)
                    }
                    None => (store.cold.get(row)?, true),
                }
            }
            (None, Base::Snapshot(snapshot)) => (store.cold.get_with(row, snapshot.reads())?, true),
            (None, Base::Staging(_)) if row.table() == Table::Elements => {
                (store.cold.get(row)?, true)
            }
            (None, Base::Staging(_)) => return Ok(Value::ABSENT),
        };
        self.disk_reads += u64::from(is_from_disk);
        // Finding a hot element again costs less than keeping a copy of it.
        if !is_from_disk && row.table() == Table::Elements {
            return Ok(value);
        }
        let value = value.into_owned();
        self.remember(row.clone(), value.clone());
        Ok(value)
    }

    /// Finds those of a few elements of one key whose hot rows are what [`Workspace::get`] would
    /// return, in one look at the hot tier.
    pub fn find_hot(
        &self,
        store: &Store,
        session: &mut Session,
        rows: &[RowKey],
        found: &mut Found,
    ) {
        if !matches!(self.base, Base::Live(_) | Base::View(_))
            || self.writes.spill().is_some()
            || self.is_spoiled()
        {
            return;
        }
        let position = store.look().hot().get_all(rows, CommandId::NONE, found);
        match self.reader_of(&rows[0]) {
            Some(reader) => reader.forget_changed(rows, found),
            None => session.observe(position),
        }
        for (row, found) in rows.iter().zip(found) {
            if let Some(own) = self.writes.in_memory(row) {
                *found = Some(own);
            }
        }
    }

    /// Reads rows ahead of need. They must belong to one open key, or they could change before use.
    pub fn prefetch(
        &mut self,
        store: &Store,
        wanted: impl Iterator<Item = RowKey>,
        are_neighbours: bool,
    ) -> Result<(), Failure> {
        for (row, value) in self.read_ahead(store, wanted, are_neighbours)? {
            self.remember(row, value);
        }
        Ok(())
    }

    /// Like [`Workspace::prefetch`], but the caller gets the cold rows, in order, and none is kept.
    pub fn read_ahead(
        &mut self,
        store: &Store,
        wanted: impl Iterator<Item = RowKey>,
        are_neighbours: bool,
    ) -> Result<Vec<(RowKey, Value)>, Failure> {
        let mut wanted = Vec::from_iter(wanted);
        let is_pinned = self.reader().is_some_and(|it| it.view.after_checkpoint().is_some());
        if matches!(self.base, Base::Live(_) | Base::View(_)) && !is_pinned {
            wanted =
                store.look().hot().likely_cold(wanted.into_iter(), RowKey::hash_word).collect();
        }
        let mut rows = Vec::with_capacity(wanted.len());
        for row in wanted {
            if row.table() == Table::Elements && self.known(store, &row)?.is_none() {
                rows.push(row);
            }
        }
        if rows.len() < 2 {
            return Ok(Vec::new());
        }
        rows.sort_unstable();
        rows.dedup();
        let bytes_max = self.read_budget() / 2;
        let read = |rows: &[RowKey], snapshot: Option<&ColdSnapshot>| {
            if are_neighbours && rows.len() >= NEIGHBOURS_MIN {
                store.cold.get_neighbours(rows, bytes_max, snapshot)
            } else {
                store.cold.read_ahead(rows, bytes_max, snapshot)
            }
        };
        let values = match (self.reader_of(&rows[0]), &self.base) {
            (Some(reader), _) => reader.read_ahead(store, &mut rows, read)?,
            (None, Base::Live(_) | Base::View(_)) => {
                let state = store.look();
                rows.retain(|row| !state.hot().contains(row));
                drop(state);
                read(&rows, None)?
            }
            (None, Base::Snapshot(snapshot)) => read(&rows, Some(&**snapshot))?,
            (None, Base::Staging(_)) => read(&rows, None)?,
        };
        self.disk_reads += values.len() as u64;
        Ok(rows.into_iter().zip(values).collect())
    }

    /// About `most` rows under `prefix`, from `from` on.
    pub fn scan(
        &self,
        store: &Store,
        session: &mut Session,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
    ) -> Result<Page> {
        let mut page = match (self.reader_of(prefix), &self.base) {
            (Some(reader), _) => reader.scan(store, session, (prefix, from), most)?,
            (None, Base::Snapshot(snapshot)) => {
                Page::read_with(snapshot.new_reads(), &store.cold, prefix, from, most)?
            }
            (None, _) => {
                let (page, position) = store.scan(prefix, from, most)?;
                session.observe(position);
                page
            }
        };
        self.writes.overlay(store, &mut page, (prefix, from), most)?;
        Ok(page)
    }

    fn read_budget(&self) -> usize {
        self.budget / 2
    }

    fn remember(&mut self, row: RowKey, value: Value) {
        while self.read_bytes > self.read_budget()
            && let Some((row, value)) = self.reads.pop_lru()
        {
            self.read_bytes -= weight(&row, &value);
        }
        self.read_bytes += weight(&row, &value);
        self.reads.put(row, value);
    }

    pub fn forget_reads(&mut self) {
        self.reads.clear();
        self.read_bytes = 0;
    }
}
