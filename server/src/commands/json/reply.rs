//! The forms in which a value is sent: as JSON text, or spelled out in RESP.

use std::ops::ControlFlow::Continue;

use thermocline_proto::json::{Kind, Layout, Number, Spacing, text};
use thermocline_proto::reply::Line;
use thermocline_storage::types::json::Node;

use crate::commands::prelude::*;

/// Takes the stretches of a bulk string.
pub type Sink<'s> = &'s mut dyn FnMut(&[u8]) -> Outcome;

/// Writes a bulk string whose length is only known once `fill` has written its bytes.
#[inline]
pub fn bulk_with(out: &mut Output, fill: impl FnOnce(&mut Output) -> Outcome) -> Outcome {
    let mark = out.mark();
    fill(out)?;
    let len = out.len_since(mark);
    out.insert(mark, &Line::bulk_header(len));
    out.end_bulk();
    Ok(())
}

/// Writes a bulk string of the canonical text that `fill` passes on.
#[inline]
pub fn text_with(
    out: &mut Output,
    spacing: Spacing<'_>,
    fill: impl FnOnce(Sink<'_>) -> Outcome,
) -> Outcome {
    bulk_with(out, |out| {
        let mut layout = Layout::new(spacing);
        let mut send = |bytes: &[u8]| {
            out.raw(bytes);
            out.check()
        };
        fill(&mut |text| layout.push(text, &mut send))
    })
}

#[inline]
pub fn text(
    view: &mut View<'_>,
    node: Node<'_>,
    spacing: Spacing<'_>,
    out: &mut Output,
) -> Outcome {
    text_with(out, spacing, |sink| node.write(view, sink))
}

pub fn number(number: Number, out: &mut Output) {
    match number {
        Number::Integer(integer) => out.integer(integer),
        Number::Float(float) => out.double(float),
    }
}

pub fn name(name: &[u8], out: &mut Output) {
    out.bulk(text::unescape(name));
}

#[derive(Clone, Copy)]
pub enum Format<'a> {
    /// Every value is JSON text.
    Text(Spacing<'a>),
    /// `FORMAT EXPAND1`: strings, arrays and objects are JSON text, and the rest RESP3.
    ExpandScalars(Spacing<'a>),
    /// `FORMAT EXPAND`: all is RESP3.
    Expand,
    /// That of `JSON.RESP`, in which an array or an object starts with its bracket.
    Bracketed,
}

impl<'a> Format<'a> {
    /// Reads the argument of `FORMAT`. The command has its own word for text.
    pub fn parse(word: &[u8], for_text: &str, spacing: Spacing<'a>, out: &Output) -> Outcome<Self> {
        match word {
            _ if !out.is_resp3() => Err("ERR FORMAT argument is not supported on RESP2".into()),
            b"EXPAND" => Ok(Self::Expand),
            b"EXPAND1" => Ok(Self::ExpandScalars(spacing)),
            _ if word == for_text.as_bytes() => Ok(Self::Text(spacing)),
            _ => Err("ERR wrong reply format".into()),
        }
    }

    pub fn write(self, view: &mut View<'_>, node: Node<'_>, out: &mut Output) -> Outcome {
        let is_bracketed = matches!(self, Self::Bracketed);
        match (self, node.kind()) {
            (Self::Text(spacing), _)
            | (Self::ExpandScalars(spacing), Kind::String | Kind::Array | Kind::Object) => {
                text(view, node, spacing, out)?
            }
            (_, Kind::Null) => out.null(),
            (_, Kind::Boolean) if is_bracketed => out.status(node.text()),
            (_, Kind::Boolean) => out.boolean(node.is_true()),
            (_, Kind::Number) => number(node.number(), out),
            (_, Kind::String) => {
                out.begin_bulk(node.len(view)?);
                node.each_stretch(view, |stretch| {
                    out.raw(stretch);
                    out.check().map(Continue)
                })?;
                out.end_bulk();
            }
            (_, kind @ (Kind::Array | Kind::Object)) => {
                let (len, is_object) = (node.len(view)?, kind == Kind::Object);
                if is_bracketed {
                    out.array(1 + if is_object { 2 * len } else { len });
                    out.status(&kind.delimiters()[..1]);
                } else {
                    out.aggregate(if is_object { Aggregate::Map } else { Aggregate::Array }, len);
                }
                let _ = node.each_child(view, 0..len, |view, child| {
                    view.spend(1)?;
                    if is_object {
                        name(child.name, out);
                    }
                    self.write(view, child.value, out).map(Continue)
                })?;
            }
        }
        out.check()
    }
}
