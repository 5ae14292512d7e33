//! Replies as Lua values, and Lua values as replies.

use thermocline_proto::number::{parse_f64, parse_i64};
use thermocline_proto::reply::{Aggregate, Protocol, ReplyWriter};

use super::Host;
use super::libraries::NESTING_MAX;
use super::lua::{Lua, Type, numbers};
use super::sandbox::Sandbox;
use crate::output::Output;

/// Pushes `{err = text}`. A text of one word gets the code `ERR`.
pub fn push_error(lua: Lua<'_>, text: &[u8]) {
    let (code, message) = match memchr::memchr(b' ', text) {
        Some(space) => (&text[..space], &text[space + 1..]),
        None => (&b"ERR"[..], text),
    };
    let leading_breaks = message.iter().take_while(|byte| is_line_break(byte)).count();
    lua.push_table(0);
    lua.push_bytes(code);
    lua.push_bytes(" ");
    lua.push_bytes(without_final_breaks(&message[leading_breaks..]));
    lua.concat(3);
    lua.set_field(-2, "err");
}

fn is_line_break(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

fn without_final_breaks(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| !is_line_break(byte)).map_or(0, |last| last + 1)]
}

/// Replaces the top value with `{field = value}`.
pub fn wrap(lua: Lua<'_>, field: &str) {
    lua.push_table(0);
    lua.insert(-2);
    lua.set_field(-2, field);
}

/// Takes one reply, which this server wrote, off the front of `rest`, and pushes it.
pub fn push(lua: Lua<'_>, rest: &mut &[u8]) {
    let end = memchr::memchr(b'\r', rest).unwrap_or_else(|| lua.fail("a reply is incomplete"));
    let (marker, line) = (rest[0], &rest[1..end]);
    *rest = &rest[end + 2..];
    let mut take =
        |len: i64| &rest.split_off(..len as usize + 2).unwrap_or_default()[..len as usize];
    match (marker, parse_i64(line)) {
        (b'$' | b'*', Some(-1)) => lua.push_boolean(false),
        (b'$', Some(len)) => lua.push_bytes(take(len)),
        (b':', Some(integer)) => lua.push_number(integer as f64),
        (b':', None) => lua.push_number(parse_f64(line).unwrap_or(f64::NAN)),
        (b'_', _) => lua.push_nil(),
        (b'+', _) => {
            lua.push_bytes(line);
            wrap(lua, "ok");
        }
        (b'-', _) => {
            push_error(lua, line);
            lua.push_boolean(true);
            lua.set_field(-2, "ignore_error_stats_update");
        }
        (b',', _) => {
            lua.push_number(parse_f64(line).unwrap_or(f64::NAN));
            wrap(lua, "double");
        }
        (b'=', Some(len)) => {
            let (format, text) = take(len).split_at(4);
            lua.push_bytes(text);
            wrap(lua, "string");
            lua.push_bytes(&format[..3]);
            lua.set_field(-2, "format");
            wrap(lua, "verbatim_string");
        }
        (b'*' | b'%' | b'~', Some(len)) => push_aggregate(lua, marker, len as i32, rest),
        _ => lua.fail("a script cannot take this type of reply"),
    }
}

fn push_aggregate(lua: Lua<'_>, marker: u8, len: i32, rest: &mut &[u8]) {
    lua.check_stack(6, "in a reply");
    lua.push_table(if marker == b'*' { len as usize } else { 0 });
    for position in 1..=len {
        lua.spend(1);
        push(lua, rest);
        match marker {
            b'*' => lua.set_element(-2, position),
            b'%' => {
                push(lua, rest);
                lua.set(-3);
            }
            _ => {
                lua.push_boolean(true);
                lua.set(-3);
            }
        }
    }
    if marker != b'*' {
        wrap(lua, if marker == b'%' { "map" } else { "set" });
    }
}

/// Writes the top value as a reply of about `len_max` bytes at most. No script code runs.
pub fn write(lua: Lua<'_>, len_max: usize, out: &mut Output) {
    let protocol = match lua.host() {
        Host::Script(calls) => *calls.protocol(),
        Host::Library(_) => Protocol::Resp2,
    };
    Writer { lua, protocol, out, room: len_max }.value(lua.top(), 0);
}

struct Writer<'l, 'o> {
    lua: Lua<'l>,
    /// The script's, which decides what its booleans mean. The client's is in `out`.
    protocol: Protocol,
    out: &'o mut Output,
    /// A table can hold another many times over, so a small value can make an endless reply.
    room: usize,
}

impl<'l> Writer<'l, '_> {
    fn charge(&mut self, len: usize) {
        self.lua.spend(1);
        self.room = self.room.checked_sub(len).unwrap_or_else(|| {
            push_error(self.lua, Sandbox::OUT_OF_MEMORY.as_bytes());
            self.lua.raise()
        });
    }

    fn string(&mut self, index: i32) -> &'l [u8] {
        let bytes = self.lua.check_bytes(index);
        self.charge(bytes.len());
        bytes
    }

    fn value(&mut self, index: i32, depth: i32) {
        let lua = self.lua;
        self.charge(8);
        match lua.type_of(index) {
            Type::String => {
                let bytes = self.string(index);
                self.out.bulk(bytes);
            }
            Type::Number => self.out.integer(numbers::truncate(lua.number(index))),
            Type::Boolean => match (self.protocol, lua.is_true(index)) {
                (Protocol::Resp2, false) => self.out.null(),
                (Protocol::Resp2, true) => self.out.flag(true),
                (Protocol::Resp3, value) => self.out.boolean(value),
            },
            Type::Table if depth >= NESTING_MAX || !lua.reserve(8) => {
                self.out.error("ERR reached lua stack limit");
            }
            Type::Table => {
                let top = lua.top();
                self.table(index, depth + 1);
                lua.set_top(top);
            }
            _ => self.out.null(),
        }
    }

    /// Pushes the field, if it has the wanted type.
    fn has(&self, table: i32, field: &str, wanted: Type) -> bool {
        let has = self.lua.get_field(table, field) == wanted;
        self.lua.pop(i32::from(!has));
        has
    }

    fn table(&mut self, table: i32, depth: i32) {
        let lua = self.lua;
        let until_zero = |text: &'l [u8]| text.split(|byte| *byte == 0).next().unwrap_or_default();
        if self.has(table, "err", Type::String) {
            let text = without_final_breaks(until_zero(self.string(-1)));
            self.out.error(text);
        } else if self.has(table, "ok", Type::String) {
            let text = until_zero(self.string(-1));
            self.out.status(text);
        } else if self.has(table, "double", Type::Number) {
            self.out.double(lua.number(-1));
        } else if self.has(table, "big_number", Type::String) {
            let digits = self.string(-1);
            self.out.big_number(digits);
        } else if self.has(table, "verbatim_string", Type::Table)
            && self.has(-1, "format", Type::String)
            && self.has(-2, "string", Type::String)
        {
            let (format, text) = (until_zero(self.string(-2)), self.string(-1));
            let format = std::array::from_fn(|at| format.get(at).copied().unwrap_or(b' '));
            self.out.verbatim_as(format, text);
        } else if self.has(table, "map", Type::Table) {
            self.entries(Aggregate::Map, lua.top(), depth);
        } else if self.has(table, "set", Type::Table) {
            self.entries(Aggregate::Set, lua.top(), depth);
        } else {
            self.array(table, depth);
        }
    }

    /// An array ends at its first nil.
    fn array(&mut self, table: i32, depth: i32) {
        let (lua, mut len) = (self.lua, 0);
        while lua.get_element(table, len + 1) != Type::Nil {
            lua.pop(1);
            len += 1;
        }
        self.out.array(len as u64);
        for position in 1..=len {
            lua.get_element(table, position);
            self.value(lua.top(), depth);
            lua.pop(1);
        }
    }

    fn entries(&mut self, kind: Aggregate, table: i32, depth: i32) {
        let (lua, mut len) = (self.lua, 0);
        lua.push_nil();
        while lua.next(table) {
            lua.pop(1);
            len += 1;
        }
        self.out.aggregate(kind, len);
        lua.push_nil();
        while lua.next(table) {
            self.value(lua.top() - 1, depth);
            if kind == Aggregate::Map {
                self.value(lua.top(), depth);
            }
            lua.pop(1);
        }
    }
}
