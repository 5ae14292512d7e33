//! `bit`: operations on 32 bits, with signed results.

use super::set_natives;
use crate::scripting::lua::{Lua, Result};

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    set_natives(
        lua,
        &[
            ("tobit", |lua| return_bits(lua, bits(lua, 1)?)),
            ("bnot", |lua| return_bits(lua, !bits(lua, 1)?)),
            ("bswap", |lua| return_bits(lua, bits(lua, 1)?.swap_bytes())),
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
    )
}

/// The low 32 bits of an argument. Adding 2^52 + 2^51 rounds a number to an integer, and leaves
/// that integer in the mantissa's low bits.
fn bits(lua: &Lua<'_>, argument: i32) -> Result<u32> {
    Ok((lua.check_number(argument)? + (3_u64 << 51) as f64).to_bits() as u32)
}

fn return_bits(lua: &Lua<'_>, bits: u32) -> Result<i32> {
    lua.push_number(bits as i32);
    Ok(1)
}

/// Checks the arguments in Redis's order: the first, and then from the last down.
fn fold(lua: &Lua<'_>, combine: fn(u32, u32) -> u32) -> Result<i32> {
    let mut result = bits(lua, 1)?;
    for argument in (2..=lua.top()).rev() {
        result = combine(result, bits(lua, argument)?);
    }
    return_bits(lua, result)
}

fn shift(lua: &Lua<'_>, shift: fn(u32, u32) -> u32) -> Result<i32> {
    return_bits(lua, shift(bits(lua, 1)?, bits(lua, 2)?))
}

/// A negative width asks for upper case.
fn tohex(lua: &mut Lua<'_>) -> Result<i32> {
    let number = bits(lua, 1)?;
    let width = if lua.top() < 2 { 8 } else { bits(lua, 2)? as i32 };
    let alphabet = if width < 0 { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    let digits: [u8; 8] = std::array::from_fn(|at| alphabet[number as usize >> (28 - 4 * at) & 15]);
    lua.push_bytes(&digits[8 - width.unsigned_abs().min(8) as usize..])?;
    Ok(1)
}
