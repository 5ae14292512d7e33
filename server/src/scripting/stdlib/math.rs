//! `math.random`, which in Redis is POSIX's `lrand48` on every platform.

use super::set_natives_sharing;
use crate::scripting::lua::{Error, Lua, Result};

const SEED_LOW_BITS: u64 = 0x330e;

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    let state: u64 = 0x1234_abcd << 16 | SEED_LOW_BITS;
    set_natives_sharing(lua, state, &[("random", random), ("randomseed", randomseed)])
}

fn random(lua: &mut Lua<'_>) -> Result<i32> {
    let state = lua.native_state::<u64>();
    state.update(|state| state.wrapping_mul(0x5_deec_e66d).wrapping_add(11) & ((1 << 48) - 1));
    let fraction = f64::from((state.get() >> 17) as i32 % i32::MAX) / f64::from(i32::MAX);
    let bound = |argument| lua.check_integer(argument).map(|bound| f64::from(bound as i32));
    let (least, greatest) = match lua.top() {
        0 => {
            lua.push_number(fraction);
            return Ok(1);
        }
        1 => (1.0, bound(1)?),
        2 => (bound(1)?, bound(2)?),
        _ => return Err(Error::message("wrong number of arguments")),
    };
    if least > greatest {
        return Err(Error::argument(lua.top(), "interval is empty"));
    }
    lua.push_number((fraction * (greatest - least + 1.0)).floor() + least);
    Ok(1)
}

fn randomseed(lua: &mut Lua<'_>) -> Result<i32> {
    let seed = lua.check_integer(1)? as u32;
    lua.native_state::<u64>().set(u64::from(seed) << 16 | SEED_LOW_BITS);
    Ok(0)
}
