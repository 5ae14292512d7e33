//! `cmsgpack`: MessagePack without its binary and extension types.

use super::{NESTING_MAX, set_natives, set_strings};
use crate::scripting::lua::{Buffer, Lua, Type, numbers};

/// A table this deep is packed as nil, which is what ends a cycle.
const PACKED_NESTING_MAX: i32 = 16;

const NIL: u8 = 0xc0;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const FLOAT: u8 = 0xca;
const DOUBLE: u8 = 0xcb;

// The first of each run of markers, whose numbers take 1, 2, 4 and 8 bytes. Strings lack the last
// width, and arrays and maps the first as well.
const UNSIGNED: u8 = 0xcc;
const SIGNED: u8 = 0xd0;
const STRING: u8 = 0xd9;
const ARRAY: u8 = 0xdc;
const MAP: u8 = 0xde;

// Markers that hold a small length in their low bits.
const SHORT_MAP: u8 = 0x80;
const SHORT_ARRAY: u8 = 0x90;
const SHORT_STRING: u8 = 0xa0;

pub fn open(lua: Lua<'_>) {
    set_natives(
        lua,
        &[
            ("pack", pack),
            ("unpack", |lua| unpack(lua, 0, 0)),
            ("unpack_one", |lua| unpack(lua, 1, lua.integer_or(2, 0))),
            ("unpack_limit", |lua| unpack(lua, lua.check_integer(2), lua.integer_or(3, 0))),
        ],
    );
    set_strings(lua, &[("_NAME", "cmsgpack"), ("_VERSION", "lua-cmsgpack 0.4.0")]);
}

fn pack(lua: Lua<'_>) -> i32 {
    let arguments = lua.top();
    if arguments == 0 {
        lua.fail_argument(0, "MessagePack pack needs input.");
    }
    if !lua.reserve(arguments) {
        lua.fail_argument(0, "Too many arguments for MessagePack pack.");
    }
    let mut packer = Packer { lua, packed: Buffer::new(lua) };
    (1..=arguments).for_each(|argument| packer.value(argument, 0));
    packer.packed.finish();
    1
}

struct Packer<'l> {
    lua: Lua<'l>,
    packed: Buffer<'l>,
}

impl Packer<'_> {
    fn value(&mut self, index: i32, depth: i32) {
        let lua = self.lua;
        lua.spend(1);
        match lua.type_of(index) {
            Type::Boolean => self.packed.push(if lua.is_true(index) { TRUE } else { FALSE }),
            Type::Number => self.number(lua.number(index)),
            Type::String => {
                let bytes = lua.check_bytes(index);
                match bytes.len() as u64 {
                    len @ ..32 => self.packed.push(SHORT_STRING | len as u8),
                    len => self.unsigned(STRING, 1, len),
                }
                self.packed.extend(bytes);
            }
            Type::Table if depth < PACKED_NESTING_MAX => self.table(index, depth + 1),
            _ => self.packed.push(NIL),
        }
    }

    fn number(&mut self, number: f64) {
        match numbers::truncate(number) {
            integer if integer as f64 != number => {
                if f64::from(number as f32) == number {
                    self.marked(FLOAT, 4, (number as f32).to_bits().into());
                } else {
                    self.marked(DOUBLE, 8, number.to_bits());
                }
            }
            integer @ -32..=127 => self.packed.push(integer as u8),
            integer @ 0.. => self.unsigned(UNSIGNED, 1, integer as u64),
            integer => {
                let width = (65 - integer.leading_ones()).div_ceil(8).next_power_of_two();
                self.marked(SIGNED + width.ilog2() as u8, width, integer as u64);
            }
        }
    }

    /// Uses the narrowest of the markers from `first` on, which takes `width_min` bytes.
    fn unsigned(&mut self, first: u8, width_min: u32, number: u64) {
        let width = (64 - number.leading_zeros()).div_ceil(8).next_power_of_two().max(width_min);
        self.marked(first + (width / width_min).ilog2() as u8, width, number);
    }

    fn marked(&mut self, marker: u8, width: u32, bits: u64) {
        self.packed.push(marker);
        self.packed.extend(&bits.to_be_bytes()[8 - width as usize..]);
    }

    /// A table is an array if its keys are exactly 1 to n.
    fn table(&mut self, table: i32, depth: i32) {
        let lua = self.lua;
        lua.check_stack(3, "in function mp_encode_lua_table_as_map");
        let (mut len, mut greatest_key) = (0, 0.0_f64);
        lua.push_nil();
        while lua.next(table) {
            let key = if lua.type_of(-2) == Type::Number { lua.number(-2) } else { 0.0 };
            let is_position = key >= 1.0 && key.fract() == 0.0;
            greatest_key = if is_position { greatest_key.max(key) } else { f64::INFINITY };
            len += 1;
            lua.pop(1);
        }
        let is_array = greatest_key == f64::from(len);
        let (short, long) = if is_array { (SHORT_ARRAY, ARRAY) } else { (SHORT_MAP, MAP) };
        if len < 16 {
            self.packed.push(short | len as u8)
        } else {
            self.unsigned(long, 2, len as u64)
        }
        if is_array {
            for position in 1..=len {
                lua.get_element(table, position);
                self.value(lua.top(), depth);
                lua.pop(1);
            }
            return;
        }
        lua.push_nil();
        while lua.next(table) {
            self.value(lua.top() - 1, depth);
            self.value(lua.top(), depth);
            lua.pop(1);
        }
    }
}

/// With a limit or an offset, the values follow the offset of the next one, or -1 at the end.
fn unpack(lua: Lua<'_>, limit: i64, offset: i64) -> i32 {
    let input = lua.check_bytes(1);
    let (start, len) = (offset as i32, input.len());
    if offset < 0 || limit < 0 {
        // Redis too gives the length where it says limit.
        lua.fail(format_args!(
            "Invalid request to unpack with offset of {start} and limit of {len}."
        ));
    }
    let Some(rest) = input.get(offset as usize..) else {
        lua.fail(format_args!("Start offset {start} greater than input length {len}."))
    };
    lua.set_top(1);
    let (mut unpacker, wants_all) = (Unpacker { lua, rest }, limit == 0 && offset == 0);
    while !unpacker.rest.is_empty() && (wants_all || i64::from(lua.top()) <= limit) {
        lua.check_stack(
            1,
            "too many return values at once; use unpack_one or unpack_limit instead.",
        );
        unpacker.value(0);
    }
    if !wants_all {
        let left = unpacker.rest.len();
        lua.push_number(if left == 0 { -1.0 } else { (len - left) as f64 });
        lua.insert(2);
    }
    lua.top() - 1
}

struct Unpacker<'l> {
    lua: Lua<'l>,
    rest: &'l [u8],
}

impl<'l> Unpacker<'l> {
    fn take(&mut self, len: u64) -> &'l [u8] {
        self.rest
            .split_off(..len as usize)
            .unwrap_or_else(|| self.lua.fail("Missing bytes in input."))
    }

    fn bits(&mut self, width: u64) -> u64 {
        self.take(width).iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte))
    }

    fn value(&mut self, depth: i32) {
        let (lua, marker) = (self.lua, self.bits(1) as u8);
        lua.spend(1);
        match marker {
            ..SHORT_MAP | 0xe0.. => lua.push_number(marker as i8),
            SHORT_MAP..SHORT_ARRAY => self.map(u64::from(marker & 15), depth),
            SHORT_ARRAY..SHORT_STRING => self.array(u64::from(marker & 15), depth),
            SHORT_STRING..NIL => lua.push_bytes(self.take(u64::from(marker & 31))),
            NIL => lua.push_nil(),
            FALSE | TRUE => lua.push_boolean(marker == TRUE),
            FLOAT => lua.push_number(f32::from_bits(self.bits(4) as u32)),
            DOUBLE => lua.push_number(f64::from_bits(self.bits(8))),
            // As in Redis, an unsigned number from 2^63 up reads as negative.
            UNSIGNED..SIGNED => lua.push_number(self.bits(1 << (marker - UNSIGNED)) as i64 as f64),
            SIGNED..=0xd3 => {
                let width = 1 << (marker - SIGNED);
                let unused = 64 - 8 * width;
                lua.push_number(((self.bits(width) as i64) << unused >> unused) as f64);
            }
            STRING..ARRAY => {
                let len = self.bits(1 << (marker - STRING));
                lua.push_bytes(self.take(len));
            }
            ARRAY..MAP => {
                let len = self.bits(2 << (marker - ARRAY));
                self.array(len, depth);
            }
            MAP..=0xdf => {
                let len = self.bits(2 << (marker - MAP));
                self.map(len, depth);
            }
            _ => lua.fail("Bad data format in input."),
        }
    }

    fn push_table(&self, depth: i32) {
        if depth >= NESTING_MAX || !self.lua.reserve(5) {
            self.lua.fail("stack overflow (in function mp_decode_to_lua_array)");
        }
        self.lua.push_table(0);
    }

    fn array(&mut self, len: u64, depth: i32) {
        self.push_table(depth);
        for position in 1..=len {
            self.value(depth + 1);
            self.lua.set_element(-2, position as i32);
        }
    }

    fn map(&mut self, len: u64, depth: i32) {
        self.push_table(depth);
        for _ in 0..len {
            self.value(depth + 1);
            self.value(depth + 1);
            self.lua.set(-3);
        }
    }
}
