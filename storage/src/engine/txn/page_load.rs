//! Loads one short page of a scan as a miss is loaded, which costs far less than detaching.

use rocksdb::ReadOptions;

use super::scan::{Page, SORTED_PER_HOLD};
use super::view::{Access, View};
use crate::base::error::{Result, Stop};
use crate::base::row::RowKey;
use crate::cold::ColdTier;
use crate::hot::Epoch;

/// The rows of a page that may be loaded.
const ROWS_MAX: usize = 256;

/// Other clients' loads wait for the thread, so it gives up after this many deleted rows in a run.
const SKIPPED_MAX: u64 = 1024;

#[derive(Debug)]
pub(in crate::engine) struct PageLoad {
    prefix: RowKey,
    from: RowKey,
    pub most: usize,
    /// The hot tier's epoch before the read.
    epoch: Epoch,
    /// `None` before the read, if that has failed, and once the page is used.
    page: Option<Page>,
}

impl PageLoad {
    /// Blocks on the disk. After a failure the command is detached, and meets any error then.
    pub fn read(&mut self, cold: &ColdTier, bytes_max: usize) {
        let mut options = ReadOptions::default();
        options.set_max_skippable_internal_keys(SKIPPED_MAX);
        let range = (&self.prefix, &self.from);
        self.page = Page::read_within(options, cold, range, self.most, bytes_max).ok();
    }
}

impl View<'_> {
    /// Like [`View::scan`], but a command that needs just this one page stays inline.
    pub(super) fn load_page(
        &mut self,
        prefix: &RowKey,
        from: &RowKey,
        most: usize,
    ) -> Result<Page> {
        // A dry run is known by the misses of the command that it follows.
        let is_dry_run = !self.session.misses.is_empty();
        if most > ROWS_MAX || !self.may_load() || self.is_nested() || is_dry_run {
            return self.scan(prefix, from, most);
        }
        let Access::Locked(hold) = &mut self.access else { return Err(Stop::Miss) };
        if !hold.state.sort_new_keys(prefix.table(), SORTED_PER_HOLD) {
            return Err(Stop::Detach);
        }
        let epoch = hold.state.hot().epoch();
        let Some(load) = &mut self.session.page else {
            let (prefix, from) = (prefix.clone(), from.clone());
            let load = PageLoad { prefix, from, most, epoch, page: None };
            self.session.misses.page = Some(Box::new(load));
            return Err(Stop::Miss);
        };
        let is_current = (&load.prefix, &load.from, load.epoch) == (prefix, from, epoch);
        let page = load.page.take().filter(|_| is_current).ok_or(Stop::Detach)?;
        let page = hold.complete(self.session, page, (prefix, from), most)?;
        self.note_deleted(&page, prefix, from);
        self.spend(page.rows.len() as u64)?;
        Ok(page)
    }
}
