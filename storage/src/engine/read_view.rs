//! A read view shows a long reader the data as it stood when the reader began, while writers go on.
//!
//! It costs nothing until something is written. Then it has two stages:
//!
//! 1. The reader uses the live rows. Before a row first changes, the writer leaves its *before-image*
//!    in the view, and the reader takes that instead.
//! 2. The next checkpoint *pins* the view with two snapshots of the cold tier, taken before and after
//!    its write. The second one, overlaid with the before-images, is the whole view. So no more are
//!    needed, and their memory is bounded by asking for that checkpoint early.
//!
//! A row that is written without having been read has no before-image in memory. The cold tier holds
//! it until that checkpoint, and the first snapshot from then on.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::row::{RowKey, Value};
use crate::base::units::{KB, MB, Position};
use crate::cold::{ColdSnapshot, ColdTier};
use crate::engine::changes::{Change, Changes};
use crate::engine::session::Intent;
use crate::hot::{CommandId, HotTier, OnDisk};

/// The memory of a before-image, beside its key's and its value's own.
const IMAGE_OVERHEAD: usize = 128;

/// The size of the filter of changed keys, in words.
const CHANGED_WORDS: usize = KB;

/// A row as it was when the view began.
#[derive(Clone)]
pub(crate) enum Image {
    Known(Value),
    /// The row was only in the cold tier.
    Cold,
}

pub(crate) struct ReadView {
    cold: Arc<ColdTier>,
    /// [`Intent::Write`] if it serves a command that stores a result, and so may wait for the evictor.
    pub intent: Intent,
    /// `None` once the view has been given up.
    images: Mutex<Option<BTreeMap<RowKey, Image>>>,
    before_checkpoint: OnceLock<ColdSnapshot>,
    after_checkpoint: OnceLock<ColdSnapshot>,
}

impl ReadView {
    /// The cold tier as the pinning checkpoint found it, once that has begun.
    pub fn before_checkpoint(&self) -> Option<&ColdSnapshot> {
        self.before_checkpoint.get()
    }

    /// The cold tier as the pinning checkpoint left it. Once there is one, the live rows are of no
    /// more use, and no more before-images come.
    pub fn after_checkpoint(&self) -> Option<&ColdSnapshot> {
        self.after_checkpoint.get()
    }

    /// Pins the view by the cold tier as it is now, which must hold every row as the view shows it.
    pub fn pin(&self) {
        self.after_checkpoint.get_or_init(|| ColdSnapshot::take(self.cold.clone()));
    }

    /// Lends `read` the before-images. Returns `None` if writers have outrun the checkpoints so far
    /// that they were dropped.
    pub fn with_images<T>(&self, read: impl FnOnce(&BTreeMap<RowKey, Image>) -> T) -> Option<T> {
        self.images.lock().as_ref().map(read)
    }

    /// Frees the before-images, once the reader needs no more rows.
    pub fn give_up(&self) {
        let images = self.images.lock().take();
        drop(images);
    }
}

struct Registered {
    view: Arc<ReadView>,
    /// The end of the journal when the view began.
    position: Position,
    /// False for a view that begins at a checkpoint, and so needs no before-images.
    takes_images: bool,
    image_bytes: usize,
    /// The bytes of before-images at which a checkpoint is due.
    budget: usize,
    /// A bit for the hash of each name that has changed since the view began. It starts out empty.
    changed: Vec<u64>,
}

impl Registered {
    fn is_taking_images(&self) -> bool {
        self.takes_images && self.view.after_checkpoint().is_none()
    }
}

fn bit_of(name: &[u8]) -> (usize, u64) {
    let hash = xxh3_64(name);
    ((hash / 64) as usize % CHANGED_WORDS, 1 << (hash % 64))
}

/// The open read views, which the execution lock guards.
#[derive(Default)]
pub(crate) struct ReadViews(Vec<Registered>);

impl ReadViews {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The views of the commands that only read.
    pub fn of_readers(&self) -> impl Iterator<Item = &Arc<ReadView>> {
        self.iter().filter(|view| view.intent == Intent::Read)
    }

    fn iter(&self) -> impl Iterator<Item = &Arc<ReadView>> {
        self.0.iter().map(|it| &it.view)
    }

    /// Opens a view between two transactions. Without a `budget` for before-images, the caller must
    /// take a checkpoint at this very point, and then [`ReadView::pin`] the view.
    pub fn open(
        &mut self,
        cold: Arc<ColdTier>,
        intent: Intent,
        position: Position,
        budget: Option<usize>,
    ) -> Arc<ReadView> {
        let view = Arc::new(ReadView {
            cold,
            intent,
            images: Mutex::new(Some(BTreeMap::new())),
            before_checkpoint: OnceLock::new(),
            after_checkpoint: OnceLock::new(),
        });
        self.0.push(Registered {
            view: view.clone(),
            position,
            takes_images: budget.is_some(),
            image_bytes: 0,
            budget: budget.unwrap_or(0),
            changed: Vec::new(),
        });
        view
    }

    /// Where the journal ended when the oldest view began.
    pub fn oldest_position(&self) -> Option<Position> {
        self.0.iter().map(|it| it.position).min()
    }

    pub fn close(&mut self, view: &Arc<ReadView>) {
        self.0.retain(|it| !Arc::ptr_eq(&it.view, view));
    }

    /// Leaves each view the before-image of a row that is about to change.
    #[cold]
    pub fn preserve(&mut self, hot: &HotTier, row: &RowKey, on_disk: OnDisk) {
        // Transactions read no other rows.
        if !row.table().is_cached() {
            return;
        }
        let mut image = None;
        for it in self.0.iter_mut().filter(|it| it.is_taking_images()) {
            let mut images = it.view.images.lock();
            let Some(rows) = images.as_mut().filter(|rows| !rows.contains_key(row)) else {
                continue;
            };
            let image = image.get_or_insert_with(|| match hot.get(row, CommandId::NONE) {
                Some((value, _)) => Image::Known(value.into_owned()),
                None if on_disk == OnDisk::No => Image::Known(Value::ABSENT),
                None => Image::Cold,
            });
            it.image_bytes += IMAGE_OVERHEAD + row.heap_size();
            if let Image::Known(value) = image {
                it.image_bytes += value.heap_size();
            }
            rows.insert(row.clone(), image.clone());
            if it.image_bytes > (2 * it.budget).max(MB) {
                *images = None;
            }
        }
    }

    /// Whether a view has so many before-images that it should be pinned.
    #[inline]
    pub fn need_checkpoint(&self) -> bool {
        self.0.iter().any(|it| it.image_bytes > it.budget && it.view.before_checkpoint().is_none())
    }

    /// Starts to pin the open views, as a checkpoint freezes its rows.
    pub fn begin_checkpoint(&self) {
        for Registered { view, .. } in self.0.iter().filter(|it| it.is_taking_images()) {
            view.before_checkpoint.get_or_init(|| ColdSnapshot::take(view.cold.clone()));
        }
    }

    /// Pins the views that were open when the checkpoint began, now that it has been written.
    pub fn end_checkpoint(&self) {
        for view in self.iter().filter(|view| view.before_checkpoint().is_some()) {
            view.pin();
        }
    }

    /// Whether a view is waiting for its second snapshot. Until then nothing that the running
    /// checkpoint turns into garbage may be swept.
    pub fn are_being_pinned(&self) -> bool {
        self.iter().any(|it| it.before_checkpoint().is_some() && it.after_checkpoint().is_none())
    }

    /// The snapshots of the cold tier that those commands hold.
    pub fn readers_snapshots(&self) -> u64 {
        let snapshots =
            self.of_readers().flat_map(|it| [it.before_checkpoint(), it.after_checkpoint()]);
        snapshots.flatten().count() as u64
    }

    /// Notes which keys a committed transaction has changed.
    #[cold]
    pub fn note_changes(&mut self, changes: &Changes) {
        for change in changes.iter() {
            for Registered { changed, .. } in &mut self.0 {
                changed.resize(CHANGED_WORDS, 0);
                match change {
                    Change::Written { key, .. }
                    | Change::Expired { key, .. }
                    | Change::FieldsExpired { key, .. } => {
                        let (word, bit) = bit_of(key);
                        changed[word] |= bit;
                    }
                    Change::Replaced { .. } => changed.fill(u64::MAX),
                    Change::Signalled { .. } => {}
                }
            }
        }
    }

    /// Whether a key of this name may have changed since `view` began.
    pub fn may_have_changed(&self, view: &Arc<ReadView>, name: &[u8]) -> bool {
        let (word, bit) = bit_of(name);
        let mut own = self.0.iter().filter(|it| Arc::ptr_eq(&it.view, view));
        own.any(|it| it.changed.get(word).is_some_and(|word| word & bit != 0))
    }
}
