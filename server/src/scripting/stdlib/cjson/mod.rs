//! `cjson`, and its settings. As in Redis, a changed setting stays in force for later scripts.

mod decode;
mod encode;

use std::ops::RangeInclusive;

use super::{set_natives, set_natives_sharing, set_strings};
use crate::scripting::lua::{Error, Lua, Result, Type};

/// A setting that scripts give as a boolean or by name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Switch {
    Off,
    On,
    Null,
}

const ON_OFF: &[(&str, Switch)] = &[("off", Switch::Off), ("on", Switch::On)];
const ON_OFF_NULL: &[(&str, Switch)] = &[ON_OFF[0], ON_OFF[1], ("null", Switch::Null)];

#[derive(Clone, Copy)]
struct Options {
    /// Whether an excessively sparse array becomes an object, rather than an error.
    sparse_convert: Switch,
    sparse_ratio: i32,
    sparse_safe: i32,
    encode_depth_max: i32,
    decode_depth_max: i32,
    precision: i32,
    /// Scripts can set and read this, but it has no effect.
    keep_buffer: Switch,
    encode_invalid_numbers: Switch,
    decode_invalid_numbers: Switch,
}

const DEFAULTS: Options = Options {
    sparse_convert: Switch::Off,
    sparse_ratio: 2,
    sparse_safe: 10,
    encode_depth_max: 1000,
    decode_depth_max: 1000,
    precision: 14,
    keep_buffer: Switch::On,
    encode_invalid_numbers: Switch::Off,
    decode_invalid_numbers: Switch::On,
};

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    set_natives_sharing(
        lua,
        DEFAULTS,
        &[
            ("encode", encode::encode),
            ("decode", decode::decode),
            ("encode_sparse_array", |lua| {
                configure(lua, 3, |lua, options| {
                    switch(lua, &mut options.sparse_convert, ON_OFF)?;
                    integer(lua, 2, &mut options.sparse_ratio, 0..=i32::MAX)?;
                    integer(lua, 3, &mut options.sparse_safe, 0..=i32::MAX)
                })
            }),
            ("encode_max_depth", |lua| {
                configure(lua, 1, |lua, options| {
                    integer(lua, 1, &mut options.encode_depth_max, 1..=i32::MAX)
                })
            }),
            ("decode_max_depth", |lua| {
                configure(lua, 1, |lua, options| {
                    integer(lua, 1, &mut options.decode_depth_max, 1..=i32::MAX)
                })
            }),
            ("encode_number_precision", |lua| {
                configure(lua, 1, |lua, options| integer(lua, 1, &mut options.precision, 1..=14))
            }),
            ("encode_keep_buffer", |lua| {
                configure(lua, 1, |lua, options| switch(lua, &mut options.keep_buffer, ON_OFF))
            }),
            ("encode_invalid_numbers", |lua| {
                configure(lua, 1, |lua, options| {
                    switch(lua, &mut options.encode_invalid_numbers, ON_OFF_NULL)
                })
            }),
            ("decode_invalid_numbers", |lua| {
                configure(lua, 1, |lua, options| {
                    switch(lua, &mut options.decode_invalid_numbers, ON_OFF)
                })
            }),
        ],
    )?;
    set_natives(lua, &[("new", new)])?;
    set_strings(lua, &[("_NAME", "cjson"), ("_VERSION", "2.1.0")])?;
    lua.push_null();
    lua.set_field(-2, "null")
}

/// Returns a copy of the module with settings of its own.
fn new(lua: &mut Lua<'_>) -> Result<i32> {
    lua.push_table(0)?;
    open(lua)?;
    Ok(1)
}

/// Runs `change`, which reads `count` optional arguments and pushes as many settings.
fn configure(
    lua: &mut Lua<'_>,
    count: i32,
    change: fn(&Lua<'_>, &mut Options) -> Result<()>,
) -> Result<i32> {
    if lua.top() > count {
        return Err(Error::argument(count + 1, "found too many arguments"));
    }
    lua.set_top(count);
    let mut options = lua.native_state::<Options>().get();
    change(lua, &mut options)?;
    lua.native_state().set(options);
    Ok(count)
}

/// Reads a numeric setting from an optional argument, and pushes its value.
fn integer(
    lua: &Lua<'_>,
    argument: i32,
    setting: &mut i32,
    allowed: RangeInclusive<i32>,
) -> Result<()> {
    *setting = lua.integer_or(argument, (*setting).into())? as i32;
    if !allowed.contains(setting) {
        let (least, greatest) = allowed.into_inner();
        return Err(Error::argument(1, format!("expected integer between {least} and {greatest}")));
    }
    lua.push_number(*setting);
    Ok(())
}

/// Reads a switch from the optional first argument, and pushes its value.
fn switch(lua: &Lua<'_>, setting: &mut Switch, choices: &[(&str, Switch)]) -> Result<()> {
    match lua.type_of(1) {
        Type::Nil => {}
        Type::Boolean => *setting = if lua.is_true(1) { Switch::On } else { Switch::Off },
        _ => {
            let name = lua.check_text(1)?.to_bytes();
            let Some((_, chosen)) = choices.iter().find(|(known, _)| known.as_bytes() == name)
            else {
                let quoted = name[..name.len().min(255)].escape_ascii();
                return Err(Error::argument(1, format_args!("invalid option '{quoted}'")));
            };
            *setting = *chosen;
        }
    }
    match setting {
        Switch::Null => lua.push_literal("null"),
        _ => lua.push_boolean(*setting == Switch::On),
    }
    Ok(())
}

/// The settings for `encode` or `decode`, which take exactly one argument.
fn options_for_conversion(lua: &Lua<'_>) -> Result<Options> {
    if lua.top() != 1 {
        return Err(Error::argument(1, "expected 1 argument"));
    }
    Ok(lua.native_state().get())
}
