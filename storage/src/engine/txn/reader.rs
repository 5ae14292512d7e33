//! How a long reader finds rows in its [`ReadView`].
//!
//! Each lookup takes the live row first, then asks whether the view is pinned, and only then looks
//! for a before-image. Whatever was written before one of these steps is caught by the next.

use std::collections::HashSet;
use std::sync::Arc;

use thermocline_proto::schema::Database;

use super::batches::Found;
use super::scan::Page;
use super::workspace::Workspace;
use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{RowHasher, RowKey, Table, Value};
use crate::base::units::{Millis, clock};
use crate::cold::ColdSnapshot;
use crate::engine::key_locks::Hidden;
use crate::engine::lock::Locked;
use crate::engine::read_view::{Image, ReadView};
use crate::engine::session::{Intent, Obstacle, Session};
use crate::engine::slot_table::SlotMap;
use crate::engine::store::Store;
use crate::hot::CommandId;

pub(super) struct Reader {
    pub view: Arc<ReadView>,
    // The rest is as it was when the view began.
    pub now: Millis,
    pub databases: Vec<Database>,
    pub slots: Option<Arc<SlotMap>>,
    /// See [`crate::engine::key_locks::KeyLocks::overdue_targets`].
    overdue_targets: Vec<RowKey>,
    hidden: Vec<Hidden>,
    reserved: HashSet<RowKey, RowHasher>,
}

impl Reader {
    pub fn open(store: &Store, session: &mut Session, intent: Intent) -> Self {
        if !session.reads_at_checkpoint {
            let mut locked = store.lock();
            let budget = Workspace::budget_within(locked.state.budget());
            return Self::open_at(&mut locked, session, intent, Some(budget));
        }
        let checkpoints = store.hold_checkpoints();
        let mut reader = None;
        let is_taken = checkpoints.take_if(|locked| {
            reader = Some(Self::open_at(locked, session, intent, None));
            true
        });
        if !is_taken {
            // The store is read-only now, so before-images will do.
            if let Some(reader) = reader {
                store.state().read_views_mut().close(&reader.view);
            }
            session.reads_at_checkpoint = false;
            return Self::open(store, session, intent);
        }
        let reader = reader.expect("a checkpoint always asks whether it is wanted");
        reader.view.pin();
        reader
    }

    /// See [`crate::engine::read_view::ReadViews::open`] for `budget`.
    fn open_at(
        locked: &mut Locked<'_>,
        session: &mut Session,
        intent: Intent,
        budget: Option<usize>,
    ) -> Self {
        let state = &mut *locked.state;
        let position = state.position();
        session.observe(position);
        Self {
            view: state.read_views_mut().open(locked.store.cold.clone(), intent, position, budget),
            now: clock(),
            databases: state.catalog().all_served(),
            slots: state.catalog().slots.as_ref().map(|slots| slots.map.clone()),
            overdue_targets: state.key_locks().overdue_targets().cloned().collect(),
            hidden: state.key_locks().hidden().cloned().collect(),
            reserved: state.key_locks().reserved_keys().cloned().collect(),
        }
    }

    /// Stops if the view shows `key` halfway through a commit, or before a blocked client's turn.
    pub fn admit(&self, store: &Store, session: &mut Session, key: &RowKey) -> Result<()> {
        if self.reserved.contains(key) || self.hidden.iter().any(|hidden| hidden.covers(key)) {
            return Err(session.wait_for(Obstacle::HiddenKey(key.clone())));
        }
        self.admit_matching(store, session, |target| target == key)
    }

    /// Stops if the view lacks a stored result that counts as earlier than writes which it shows. The
    /// next view will not, since that result has either been committed or is spoiled now.
    pub fn admit_matching(
        &self,
        store: &Store,
        session: &mut Session,
        matches: impl Fn(&RowKey) -> bool,
    ) -> Result<()> {
        let Some(target) = self.overdue_targets.iter().find(|key| matches(key)) else {
            return Ok(());
        };
        store.state().key_locks_mut().note_use(target, Intent::Read);
        Err(session.detach_again())
    }

    /// Returns the row, and whether it came from the cold tier.
    pub fn get(&self, store: &Store, session: &mut Session, row: &RowKey) -> Result<(Value, bool)> {
        let mut hot = None;
        if self.view.after_checkpoint().is_none() {
            hot = store.look().hot().get(row, CommandId::NONE);
        }
        let pinned = self.view.after_checkpoint();
        let image = self.view.with_images(|images| images.get(row).cloned());
        let read = |snapshot: Option<&ColdSnapshot>| match snapshot {
            Some(snapshot) => store.cold.get_with(row, snapshot.reads()),
            None => store.cold.get(row),
        };
        Ok(match (image.ok_or_else(|| start_at_checkpoint(session))?, pinned, hot) {
            (Some(Image::Known(value)), ..) => (value, false),
            (None, Some(_), _) => (read(pinned)?, true),
            (None, None, Some((value, _))) => (value, false),
            (Some(Image::Cold), ..) | (None, None, None) => (self.read_cold(read)?, true),
        })
    }

    /// Leaves only those of the live rows that the view shows too.
    pub fn forget_changed(&self, rows: &[RowKey], live: &mut Found) {
        let is_pinned = self.view.after_checkpoint().is_some();
        let checked = self.view.with_images(|images| {
            for (row, value) in rows.iter().zip(&mut *live) {
                value.take_if(|_| images.contains_key(row));
            }
        });
        if is_pinned || checked.is_none() {
            live.fill(None);
        }
    }

    /// Has `read` read those of `rows` that are neither in memory nor changed, from the snapshot that
    /// it is given or else from the live tier. The others are removed from `rows`.
    pub fn read_ahead(
        &self,
        store: &Store,
        rows: &mut Vec<RowKey>,
        read: impl Fn(&[RowKey], Option<&ColdSnapshot>) -> Result<Vec<Value>, Failure>,
    ) -> Result<Vec<Value>, Failure> {
        if self.view.after_checkpoint().is_none() {
            let state = store.look();
            rows.retain(|row| !state.hot().contains(row));
        }
        let pinned = self.view.after_checkpoint();
        let unchanged = self.view.with_images(|images| rows.retain(|it| !images.contains_key(it)));
        match (unchanged, pinned) {
            (None, _) => Ok(Vec::new()),
            (Some(()), Some(_)) => read(rows, pinned),
            (Some(()), None) => self.read_cold(|snapshot| read(rows, snapshot)),
        }
    }

    /// Reads rows that only the cold tier held at some time before the view was pinned.
    fn read_cold<T>(
        &self,
        read: impl Fn(Option<&ColdSnapshot>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if self.view.before_checkpoint().is_none() {
            let found = read(None)?;
            if self.view.before_checkpoint().is_none() {
                return Ok(found);
            }
        }
        read(self.view.before_checkpoint())
    }

    pub fn scan(
        &self,
        store: &Store,
        session: &mut Session,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
    ) -> Result<Page> {
        if prefix.table() == Table::Keys
            && let Some(obstacle) = self.hidden.iter().find_map(Hidden::obstacle_to_scans)
        {
            return Err(session.wait_for(obstacle));
        }
        let mut page = Page::default();
        if self.view.after_checkpoint().is_none() {
            (page, _) = store.scan(prefix, from, most)?;
        }
        if let Some(pinned) = self.view.after_checkpoint() {
            page = Page::read_with(pinned.new_reads(), &store.cold, prefix, from, most)?;
        }
        let is_in_page = |row: &&RowKey| {
            row.starts_with(prefix) && page.resume.as_ref().is_none_or(|end| *row < end)
        };
        let changed = self.view.with_images(|images| {
            let rows = images.range(from..).map(|(row, _)| row).take_while(is_in_page);
            Vec::from_iter(rows.take(most + 1).cloned())
        });
        let mut images = Vec::new();
        for row in changed.ok_or_else(|| start_at_checkpoint(session))? {
            let (value, _) = self.get(store, session, &row)?;
            images.push((row, value.into_owned()));
        }
        page.overlay(prefix, images.iter().map(|(row, value)| (row, value)), most);
        Ok(page)
    }
}

/// Has a reader whose before-images were dropped start again, with a view that needs none.
#[cold]
fn start_at_checkpoint(session: &mut Session) -> Stop {
    session.reads_at_checkpoint = true;
    session.detach_again()
}
