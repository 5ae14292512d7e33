//! Changing the trees of a document, with their sub-keys and the document's length.

use std::ops::Range;

use thermocline_proto::json::{self, Kind, text};

use super::link::Link;
use super::node::Home;
use super::{Edit, Json};
use crate::base::error::Result;
use crate::base::row::{U48_LEN, Value, read_u48, u48};
use crate::btree::End;
use crate::engine::entry::{Entry, copy_by_scanning};
use crate::engine::txn::Txn;

/// About what a row takes in a workspace, besides its value.
const ROW_WEIGHT: usize = 128;

impl Json {
    /// Keeps a huge edit within memory. It must be called after writing about `len` bytes of a tree,
    /// while no row key is held.
    ///
    /// A long command keeps its writes to an existing collection in memory, but those to a new one
    /// spill to the disk. So once an edit has filled the workspace, it goes on in a copy.
    fn make_room(&mut self, txn: &mut Txn<'_>, len: usize) -> Result<()> {
        let Some(written) = &mut self.written else { return Ok(()) };
        *written += len + txn.options().node_size;
        // The workspace may also be full of other keys' rows, which a copy would not help.
        if txn.is_workspace_full() && *written > txn.options().workspace_len() / 4 {
            self.written = None;
            self.entry.clone().copy_to(txn, &mut self.entry, copy_by_scanning)?;
        }
        Ok(())
    }

    /// Refuses a huge value before all of it is stored.
    fn check_len(&self) -> Edit {
        let is_beyond = self.counts.is_some_and(|counts| counts.added_len > json::LEN_MAX as i64);
        if is_beyond { Err(json::Error::TooLong.into()) } else { Ok(()) }
    }

    /// Splices a piece, however long that makes it.
    #[inline]
    pub(super) fn write(
        &mut self,
        txn: &mut Txn<'_>,
        home: Home,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<()> {
        let Home::Item(link, rank) = home else {
            let start = self.root_start();
            return self.entry.splice(txn, start + range.start..start + range.end, inserted);
        };
        self.add_len(inserted.len() as i64 - range.len() as i64);
        let spot = link.tree().at(txn, &self.entry, rank)?;
        let len = spot.item().map_or(0, <[u8]>::len);
        link.tree().splice_item(txn, &mut self.entry, spot, range, inserted)?;
        self.make_room(txn, len + inserted.len())
    }

    /// Inserts an item of an array or a string. A `rank` beyond the last stands for the end.
    pub(super) fn insert_item(
        &mut self,
        txn: &mut Txn<'_>,
        link: Link,
        rank: u64,
        item: &[u8],
    ) -> Edit {
        let len = link.tree().len(txn, &self.entry)?;
        let spot = link.tree().at(txn, &self.entry, rank.min(len))?;
        link.tree().insert(txn, &mut self.entry, spot, &[item])?;
        self.add_len(link.len_of(item, len));
        self.check_len()?;
        Ok(self.make_room(txn, item.len())?)
    }

    pub(super) fn extend_string(
        &mut self,
        txn: &mut Txn<'_>,
        link: &mut Link,
        bytes: &[u8],
    ) -> Edit {
        for stretch in bytes.chunks(8 * txn.options().node_size) {
            self.insert_item(txn, *link, u64::MAX, &text::escape(stretch))?;
            link.string_len += stretch.len() as u32;
        }
        Ok(())
    }

    /// Appends the children of `container`, each of which must be short enough for a piece. A member
    /// replaces an earlier one of its name.
    pub(super) fn extend(&mut self, txn: &mut Txn<'_>, link: Link, container: &[u8]) -> Edit {
        let tree = link.tree();
        let children = || text::Children::of(container, 0);
        let mut len = tree.len(txn, &self.entry)?;
        let mut sequence = 0;
        if link.kind == Kind::Object {
            let rows: Vec<_> =
                children().map(|it| link.sub_key(txn, &self.entry, it.name(container))).collect();
            txn.prefetch(rows.into_iter())?;
            if len > 0 {
                sequence = read_u48(&tree.at(txn, &self.entry, len - 1)?.into_item()) + 1;
            }
        }
        let mut pusher = tree.pusher(End::Back);
        let mut item = Vec::new();
        let mut written = container.len();
        for child in children() {
            let text = &container[child.start..child.value(container).end];
            item.clear();
            if link.kind == Kind::Object {
                let row = link.sub_key(txn, &self.entry, child.name(container));
                if txn.get(&row)?.is_some() {
                    pusher.flush(txn, &mut self.entry)?;
                    self.replace_member(txn, link, child.name(container), text)?;
                    continue;
                }
                self.entry.put_part(txn, &row, u48(sequence)[..].into())?;
                item.extend(u48(sequence));
                sequence += 1;
                written += ROW_WEIGHT;
            }
            item.extend_from_slice(text);
            pusher.push(txn, &mut self.entry, &item)?;
            self.add_len(link.len_of(&item, len));
            len += 1;
        }
        pusher.flush(txn, &mut self.entry)?;
        self.check_len()?;
        Ok(self.make_room(txn, written)?)
    }

    #[cold]
    fn replace_member(
        &mut self,
        txn: &mut Txn<'_>,
        link: Link,
        name: &[u8],
        member: &[u8],
    ) -> Result<()> {
        let spot = link.find(txn, &self.entry, name)?.expect("its sub-key has just been read");
        let home = Home::Item(link, spot.rank);
        let old = spot.into_item();
        self.discard(txn, &old[U48_LEN..])?;
        self.write(txn, home, U48_LEN..old.len(), member)
    }

    /// Removes those of `ranks` that a tree has, with all that they link to.
    pub(super) fn remove_items(
        &mut self,
        txn: &mut Txn<'_>,
        link: Link,
        mut ranks: Range<u64>,
    ) -> Result<()> {
        let mut len = link.tree().len(txn, &self.entry)?;
        ranks.end = ranks.end.min(len);
        let mut prefetched = None;
        while !ranks.is_empty() {
            let mut items = Vec::new();
            let keep = |_: &mut Txn<'_>, _: &mut Entry, item: &[u8]| {
                items.push(Value::from(item));
                Ok(())
            };
            ranks.end -=
                link.tree().remove_first_of(txn, &mut self.entry, &ranks, &mut prefetched, keep)?;
            self.make_room(txn, items.len() * ROW_WEIGHT)?;
            for item in items {
                len -= 1;
                self.add_len(-link.len_of(&item, len));
                if link.kind == Kind::Object {
                    let row = link.sub_key(txn, &self.entry, link.child_in(&item).name(&item));
                    self.entry.put_part(txn, &row, Value::ABSENT)?;
                }
                self.discard(txn, &item[link.text_start()..])?;
            }
        }
        Ok(())
    }

    /// Removes the trees to which `text` links, since it is leaving the document.
    #[inline]
    pub(super) fn discard(&mut self, txn: &mut Txn<'_>, mut text: &[u8]) -> Result<()> {
        while let Some((_, link, rest)) = Link::split(text) {
            self.remove_items(txn, link, 0..u64::MAX)?;
            self.add_len(-Link::ADDED_LEN);
            text = rest;
        }
        Ok(())
    }
}
