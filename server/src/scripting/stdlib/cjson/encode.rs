//! Lua values to JSON.

use super::{Options, Switch, options_for_conversion};
use crate::scripting::lua::{Buffer, Error, Lua, Result, Type, numbers};
use crate::scripting::stdlib::NESTING_MAX;

pub fn encode(lua: &mut Lua<'_>) -> Result<i32> {
    let mut encoder = Encoder { options: options_for_conversion(lua)?, json: Buffer::new(lua) };
    encoder.value(lua, 1, 0)?;
    lua.push_bytes(encoder.json.bytes())?;
    Ok(1)
}

fn cannot_serialise(lua: &Lua<'_>, index: i32, reason: &str) -> Error {
    Error::message(format!("Cannot serialise {}: {reason}", lua.type_name(index)))
}

struct Encoder<'l> {
    options: Options,
    json: Buffer<'l>,
}

impl Encoder<'_> {
    fn value(&mut self, lua: &mut Lua<'_>, index: i32, depth: i32) -> Result<()> {
        lua.spend(1)?;
        match lua.type_of(index) {
            Type::Nil | Type::Null => self.json.extend(b"null"),
            Type::Boolean => self.json.extend(if lua.is_true(index) { b"true" } else { b"false" }),
            Type::Number => self.number(lua, index),
            Type::String => self.string(lua.bytes(index).unwrap_or_default()),
            Type::Table => self.table(lua, index, depth + 1),
            _ => Err(cannot_serialise(lua, index, "type not supported")),
        }
    }

    fn number(&mut self, lua: &Lua<'_>, index: i32) -> Result<()> {
        let number = lua.number(index);
        let integer = number as i64;
        let precision = self.options.precision;
        match self.options.encode_invalid_numbers {
            Switch::Off if !number.is_finite() => {
                Err(cannot_serialise(lua, index, "must not be NaN or Inf"))
            }
            Switch::Null if !number.is_finite() => self.json.extend(b"null"),
            _ if number.is_nan() => self.json.extend(b"nan"),
            // A short integer gives the same text as the general case, several times faster.
            _ if (integer as f64).to_bits() == number.to_bits()
                && integer.unsigned_abs() < 10_u64.pow(precision as u32) =>
            {
                self.json.extend(itoa::Buffer::new().format(integer).as_bytes())
            }
            _ => self.json.extend(numbers::format_general(number, precision, &mut [0; 32])),
        }
    }

    fn string(&mut self, mut rest: &[u8]) -> Result<()> {
        let needs_escape = |byte: &u8| matches!(byte, ..0x20 | b'"' | b'/' | b'\\' | 0x7f);
        self.json.reserve(rest.len() + 2)?;
        self.json.push(b'"')?;
        while let Some(len) = rest.iter().position(needs_escape) {
            self.json.extend(&rest[..len])?;
            let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
            let escape: &[u8] = match rest[len] {
                0x08 => b"\\b",
                0x0c => b"\\f",
                b'\t' => b"\\t",
                b'\n' => b"\\n",
                b'\r' => b"\\r",
                byte @ (b'"' | b'/' | b'\\') => &[b'\\', byte],
                byte => &[b'\\', b'u', b'0', b'0', hex(byte >> 4), hex(byte & 15)],
            };
            self.json.extend(escape)?;
            rest = &rest[len + 1..];
        }
        self.json.extend(rest)?;
        self.json.push(b'"')
    }

    fn table(&mut self, lua: &mut Lua<'_>, table: i32, depth: i32) -> Result<()> {
        if depth > self.options.encode_depth_max.min(NESTING_MAX) || !lua.reserve(5) {
            return Err(Error::message(format!("Cannot serialise, excessive nesting ({depth})")));
        }
        match self.array_length(lua, table)? {
            Some(len) => self.array(lua, table, len, depth),
            None => self.object(lua, table, depth),
        }
    }

    /// The greatest key, if all keys are positive integers and they are dense enough.
    fn array_length(&self, lua: &mut Lua<'_>, table: i32) -> Result<Option<i32>> {
        let mut greatest = 0;
        let mut count = 0_i64;
        lua.push_nil();
        while lua.next(table)? {
            let key = if lua.type_of(-2) == Type::Number { lua.number(-2) } else { 0.0 };
            if key < 1.0 || key.fract() != 0.0 || key > f64::from(i32::MAX) {
                lua.pop(2);
                return Ok(None);
            }
            greatest = greatest.max(key as i32);
            count += 1;
            lua.pop(1);
        }
        let Options { sparse_ratio: ratio, sparse_safe: safe, .. } = self.options;
        let is_sparse =
            ratio > 0 && i64::from(greatest) > count * i64::from(ratio) && greatest > safe;
        if is_sparse && self.options.sparse_convert == Switch::Off {
            return Err(cannot_serialise(lua, table, "excessively sparse array"));
        }
        Ok(if greatest > 0 && !is_sparse { Some(greatest) } else { None })
    }

    fn array(&mut self, lua: &mut Lua<'_>, table: i32, len: i32, depth: i32) -> Result<()> {
        for position in 1..=len {
            self.json.push(if position == 1 { b'[' } else { b',' })?;
            lua.get_element(table, position);
            self.value(lua, lua.top(), depth)?;
            lua.pop(1);
        }
        self.json.push(b']')
    }

    fn object(&mut self, lua: &mut Lua<'_>, table: i32, depth: i32) -> Result<()> {
        let mut is_first = true;
        self.json.push(b'{')?;
        lua.push_nil();
        while lua.next(table)? {
            if !is_first {
                self.json.push(b',')?;
            }
            is_first = false;
            self.key(lua, -2)?;
            self.value(lua, lua.top(), depth)?;
            lua.pop(1);
        }
        self.json.push(b'}')
    }

    fn key(&mut self, lua: &Lua<'_>, index: i32) -> Result<()> {
        match lua.type_of(index) {
            Type::String => self.string(lua.bytes(index).unwrap_or_default())?,
            Type::Number => {
                self.json.push(b'"')?;
                self.number(lua, index)?;
                self.json.push(b'"')?;
            }
            _ => return Err(cannot_serialise(lua, index, "table key must be a number or string")),
        }
        self.json.push(b':')
    }
}
