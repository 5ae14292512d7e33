//! The edits of a document. Each is one splice in a piece, or an edit of one tree.

use std::ops::Range;

use thermocline_proto::json::{self, Kind, Value, text};

use super::node::{Home, Place};
use super::{Edit, Json, SCANNED_PER_WORK, Target};
use crate::base::row::Slice;
use crate::engine::txn::Txn;
use crate::types::data_type::packed_len_max;

/// Fails if `value` would be too deep within `levels` arrays and objects.
#[inline]
fn check_depth(levels: usize, value: &[u8]) -> Edit {
    // Each level takes two brackets, so most values are too short to need a look.
    let fits = |depth: usize| levels + depth <= json::DEPTH_MAX;
    if fits(value.len() / 2) || fits(text::depth(value)) {
        Ok(())
    } else {
        Err(json::Error::TooDeep.into())
    }
}

impl Json {
    /// Refuses an edit that would make the document too long, before any of its value is stored.
    #[inline]
    pub(super) fn check_growth(&self, removed: usize, added: usize) -> Edit {
        let len = self.text_len() - removed as u64 + added as u64;
        if len > json::LEN_MAX { Err(json::Error::TooLong.into()) } else { Ok(()) }
    }

    #[inline]
    pub fn replace(&mut self, txn: &mut Txn<'_>, target: &Target, value: &Value) -> Edit {
        self.replace_text(txn, target, value)
    }

    #[inline]
    fn replace_text(&mut self, txn: &mut Txn<'_>, target: &Target, value: &[u8]) -> Edit {
        if target.address.is_empty() {
            return self.rebuild(txn, value.len(), |txn, it| it.push_text(txn, value).map(drop));
        }
        check_depth(target.address.len(), value)?;
        let place = self.place_of(txn, target)?;
        let piece = self.piece(txn, place.home)?;
        let range = place.start..place.start + self.node(&piece, place).text().len();
        self.discard(txn, &piece[range.clone()])?;
        self.check_growth(range.len(), value.len())?;
        let value = self.shorten(txn, value)?;
        self.splice(txn, place.home, piece, range, &value)?;
        self.save(txn)
    }

    /// Appends to a string, and returns its new length.
    pub fn append_string(&mut self, txn: &mut Txn<'_>, target: &Target, bytes: &[u8]) -> Edit<u64> {
        self.check_growth(0, bytes.len())?;
        let place = self.place_of(txn, target)?;
        let piece = self.piece(txn, place.home)?;
        let string = self.node(&piece, place);
        let len = string.len(txn)? + bytes.len() as u64;
        let end = place.start + string.text().len();
        if let Some(mut link) = string.link() {
            self.extend_string(txn, &mut link, bytes)?;
            self.splice(txn, place.home, piece, place.start..end, &link.text())?;
        } else {
            self.splice(txn, place.home, piece, end - 1..end - 1, &text::escape(bytes))?;
        }
        self.save(txn).map(|()| len)
    }

    /// Inserts into an array before the element at `rank`, or at the end if there is none.
    pub fn insert(
        &mut self,
        txn: &mut Txn<'_>,
        array: &Target,
        rank: u64,
        values: &[Value],
    ) -> Edit {
        self.check_growth(0, values.iter().map(|value| value.len()).sum())?;
        let mut elements = Vec::new();
        for value in values {
            check_depth(array.address.len() + 1, value)?;
            elements.push(if elements.is_empty() { b'[' } else { b',' });
            elements.extend_from_slice(&self.shorten(txn, value)?);
        }
        elements.push(b']');
        self.insert_children(txn, array, rank, &elements)
    }

    /// Adds a member that an object lacks. `name` is as canonical text spells it between the quotes.
    pub fn add_member(
        &mut self,
        txn: &mut Txn<'_>,
        object: &Target,
        name: &[u8],
        value: &Value,
    ) -> Edit {
        self.add_member_text(txn, object, name, value)
    }

    fn add_member_text(
        &mut self,
        txn: &mut Txn<'_>,
        object: &Target,
        name: &[u8],
        value: &[u8],
    ) -> Edit {
        check_depth(object.address.len() + 1, value)?;
        self.check_growth(0, name.len() + value.len())?;
        let value = self.shorten(txn, value)?;
        let member = [&b"{\""[..], name, b"\":", &value, b"}"].concat();
        self.insert_children(txn, object, u64::MAX, &member)
    }

    /// Inserts the children of `container`, of which there is at least one.
    fn insert_children(
        &mut self,
        txn: &mut Txn<'_>,
        target: &Target,
        rank: u64,
        container: &[u8],
    ) -> Edit {
        let place = self.place_of(txn, target)?;
        let piece = self.piece(txn, place.home)?;
        match self.node(&piece, place).link() {
            Some(link) if link.kind == Kind::Object => self.extend(txn, link, container)?,
            Some(link) => {
                for (offset, child) in (0..).zip(text::Children::of(container, 0)) {
                    let element = &container[child.value(container)];
                    self.insert_item(txn, link, rank.saturating_add(offset), element)?;
                }
            }
            None => {
                let added = &container[1..container.len() - 1];
                let mut children = text::Children::of(&piece, place.start);
                let (at, inserted) = match children.nth(rank as usize) {
                    Some(next) => (next.start, [added, b","].concat()),
                    None if children.offset() == place.start + 1 => {
                        (children.offset(), added.to_vec())
                    }
                    None => (children.offset(), [b",", added].concat()),
                };
                self.splice(txn, place.home, piece, at..at, &inserted)?;
            }
        }
        self.save(txn)
    }

    /// Removes the children of an array or an object that have `ranks`, as far as it has them.
    pub fn remove_children(
        &mut self,
        txn: &mut Txn<'_>,
        target: &Target,
        ranks: Range<u64>,
    ) -> Edit {
        let place = self.place_of(txn, target)?;
        self.remove_at(txn, place, ranks)
    }

    /// Removes a value that is not the root.
    pub fn remove(&mut self, txn: &mut Txn<'_>, target: &Target) -> Edit {
        let (rank, parent) = target.address.split_last().expect("the root is deleted as a key");
        let place = self.resolve(txn, parent)?;
        self.remove_at(txn, place, u64::from(*rank)..u64::from(*rank) + 1)
    }

    fn remove_at(&mut self, txn: &mut Txn<'_>, place: Place, ranks: Range<u64>) -> Edit {
        let piece = self.piece(txn, place.home)?;
        if let Some(link) = self.node(&piece, place).link() {
            self.remove_items(txn, link, ranks)?;
            return self.save(txn);
        }
        let mut children = text::Children::of(&piece, place.start);
        let first = children.nth(ranks.start as usize).filter(|_| !ranks.is_empty());
        let Some(first) = first else { return Ok(()) };
        // One comma goes too: the one after the children, or else the one before them.
        let range = match children.nth((ranks.end - ranks.start - 1) as usize) {
            Some(next) => first.start..next.start,
            None => first.start - usize::from(ranks.start > 0)..children.offset(),
        };
        self.discard(txn, &piece[range.clone()])?;
        self.splice(txn, place.home, piece, range, &[])?;
        self.save(txn)
    }

    /// Applies a merge patch, as RFC 7396 defines it.
    pub fn merge(&mut self, txn: &mut Txn<'_>, target: &Target, patch: &Value) -> Edit {
        self.merge_text(txn, target, patch)
    }

    fn merge_text(&mut self, txn: &mut Txn<'_>, target: &Target, patch: &[u8]) -> Edit {
        if Kind::of(patch[0]) != Kind::Object {
            return self.replace_text(txn, target, patch);
        }
        if self.kind_of(txn, target)? != Kind::Object {
            self.replace_text(txn, target, b"{}")?;
        }
        txn.spend((patch.len() / SCANNED_PER_WORK) as u64)?;
        for child in text::Children::of(patch, 0) {
            let (name, value) = (child.name(patch), &patch[child.value(patch)]);
            match (self.member(txn, target, name)?, Kind::of(value[0])) {
                (None, Kind::Null) => {}
                (Some(member), Kind::Null) => self.remove(txn, &member)?,
                (Some(member), _) => self.merge_text(txn, &member, value)?,
                // A new object is merged too, since its members that are null must stay out.
                (None, Kind::Object) => {
                    self.add_member_text(txn, target, name, b"{}")?;
                    let member = self.member(txn, target, name)?.expect("it has just been added");
                    self.merge_text(txn, &member, value)?;
                }
                (None, _) => self.add_member_text(txn, target, name, value)?,
            }
        }
        Ok(())
    }

    /// Splices `piece`, which is the one at `home`. If it gets too long, values move from it to trees.
    #[inline]
    fn splice(
        &mut self,
        txn: &mut Txn<'_>,
        home: Home,
        piece: Slice,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Edit {
        let whole = match home {
            Home::Body => 0..piece.len(),
            Home::Item(link, _) => link.child_in(&piece).value_start..piece.len(),
        };
        txn.spend((piece.len() / SCANNED_PER_WORK) as u64)?;
        if whole.len() - range.len() + inserted.len() <= packed_len_max(txn) {
            // Letting go of the row lets it change in place.
            drop(piece);
            return Ok(self.write(txn, home, range, inserted)?);
        }
        let value = [&piece[whole.start..range.start], inserted, &piece[range.end..]].concat();
        drop(piece);
        let value = self.shorten(txn, &value)?;
        self.moves += 1;
        Ok(self.write(txn, home, whole, &value)?)
    }
}
