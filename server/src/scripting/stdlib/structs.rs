//! `struct`: values packed as C would lay them out on a 64-bit, little-endian machine.

use super::set_natives;
use crate::scripting::lua::{Budget, Buffer, Error, Lua, Result, numbers};

const INTEGER_SIZE_MAX: usize = 32;
const NATIVE_ALIGNMENT: usize = 8;

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    set_natives(lua, &[("pack", pack), ("unpack", unpack), ("size", size)])
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Item {
    Signed,
    Unsigned,
    Float,
    Double,
    Padding,
    /// A string of a fixed size. A size of 0 means the whole string when packing. When unpacking,
    /// it means that the previous value gives the size.
    Bytes,
    ZeroTerminated,
    /// A letter that stands for nothing.
    Unknown(u8),
}

/// A reader of the format string in the first argument.
struct Format<'l> {
    budget: Budget<'l>,
    rest: &'l [u8],
    is_big_endian: bool,
    alignment: usize,
}

impl<'l> Format<'l> {
    fn new(lua: &Lua<'l>) -> Result<Self> {
        let rest = lua.check_text(1)?.to_bytes();
        Ok(Self { budget: lua.budget(), rest, is_big_endian: false, alignment: 1 })
    }

    /// The next item, its size, and the padding that it needs at `offset`.
    fn next(&mut self, offset: usize) -> Result<Option<(Item, usize, usize)>> {
        let (item, size) = loop {
            self.budget.spend(1)?;
            let Some(&letter) = self.rest.split_off_first() else { return Ok(None) };
            let integer = if letter.is_ascii_lowercase() { Item::Signed } else { Item::Unsigned };
            match letter {
                b'b' | b'B' => break (integer, 1),
                b'h' | b'H' => break (integer, 2),
                b'l' | b'L' | b'T' => break (integer, 8),
                b'i' | b'I' => break (integer, self.integer_size()?),
                b'f' => break (Item::Float, 4),
                b'd' => break (Item::Double, 8),
                b'x' => break (Item::Padding, 1),
                b'c' => break (Item::Bytes, self.number_or(1)?),
                b's' => break (Item::ZeroTerminated, 0),
                b' ' => {}
                b'<' | b'>' => self.is_big_endian = letter == b'>',
                b'!' => self.read_alignment()?,
                _ if letter.is_ascii_alphanumeric() => break (Item::Unknown(letter), 0),
                _ => return Err(invalid_option(letter)),
            }
        };
        let mask = if item == Item::Bytes { 0 } else { size.clamp(1, self.alignment) - 1 };
        Ok(Some((item, size, (mask + 1 - (offset & mask)) & mask)))
    }

    fn number_or(&mut self, default: usize) -> Result<usize> {
        let len = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let Some(digits @ [_, ..]) = self.rest.split_off(..len) else { return Ok(default) };
        let number = digits.iter().try_fold(0_i32, |number, digit| {
            number.checked_mul(10)?.checked_add(i32::from(digit - b'0'))
        });
        Ok(number.ok_or_else(|| Error::message("integral size overflow"))? as usize)
    }

    fn integer_size(&mut self) -> Result<usize> {
        let size = self.number_or(4)?;
        if size > INTEGER_SIZE_MAX {
            return Err(Error::message(format!("integral size {size} is larger than limit of 32")));
        }
        Ok(size)
    }

    fn read_alignment(&mut self) -> Result<()> {
        self.alignment = self.number_or(NATIVE_ALIGNMENT)?;
        if !self.alignment.is_power_of_two() {
            return Err(Error::message(format!(
                "alignment {} is not a power of 2",
                self.alignment
            )));
        }
        Ok(())
    }

    /// Writes the low `size` bytes of `bits`. Those beyond the eighth are zero.
    fn write(&self, bits: u64, size: usize, packed: &mut Buffer<'_>) -> Result<()> {
        let mut bytes = [0; INTEGER_SIZE_MAX];
        bytes[..8].copy_from_slice(&bits.to_le_bytes());
        if self.is_big_endian {
            bytes[..size].reverse();
        }
        packed.extend(&bytes[..size])
    }

    fn read(&self, bytes: &[u8]) -> u64 {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.is_big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rfold(0, append)
        }
    }
}

fn invalid_option(letter: u8) -> Error {
    Error::argument(1, format_args!("invalid format option '{}'", char::from(letter)))
}

fn pack(lua: &mut Lua<'_>) -> Result<i32> {
    let mut format = Format::new(lua)?;
    let mut argument = 1;
    // As in Redis, the error for a missing argument calls it nil.
    lua.push_nil();
    let mut packed = Buffer::new(lua);
    while let Some((item, size, padding)) = format.next(packed.bytes().len())? {
        packed.extend(&[0; INTEGER_SIZE_MAX][..padding])?;
        if item != Item::Padding {
            argument += 1;
        }
        let number = || lua.check_number(argument);
        match item {
            Item::Signed | Item::Unsigned => {
                format.write(integer_bits(number()?), size, &mut packed)?;
            }
            Item::Float => format.write((number()? as f32).to_bits().into(), size, &mut packed)?,
            Item::Double => format.write(number()?.to_bits(), size, &mut packed)?,
            Item::Padding => packed.push(0)?,
            Item::Bytes | Item::ZeroTerminated => {
                let bytes = lua.check_bytes(argument)?;
                let bytes = if size == 0 { Some(bytes) } else { bytes.get(..size) };
                let too_short = || Error::argument(argument + 1, "string too short");
                packed.extend(bytes.ok_or_else(too_short)?)?;
                if item == Item::ZeroTerminated {
                    packed.push(0)?;
                }
            }
            Item::Unknown(letter) => return Err(invalid_option(letter)),
        }
    }
    lua.push_bytes(packed.bytes())?;
    Ok(1)
}

/// C's casts on x86-64: through a signed integer, with the top bit taken off first if it is set.
fn integer_bits(number: f64) -> u64 {
    let top_bit = -(i64::MIN as f64);
    let signed = if number >= top_bit {
        numbers::truncate(number - top_bit) ^ i64::MIN
    } else {
        numbers::truncate(number)
    };
    signed as u64
}

fn unpack(lua: &mut Lua<'_>) -> Result<i32> {
    let mut format = Format::new(lua)?;
    let data = lua.check_bytes(2)?;
    let Some(mut offset) = (lua.integer_or(3, 1)? as usize).checked_sub(1) else {
        return Err(Error::argument(3, "offset must be 1 or greater"));
    };
    let take = |offset: usize, size: usize| {
        let bytes = data.get(offset..).and_then(|rest| rest.get(..size));
        bytes.ok_or_else(|| Error::argument(2, "data string too short"))
    };
    let arguments = lua.top();
    while let Some((item, mut size, padding)) = format.next(offset)? {
        offset = offset.saturating_add(padding);
        let bytes = take(offset, size)?;
        lua.check_stack(2, "too many results")?;
        match item {
            Item::Signed => {
                let unused = (64 - 8 * size as i32).rem_euclid(64);
                lua.push_number(((format.read(bytes) as i64) << unused >> unused) as f64);
            }
            Item::Unsigned => lua.push_number(format.read(bytes) as f64),
            Item::Float => lua.push_number(f32::from_bits(format.read(bytes) as u32)),
            Item::Double => lua.push_number(f64::from_bits(format.read(bytes))),
            Item::Padding => {}
            Item::Bytes if size > 0 => lua.push_bytes(bytes)?,
            Item::Bytes => {
                if lua.top() == arguments || !lua.is_numeric(-1) {
                    return Err(Error::message("format 'c0' needs a previous size"));
                }
                size = integer_bits(lua.number(-1)) as usize;
                lua.pop(1);
                lua.push_bytes(take(offset, size)?)?;
            }
            Item::ZeroTerminated => {
                let len = memchr::memchr(0, &data[offset..]);
                size = len.ok_or_else(|| Error::message("unfinished string in data"))? + 1;
                lua.push_bytes(take(offset, size - 1)?)?;
            }
            Item::Unknown(letter) => return Err(invalid_option(letter)),
        }
        offset += size;
    }
    lua.push_number(offset.wrapping_add(1) as i64 as f64);
    Ok(lua.top() - arguments)
}

fn size(lua: &mut Lua<'_>) -> Result<i32> {
    let mut format = Format::new(lua)?;
    let mut total = 0;
    while let Some((item, size, padding)) = format.next(total)? {
        match (item, size) {
            (Item::ZeroTerminated, _) => {
                return Err(Error::argument(1, "option 's' has no fixed size"));
            }
            (Item::Bytes, 0) => return Err(Error::argument(1, "option 'c0' has no fixed size")),
            _ => total += padding + size,
        }
    }
    lua.push_number(total as f64);
    Ok(1)
}
