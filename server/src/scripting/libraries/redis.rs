//! The `redis` table.

use thermocline_proto::number::format_f64;
use thermocline_proto::reply::Protocol;

use super::{set_natives, set_strings};
use crate::REDIS_VERSION;
use crate::scripting::calls::Calls;
use crate::scripting::lua::{Buffer, Lua, Type};
use crate::scripting::sandbox::Sandbox;
use crate::scripting::{Digest, Host, replies};

/// A command counts as this many instructions.
const STEPS_PER_COMMAND: usize = 100;

pub fn open(lua: Lua<'_>) {
    open_common(lua);
    set_natives(
        lua,
        &[
            ("call", |lua| if call(lua) { 1 } else { lua.raise() }),
            ("pcall", |lua| {
                call(lua);
                1
            }),
            ("setresp", setresp),
            ("sha1hex", sha1hex),
            ("error_reply", error_reply),
            ("status_reply", status_reply),
            ("acl_check_cmd", acl_check_cmd),
            ("set_repl", set_repl),
            ("replicate_commands", |lua| give_boolean(lua, true)),
            // As in Redis outside a debugging session.
            ("breakpoint", |lua| give_boolean(lua, false)),
            ("debug", |_| 0),
        ],
    );
    set_numbers(
        lua,
        &[
            ("REPL_NONE", 0),
            ("REPL_AOF", 1),
            ("REPL_SLAVE", 2),
            ("REPL_REPLICA", 2),
            ("REPL_ALL", 3),
        ],
    );
}

/// What a library has while it loads, too.
pub(super) fn open_common(lua: Lua<'_>) {
    set_natives(lua, &[("log", log)]);
    set_numbers(
        lua,
        &[("LOG_DEBUG", 0), ("LOG_VERBOSE", 1), ("LOG_NOTICE", 2), ("LOG_WARNING", 3)],
    );
    set_strings(lua, &[("REDIS_VERSION", REDIS_VERSION)]);
    let version =
        REDIS_VERSION.split('.').fold(0, |high, part| high << 8 | part.parse().unwrap_or(0));
    set_numbers(lua, &[("REDIS_VERSION_NUM", version)]);
}

fn set_numbers(lua: Lua<'_>, numbers: &[(&str, i32)]) {
    for &(name, number) in numbers {
        lua.push_number(number);
        lua.set_field(-2, name);
    }
}

fn give_boolean(lua: Lua<'_>, value: bool) -> i32 {
    lua.push_boolean(value);
    1
}

/// Raises an error table, which unlike a message gets no line number in front.
pub(super) fn refuse(lua: Lua<'_>, text: &str) -> ! {
    replies::push_error(lua, text.as_bytes());
    lua.raise()
}

fn calls(lua: Lua<'_>) -> &mut Calls<'_, '_> {
    match lua.host() {
        Host::Script(calls) => calls,
        Host::Library(_) => refuse(lua, "ERR a library cannot do this while it loads"),
    }
}

/// Pushes the reply, and tells whether it is other than an error.
fn call(lua: Lua<'_>) -> bool {
    lua.spend(STEPS_PER_COMMAND);
    if let Err(text) = read_request(lua) {
        replies::push_error(lua, text.as_bytes());
        return false;
    }
    let Some(mut reply) = calls(lua).execute(lua.memory_left()) else { lua.abort() };
    let is_error = reply.starts_with(b"-");
    replies::push(lua, &mut reply);
    !is_error
}

fn read_request(lua: Lua<'_>) -> Result<(), &'static str> {
    let (request, mut room) = (&mut calls(lua).request, lua.memory_left());
    request.clear();
    if lua.top() == 0 {
        return Err("ERR Please specify at least one argument for this redis lib call");
    }
    for argument in 1..=lua.top() {
        match lua.type_of(argument) {
            Type::String => {
                let bytes = lua.check_bytes(argument);
                room = room.checked_sub(bytes.len()).ok_or(Sandbox::OUT_OF_MEMORY)?;
                request.push(bytes);
            }
            // With every digit, where Lua's own conversion keeps 14.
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

fn acl_check_cmd(lua: Lua<'_>) -> i32 {
    let is_permitted = read_request(lua).and_then(|()| calls(lua).is_permitted());
    give_boolean(lua, is_permitted.unwrap_or_else(|text| refuse(lua, text)))
}

fn setresp(lua: Lua<'_>) -> i32 {
    if lua.top() != 1 {
        refuse(lua, "ERR redis.setresp() requires one argument.");
    }
    *calls(lua).protocol() = match lua.number(1) as i32 {
        2 => Protocol::Resp2,
        3 => Protocol::Resp3,
        _ => refuse(lua, "ERR RESP version must be 2 or 3."),
    };
    0
}

/// Only checks its argument: every write is saved.
fn set_repl(lua: Lua<'_>) -> i32 {
    if lua.top() != 1 {
        refuse(lua, "ERR redis.set_repl() requires one argument.");
    }
    if !(0..=3).contains(&(lua.number(1) as i32)) {
        refuse(
            lua,
            "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        );
    }
    0
}

fn sha1hex(lua: Lua<'_>) -> i32 {
    if lua.top() != 1 {
        refuse(lua, "ERR wrong number of arguments");
    }
    lua.push_bytes(&Digest::of(lua.bytes(1).unwrap_or_default()).0);
    1
}

/// Pushes an error table unless there is exactly one argument, a string.
fn has_one_string(lua: Lua<'_>) -> bool {
    let has = lua.top() == 1 && lua.type_of(1) == Type::String;
    if !has {
        replies::push_error(lua, b"ERR wrong number or type of arguments");
    }
    has
}

fn error_reply(lua: Lua<'_>) -> i32 {
    if has_one_string(lua) {
        let text = lua.check_text(1).to_bytes();
        replies::push_error(lua, text.strip_prefix(b"-").unwrap_or(text));
    }
    1
}

fn status_reply(lua: Lua<'_>) -> i32 {
    if has_one_string(lua) {
        replies::wrap(lua, "ok");
    }
    1
}

fn log(lua: Lua<'_>) -> i32 {
    let (arguments, level) = (lua.top(), lua.number(1) as i32);
    if arguments < 2 {
        refuse(lua, "ERR redis.log() requires two arguments or more.");
    } else if !lua.is_numeric(1) {
        refuse(lua, "ERR First argument must be a number (log level).");
    } else if !(0..=3).contains(&level) {
        refuse(lua, "ERR Invalid log level.");
    }
    let mut line = Buffer::new(lua);
    for word in (2..=arguments).filter_map(|argument| lua.bytes(argument)) {
        line.push(b' ');
        line.extend(word);
    }
    write_log(level, line.bytes());
    0
}

/// Escaped and cut short, so that a script's text stays on one line of modest length.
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
