//! What the commands in a primary's stream mean. `rename-command` concerns only clients.

use thermocline_proto::request::Request;

use crate::commands::relayed;
use crate::state::command::{
    Command, Error, Flags, Keyword, Outcome, {self},
};

pub enum Meaning {
    Run(&'static Command),
    AskForAck,
    Nothing,
}

pub fn meaning(request: Request<'_>) -> Outcome<Meaning> {
    let word = |index| Keyword::of(request.get(index).unwrap_or_default());
    let command = match &*word(0) {
        b"REPLCONF" if *word(1) == *b"GETACK" => return Ok(Meaning::AskForAck),
        b"PING" | b"MULTI" | b"EXEC" | b"REPLCONF" => return Ok(Meaning::Nothing),
        name => relayed::find(name).or_else(|| command::find_declared(request)),
    };
    match command.filter(|command| concerns_data(command)) {
        Some(command) if command.takes(request.len()) => Ok(Meaning::Run(command)),
        Some(_) => Err(Error::Arity),
        None => Err("ERR this server does not have that command".into()),
    }
}

/// A stream is no way to administer this server, or to make it connect to another.
fn concerns_data(command: &Command) -> bool {
    let writes = Flags::WRITE | Flags::CACHES | Flags::MAY_WRITE | Flags::PUBLISHES;
    match command.name {
        "migrate" => false,
        "select" | "script|load" | "script|flush" => true,
        _ => command.is_data() || command.flags.intersects(writes),
    }
}

/// Whether the server's totals have a line for it.
pub fn is_declared(command: &Command) -> bool {
    command::all()[usize::from(command.index)].name == command.name
}
