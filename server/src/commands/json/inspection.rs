//! The kinds, sizes and names of values.

use std::ops::ControlFlow::Continue;

use thermocline_proto::json::Kind;
use thermocline_storage::types::json::{Json, Node};

use super::matches::Query;
use super::reply::{self, Format};
use super::{NO_ARRAY, NO_KEY, NO_PATH, NOT_STRING, optional_path};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("json.type", -2, kind)
        .doc("key [path]", "Returns the types of values.", "O(path)"),
    Command::read("json.strlen", -2, strlen)
        .doc("key [path]", "Returns the lengths of strings, in bytes.", "O(path)"),
    Command::read("json.arrlen", -2, arrlen)
        .doc("key [path]", "Returns the lengths of arrays.", "O(path)"),
    Command::read("json.objlen", -2, objlen)
        .doc("key [path]", "Returns how many members objects have.", "O(path)"),
    Command::read("json.objkeys", -2, objkeys)
        .doc("key [path]", "Returns the names of objects' members.", "O(path + n)"),
    Command::read("json.resp", -2, resp)
        .doc("key [path]", "Returns values as nested replies, rather than as text.", "O(path), plus the values"),
    Command::read("json.debug|memory", -3, memory).keys(&[Keys::at(2, Access::Read)])
        .doc("key [path]", "Returns the lengths of values' text.", "O(path), plus the values"),
    Command::control("json.debug|help", 2, crate::commands::help::help).flags(Flags::READONLY)
        .doc("", "Lists the subcommands.", ""),
];

const NO_OBJECT: &str = "ERR Path does not exist or not an object";

/// Runs a query whose arguments are a key and an optional path.
#[inline]
fn ask(
    query: Query,
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    reply: impl FnMut(&mut View<'_>, Node<'_>, &mut Output) -> Outcome,
) -> Outcome {
    let key = args.bytes()?;
    let path = optional_path(view, args)?;
    let document = Json::open(view, key)?;
    query.run(view, &document, &path, out, reply)
}

fn kind(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    if out.is_resp3() {
        out.array(1);
    }
    ask(Query::LENIENT, view, args, out, |_, node, out| {
        out.bulk(match node.kind() {
            Kind::Null => "null",
            Kind::Boolean => "boolean",
            Kind::Number if node.text().iter().any(|byte| b".e".contains(byte)) => "number",
            Kind::Number => "integer",
            Kind::String => "string",
            Kind::Array => "array",
            Kind::Object => "object",
        });
        Ok(())
    })
}

fn len(view: &mut View<'_>, node: Node<'_>, out: &mut Output) -> Outcome {
    out.integer(node.len(view)?);
    Ok(())
}

fn strlen(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let query = Query {
        kind: Some(Kind::String),
        no_key: Some(NO_KEY),
        legacy_no_key: None,
        legacy_no_match: Some(NO_PATH),
        legacy_other_kind: Some(NOT_STRING),
    };
    ask(query, view, args, out, len)
}

fn arrlen(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let query = Query {
        kind: Some(Kind::Array),
        no_key: Some(NO_KEY),
        legacy_no_key: None,
        legacy_no_match: Some(NO_PATH),
        legacy_other_kind: Some(NO_ARRAY),
    };
    ask(query, view, args, out, len)
}

fn objlen(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let query = Query {
        kind: Some(Kind::Object),
        no_key: Some(NO_OBJECT),
        legacy_other_kind: Some("WRONGTYPE wrong type of path value - expected object"),
        ..Query::LENIENT
    };
    ask(query, view, args, out, len)
}

fn objkeys(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let query = Query {
        kind: Some(Kind::Object),
        no_key: Some(NO_KEY),
        legacy_other_kind: Some(NO_OBJECT),
        ..Query::LENIENT
    };
    ask(query, view, args, out, |view, node, out| {
        let len = node.len(view)?;
        out.array(len);
        let names = node.each_child(view, 0..len, |_, member| {
            reply::name(member.name, out);
            out.check().map(Continue)
        });
        names.map(drop)
    })
}

fn resp(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let query = Query { legacy_no_match: Some(NO_PATH), ..Query::LENIENT };
    ask(query, view, args, out, |view, node, out| Format::Bracketed.write(view, node, out))
}

fn memory(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let path = optional_path(view, args)?;
    let document = Json::open(view, key)?;
    if !document.exists() {
        if path.is_legacy {
            out.integer(0)
        } else {
            out.array(0)
        }
        return Ok(());
    }
    let query = Query { legacy_no_match: Some(NO_PATH), ..Query::LENIENT };
    query.run(view, &document, &path, out, |view, node, out| {
        let mut len = 0;
        if path.is_root() {
            len = document.text_len();
        } else {
            node.write(view, &mut |text| -> Outcome {
                len += text.len() as u64;
                Ok(())
            })?;
        }
        out.integer(len);
        Ok(())
    })
}
