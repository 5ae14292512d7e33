//! `math.random`, which in Redis is POSIX's `lrand48` on every platform.

use super::set_natives_sharing;
use crate::scripting::lua::Lua;

const SEED_LOW_BITS: u64 = 0x330e;

pub fn open(lua: Lua<'_>) {
    let state: u64 = 0x1234_abcd << 16 | SEED_LOW_BITS;
    set_natives_sharing(lua, state, &[("random", random), ("randomseed", randomseed)]);
}

fn random(lua: Lua<'_>) -> i32 {
    let state = lua.cell::<u64>();
    state.update(|state| state.wrapping_mul(0x5_deec_e66d).wrapping_add(11) & ((1 << 48) - 1));
    let fraction = f64::from((state.get() >> 17) as i32 % i32::MAX) / f64::from(i32::MAX);
    let bound = |argument| f64::from(lua.check_integer(argument) as i32);
    let (least, greatest) = match lua.top() {
        0 => {
            lua.push_number(fraction);
            return 1;
        }
        1 => (1.0, bound(1)),
        2 => (bound(1), bound(2)),
        _ => lua.fail("wrong number of arguments"),
    };
    if least > greatest {
        lua.fail_argument(lua.top(), "interval is empty");
    }
    lua.push_number((fraction * (greatest - least + 1.0)).floor() + least);
    1
}

fn randomseed(lua: Lua<'_>) -> i32 {
    lua.cell::<u64>().set(u64::from(lua.check_integer(1) as u32) << 16 | SEED_LOW_BITS);
    0
}
