//! What every type provides, for JSON documents: size, digest, RDB and checking.

use std::io::{BufRead, Write};
use std::ops::Range;

use thermocline_proto::json::{self, Kind, text};
use thermocline_proto::rdb::{self, Piece, ValueWriter, Version};

use super::link::Link;
use super::{EditError, Json};
use crate::base::error::{Failure, Result};
use crate::base::row::{Id, Part, U48_LEN, read_u48, u48};
use crate::base::units::Millis;
use crate::engine::entry::{Entry, ExpiringElements};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::data_type::{Copied, DataType, Guess, LikelyRow, MODULE_NUMBER, no_such_removal};
use crate::types::digest::Digest;
use crate::types::rdb::{Transfer, TransferError, finish_load, misplaced};
use crate::types::verify::fields::Fields;
use crate::types::verify::tree::walk;
use crate::types::verify::{Parts, Stored, quoted, require};

impl From<EditError> for TransferError {
    fn from(error: EditError) -> Self {
        match error {
            EditError::Stop(stop) => Self::Stop(stop),
            EditError::Refused(error) => Self::Rdb(error.into()),
        }
    }
}

impl DataType for Json {
    const REDIS_NUMBER: u32 = MODULE_NUMBER;
    const EXPIRING_ELEMENTS: Option<ExpiringElements> = None;

    fn estimate_parts(_: &mut View<'_>, entry: &Entry, _: u64) -> Result<u64> {
        let document = Self::of(entry.clone())?;
        Ok(document.text_len().saturating_sub(document.root_text().len() as u64))
    }

    /// RedisJSON adds nothing to a digest.
    fn copy_parts(_: &mut Txn<'_>, _: &Entry, _: Id) -> Result<Copied> {
        Ok(Copied::Nothing)
    }

    fn add_to_digest(_: &mut View<'_>, _: Entry, _: &mut Digest) -> Result<()> {
        Ok(())
    }

    fn oldest_rdb_version(_: &mut View<'_>, _: &Entry) -> Result<Version> {
        Ok(Version::OLDEST)
    }

    fn save_rdb(view: &mut View<'_>, entry: Entry, out: ValueWriter<'_, impl Write>) -> Transfer {
        let document = Self::of(entry)?;
        out.json(document.text_len(), |out| {
            document.root().write(view, &mut |text| -> Transfer { Ok(out.push(text)?) })
        })
    }

    fn load_rdb(
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        value: rdb::Value<'_, impl BufRead>,
        deadline: Option<Millis>,
    ) -> Transfer {
        entry.delete(txn)?;
        let mut document = Self::of(entry.clone())?;
        document.rebuild(txn, 0, |txn, builder| {
            value.read(|piece| -> Transfer {
                let Piece::Json(token) = piece else { misplaced(piece) };
                Ok(builder.push(txn, token)?)
            })
        })?;
        *entry = document.into_entry();
        finish_load(txn, entry, Some(1), deadline)
    }

    fn verify(parts: &Parts<'_>, stored: Stored<'_>) -> Result<(), Failure> {
        let mut body = Fields(stored.body);
        let (mut added_len, mut last_number) = (0, 0);
        if stored.header.id.is_some() {
            added_len = body.word()? as i64;
            last_number = body.u48()?;
        }
        let len = Verifier { parts, last_number }.text(body.0, 0)?;
        let counted = added_len.saturating_add(body.0.len() as i64);
        require!(len as i64 == counted, "it counts {counted} bytes of text, but has {len}");
        Ok(())
    }

    fn resume_removal(_: &mut Txn<'_>, _: Entry, _: &[u8], _: Range<u64>) -> Result<()> {
        no_such_removal()
    }

    #[inline]
    fn likely_row(_: u64, _: Id, _: &[u8], _: Guess<'_>) -> LikelyRow {
        LikelyRow::Unknown
    }
}

struct Verifier<'a> {
    parts: &'a Parts<'a>,
    last_number: u64,
}

impl Verifier<'_> {
    /// Verifies a value that lies below `trees` links, and returns the length of its whole text.
    fn text(&self, mut text: &[u8], trees: usize) -> Result<usize, Failure> {
        let mut without_links = Vec::new();
        let mut len = text.len();
        while let Some((before, link, after)) = Link::split(text) {
            len = len - Link::LEN + self.tree(link, trees + 1)?;
            // Only in the place of a value can this stand, for its quotes would end a string.
            without_links.extend_from_slice(&[before, b"\"link\""].concat());
            text = after;
        }
        without_links.extend_from_slice(text);
        let parsed = json::Value::parse(&without_links, None);
        let is_canonical = parsed.is_ok_and(|value| *value == *without_links);
        require!(is_canonical, "{} is not canonical JSON", quoted(&without_links));
        Ok(len)
    }

    fn tree(&self, link: Link, trees: usize) -> Result<usize, Failure> {
        let number = read_u48(&link.name);
        require!((1..=self.last_number).contains(&number), "tree {number} was never given out");
        require!(trees <= json::DEPTH_MAX + 1, "it is too deep");
        let (mut len, mut string_len) = (2, 0);
        let mut visit = |item: &[u8]| {
            if link.kind == Kind::String {
                // A stretch may end within a character, which is no fault.
                let string = format!("\"{}\"", String::from_utf8_lossy(item));
                self.text(string.as_bytes(), trees)?;
                len += item.len();
                string_len += text::unescape(item).len();
            } else if link.kind == Kind::Array {
                len += self.text(item, trees)?;
            } else {
                len += self.member(link, item, trees)?;
            }
            Ok(())
        };
        let items = match self.parts.visit(Part::Node, &link.name, &u48(0))? {
            Some(root) => walk(self.parts, &link.name, &root, link.order(), &mut visit)?,
            None => 0,
        };
        require!(string_len == link.string_len as usize, "string {number} has the wrong length");
        Ok(if link.kind == Kind::String { len } else { len + items.saturating_sub(1) as usize })
    }

    fn member(&self, link: Link, item: &[u8], trees: usize) -> Result<usize, Failure> {
        let mut member = Fields(item);
        let sequence = member.bytes(U48_LEN)?;
        let object = [b"{", member.0, b"}"].concat();
        let len = self.text(&object, trees)? - 2;
        let mut members = text::Children::of(&object, 0);
        let (Some(only), None) = (members.next(), members.next()) else {
            return Err(Failure::new("an object's item is not one member"));
        };
        let name = only.name(&object);
        let sub_key = self.parts.visit_sub_key(&link.qualify(name))?;
        require!(*sub_key == *sequence, "the sub-key of {} leads elsewhere", quoted(name));
        Ok(len)
    }
}
