//! The string functions whose stock versions cannot be ended.

use std::ops::Range;

use super::pattern::Matcher;
use super::set_natives;
use crate::scripting::lua::{Buffer, Lua, Type};

pub fn open(lua: Lua<'_>) {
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
    );
}

fn rep(lua: Lua<'_>) -> i32 {
    let piece = lua.check_bytes(1);
    let count = (lua.check_integer(2) as i32).max(0) as usize;
    let mut repeated = Buffer::new(lua);
    repeated.reserve(piece.len().saturating_mul(count));
    if !piece.is_empty() {
        (0..count).for_each(|_| repeated.extend(piece));
        lua.spend(count);
    }
    repeated.finish();
    1
}

/// The pattern in the second argument, and whether it began with `^`.
fn pattern(lua: Lua<'_>) -> (&[u8], bool) {
    let pattern = lua.check_text(2).to_bytes();
    pattern.strip_prefix(b"^").map_or((pattern, false), |rest| (rest, true))
}

/// The offset that the third argument stands for.
fn start(lua: Lua<'_>, subject: &[u8]) -> usize {
    let (position, len) = (lua.integer_or(3, 1), subject.len() as i64);
    (if position < 0 { position + len } else { position - 1 }).clamp(0, len) as usize
}

fn search<'l>(lua: Lua<'l>) -> Option<(Matcher<'l>, Range<usize>)> {
    let (subject, (pattern, is_anchored)) = (lua.check_bytes(1), pattern(lua));
    let (mut matcher, first) = (Matcher::new(lua, subject, pattern), start(lua, subject));
    let last = if is_anchored { first } else { subject.len() };
    let found = (first..=last).find_map(|start| Some(start..matcher.match_at(start)?))?;
    Some((matcher, found))
}

fn find(lua: Lua<'_>) -> i32 {
    let subject = lua.check_bytes(1);
    let is_special = |byte: &u8| b"^$*+?.([%-".contains(byte);
    let is_plain = !lua.check_text(2).to_bytes().iter().any(is_special) || lua.is_true(4);
    let push_ends = |found: Range<usize>| {
        lua.push_number(found.start as f64 + 1.0);
        lua.push_number(found.end as f64);
        2
    };
    if is_plain {
        let (wanted, start) = (lua.check_bytes(2), start(lua, subject));
        if let Some(offset) = memchr::memmem::find(&subject[start..], wanted) {
            return push_ends(start + offset..start + offset + wanted.len());
        }
    } else if let Some((matcher, found)) = search(lua) {
        return push_ends(found) + matcher.push_captures(None);
    }
    lua.push_nil();
    1
}

fn first_match(lua: Lua<'_>) -> i32 {
    if let Some((matcher, found)) = search(lua) {
        return matcher.push_captures(Some(found));
    }
    lua.push_nil();
    1
}

fn gmatch(lua: Lua<'_>) -> i32 {
    /// The upvalues are the subject, the pattern and the offset to go on from.
    fn next_match(lua: Lua<'_>) -> i32 {
        let subject = lua.check_bytes(Lua::upvalue(1));
        let mut matcher = Matcher::new(lua, subject, lua.check_text(Lua::upvalue(2)).to_bytes());
        let mut starts = lua.number(Lua::upvalue(3)) as usize..=subject.len();
        let Some(found) = starts.find_map(|start| Some(start..matcher.match_at(start)?)) else {
            return 0;
        };
        lua.push_number(found.end.max(found.start + 1) as f64);
        lua.replace(Lua::upvalue(3));
        matcher.push_captures(Some(found))
    }
    lua.check_bytes(1);
    lua.check_bytes(2);
    lua.set_top(2);
    lua.push_number(0);
    lua.push_native(next_match, 3);
    1
}

fn gsub(lua: Lua<'_>) -> i32 {
    let (subject, (pattern, is_anchored)) = (lua.check_bytes(1), pattern(lua));
    let count_max = lua.integer_or(4, subject.len() as i64 + 1) as i32;
    if !matches!(lua.type_of(3), Type::Number | Type::String | Type::Function | Type::Table) {
        lua.fail_argument(3, "string/function/table expected");
    }
    let (mut matcher, mut result) = (Matcher::new(lua, subject, pattern), Buffer::new(lua));
    // Everything before `copied` is accounted for in the result.
    let (mut at, mut copied, mut count) = (0, 0, 0);
    while count < count_max && at <= subject.len() {
        if let Some(end) = matcher.match_at(at) {
            result.extend(&subject[copied..at]);
            add_replacement(lua, &matcher, subject, at..end, &mut result);
            (copied, count) = (end, count + 1);
        }
        at = copied.max(at + 1);
        if is_anchored {
            break;
        }
    }
    result.extend(&subject[copied..]);
    result.finish();
    lua.push_number(count);
    2
}

fn add_replacement(
    lua: Lua<'_>,
    matcher: &Matcher<'_>,
    subject: &[u8],
    found: Range<usize>,
    result: &mut Buffer<'_>,
) {
    match lua.type_of(3) {
        Type::Function => {
            lua.push_copy(3);
            lua.call(matcher.push_captures(Some(found.clone())), 1);
        }
        Type::Table => {
            matcher.push_capture(0, found.clone());
            lua.index(3);
        }
        _ => return add_template(lua, matcher, subject, found, result),
    }
    match lua.bytes(-1) {
        Some(replacement) => result.extend(replacement),
        None if !lua.is_true(-1) => result.extend(&subject[found]),
        None => lua.fail(format_args!("invalid replacement value (a {})", lua.type_name(-1))),
    }
    lua.pop(1);
}

fn add_template(
    lua: Lua<'_>,
    matcher: &Matcher<'_>,
    subject: &[u8],
    found: Range<usize>,
    result: &mut Buffer<'_>,
) {
    let mut template = lua.check_bytes(3).iter().copied();
    lua.spend(template.len());
    while let Some(byte) = template.next() {
        if byte != b'%' {
            result.push(byte);
            continue;
        }
        // A final `%` escapes the zero that ends the string.
        match template.next().unwrap_or(0) {
            b'0' => result.extend(&subject[found.clone()]),
            digit @ b'1'..=b'9' => {
                matcher.push_capture(usize::from(digit - b'1'), found.clone());
                result.extend(lua.bytes(-1).unwrap_or_default());
                lua.pop(1);
            }
            escaped => result.push(escaped),
        }
    }
}
