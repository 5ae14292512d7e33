//! What the commands in a primary's stream mean.

use thermocline_proto::request::Request;

use crate::state::command::{self, Command, Error, Keyword, Outcome};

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
        _ => command::find_in_stream(request),
    };
    match command {
        Some(command) if command.takes(request.len()) => Ok(Meaning::Run(command)),
        Some(_) => Err(Error::Arity),
        None => Err("ERR this server does not have that command".into()),
    }
}
