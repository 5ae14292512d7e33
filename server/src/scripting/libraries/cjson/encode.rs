//! Lua values to JSON.

use super::{Options, Switch, options_for_conversion};
use crate::scripting::libraries::NESTING_MAX;
use crate::scripting::lua::{Buffer, Lua, Type, numbers};

pub fn encode(lua: Lua<'_>) -> i32 {
    let options = options_for_conversion(lua);
    let mut encoder = Encoder { lua, options, json: Buffer::new(lua) };
    encoder.value(1, 0);
    encoder.json.finish();
    1
}

struct Encoder<'l> {
    lua: Lua<'l>,
    options: Options,
    json: Buffer<'l>,
}

impl Encoder<'_> {
    fn refuse(&self, index: i32, reason: &str) -> ! {
        self.lua.fail(format_args!("Cannot serialise {}: {reason}", self.lua.type_name(index)))
    }

    fn value(&mut self, index: i32, depth: i32) {
        let lua = self.lua;
        lua.spend(1);
        match lua.type_of(index) {
            Type::Nil | Type::Null => self.json.extend(b"null"),
            Type::Boolean => self.json.extend(if lua.is_true(index) { b"true" } else { b"false" }),
            Type::Number => self.number(index),
            Type::String => self.string(lua.check_bytes(index)),
            Type::Table => self.table(index, depth + 1),
            _ => self.refuse(index, "type not supported"),
        }
    }

    fn number(&mut self, index: i32) {
        let (number, precision) = (self.lua.number(index), self.options.precision);
        let integer = number as i64;
        match self.options.encode_invalid_numbers {
            Switch::Off if !number.is_finite() => self.refuse(index, "must not be NaN or Inf"),
            Switch::Null if !number.is_finite() => self.json.extend(b"null"),
            _ if number.is_nan() => self.json.extend(b"nan"),
            // The same text as below, several times sooner.
            _ if (integer as f64).to_bits() == number.to_bits()
                && integer.unsigned_abs() < 10_u64.pow(precision as u32) =>
            {
                self.json.extend(itoa::Buffer::new().format(integer).as_bytes());
            }
            _ => self.json.extend(numbers::format_general(number, precision, &mut [0; 32])),
        }
    }

    fn string(&mut self, mut rest: &[u8]) {
        let needs_escape = |byte: &u8| matches!(byte, ..0x20 | b'"' | b'/' | b'\\' | 0x7f);
        self.json.reserve(rest.len() + 2);
        self.json.push(b'"');
        while let Some(len) = rest.iter().position(needs_escape) {
            self.json.extend(&rest[..len]);
            let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
            match rest[len] {
                0x08 => self.json.extend(b"\\b"),
                0x0c => self.json.extend(b"\\f"),
                b'\t' => self.json.extend(b"\\t"),
                b'\n' => self.json.extend(b"\\n"),
                b'\r' => self.json.extend(b"\\r"),
                byte @ (b'"' | b'/' | b'\\') => self.json.extend(&[b'\\', byte]),
                byte => {
                    self.json.extend(&[b'\\', b'u', b'0', b'0', hex(byte >> 4), hex(byte & 15)])
                }
            }
            rest = &rest[len + 1..];
        }
        self.json.extend(rest);
        self.json.push(b'"');
    }

    fn table(&mut self, table: i32, depth: i32) {
        if depth > self.options.encode_depth_max.min(NESTING_MAX) || !self.lua.reserve(5) {
            self.lua.fail(format_args!("Cannot serialise, excessive nesting ({depth})"));
        }
        match self.array_length(table) {
            Some(len) => self.array(table, len, depth),
            None => self.object(table, depth),
        }
    }

    /// The greatest key, if all are positive integers and they are dense enough.
    fn array_length(&self, table: i32) -> Option<i32> {
        let (lua, mut greatest, mut count) = (self.lua, 0, 0_i64);
        lua.push_nil();
        while lua.next(table) {
            let key = if lua.type_of(-2) == Type::Number { lua.number(-2) } else { 0.0 };
            if key < 1.0 || key.fract() != 0.0 || key > f64::from(i32::MAX) {
                lua.pop(2);
                return None;
            }
            (greatest, count) = (greatest.max(key as i32), count + 1);
            lua.pop(1);
        }
        let Options { sparse_ratio: ratio, sparse_safe: safe, .. } = self.options;
        let is_sparse =
            ratio > 0 && i64::from(greatest) > count * i64::from(ratio) && greatest > safe;
        if is_sparse && self.options.sparse_convert == Switch::Off {
            self.refuse(table, "excessively sparse array");
        }
        (greatest > 0 && !is_sparse).then_some(greatest)
    }

    fn array(&mut self, table: i32, len: i32, depth: i32) {
        for position in 1..=len {
            self.json.push(if position == 1 { b'[' } else { b',' });
            self.lua.get_element(table, position);
            self.value(self.lua.top(), depth);
            self.lua.pop(1);
        }
        self.json.push(b']');
    }

    fn object(&mut self, table: i32, depth: i32) {
        let (lua, mut separator): (_, &[u8]) = (self.lua, b"");
        self.json.push(b'{');
        lua.push_nil();
        while lua.next(table) {
            self.json.extend(std::mem::replace(&mut separator, b","));
            match lua.type_of(-2) {
                Type::String => self.string(lua.check_bytes(-2)),
                Type::Number => {
                    self.json.push(b'"');
                    self.number(-2);
                    self.json.push(b'"');
                }
                _ => self.refuse(-2, "table key must be a number or string"),
            }
            self.json.push(b':');
            self.value(lua.top(), depth);
            lua.pop(1);
        }
        self.json.push(b'}');
    }
}
