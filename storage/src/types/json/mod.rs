//! JSON documents, stored as the canonical text of [`thermocline_proto::json`].
//!
//! ```text
//! packed   body: the text
//! linked   body: what the trees add to the text's length (8) | last tree's number (6) | the text
//! ```
//!
//! The text in the body, or in one item of a tree, is a *piece*. A string, an array or an object
//! that would make a piece too long moves to a tree of its own, and leaves a [`Link`] in its place.
//! So a path scans one short piece on each level, and an edit is a splice in the last of them. A
//! small document is just the case without links.

mod build;
mod data_type;
mod edit;
mod link;
mod node;
mod search;
mod targets;
mod trees;

use thermocline_proto::json::{self, Precision};

use self::build::Builder;
use self::link::Link;
pub use self::node::{Child, Flow, Node};
use self::node::{Home, Place};
pub use self::targets::{Nested, Target, Targets};
use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Slice, U48_LEN, read_u48, read_u64, u48};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

const COUNTS_LEN: usize = 8 + U48_LEN;

/// Parsing, or scanning, this many bytes takes about as long as finding a row.
const PARSED_PER_WORK: usize = 32;
const SCANNED_PER_WORK: usize = 128;

#[derive(Debug)]
pub enum EditError {
    Stop(Stop),
    Refused(json::Error),
}

/// After an error the transaction must fail, since the document may be half changed.
pub type Edit<T = ()> = Result<T, EditError>;

impl From<Stop> for EditError {
    #[inline]
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<json::Error> for EditError {
    fn from(error: json::Error) -> Self {
        Self::Refused(error)
    }
}

/// A JSON document. Only [`Json::set`] may be called if the key is absent.
pub struct Json {
    entry: Entry,
    /// `None` until the document has a tree. [`Json::save`] writes them to the body.
    counts: Option<Counts>,
    /// How often values have moved from a piece to trees, which makes every [`Place`] stale.
    moves: u64,
    /// About how many bytes of rows the edits may have written. It is `None` once the rows are under
    /// an id that this transaction has made.
    written: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    /// The length of the whole document's text, less that of the body's.
    added_len: i64,
    last_number: u64,
}

impl Counts {
    fn bytes(self) -> [u8; COUNTS_LEN] {
        let mut bytes = [0; COUNTS_LEN];
        bytes[..8].copy_from_slice(&self.added_len.to_be_bytes());
        bytes[8..].copy_from_slice(&u48(self.last_number));
        bytes
    }
}

impl Json {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        let entry = entry.expect(Kind::Json)?;
        let counts = entry.is_sub_keyed().then(|| Counts {
            added_len: read_u64(entry.body()) as i64,
            last_number: read_u48(&entry.body()[8..]),
        });
        Ok(Self { entry, counts, moves: 0, written: Some(0) })
    }

    /// Reads a value that a client has sent, and counts that as work.
    #[inline]
    pub fn parse(
        view: &mut View<'_>,
        input: &[u8],
        precision: Option<Precision>,
    ) -> Edit<json::Value> {
        view.spend((input.len() / PARSED_PER_WORK) as u64)?;
        Ok(json::Value::parse(input, precision)?)
    }

    pub fn exists(&self) -> bool {
        self.entry.exists()
    }

    pub fn into_entry(self) -> Entry {
        self.entry
    }

    #[inline]
    pub fn root(&self) -> Node<'_> {
        self.node(self.root_text(), Place::ROOT)
    }

    /// A value that is not in the document, to compare with those that are.
    pub fn outsider<'a>(&'a self, value: &'a json::Value) -> Node<'a> {
        self.node(value, Place::ROOT)
    }

    #[inline]
    fn node<'a>(&'a self, piece: &'a [u8], place: Place) -> Node<'a> {
        Node { entry: &self.entry, piece, place }
    }

    #[inline]
    fn root_start(&self) -> usize {
        if self.entry.is_sub_keyed() { COUNTS_LEN } else { 0 }
    }

    #[inline]
    fn root_text(&self) -> &[u8] {
        &self.entry.body()[self.root_start()..]
    }

    #[inline]
    fn piece(&self, view: &mut View<'_>, home: Home) -> Result<Slice> {
        Ok(match home {
            Home::Body => self.entry.body_slice().skip(self.root_start()),
            Home::Item(link, rank) => link.tree().at(view, &self.entry, rank)?.into_item(),
        })
    }

    /// The length of the whole document's text.
    #[inline]
    pub fn text_len(&self) -> u64 {
        let added_len = self.counts.map_or(0, |counts| counts.added_len);
        (self.root_text().len() as u64).saturating_add_signed(added_len)
    }

    /// Replaces the whole document, or creates it, from text that a client has sent. Its deadline
    /// stays. Memory holds no second copy of the text.
    pub fn set(&mut self, txn: &mut Txn<'_>, input: &[u8], precision: Option<Precision>) -> Edit {
        txn.spend((input.len() / PARSED_PER_WORK) as u64)?;
        self.rebuild(txn, input.len(), |txn, builder| {
            json::parse(input, precision, |token| builder.push(txn, token))
        })
    }

    /// Replaces the whole document with what `fill` pushes, which is about `len` bytes long. The old
    /// trees are left to the sweeper.
    fn rebuild<E: From<EditError>>(
        &mut self,
        txn: &mut Txn<'_>,
        len: usize,
        fill: impl FnOnce(&mut Txn<'_>, &mut Builder<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.counts = None;
        let mut builder = Builder::new(txn, self, len);
        fill(txn, &mut builder)?;
        let text = builder.finish();
        let outcome = match self.counts {
            Some(_) => self.write(txn, Home::Body, 0..self.root_text().len(), &text),
            None => self.entry.replace(txn, Header::new(Kind::Json, self.entry.deadline()), &text),
        };
        outcome.map_err(EditError::from)?;
        Ok(self.save(txn)?)
    }

    /// Starts an empty tree. The first gives the key a new id.
    fn new_link(&mut self, txn: &mut Txn<'_>, kind: json::Kind) -> Result<Link> {
        if self.counts.is_none() {
            let body = [&Counts::default().bytes(), self.root_text()].concat();
            let header = Header::new(Kind::Json, self.entry.deadline());
            let id = Some(txn.allocate_id());
            self.entry.replace(txn, Header { id, ..header }, &body)?;
            self.written = None;
        }
        let counts = self.counts.get_or_insert_default();
        counts.last_number += 1;
        let link = Link::new(kind, counts.last_number);
        self.add_len(Link::ADDED_LEN);
        Ok(link)
    }

    /// Accounts for a change in the length of a tree's text.
    #[inline]
    fn add_len(&mut self, added: i64) {
        self.counts.as_mut().expect("a document with a tree has counts").added_len += added;
    }

    /// Ends an edit.
    #[inline]
    fn save(&mut self, txn: &mut Txn<'_>) -> Edit {
        self.check_growth(0, 0)?;
        if let Some(counts) = self.counts.map(Counts::bytes)
            && !self.entry.body().starts_with(&counts)
        {
            self.entry.splice(txn, 0..COUNTS_LEN, &counts)?;
        }
        Ok(())
    }
}
