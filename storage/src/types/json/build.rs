//! Turns a value's tokens into one piece, and moves whatever is too long for that to trees. Memory
//! holds about one piece for each level of the value.

use std::borrow::Cow;

use thermocline_proto::json::{Encoder, Kind, Token, text};

use super::link::Link;
use super::{Edit, Json};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::data_type::packed_len_max;

pub(super) struct Builder<'d> {
    document: &'d mut Json,
    encoder: Encoder,
    /// For each open array or object, the tree to which its earlier children have moved.
    links: Vec<Option<Link>>,
    piece_len_max: usize,
}

impl<'d> Builder<'d> {
    /// `len` is about how long the value is.
    pub fn new(view: &View<'_>, document: &'d mut Json, len: usize) -> Self {
        let piece_len_max = packed_len_max(view);
        let encoder = Encoder::with_capacity(len.min(piece_len_max));
        Self { document, encoder, links: Vec::new(), piece_len_max }
    }

    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, token: Token<'_>) -> Edit {
        match token {
            Token::Name(_) | Token::Begin(_) => {
                if matches!(token, Token::Begin(_)) {
                    self.links.push(None);
                }
                self.encoder.push(token);
                return Ok(());
            }
            Token::String(bytes) if bytes.len() > self.piece_len_max => {
                let mut link = self.document.new_link(txn, Kind::String)?;
                self.document.extend_string(txn, &mut link, bytes)?;
                self.encoder.push(Token::Text(&link.text()));
            }
            Token::String(_) | Token::Text(_) => self.encoder.push(token),
            Token::End => self.end(txn)?,
        }
        if let Some((kind, len)) = self.encoder.innermost()
            && len > self.piece_len_max
            && let Some(slot) = self.links.last_mut()
        {
            let link = match slot {
                Some(link) => *link,
                None => *slot.insert(self.document.new_link(txn, kind)?),
            };
            self.document.extend(txn, link, &self.encoder.take_children())?;
        }
        Ok(())
    }

    #[inline]
    fn end(&mut self, txn: &mut Txn<'_>) -> Edit {
        if let Some(link) = self.links.pop().flatten() {
            self.document.extend(txn, link, &self.encoder.take_children())?;
            self.encoder.end_as(&link.text());
            return Ok(());
        }
        self.encoder.push(Token::End);
        Ok(self.document.discard(txn, &std::mem::take(&mut self.encoder.replaced))?)
    }

    /// Pushes the value that starts `text`, which may hold links. Returns its length.
    pub fn push_text(&mut self, txn: &mut Txn<'_>, text: &[u8]) -> Edit<usize> {
        if let Some(len) = text::value_len_within(text, self.piece_len_max) {
            return self.push(txn, Token::Text(&text[..len])).map(|()| len);
        }
        let kind = Kind::of(text[0]);
        if kind == Kind::String {
            self.push(txn, Token::String(&text::string(text)))?;
            return Ok(text::value_len(text));
        }
        self.push(txn, Token::Begin(kind))?;
        let mut at = 1;
        while !matches!(text[at], b']' | b'}') {
            let child =
                text::Child::at(text, at + usize::from(text[at] == b','), kind == Kind::Object);
            if kind == Kind::Object {
                self.push(txn, Token::Name(&text::unescape(child.name(text))))?;
            }
            at = child.value_start + self.push_text(txn, &text[child.value_start..])?;
        }
        self.push(txn, Token::End).map(|()| at + 1)
    }

    pub fn finish(self) -> Vec<u8> {
        self.encoder.finish()
    }
}

impl Json {
    /// Makes a value short enough for a piece.
    #[inline]
    pub(super) fn shorten<'t>(&mut self, txn: &mut Txn<'_>, text: &'t [u8]) -> Edit<Cow<'t, [u8]>> {
        if text.len() <= packed_len_max(txn) {
            return Ok(text.into());
        }
        let mut builder = Builder::new(txn, self, text.len());
        builder.push_text(txn, text)?;
        Ok(builder.finish().into())
    }
}
