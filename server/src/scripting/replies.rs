//! Replies as Lua values, and Lua values as replies.

use thermocline_proto::number::{parse_f64, parse_i64};
use thermocline_proto::reply::{Aggregate, Protocol, ReplyWriter};

use super::Host;
use super::lua::{Buffer, Error, Lua, Result, Type, numbers};
use super::sandbox::Sandbox;
use super::stdlib::NESTING_MAX;
use crate::state::clients::output::Output;

/// Pushes `{err = text}`. A text of one word gets the code `ERR`.
pub fn push_error(lua: &mut Lua<'_>, text: &[u8]) -> Result<()> {
    let (code, message) = match memchr::memchr(b' ', text) {
        Some(space) => (&text[..space], &text[space + 1..]),
        None => (&b"ERR"[..], text),
    };
    let leading_breaks = message.iter().take_while(|byte| is_line_break(byte)).count();
    let mut joined = Buffer::new(lua);
    for part in [code, b" ", without_final_breaks(&message[leading_breaks..])] {
        joined.extend(part)?;
    }
    lua.push_bytes(joined.bytes())?;
    wrap(lua, "err")
}

/// An error that raises `{err = text}`, which unlike a message gets no line number in front.
pub fn error_table(lua: &mut Lua<'_>, text: &str) -> Error {
    match push_error(lua, text.as_bytes()) {
        Ok(()) => Error::top_value(),
        Err(error) => error,
    }
}

fn is_line_break(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

fn without_final_breaks(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| !is_line_break(byte)).map_or(0, |last| last + 1)]
}

/// Replaces the top value with `{field = value}`.
pub fn wrap(lua: &mut Lua<'_>, field: &'static str) -> Result<()> {
    lua.push_table(0)?;
    lua.insert(-2);
    lua.set_field(-2, field)
}

/// Takes one reply, which this server wrote, off the front of `rest`, and pushes it.
pub fn push(lua: &mut Lua<'_>, rest: &mut &[u8]) -> Result<()> {
    let end = memchr::memchr(b'\r', rest).ok_or_else(|| Error::message("a reply is incomplete"))?;
    let marker = rest[0];
    let line = &rest[1..end];
    *rest = &rest[end + 2..];
    let mut take =
        |len: i64| &rest.split_off(..len as usize + 2).unwrap_or_default()[..len as usize];
    match (marker, parse_i64(line)) {
        (b'$' | b'*', Some(-1)) => lua.push_boolean(false),
        (b'$', Some(len)) => lua.push_bytes(take(len))?,
        (b':', Some(integer)) => lua.push_number(integer as f64),
        (b':', None) => lua.push_number(parse_f64(line).unwrap_or(f64::NAN)),
        (b'_', _) => lua.push_nil(),
        (b'+', _) => {
            lua.push_bytes(line)?;
            wrap(lua, "ok")?;
        }
        (b'-', _) => {
            push_error(lua, line)?;
            lua.push_boolean(true);
            lua.set_field(-2, "ignore_error_stats_update")?;
        }
        (b',', _) => {
            lua.push_number(parse_f64(line).unwrap_or(f64::NAN));
            wrap(lua, "double")?;
        }
        (b'=', Some(len)) => {
            let (format, text) = take(len).split_at(4);
            lua.push_bytes(text)?;
            wrap(lua, "string")?;
            lua.push_bytes(&format[..3])?;
            lua.set_field(-2, "format")?;
            wrap(lua, "verbatim_string")?;
        }
        (b'*' | b'%' | b'~', Some(len)) => push_aggregate(lua, marker, len as i32, rest)?,
        _ => return Err(Error::message("a script cannot take this type of reply")),
    }
    Ok(())
}

fn push_aggregate(lua: &mut Lua<'_>, marker: u8, len: i32, rest: &mut &[u8]) -> Result<()> {
    lua.check_stack(6, "in a reply")?;
    lua.push_table(if marker == b'*' { len as usize } else { 0 })?;
    for position in 1..=len {
        lua.spend(1)?;
        push(lua, rest)?;
        match marker {
            b'*' => lua.set_element(-2, position)?,
            b'%' => {
                push(lua, rest)?;
                lua.set(-3)?;
            }
            _ => {
                lua.push_boolean(true);
                lua.set(-3)?;
            }
        }
    }
    match marker {
        b'*' => Ok(()),
        b'%' => wrap(lua, "map"),
        _ => wrap(lua, "set"),
    }
}

/// Writes the top value as a reply of about `len_max` bytes at most. No script code runs.
pub fn write(lua: &mut Lua<'_>, len_max: usize, out: &mut Output) -> Result<()> {
    let protocol = lua.with_host(|_, host| match host {
        Host::Script(calls) => Ok(*calls.protocol()),
        Host::Library(_) => Ok(Protocol::Resp2),
    })?;
    let top = lua.top();
    let written = Writer { lua, protocol, out, room: len_max }.value(top, 0);
    if written.is_err() {
        // An error may leave the stack full, and only its own value is still needed.
        if lua.top() > top {
            lua.replace(top);
        }
        lua.set_top(top);
    }
    written
}

struct Writer<'w, 'l> {
    lua: &'w mut Lua<'l>,
    /// The script's protocol, which decides what its booleans mean. The client's is in `out`.
    protocol: Protocol,
    out: &'w mut Output,
    /// The bytes that the reply may still take. A table can hold another many times over, so a
    /// small value could otherwise make an endless reply.
    room: usize,
}

impl Writer<'_, '_> {
    fn charge(&mut self, len: usize) -> Result<()> {
        self.lua.spend(1)?;
        let room = self.room.checked_sub(len);
        self.room = room.ok_or_else(|| error_table(self.lua, Sandbox::OUT_OF_MEMORY))?;
        Ok(())
    }

    /// Counts the string at `index` against the reply's size limit, and has `write` write it.
    fn string(&mut self, index: i32, write: impl FnOnce(&mut Output, &[u8])) -> Result<()> {
        let bytes = self.lua.bytes(index).unwrap_or_default();
        let len = bytes.len();
        if len <= self.room {
            write(self.out, bytes);
        }
        self.charge(len)
    }

    fn value(&mut self, index: i32, depth: i32) -> Result<()> {
        self.charge(8)?;
        match self.lua.type_of(index) {
            Type::String => self.string(index, |out, bytes| out.bulk(bytes))?,
            Type::Number => self.out.integer(numbers::truncate(self.lua.number(index))),
            Type::Boolean => match (self.protocol, self.lua.is_true(index)) {
                (Protocol::Resp2, false) => self.out.null(),
                (Protocol::Resp2, true) => self.out.flag(true),
                (Protocol::Resp3, value) => self.out.boolean(value),
            },
            Type::Table if depth >= NESTING_MAX || !self.lua.reserve(8) => {
                self.out.error("ERR reached lua stack limit");
            }
            Type::Table => {
                let top = self.lua.top();
                self.table(index, depth + 1)?;
                self.lua.set_top(top);
            }
            _ => self.out.null(),
        }
        Ok(())
    }

    /// Pushes the field, if it has the wanted type.
    fn has(&mut self, table: i32, field: &'static str, wanted: Type) -> bool {
        let has = self.lua.get_field(table, field) == wanted;
        if !has {
            self.lua.pop(1);
        }
        has
    }

    fn table(&mut self, table: i32, depth: i32) -> Result<()> {
        if self.has(table, "err", Type::String) {
            self.string(-1, |out, text| out.error(without_final_breaks(until_zero(text))))
        } else if self.has(table, "ok", Type::String) {
            self.string(-1, |out, text| out.status(until_zero(text)))
        } else if self.has(table, "double", Type::Number) {
            self.out.double(self.lua.number(-1));
            Ok(())
        } else if self.has(table, "big_number", Type::String) {
            self.string(-1, |out, digits| out.big_number(digits))
        } else if self.has(table, "verbatim_string", Type::Table)
            && self.has(-1, "format", Type::String)
            && self.has(-2, "string", Type::String)
        {
            let format = self.lua.text(-2).unwrap_or_default();
            let format = std::array::from_fn(|at| format.get(at).copied().unwrap_or(b' '));
            self.string(-1, |out, text| out.verbatim_as(format, text))
        } else if self.has(table, "map", Type::Table) {
            self.entries(Aggregate::Map, self.lua.top(), depth)
        } else if self.has(table, "set", Type::Table) {
            self.entries(Aggregate::Set, self.lua.top(), depth)
        } else {
            self.array(table, depth)
        }
    }

    /// Writes a table as an array, which ends at the table's first nil.
    fn array(&mut self, table: i32, depth: i32) -> Result<()> {
        let mut len = 0;
        loop {
            self.lua.get_element(table, len + 1);
            if self.lua.is_nil(-1) {
                break;
            }
            self.lua.pop(1);
            len += 1;
        }
        self.out.array(len as u64);
        for position in 1..=len {
            self.lua.get_element(table, position);
            self.value(self.lua.top(), depth)?;
            self.lua.pop(1);
        }
        Ok(())
    }

    fn entries(&mut self, kind: Aggregate, table: i32, depth: i32) -> Result<()> {
        let mut len = 0;
        self.lua.push_nil();
        while self.lua.next(table)? {
            self.lua.pop(1);
            len += 1;
        }
        self.out.aggregate(kind, len);
        self.lua.push_nil();
        while self.lua.next(table)? {
            self.value(self.lua.top() - 1, depth)?;
            if kind == Aggregate::Map {
                self.value(self.lua.top(), depth)?;
            }
            self.lua.pop(1);
        }
        Ok(())
    }
}

fn until_zero(text: &[u8]) -> &[u8] {
    text.split(|byte| *byte == 0).next().unwrap_or_default()
}
