//! Replacements for the stock string functions that can run too long without being killable.

use std::ops::Range;

use super::pattern::Matcher;
use super::set_natives;
use crate::scripting::lua::{Buffer, Error, Lua, Result, Type};

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    set_natives(
        lua,
        &[
            ("find", find),
            ("match", first_match),
            ("gmatch", gmatch),
            ("gfind", gmatch),
            ("gsub", gsub),
            ("rep", rep),
        ],
    )
}

fn rep(lua: &mut Lua<'_>) -> Result<i32> {
    let piece = lua.check_bytes(1)?;
    let count = (lua.check_integer(2)? as i32).max(0) as usize;
    let mut repeated = Buffer::new(lua);
    repeated.reserve(piece.len().saturating_mul(count))?;
    if !piece.is_empty() {
        for _ in 0..count {
            repeated.extend(piece)?;
        }
        lua.spend(count)?;
    }
    lua.push_bytes(repeated.bytes())?;
    Ok(1)
}

/// The pattern in the second argument, and whether it began with `^`.
fn pattern<'l>(lua: &Lua<'l>) -> Result<(&'l [u8], bool)> {
    let pattern = lua.check_text(2)?.to_bytes();
    Ok(pattern.strip_prefix(b"^").map_or((pattern, false), |rest| (rest, true)))
}

/// The offset in `subject` at which to start. The third argument gives it as a position that counts
/// from 1, or from the end if negative.
fn start(lua: &Lua<'_>, subject: &[u8]) -> Result<usize> {
    let position = lua.integer_or(3, 1)?;
    let len = subject.len() as i64;
    let offset = if position < 0 { position + len } else { position - 1 };
    Ok(offset.clamp(0, len) as usize)
}

/// Finds the first match for `find` or `match`, and has `push` push the results.
fn search(
    lua: &Lua<'_>,
    push: impl FnOnce(&Matcher<'_>, Range<usize>) -> Result<i32>,
) -> Result<i32> {
    let subject = lua.check_bytes(1)?;
    let (pattern, is_anchored) = pattern(lua)?;
    let first = start(lua, subject)?;
    let last = if is_anchored { first } else { subject.len() };
    let mut matcher = Matcher::new(lua.budget(), subject, pattern);
    if let Some(found) = matcher.find(first..=last)? {
        return push(&matcher, found);
    }
    lua.push_nil();
    Ok(1)
}

fn find(lua: &mut Lua<'_>) -> Result<i32> {
    let subject = lua.check_bytes(1)?;
    let is_special = |byte: &u8| b"^$*+?.([%-".contains(byte);
    let is_plain = !lua.check_text(2)?.to_bytes().iter().any(is_special) || lua.is_true(4);
    let push_ends = |found: Range<usize>| {
        lua.push_number(found.start as f64 + 1.0);
        lua.push_number(found.end as f64);
        2
    };
    if !is_plain {
        return search(lua, |matcher, found| {
            Ok(push_ends(found) + matcher.push_captures(lua, None)?)
        });
    }
    let wanted = lua.check_bytes(2)?;
    let start = start(lua, subject)?;
    if let Some(offset) = memchr::memmem::find(&subject[start..], wanted) {
        return Ok(push_ends(start + offset..start + offset + wanted.len()));
    }
    lua.push_nil();
    Ok(1)
}

fn first_match(lua: &mut Lua<'_>) -> Result<i32> {
    search(lua, |matcher, found| matcher.push_captures(lua, Some(found)))
}

fn gmatch(lua: &mut Lua<'_>) -> Result<i32> {
    const SUBJECT: u8 = 1;
    const PATTERN: u8 = 2;
    const OFFSET: u8 = 3;

    fn next_match(lua: &mut Lua<'_>) -> Result<i32> {
        lua.set_top(0);
        for upvalue in [SUBJECT, PATTERN, OFFSET] {
            lua.push_upvalue(upvalue);
        }
        let subject = lua.check_bytes(SUBJECT.into())?;
        let pattern = lua.check_text(PATTERN.into())?.to_bytes();
        let mut matcher = Matcher::new(lua.budget(), subject, pattern);
        let Some(found) = matcher.find(lua.number(OFFSET.into()) as usize..=subject.len())? else {
            return Ok(0);
        };
        lua.set_upvalue(OFFSET, found.end.max(found.start + 1) as f64);
        matcher.push_captures(lua, Some(found))
    }

    lua.check_bytes(1)?;
    lua.check_bytes(2)?;
    // The arguments are borrowed and cannot be popped, so copies of them become the upvalues.
    lua.push_copy(1);
    lua.push_copy(2);
    lua.push_number(0);
    lua.push_native(next_match, 3)?;
    Ok(1)
}

/// The argument of `gsub` that gives the replacement.
const REPLACEMENT: i32 = 3;

fn gsub(lua: &mut Lua<'_>) -> Result<i32> {
    let subject = lua.check_bytes(1)?;
    let (pattern, is_anchored) = pattern(lua)?;
    let count_max = lua.integer_or(4, subject.len() as i64 + 1)? as i32;
    let kind = lua.type_of(REPLACEMENT);
    match kind {
        Type::Number | Type::String | Type::Table => {}
        Type::Function => lua.push_error_locator(),
        _ => return Err(Error::argument(REPLACEMENT, "string/function/table expected")),
    }
    let mut matcher = Matcher::new(lua.budget(), subject, pattern);
    let mut result = Buffer::new(lua);
    let mut at = 0;
    let mut count = 0;
    // The result covers the subject up to this offset.
    let mut copied = 0;
    while count < count_max && at <= subject.len() {
        if let Some(end) = matcher.match_at(at)? {
            result.extend(&subject[copied..at])?;
            add_replacement(lua, kind, &matcher, at..end, &mut result)?;
            copied = end;
            count += 1;
        }
        at = copied.max(at + 1);
        if is_anchored {
            break;
        }
    }
    result.extend(&subject[copied..])?;
    lua.push_bytes(result.bytes())?;
    lua.push_number(count);
    Ok(2)
}

/// If the replacement is a function, an error locator is on top.
fn add_replacement(
    lua: &mut Lua<'_>,
    kind: Type,
    matcher: &Matcher<'_>,
    found: Range<usize>,
    result: &mut Buffer<'_>,
) -> Result<()> {
    match kind {
        Type::Function => {
            let locator = lua.top();
            lua.push_copy(REPLACEMENT);
            let arguments = matcher.push_captures(lua, Some(found.clone()))?;
            lua.call(arguments, 1, Some(locator))?;
        }
        Type::Table => {
            matcher.push_capture(lua, 0, found.clone())?;
            lua.index(REPLACEMENT)?;
        }
        _ => return add_template(lua, matcher, found, result),
    }
    match lua.bytes(-1) {
        Some(replacement) => result.extend(replacement)?,
        None if !lua.is_true(-1) => result.extend(&matcher.subject[found])?,
        None => {
            let name = lua.type_name(-1);
            return Err(Error::message(format!("invalid replacement value (a {name})")));
        }
    }
    lua.pop(1);
    Ok(())
}

fn add_template(
    lua: &mut Lua<'_>,
    matcher: &Matcher<'_>,
    found: Range<usize>,
    result: &mut Buffer<'_>,
) -> Result<()> {
    let mut template = lua.check_bytes(REPLACEMENT)?.iter().copied();
    lua.spend(template.len())?;
    while let Some(byte) = template.next() {
        if byte != b'%' {
            result.push(byte)?;
            continue;
        }
        // As in stock Lua, a final `%` yields a zero byte: the C string's terminator.
        match template.next().unwrap_or(0) {
            b'0' => result.extend(&matcher.subject[found.clone()])?,
            digit @ b'1'..=b'9' => {
                matcher.push_capture(lua, usize::from(digit - b'1'), found.clone())?;
                result.extend(lua.bytes(-1).unwrap_or_default())?;
                lua.pop(1);
            }
            escaped => result.push(escaped)?,
        }
    }
    Ok(())
}
