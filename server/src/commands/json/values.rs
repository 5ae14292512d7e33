//! Getting, setting and deleting values of any kind.

use std::collections::HashSet;
use std::ops::ControlFlow::Continue;

use smallvec::SmallVec;
use thermocline_proto::json::path::{Path, Step};
use thermocline_proto::json::{Kind, Number, Precision, Spacing, Value, text};
use thermocline_storage::types::json::{Edit, Json, Nested, Target};

use super::matches::Query;
use super::reply::{self, Format, Sink};
use super::{NO_PATH, open_existing, optional_path, parse_path};
use crate::commands::prelude::*;

const GET_SYNTAX: &str = "key [INDENT indent] [NEWLINE newline] [SPACE space] \
    [FORMAT <STRING | EXPAND1 | EXPAND>] [path [path ...]]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("json.get", -2, get)
        .doc(GET_SYNTAX, "Returns the values at paths, as JSON text.", "O(path), plus the values"),
    Command::read("json.mget", -3, mget).keys(&[Keys::span(1, -2, 1, Access::Read)])
        .doc("key [key ...] path", "Returns the values at one path of several documents.", "O(keys × path), plus the values"),
    Command::write("json.set", -4, set).emits("json.set").grows().also_reads()
        .doc("key path value [NX | XX] [FPHA <BF16 | FP16 | FP32 | FP64>]", "Sets the values at a path, adds a member, or creates a document.", "O(path), plus the old and new values"),
    Command::write("json.mset", -4, mset).emits("json.mset").grows().keys(&[Keys::span(1, -1, 3, Access::ReadWrite)])
        .doc("key path value [key path value ...]", "Sets values in several documents at once.", "As JSON.SET for each"),
    Command::write("json.merge", -4, merge).emits("json.merge").grows().also_reads()
        .doc("key path value", "Merges a patch into the values at a path, as in RFC 7396.", "As JSON.SET for each value in the patch"),
    Command::write("json.del", -2, del).emits("json.del").also_reads()
        .doc("key [path]", "Deletes the values at a path, and the key if that leaves its root empty.", "O(path), plus the values. O(1) for the root"),
    Command::write("json.forget", -2, del).emits("json.del").also_reads()
        .doc("key [path]", "The same as JSON.DEL.", "As JSON.DEL"),
    Command::write("json.clear", -2, clear).emits("json.clear").also_reads()
        .doc("key [path]", "Empties arrays and objects, and sets numbers to 0.", "As JSON.DEL"),
];

const NOT_AT_ROOT: &str = "ERR new objects must be created at the root";

fn get(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut spacing = Spacing::default();
    let mut format = None;
    let mut paths = SmallVec::<[_; 1]>::new();
    view.spend(args.len() as u64)?;
    while let Some(argument) = args.next() {
        match &*Keyword::of(argument) {
            b"INDENT" => spacing.indent = args.next().ok_or(Error::Arity)?,
            b"NEWLINE" => spacing.newline = args.next().ok_or(Error::Arity)?,
            b"SPACE" => spacing.space = args.next().ok_or(Error::Arity)?,
            b"FORMAT" => format = Some(args.next().ok_or(Error::Arity)?),
            b"NOESCAPE" => {}
            _ => paths.push((argument, parse_path(view, argument)?)),
        }
    }
    if paths.is_empty() {
        paths.push((b".", Path::legacy_root()));
    }
    let format = format.map(|word| Format::parse(word, "STRING", spacing, out)).transpose()?;
    let document = Json::open(view, key)?;
    if !document.exists() {
        out.null();
        return Ok(());
    }
    if let Some(format @ (Format::Expand | Format::ExpandScalars(_))) = format {
        out.array(paths.len() as u64);
        for (_, path) in paths {
            let path = Path { is_legacy: false, ..path };
            Query::LENIENT
                .run(view, &document, &path, out, |view, it, out| format.write(view, it, out))?;
        }
        return Ok(());
    }
    let is_legacy = paths.iter().all(|(_, path)| path.is_legacy);
    reply::text_with(out, spacing, |sink| {
        if let [(_, only)] = &paths[..] {
            return write_matches(view, &document, &only.steps, is_legacy, sink);
        }
        let mut seen = HashSet::new();
        for (source, path) in &paths {
            if seen.insert(source) {
                let mut name = vec![if seen.len() == 1 { b'{' } else { b',' }];
                text::push_string(&mut name, source);
                name.push(b':');
                sink(&name)?;
                write_matches(view, &document, &path.steps, is_legacy, sink)?;
            }
        }
        sink(b"}")
    })
}

/// Writes the text of an array with all matches, or that of the first if `is_legacy`.
#[inline]
fn write_matches(
    view: &mut View<'_>,
    document: &Json,
    steps: &[Step<'_>],
    is_legacy: bool,
    sink: Sink<'_>,
) -> Outcome {
    if is_legacy {
        let found = document.first_match(view, steps, |view, node| node.write(view, sink))?;
        return found.ok_or(NO_PATH.into());
    }
    let mut is_first = true;
    document.each_match(view, steps, |view, node| {
        sink(if std::mem::take(&mut is_first) { b"[" } else { b"," })?;
        node.write(view, sink).map(Continue)
    })?;
    sink(if is_first { b"[]" } else { b"]" })
}

fn mget(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let keys = args.split(args.len() - 1).ok_or(Error::Arity)?;
    let path = parse_path(view, args.bytes()?)?;
    view.prefetch_keys(keys.clone())?;
    out.array(keys.len() as u64);
    for key in keys {
        let entry = view.open(key)?;
        if entry.kind() != Some(thermocline_storage::Kind::Json) {
            out.null();
            continue;
        }
        let document = Json::of(entry)?;
        let spacing = Spacing::default();
        if path.is_legacy {
            Query::LENIENT.run(view, &document, &path, out, |view, it, out| {
                reply::text(view, it, spacing, out)
            })?;
        } else {
            reply::text_with(out, spacing, |sink| {
                write_matches(view, &document, &path.steps, false, sink)
            })?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Condition {
    #[default]
    Always,
    IfAbsent,
    IfPresent,
}

#[derive(Clone, Copy, Default)]
struct SetOptions {
    condition: Condition,
    precision: Option<Precision>,
    merges: bool,
}

impl SetOptions {
    fn read(mut self, mut args: Args<'_>) -> Outcome<Self> {
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"FORMAT" => match args.bytes()? {
                    b"JSON" | b"STRING" => {}
                    _ => return Err("ERR wrong format: values are read only as JSON".into()),
                },
                _ if self.merges => return Err(Error::SYNTAX),
                b"NX" if self.condition == Condition::Always => {
                    self.condition = Condition::IfAbsent
                }
                b"XX" if self.condition == Condition::Always => {
                    self.condition = Condition::IfPresent
                }
                b"FPHA" => {
                    self.precision = Some(match &*Keyword::of(args.bytes()?) {
                        b"BF16" => Precision::BrainFloat16,
                        b"FP16" => Precision::Float16,
                        b"FP32" => Precision::Float32,
                        b"FP64" => Precision::Float64,
                        _ => return Err("ERR invalid FPHA type".into()),
                    });
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(self)
    }

    /// Sets or merges a value, and tells whether the path and the condition allowed that.
    #[inline]
    fn apply(self, txn: &mut Txn<'_>, key: &[u8], path: &Path<'_>, input: &[u8]) -> Outcome<bool> {
        let mut document = Json::open(txn, key)?;
        let exists = document.exists();
        let barring = if exists { Condition::IfAbsent } else { Condition::IfPresent };
        if path.is_root() && self.condition != barring && !(self.merges && exists) {
            document.set(txn, input, self.precision)?;
            return Ok(true);
        }
        let value = Json::parse(txn, input, self.precision)?;
        if !exists {
            return if self.condition == barring { Ok(false) } else { Err(NOT_AT_ROOT.into()) };
        }
        let nested = if self.merges { Nested::First } else { Nested::Skipped };
        let mut targets = document.targets(txn, &path.steps, nested)?;
        if targets.count == 0 && self.condition != Condition::IfPresent {
            return add_member(txn, &mut document, path, &value);
        }
        if targets.count == 0 || self.condition == Condition::IfAbsent {
            return Ok(false);
        }
        let edit: fn(&mut Json, &mut Txn<'_>, &Target, &Value) -> Edit =
            if self.merges { Json::merge } else { Json::replace };
        while let Some(target) = targets.take_next()? {
            edit(&mut document, txn, &target, &value)?;
        }
        Ok(true)
    }
}

/// Adds the member that a path without matches names, and tells whether there is an object for it.
fn add_member(
    txn: &mut Txn<'_>,
    document: &mut Json,
    path: &Path<'_>,
    value: &Value,
) -> Outcome<bool> {
    if !path.is_static() {
        return Err("ERR wrong static path".into());
    }
    let Some((Step::Names(names), parent)) = path.steps.split_last() else {
        return Err("ERR array index out of range".into());
    };
    match document.targets(txn, parent, Nested::First)?.take_next()? {
        Some(object) if document.kind_of(txn, &object)? == Kind::Object => {
            document.add_member(txn, &object, &names[0], value)?;
            Ok(true)
        }
        _ => Ok(false),
    }
}

#[inline]
fn set_one(txn: &mut Txn<'_>, mut args: Args<'_>, merges: bool, out: &mut Output) -> Outcome {
    let (key, path, input) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let options = SetOptions { merges, ..SetOptions::default() }.read(args)?;
    let path = parse_path(txn, path)?;
    if options.apply(txn, key, &path, input)? {
        out.ok()
    } else {
        out.null()
    }
    Ok(())
}

fn set(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    set_one(txn, args, false, out)
}

fn merge(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    set_one(txn, args, true, out)
}

fn mset(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if !args.len().is_multiple_of(3) {
        return Err(Error::Arity);
    }
    txn.prefetch_keys(args.clone().step_by(3))?;
    // As in RedisJSON, a path may not lead into a document that the same command creates.
    let mut all = args.clone();
    while let (Some(key), Some(path), Some(_)) = (all.next(), all.next(), all.next()) {
        if !parse_path(txn, path)?.is_root() && !Json::open(txn, key)?.exists() {
            return Err(NOT_AT_ROOT.into());
        }
    }
    while let (Some(key), Some(path), Some(input)) = (args.next(), args.next(), args.next()) {
        let path = parse_path(txn, path)?;
        SetOptions::default().apply(txn, key, &path, input)?;
    }
    out.ok();
    Ok(())
}

fn del(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let path = optional_path(txn, args)?;
    let mut document = Json::open(txn, key)?;
    if path.is_root() || !document.exists() {
        out.flag(document.into_entry().delete(txn)?);
        return Ok(());
    }
    let mut count = 0_u64;
    let mut targets = document.targets(txn, &path.steps, Nested::Skipped)?;
    while let Some(target) = targets.take_next()? {
        document.remove(txn, &target)?;
        count += 1;
    }
    if count > 0 && document.root().len(txn)? == 0 {
        document.into_entry().delete(txn)?;
    }
    out.integer(count);
    Ok(())
}

fn clear(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let path = optional_path(txn, args)?;
    let mut document = open_existing(txn, key)?;
    let mut count = 0_u64;
    let mut targets = document.targets(txn, &path.steps, Nested::Skipped)?;
    while let Some(target) = targets.take_next()? {
        let cleared = document.read(txn, &target, |view, node| -> Outcome<_> {
            Ok(match node.kind() {
                Kind::Number if node.number().as_float() != 0.0 => Some(Number::Integer(0).into()),
                kind if kind.is_container() && node.len(view)? > 0 => Some(Value::empty(kind)),
                _ => None,
            })
        })?;
        if let Some(cleared) = cleared {
            document.replace(txn, &target, &cleared)?;
            count += 1;
        }
    }
    out.integer(count);
    Ok(())
}
