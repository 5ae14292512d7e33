//! An entry as an item of its stream's tree: its id, then its texts. A large entry is
//! [`external`], id and all, and its item is its id and then the stand-in. No texts look like one,
//! since it would begin with a length that is greater than its own.

use std::ops::Deref;

use prost::encoding::{encode_varint, encoded_len_varint};

use super::StreamId;
use super::id::ID_LEN;
use crate::base::error::Result;
use crate::base::row::Id;
use crate::btree::{Buffer, push_sized};
use crate::engine::entry::Entry;
use crate::engine::external::{self, Element};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// Makes the item for an entry of the stream with the id `collection`.
#[inline]
pub(super) fn store(
    txn: &mut Txn<'_>,
    collection: Id,
    id: StreamId,
    texts: impl Iterator<Item = impl Deref<Target = [u8]>> + Clone,
) -> Result<Buffer> {
    let sized = |len: usize| encoded_len_varint(len as u64) + len;
    let len = texts.clone().map(|text| sized(text.len())).sum();
    let mut item = Buffer::from_slice(&id.bytes());
    if !external::is_too_long(txn, len) {
        for text in texts {
            push_sized(&mut item, &[&text]);
        }
        return Ok(item);
    }
    let mut writer = external::Writer::new(txn);
    writer.write(txn, &item)?;
    let mut length = Vec::new();
    for text in texts {
        length.clear();
        encode_varint(text.len() as u64, &mut length);
        writer.write(txn, &length)?;
        writer.write(txn, &text)?;
    }
    let stand_in = writer.finish(txn)?;
    stand_in.link(txn, collection)?;
    item.extend_from_slice(stand_in.bytes());
    Ok(item)
}

/// Reads the entry of `item` if it is external.
#[inline]
pub(super) fn load(view: &mut View<'_>, entry: &Entry, item: &[u8]) -> Result<Option<Element>> {
    external::load(view, entry, &item[ID_LEN..])
}

/// Must come before `item` is removed.
#[inline]
pub(super) fn discard(txn: &mut Txn<'_>, entry: &mut Entry, item: &[u8]) -> Result<()> {
    external::discard(txn, entry, &item[ID_LEN..])
}
