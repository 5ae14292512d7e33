//! `bit`: operations on 32 bits, with signed results.

use super::set_natives;
use crate::scripting::lua::Lua;

pub fn open(lua: Lua<'_>) {
    set_natives(
        lua,
        &[
            ("tobit", |lua| give(lua, bits(lua, 1))),
            ("bnot", |lua| give(lua, !bits(lua, 1))),
            ("bswap", |lua| give(lua, bits(lua, 1).swap_bytes())),
            ("band", |lua| fold(lua, |left, right| left & right)),
            ("bor", |lua| fold(lua, |left, right| left | right)),
            ("bxor", |lua| fold(lua, |left, right| left ^ right)),
            ("lshift", |lua| shift(lua, u32::wrapping_shl)),
            ("rshift", |lua| shift(lua, u32::wrapping_shr)),
            ("arshift", |lua| shift(lua, |bits, by| (bits as i32).wrapping_shr(by) as u32)),
            ("rol", |lua| shift(lua, u32::rotate_left)),
            ("ror", |lua| shift(lua, u32::rotate_right)),
            ("tohex", tohex),
        ],
    );
}

/// Adding 2^52 + 2^51 rounds a number to an integer, and leaves that in the mantissa's low bits.
fn bits(lua: Lua<'_>, argument: i32) -> u32 {
    (lua.check_number(argument) + (3_u64 << 51) as f64).to_bits() as u32
}

fn give(lua: Lua<'_>, bits: u32) -> i32 {
    lua.push_number(bits as i32);
    1
}

fn fold(lua: Lua<'_>, combine: fn(u32, u32) -> u32) -> i32 {
    let first = bits(lua, 1);
    give(lua, (2..=lua.top()).rev().map(|argument| bits(lua, argument)).fold(first, combine))
}

fn shift(lua: Lua<'_>, shift: fn(u32, u32) -> u32) -> i32 {
    give(lua, shift(bits(lua, 1), bits(lua, 2)))
}

/// A negative width asks for upper case.
fn tohex(lua: Lua<'_>) -> i32 {
    let number = bits(lua, 1);
    let width = if lua.top() < 2 { 8 } else { bits(lua, 2) as i32 };
    let alphabet = if width < 0 { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    let digits: [u8; 8] = std::array::from_fn(|at| alphabet[number as usize >> (28 - 4 * at) & 15]);
    lua.push_bytes(&digits[8 - width.unsigned_abs().min(8) as usize..]);
    1
}
