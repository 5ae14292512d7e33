//! The `redis` table.

use thermocline_proto::number::format_f64;
use thermocline_proto::reply::Protocol;
use thermocline_proto::request::OwnedRequest;

use super::{set_natives, set_strings};
use crate::REDIS_VERSION;
use crate::scripting::calls::Calls;
use crate::scripting::lua::{Buffer, Error, Lua, Result, Type};
use crate::scripting::replies::error_table;
use crate::scripting::sandbox::Sandbox;
use crate::scripting::{Digest, Host, replies};

/// A command counts as this many instructions.
const STEPS_PER_COMMAND: usize = 100;

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    open_common(lua)?;
    set_natives(
        lua,
        &[
            ("call", |lua| if call(lua)? { Ok(1) } else { Err(Error::top_value()) }),
            ("pcall", |lua| call(lua).map(|_| 1)),
            ("setresp", setresp),
            ("sha1hex", sha1hex),
            ("error_reply", error_reply),
            ("status_reply", status_reply),
            ("acl_check_cmd", acl_check_cmd),
            ("set_repl", set_repl),
            ("replicate_commands", |lua| return_boolean(lua, true)),
            // These debugger functions do nothing, as in Redis outside a debugging session.
            ("breakpoint", |lua| return_boolean(lua, false)),
            ("debug", |_| Ok(0)),
        ],
    )?;
    set_numbers(
        lua,
        &[
            ("REPL_NONE", 0),
            ("REPL_AOF", 1),
            ("REPL_SLAVE", 2),
            ("REPL_REPLICA", 2),
            ("REPL_ALL", 3),
        ],
    )
}

/// Adds the fields that a library can also use while it loads.
pub(super) fn open_common(lua: &mut Lua<'_>) -> Result<()> {
    set_natives(lua, &[("log", log)])?;
    set_numbers(
        lua,
        &[("LOG_DEBUG", 0), ("LOG_VERBOSE", 1), ("LOG_NOTICE", 2), ("LOG_WARNING", 3)],
    )?;
    set_strings(lua, &[("REDIS_VERSION", REDIS_VERSION)])?;
    let version =
        REDIS_VERSION.split('.').fold(0, |high, part| high << 8 | part.parse().unwrap_or(0));
    set_numbers(lua, &[("REDIS_VERSION_NUM", version)])
}

fn set_numbers(lua: &mut Lua<'_>, numbers: &[(&'static str, i32)]) -> Result<()> {
    for &(name, number) in numbers {
        lua.push_number(number);
        lua.set_field(-2, name)?;
    }
    Ok(())
}

fn return_boolean(lua: &Lua<'_>, value: bool) -> Result<i32> {
    lua.push_boolean(value);
    Ok(1)
}

/// Lends `work` the [`Calls`] through which the running script runs commands.
fn with_calls<'l, T>(
    lua: &mut Lua<'l>,
    work: impl FnOnce(&mut Lua<'l>, &mut Calls<'_, '_>) -> Result<T>,
) -> Result<T> {
    lua.with_host(|lua, host| match host {
        Host::Script(calls) => work(lua, calls),
        Host::Library(_) => Err(error_table(lua, "ERR a library cannot do this while it loads")),
    })
}

/// Runs a command and pushes its reply. Returns false if that is an error.
fn call(lua: &mut Lua<'_>) -> Result<bool> {
    lua.spend(STEPS_PER_COMMAND)?;
    with_calls(lua, |lua, calls| {
        if let Err(text) = read_request(lua, &mut calls.request) {
            replies::push_error(lua, text.as_bytes())?;
            return Ok(false);
        }
        let Some(mut reply) = calls.execute(lua.memory_left()) else { return Err(lua.abort()) };
        let is_error = reply.starts_with(b"-");
        replies::push(lua, &mut reply)?;
        Ok(!is_error)
    })
}

fn read_request(lua: &Lua<'_>, request: &mut OwnedRequest) -> Result<(), &'static str> {
    let mut room = lua.memory_left();
    request.clear();
    if lua.top() == 0 {
        return Err("ERR Please specify at least one argument for this redis lib call");
    }
    for argument in 1..=lua.top() {
        match lua.type_of(argument) {
            Type::String => {
                let bytes = lua.bytes(argument).unwrap_or_default();
                room = room.checked_sub(bytes.len()).ok_or(Sandbox::OUT_OF_MEMORY)?;
                request.push(bytes);
            }
            // A number keeps every digit, whereas Lua's own conversion keeps 14.
            Type::Number => match lua.number(argument) {
                0.0 => request.push(b"0"),
                nan if nan.is_nan() && nan.is_sign_negative() => request.push(b"-nan"),
                number => request.push(&format_f64(number)),
            },
            _ => return Err("ERR Lua redis lib command arguments must be strings or integers"),
        }
    }
    Ok(())
}

fn acl_check_cmd(lua: &mut Lua<'_>) -> Result<i32> {
    with_calls(lua, |lua, calls| {
        match read_request(lua, &mut calls.request).and_then(|()| calls.is_permitted()) {
            Ok(is_permitted) => return_boolean(lua, is_permitted),
            Err(text) => Err(error_table(lua, text)),
        }
    })
}

fn setresp(lua: &mut Lua<'_>) -> Result<i32> {
    if lua.top() != 1 {
        return Err(error_table(lua, "ERR redis.setresp() requires one argument."));
    }
    let protocol = match lua.number(1) as i32 {
        2 => Protocol::Resp2,
        3 => Protocol::Resp3,
        _ => return Err(error_table(lua, "ERR RESP version must be 2 or 3.")),
    };
    with_calls(lua, |_, calls| {
        *calls.protocol() = protocol;
        Ok(0)
    })
}

/// Only checks its argument, since every write is saved and replicated.
fn set_repl(lua: &mut Lua<'_>) -> Result<i32> {
    if lua.top() != 1 {
        return Err(error_table(lua, "ERR redis.set_repl() requires one argument."));
    }
    if !(0..=3).contains(&(lua.number(1) as i32)) {
        return Err(error_table(
            lua,
            "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        ));
    }
    Ok(0)
}

fn sha1hex(lua: &mut Lua<'_>) -> Result<i32> {
    if lua.top() != 1 {
        return Err(error_table(lua, "ERR wrong number of arguments"));
    }
    lua.push_bytes(&Digest::of(lua.bytes(1).unwrap_or_default()).0)?;
    Ok(1)
}

/// What `error_reply` and `status_reply` return unless they are given exactly one string.
const NOT_ONE_STRING: &[u8] = b"ERR wrong number or type of arguments";

fn has_one_string(lua: &Lua<'_>) -> bool {
    lua.top() == 1 && lua.type_of(1) == Type::String
}

fn error_reply(lua: &mut Lua<'_>) -> Result<i32> {
    let text = if has_one_string(lua) { lua.check_text(1)?.to_bytes() } else { NOT_ONE_STRING };
    replies::push_error(lua, text.strip_prefix(b"-").unwrap_or(text))?;
    Ok(1)
}

fn status_reply(lua: &mut Lua<'_>) -> Result<i32> {
    if has_one_string(lua) {
        replies::wrap(lua, "ok")?;
    } else {
        replies::push_error(lua, NOT_ONE_STRING)?;
    }
    Ok(1)
}

fn log(lua: &mut Lua<'_>) -> Result<i32> {
    let level = lua.number(1) as i32;
    if lua.top() < 2 {
        return Err(error_table(lua, "ERR redis.log() requires two arguments or more."));
    } else if !lua.is_numeric(1) {
        return Err(error_table(lua, "ERR First argument must be a number (log level)."));
    } else if !(0..=3).contains(&level) {
        return Err(error_table(lua, "ERR Invalid log level."));
    }
    let mut line = Buffer::new(lua);
    for word in (2..=lua.top()).filter_map(|argument| lua.bytes(argument)) {
        line.push(b' ')?;
        line.extend(word)?;
    }
    write_log(level, line.bytes());
    Ok(0)
}

/// Escapes and shortens a script's text, so that it stays on one line of modest length.
fn write_log(level: i32, line: &[u8]) {
    let text = String::from_utf8_lossy(&line[..line.len().min(4096)]);
    let text = text.escape_debug();
    match level {
        0 => tracing::trace!("script:{text}"),
        1 => tracing::debug!("script:{text}"),
        2 => tracing::info!("script:{text}"),
        _ => tracing::warn!("script:{text}"),
    }
}
