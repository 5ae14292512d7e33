//! `cmsgpack`: MessagePack without its binary and extension types.

use super::{NESTING_MAX, set_natives, set_strings};
use crate::scripting::lua::{Buffer, Error, Lua, Result, Type, numbers};

/// A table nested this deep is packed as nil, so that packing a cyclic table terminates.
const PACKED_NESTING_MAX: i32 = 16;

const NIL: u8 = 0xc0;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const FLOAT: u8 = 0xca;
const DOUBLE: u8 = 0xcb;

// Each of these is the first of consecutive markers, which are followed by a number of 1, 2, 4 or 8
// bytes. A string's length has only 1, 2 or 4 bytes, and an array's or map's only 2 or 4.
const UNSIGNED: u8 = 0xcc;
const SIGNED: u8 = 0xd0;
const STRING: u8 = 0xd9;
const ARRAY: u8 = 0xdc;
const MAP: u8 = 0xde;

// Markers that hold a small length in their low bits.
const SHORT_MAP: u8 = 0x80;
const SHORT_ARRAY: u8 = 0x90;
const SHORT_STRING: u8 = 0xa0;

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    set_natives(
        lua,
        &[
            ("pack", pack),
            ("unpack", |lua| unpack(lua, 0, 0)),
            ("unpack_one", |lua| unpack(lua, 1, lua.integer_or(2, 0)?)),
            ("unpack_limit", |lua| unpack(lua, lua.check_integer(2)?, lua.integer_or(3, 0)?)),
        ],
    )?;
    set_strings(lua, &[("_NAME", "cmsgpack"), ("_VERSION", "lua-cmsgpack 0.4.0")])
}

fn pack(lua: &mut Lua<'_>) -> Result<i32> {
    let arguments = lua.top();
    if arguments == 0 {
        return Err(Error::argument(0, "MessagePack pack needs input."));
    }
    if !lua.reserve(arguments) {
        return Err(Error::argument(0, "Too many arguments for MessagePack pack."));
    }
    let mut packer = Packer { packed: Buffer::new(lua) };
    for argument in 1..=arguments {
        packer.value(lua, argument, 0)?;
    }
    lua.push_bytes(packer.packed.bytes())?;
    Ok(1)
}

struct Packer<'l> {
    packed: Buffer<'l>,
}

impl Packer<'_> {
    fn value(&mut self, lua: &mut Lua<'_>, index: i32, depth: i32) -> Result<()> {
        lua.spend(1)?;
        match lua.type_of(index) {
            Type::Boolean => self.packed.push(if lua.is_true(index) { TRUE } else { FALSE }),
            Type::Number => self.number(lua.number(index)),
            Type::String => {
                let bytes = lua.bytes(index).unwrap_or_default();
                match bytes.len() as u64 {
                    len @ ..32 => self.packed.push(SHORT_STRING | len as u8)?,
                    len => self.unsigned(STRING, 1, len)?,
                }
                self.packed.extend(bytes)
            }
            Type::Table if depth < PACKED_NESTING_MAX => self.table(lua, index, depth + 1),
            _ => self.packed.push(NIL),
        }
    }

    fn number(&mut self, number: f64) -> Result<()> {
        match numbers::truncate(number) {
            integer if integer as f64 != number => {
                if f64::from(number as f32) == number {
                    self.marked(FLOAT, 4, (number as f32).to_bits().into())
                } else {
                    self.marked(DOUBLE, 8, number.to_bits())
                }
            }
            integer @ -32..=127 => self.packed.push(integer as u8),
            integer @ 0.. => self.unsigned(UNSIGNED, 1, integer as u64),
            integer => {
                let width = (65 - integer.leading_ones()).div_ceil(8).next_power_of_two();
                self.marked(SIGNED + width.ilog2() as u8, width, integer as u64)
            }
        }
    }

    /// Writes the narrowest marker that fits `number`, and then `number`. `first` is the marker for
    /// a width of `width_min` bytes.
    fn unsigned(&mut self, first: u8, width_min: u32, number: u64) -> Result<()> {
        let width = (64 - number.leading_zeros()).div_ceil(8).next_power_of_two().max(width_min);
        self.marked(first + (width / width_min).ilog2() as u8, width, number)
    }

    fn marked(&mut self, marker: u8, width: u32, bits: u64) -> Result<()> {
        self.packed.push(marker)?;
        self.packed.extend(&bits.to_be_bytes()[8 - width as usize..])
    }

    /// A table is an array if its keys are exactly 1 to n.
    fn table(&mut self, lua: &mut Lua<'_>, table: i32, depth: i32) -> Result<()> {
        lua.check_stack(3, "in function mp_encode_lua_table_as_map")?;
        let mut len = 0;
        let mut greatest_key = 0.0_f64;
        lua.push_nil();
        while lua.next(table)? {
            let key = if lua.type_of(-2) == Type::Number { lua.number(-2) } else { 0.0 };
            let is_position = key >= 1.0 && key.fract() == 0.0;
            greatest_key = if is_position { greatest_key.max(key) } else { f64::INFINITY };
            len += 1;
            lua.pop(1);
        }
        let is_array = greatest_key == f64::from(len);
        let (short, long) = if is_array { (SHORT_ARRAY, ARRAY) } else { (SHORT_MAP, MAP) };
        if len < 16 {
            self.packed.push(short | len as u8)?;
        } else {
            self.unsigned(long, 2, len as u64)?;
        }
        if is_array {
            for position in 1..=len {
                lua.get_element(table, position);
                self.value(lua, lua.top(), depth)?;
                lua.pop(1);
            }
            return Ok(());
        }
        lua.push_nil();
        while lua.next(table)? {
            self.value(lua, lua.top() - 1, depth)?;
            self.value(lua, lua.top(), depth)?;
            lua.pop(1);
        }
        Ok(())
    }
}

/// Unpacks the values of a string. Given a limit or an offset, its first result is the offset of
/// the next value, or -1 at the end.
fn unpack(lua: &mut Lua<'_>, limit: i64, offset: i64) -> Result<i32> {
    let input = lua.check_bytes(1)?;
    let start = offset as i32;
    let len = input.len();
    if offset < 0 || limit < 0 {
        // The message says "limit" but shows the input's length, as Redis's does.
        return Err(Error::message(format!(
            "Invalid request to unpack with offset of {start} and limit of {len}."
        )));
    }
    let Some(rest) = input.get(offset as usize..) else {
        let text = format!("Start offset {start} greater than input length {len}.");
        return Err(Error::message(text));
    };
    lua.set_top(1);
    let mut unpacker = Unpacker { rest };
    let wants_all = limit == 0 && offset == 0;
    while !unpacker.rest.is_empty() && (wants_all || i64::from(lua.top()) <= limit) {
        lua.check_stack(
            1,
            "too many return values at once; use unpack_one or unpack_limit instead.",
        )?;
        unpacker.value(lua, 0)?;
    }
    if !wants_all {
        let left = unpacker.rest.len();
        lua.push_number(if left == 0 { -1.0 } else { (len - left) as f64 });
        lua.insert(2);
    }
    Ok(lua.top() - 1)
}

struct Unpacker<'l> {
    rest: &'l [u8],
}

impl<'l> Unpacker<'l> {
    fn take(&mut self, len: u64) -> Result<&'l [u8]> {
        self.rest.split_off(..len as usize).ok_or_else(|| Error::message("Missing bytes in input."))
    }

    fn bits(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte)))
    }

    fn value(&mut self, lua: &mut Lua<'_>, depth: i32) -> Result<()> {
        let marker = self.bits(1)? as u8;
        lua.spend(1)?;
        match marker {
            SHORT_MAP..SHORT_ARRAY => self.map(lua, u64::from(marker & 15), depth),
            SHORT_ARRAY..SHORT_STRING => self.array(lua, u64::from(marker & 15), depth),
            ARRAY..MAP => {
                let len = self.bits(2 << (marker - ARRAY))?;
                self.array(lua, len, depth)
            }
            MAP..=0xdf => {
                let len = self.bits(2 << (marker - MAP))?;
                self.map(lua, len, depth)
            }
            _ => self.scalar(lua, marker),
        }
    }

    fn scalar(&mut self, lua: &Lua<'_>, marker: u8) -> Result<()> {
        match marker {
            ..SHORT_MAP | 0xe0.. => lua.push_number(marker as i8),
            SHORT_STRING..NIL => lua.push_bytes(self.take(u64::from(marker & 31))?)?,
            NIL => lua.push_nil(),
            FALSE | TRUE => lua.push_boolean(marker == TRUE),
            FLOAT => lua.push_number(f32::from_bits(self.bits(4)? as u32)),
            DOUBLE => lua.push_number(f64::from_bits(self.bits(8)?)),
            // As in Redis, an unsigned number from 2^63 up reads as negative.
            UNSIGNED..SIGNED => lua.push_number(self.bits(1 << (marker - UNSIGNED))? as i64 as f64),
            SIGNED..=0xd3 => {
                let width = 1 << (marker - SIGNED);
                let unused = 64 - 8 * width;
                lua.push_number(((self.bits(width)? as i64) << unused >> unused) as f64);
            }
            STRING..ARRAY => {
                let len = self.bits(1 << (marker - STRING))?;
                lua.push_bytes(self.take(len)?)?;
            }
            _ => return Err(Error::message("Bad data format in input.")),
        }
        Ok(())
    }

    fn array(&mut self, lua: &mut Lua<'_>, len: u64, depth: i32) -> Result<()> {
        push_nested_table(lua, depth)?;
        for position in 1..=len {
            self.value(lua, depth + 1)?;
            lua.set_element(-2, position as i32)?;
        }
        Ok(())
    }

    fn map(&mut self, lua: &mut Lua<'_>, len: u64, depth: i32) -> Result<()> {
        push_nested_table(lua, depth)?;
        for _ in 0..len {
            self.value(lua, depth + 1)?;
            self.value(lua, depth + 1)?;
            lua.set(-3)?;
        }
        Ok(())
    }
}

fn push_nested_table(lua: &Lua<'_>, depth: i32) -> Result<()> {
    if depth >= NESTING_MAX || !lua.reserve(5) {
        return Err(Error::message("stack overflow (in function mp_decode_to_lua_array)"));
    }
    lua.push_table(0)
}
