//! A key from an RDB's value.

use std::io::BufRead;

use thermocline_proto::rdb::{self, Piece, Value};

use super::Transfer;
use crate::entry::Entry;
use crate::options::KB;
use crate::row::Millis;
use crate::tree::End;
use crate::txn::Txn;
use crate::types::stream::Stream;
use crate::types::{HashBuilder, List, SetBuilder, SortedSetBuilder, Text};

impl Entry {
    /// Replaces whatever the key holds. An empty collection leaves it absent. Deadlines that have
    /// passed are stored like any other, so the key must be opened again before it is read.
    ///
    /// After an error the transaction must fail, and a retry needs `value` from its start.
    pub fn load(
        &mut self,
        txn: &mut Txn<'_>,
        value: Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let len = match value.kind() {
            rdb::Kind::String => return self.load_text(txn, value, deadline),
            rdb::Kind::List => Some(self.load_list(txn, value)?),
            rdb::Kind::Set => {
                let mut set = SetBuilder::new(txn);
                value.read(|piece| -> Transfer {
                    let Piece::Element(member) = piece else { misplaced(piece) };
                    Ok(set.add(txn, member)?)
                })?;
                set.try_store(txn, self)?
            }
            rdb::Kind::SortedSet => {
                let mut set = SortedSetBuilder::new(txn);
                value.read(|piece| -> Transfer {
                    let Piece::Scored { member, score } = piece else { misplaced(piece) };
                    Ok(set.add(txn, member, score)?)
                })?;
                set.try_store(txn, self)?
            }
            rdb::Kind::Hash => {
                let mut hash = HashBuilder::default();
                value.read(|piece| -> Transfer {
                    let Piece::Field { name, value, deadline } = piece else { misplaced(piece) };
                    Ok(hash.add(txn, name, value, deadline)?)
                })?;
                hash.try_store(txn, self)?
            }
            rdb::Kind::Stream => {
                *self = Stream::load(txn, self.clone(), value)?;
                Some(0)
            }
        };
        len.ok_or_else(|| {
            rdb::Error::inconsistent(self.name(), "a member or a field comes twice")
        })?;
        Ok(deadline.map_or(Ok(()), |_| self.set_deadline(txn, deadline))?)
    }

    fn load_list(&mut self, txn: &mut Txn<'_>, value: Value<'_, impl BufRead>) -> Transfer<u64> {
        self.delete(txn)?;
        let mut list = List::of(self.clone())?;
        let mut writer = list.writer(End::Back);
        value.read(|piece| -> Transfer {
            let Piece::Element(element) = piece else { misplaced(piece) };
            Ok(writer.push(txn, element)?)
        })?;
        writer.finish(txn)?;
        let len = list.len();
        *self = list.into_entry();
        Ok(len)
    }

    fn load_text(
        &mut self,
        txn: &mut Txn<'_>,
        value: Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        let (inline_size, chunk_size) =
            (txn.options().string_inline_size, txn.options().string_chunk_size);
        let (mut text, mut held) = (None::<Text>, Vec::new());
        let mut append = |txn: &mut Txn<'_>, bytes: &[u8]| match &mut text {
            Some(text) => text.write(txn, text.len(), bytes),
            none => Text::set(txn, self.clone(), bytes, deadline).map(|it| *none = Some(it)),
        };
        value.read(|piece| -> Transfer {
            let Piece::Text { bytes, is_last } = piece else { misplaced(piece) };
            // Zeros are stored nowhere, so nothing else accounts for them.
            txn.spend((bytes.len() / KB) as u64)?;
            if is_last && held.is_empty() {
                return Ok(append(txn, bytes)?);
            }
            held.extend_from_slice(bytes);
            // Whole chunks are written without being read.
            let ready = held.len() - if is_last { 0 } else { held.len() % chunk_size };
            if is_last || ready > inline_size {
                append(txn, &held[..ready])?;
                held.drain(..ready);
            }
            Ok(())
        })?;
        *self = text.expect("every string has a last piece").into_entry();
        Ok(())
    }
}

fn misplaced(piece: Piece<'_>) -> ! {
    unreachable!("{piece:?} is no part of a value of this kind")
}
