//! Reading one value of a document, whether it lies in a piece or has a tree.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::Range;

use thermocline_proto::json::{Kind, Number, text};

use super::SCANNED_PER_WORK;
use super::link::Link;
use crate::base::error::{Result, Stop};
use crate::base::units::KB;
use crate::btree::Direction;
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;

/// What a visitor returns: whether to go on, or an error.
pub type Flow<E> = Result<ControlFlow<()>, E>;

/// Where a piece is stored.
#[derive(Clone, Copy, Debug)]
pub(super) enum Home {
    Body,
    /// In the item of this rank.
    Item(Link, u64),
}

/// Where a value starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub home: Home,
    pub start: usize,
}

impl Place {
    pub const ROOT: Self = Self { home: Home::Body, start: 0 };
}

/// A value in a document. Nothing of it is read until that is asked for.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub(super) entry: &'a Entry,
    pub(super) piece: &'a [u8],
    pub(super) place: Place,
}

/// An element of an array, or a member of an object.
#[derive(Clone, Copy)]
pub struct Child<'a> {
    pub rank: u64,
    /// A member's name, as canonical text spells it between the quotes.
    pub name: &'a [u8],
    pub value: Node<'a>,
}

impl<'a> Node<'a> {
    #[inline]
    fn onwards(self) -> &'a [u8] {
        &self.piece[self.place.start..]
    }

    #[inline]
    pub(super) fn link(self) -> Option<Link> {
        Link::read(self.onwards())
    }

    #[inline]
    pub fn kind(self) -> Kind {
        self.link().map_or(Kind::of(self.onwards()[0]), |link| link.kind)
    }

    /// The value's text. That of a string, an array or an object may hold links, and is for
    /// [`Node::write`] to spell out.
    #[inline]
    pub fn text(self) -> &'a [u8] {
        let onwards = self.onwards();
        if self.place.start == 0 { onwards } else { &onwards[..text::value_len(onwards)] }
    }

    #[inline]
    pub fn number(self) -> Number {
        Number::of(self.text())
    }

    pub fn is_true(self) -> bool {
        self.text() == b"true"
    }

    /// The children of an array or an object, or the bytes of a string.
    pub fn len(self, view: &mut View<'_>) -> Result<u64> {
        match self.link() {
            Some(Link { kind: Kind::String, string_len, .. }) => Ok(string_len.into()),
            Some(link) => link.tree().len(view, self.entry),
            None if self.kind() == Kind::String => Ok(text::string(self.onwards()).len() as u64),
            None => {
                let mut children = text::Children::of(self.onwards(), 0);
                let len = children.by_ref().count();
                view.spend((children.offset() / SCANNED_PER_WORK) as u64)?;
                Ok(len as u64)
            }
        }
    }

    #[inline]
    fn child_in<'p>(self, piece: &'p [u8], home: Home, child: &text::Child, rank: u64) -> Child<'p>
    where
        'a: 'p,
    {
        let place = Place { home, start: child.value_start };
        Child { rank, name: child.name(piece), value: Node { entry: self.entry, piece, place } }
    }

    /// Visits those of `ranks` that the value has. Only an array or an object has any.
    #[inline]
    pub fn each_child<E: From<Stop>>(
        self,
        view: &mut View<'_>,
        ranks: Range<u64>,
        mut visit: impl FnMut(&mut View<'_>, Child<'_>) -> Flow<E>,
    ) -> Flow<E> {
        if !self.kind().is_container() {
            return Ok(Continue(()));
        }
        let Some(link) = self.link() else {
            let mut counted = self.place.start;
            for (rank, child) in
                (0..ranks.end).zip(text::Children::of(self.piece, self.place.start))
            {
                let work = (child.start - counted) / SCANNED_PER_WORK;
                counted += work * SCANNED_PER_WORK;
                view.spend(work as u64)?;
                if rank >= ranks.start
                    && visit(view, self.child_in(self.piece, self.place.home, &child, rank))?
                        .is_break()
                {
                    return Ok(Break(()));
                }
            }
            return Ok(Continue(()));
        };
        let end = ranks.end.min(link.tree().len(view, self.entry)?);
        let mut rank = ranks.start.min(end);
        let mut items = link.tree().cursor(rank..end, Direction::Forward);
        while let Some(item) = items.next(view, self.entry)? {
            let child = self.child_in(item, Home::Item(link, rank), &link.child_in(item), rank);
            if visit(view, child)?.is_break() {
                return Ok(Break(()));
            }
            rank += 1;
        }
        Ok(Continue(()))
    }

    /// Calls `read` with the child of this rank, if there is one.
    #[inline]
    pub fn child<T, E: From<Stop>>(
        self,
        view: &mut View<'_>,
        rank: u64,
        mut read: impl FnMut(&mut View<'_>, Child<'_>) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let mut result = None;
        let _ = self.each_child::<E>(view, rank..rank.saturating_add(1), |view, child| {
            result = Some(read(view, child)?);
            Ok(Break(()))
        })?;
        Ok(result)
    }

    /// Calls `read` with the member of this name, if the value is an object and has one.
    #[inline]
    pub fn member<T, E: From<Stop>>(
        self,
        view: &mut View<'_>,
        name: &[u8],
        read: impl FnOnce(&mut View<'_>, Child<'_>) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        if self.kind() != Kind::Object {
            return Ok(None);
        }
        let Some(link) = self.link() else {
            let mut children = text::Children::of(self.piece, self.place.start);
            let found = (0..).zip(&mut children).find(|(_, child)| child.name(self.piece) == name);
            view.spend(((children.offset() - self.place.start) / SCANNED_PER_WORK) as u64)?;
            let Some((rank, child)) = found else { return Ok(None) };
            return read(view, self.child_in(self.piece, self.place.home, &child, rank)).map(Some);
        };
        let Some(spot) = link.find(view, self.entry, name)? else { return Ok(None) };
        let rank = spot.rank;
        let item = spot.into_item();
        read(view, self.child_in(&item, Home::Item(link, rank), &link.child_in(&item), rank))
            .map(Some)
    }

    /// Passes a string's bytes to `visit` in stretches.
    pub fn each_stretch<E: From<Stop>>(
        self,
        view: &mut View<'_>,
        mut visit: impl FnMut(&[u8]) -> Flow<E>,
    ) -> Result<(), E> {
        let Some(link) = self.link() else { return visit(&text::string(self.onwards())).map(drop) };
        let len = link.tree().len(view, self.entry)?;
        let mut items = link.tree().cursor(0..len, Direction::Forward);
        while let Some(item) = items.next(view, self.entry)? {
            view.spend((item.len() / KB) as u64)?;
            if visit(&text::unescape(item))?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// A string's bytes in memory: all of them, or at least the first `enough`.
    pub(super) fn string(self, view: &mut View<'_>, enough: u64) -> Result<Cow<'a, [u8]>> {
        if self.link().is_none() {
            return Ok(text::string(self.onwards()));
        }
        let mut bytes = Vec::new();
        self.each_stretch::<Stop>(view, |stretch| {
            bytes.extend_from_slice(stretch);
            Ok(if bytes.len() as u64 >= enough { Break(()) } else { Continue(()) })
        })?;
        Ok(bytes.into())
    }

    /// Passes the value's whole canonical text to `out` in stretches.
    #[inline]
    pub fn write<E: From<Stop>>(
        self,
        view: &mut View<'_>,
        out: &mut dyn FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        spell_out(view, self.entry, self.text(), out)
    }

    /// The order of two numbers, strings, booleans or nulls. Other pairs have none.
    pub(super) fn compare(self, view: &mut View<'_>, other: Node<'_>) -> Result<Option<Ordering>> {
        Ok(match self.kind() {
            kind if kind != other.kind() => None,
            Kind::Array | Kind::Object => None,
            Kind::Null | Kind::Boolean => Some(self.text().cmp(other.text())),
            Kind::Number => self.number().compare(other.number()),
            Kind::String => {
                let enough = self.len(view)?.min(other.len(view)?) + 1;
                Some(self.string(view, enough)?.cmp(&other.string(view, enough)?))
            }
        })
    }

    /// Whether two values are the same, whatever the order of their members. With `is_strict`, no
    /// integer equals a float.
    pub fn equals(self, view: &mut View<'_>, other: Node<'_>, is_strict: bool) -> Result<bool> {
        let kind = self.kind();
        if kind != other.kind() {
            return Ok(false);
        }
        if kind == Kind::Number && is_strict {
            return Ok(self.number() == other.number());
        }
        if !kind.is_container() {
            return Ok(self.compare(view, other)? == Some(Ordering::Equal));
        }
        if self.len(view)? != other.len(view)? {
            return Ok(false);
        }
        let flow = self.each_child::<Stop>(view, 0..u64::MAX, |view, own| {
            let compare =
                |view: &mut View<'_>, it: Child<'_>| own.value.equals(view, it.value, is_strict);
            let is_equal = match kind {
                Kind::Object => other.member(view, own.name, compare)?,
                _ => other.child(view, own.rank, compare)?,
            };
            Ok(if is_equal == Some(true) { Continue(()) } else { Break(()) })
        })?;
        Ok(flow.is_continue())
    }
}

fn spell_out<E: From<Stop>>(
    view: &mut View<'_>,
    entry: &Entry,
    mut text: &[u8],
    out: &mut dyn FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    view.spend((text.len() / KB) as u64)?;
    while let Some((before, link, after)) = Link::split(text) {
        let (opener, closer) = link.kind.delimiters().split_at(1);
        out(before)?;
        out(opener)?;
        let mut items = link.tree().cursor(0..link.tree().len(view, entry)?, Direction::Forward);
        let mut needs_comma = false;
        while let Some(item) = items.next(view, entry)? {
            if needs_comma {
                out(b",")?;
            }
            needs_comma = link.kind != Kind::String;
            spell_out(view, entry, &item[link.text_start()..], out)?;
        }
        out(closer)?;
        text = after;
    }
    out(text)
}
