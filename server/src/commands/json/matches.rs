//! Replying for the matches of a path.
//!
//! A `$` path gets an array with a reply for each match, which is null where the match is of a kind
//! that the command does not work on. A legacy path gets one reply: that of the first match for a
//! read, and that of the last one that was changed for a write.

use std::ops::ControlFlow::Continue;

use thermocline_proto::json::Kind;
use thermocline_proto::json::path::Path;
use thermocline_storage::Sorter;
use thermocline_storage::types::json::{Json, Nested, Node, Target};

use crate::commands::prelude::*;

/// What a read replies where it finds nothing to work on: an error, or null for `None`.
#[derive(Clone, Copy)]
pub struct Query {
    /// The kind of value that it works on, if not all.
    pub kind: Option<Kind>,
    pub no_key: Option<&'static str>,
    /// These three are for a legacy path.
    pub legacy_no_key: Option<&'static str>,
    pub legacy_no_match: Option<&'static str>,
    pub legacy_other_kind: Option<&'static str>,
}

fn error_or_null(error: Option<&'static str>, out: &mut Output) -> Outcome {
    match error {
        Some(error) => return Err(error.into()),
        None => out.null(),
    }
    Ok(())
}

impl Query {
    /// A read of any kind of value, that replies null where there is none.
    pub const LENIENT: Self = Self {
        kind: None,
        no_key: None,
        legacy_no_key: None,
        legacy_no_match: None,
        legacy_other_kind: None,
    };

    #[inline]
    pub fn run(
        self,
        view: &mut View<'_>,
        document: &Json,
        path: &Path<'_>,
        out: &mut Output,
        mut reply: impl FnMut(&mut View<'_>, Node<'_>, &mut Output) -> Outcome,
    ) -> Outcome {
        if !document.exists() {
            return error_or_null(
                if path.is_legacy { self.legacy_no_key } else { self.no_key },
                out,
            );
        }
        let mut reply = |view: &mut View<'_>, node: Node<'_>, out: &mut Output| {
            if self.kind.is_none_or(|kind| kind == node.kind()) {
                reply(view, node, out)
            } else {
                error_or_null(self.legacy_other_kind.filter(|_| path.is_legacy), out)
            }
        };
        if path.is_legacy {
            let found =
                document.first_match(view, &path.steps, |view, node| reply(view, node, out))?;
            return if found.is_some() { Ok(()) } else { error_or_null(self.legacy_no_match, out) };
        }
        out.deferred(Aggregate::Array, |out| {
            let mut count = 0;
            document.each_match(view, &path.steps, |view, node| {
                count += 1;
                reply(view, node, out)?;
                out.check().map(Continue)
            })?;
            Ok(count)
        })
    }
}

/// How the replies for a write's matches are put together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Joint {
    Array,
    /// They are JSON text, and become one bulk string that holds a JSON array.
    TextArray,
    /// Only the last is sent, and this is the error if there is none.
    Last(&'static str),
}

impl Joint {
    pub fn for_path(path: &Path<'_>, legacy_error: &'static str) -> Self {
        if path.is_legacy { Self::Last(legacy_error) } else { Self::Array }
    }
}

/// Calls `edit` for each match that is of `kind`, and joins the replies that it writes.
#[inline]
pub fn update(
    txn: &mut Txn<'_>,
    key: &[u8],
    path: &Path<'_>,
    (kind, joint): (Kind, Joint),
    out: &mut Output,
    mut edit: impl FnMut(&mut Txn<'_>, &mut Json, &Target, &mut Output) -> Outcome,
) -> Outcome {
    let mut document = super::open_existing(txn, key)?;
    let mut targets = document.targets(txn, &path.steps, Nested::First)?;
    let count = targets.count;
    let mut reply = |txn: &mut Txn<'_>, target: &Target, out: &mut Output| -> Outcome {
        match joint {
            _ if document.kind_of(txn, target)? == kind => edit(txn, &mut document, target, out)?,
            Joint::Array => out.null(),
            Joint::TextArray => out.raw(b"null"),
            Joint::Last(_) => {}
        }
        Ok(())
    };
    let mut replies = |out: &mut Output| -> Outcome {
        if count <= 1 {
            return targets.take_next()?.map_or(Ok(()), |target| reply(txn, &target, out));
        }
        // The matches are edited in another order than they are replied for.
        let is_last_only = matches!(joint, Joint::Last(_));
        let mut sorter = Sorter::new(txn);
        let mut held = Output::in_memory();
        held.protocol = out.protocol;
        while let Some(target) = targets.take_next()? {
            held.restart(usize::MAX);
            reply(txn, &target, &mut held)?;
            let place = if is_last_only { !target.index } else { target.index };
            let bytes = held.take_buffer();
            if !bytes.is_empty() {
                sorter.push(txn, &[&place.to_be_bytes()], &bytes)?;
            }
        }
        let mut sorted = sorter.finish(txn)?;
        let mut gap: &[u8] = b"";
        while let Some((_, bytes)) = sorted.next_record()? {
            out.raw(gap);
            out.raw(bytes);
            out.check()?;
            match joint {
                Joint::Array => {}
                Joint::TextArray => gap = b",",
                Joint::Last(_) => break,
            }
        }
        Ok(())
    };
    match joint {
        Joint::Array => {
            out.array(count);
            replies(out)
        }
        Joint::TextArray => super::reply::bulk_with(out, |out| {
            out.raw(b"[");
            replies(out).map(|()| out.raw(b"]"))
        }),
        Joint::Last(error) => {
            let mark = out.mark();
            replies(out)?;
            out.check()?;
            if out.len_since(mark) == 0 { Err(error.into()) } else { Ok(()) }
        }
    }
}
