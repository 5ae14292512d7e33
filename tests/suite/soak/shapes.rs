//! Names and values from bytes to megabytes, and the ways of sending commands.

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Reply};

use crate::support::noise;

pub type Command = Vec<Vec<u8>>;

/// No request is longer than this, and no value longer than half of it.
pub const REQUEST_BYTES_MAX: usize = 8 << 20;

/// Runs the commands in `ARGV`, each of which follows the number of its words.
const RUN_ALL: &str = "local replies, at = {}, 1
    while at <= #ARGV do
        replies[#replies + 1] = redis.pcall(unpack(ARGV, at + 1, at + ARGV[at]))
        at = at + ARGV[at] + 1
    end
    return replies";

/// The name with this `number` among those of `owner`: plain, with a hash tag, or with a long prefix
/// that others share.
pub fn name(owner: &str, number: usize) -> Vec<u8> {
    let prefix = match number % 16 {
        0..8 => String::new(),
        8..12 => "{tag}".into(),
        12..15 => noise(3000, 1),
        _ if number % 256 == 15 => noise(60_000, 1),
        _ => noise(250, 1),
    };
    format!("{prefix}{owner}:{number}").into()
}

/// Most values are short, yet the long ones make up most of the bytes. Half of them compress.
pub fn value(rng: &mut Rng) -> Vec<u8> {
    let len_max = match rng.u16(..400) {
        0 => REQUEST_BYTES_MAX / 2,
        1..8 => 300_000,
        8..60 => 20_000,
        _ => 200,
    };
    let mut bytes = vec![b'v'; rng.usize(..len_max)];
    let random_len = if rng.bool() { bytes.len() } else { bytes.len() / 8 };
    rng.fill(&mut bytes[..random_len]);
    bytes
}

pub fn bytes_of(commands: &[Command]) -> usize {
    commands.iter().flatten().map(Vec::len).sum()
}

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Bare,
    Multi,
    Lua,
}

impl Way {
    pub fn pick(rng: &mut Rng) -> Self {
        [Self::Bare, Self::Multi, Self::Lua][rng.usize(..3)]
    }

    /// Returns a reply for each command.
    pub fn send(self, client: &mut Client, commands: &[Command]) -> Result<Vec<Reply>> {
        let reply = match self {
            Self::Bare => return client.pipeline(commands),
            Self::Multi => {
                client.run_ok("MULTI")?;
                client.pipeline(commands)?;
                client.run("EXEC")?
            }
            Self::Lua => {
                let mut words = ["EVAL", RUN_ALL, "0"].map(Vec::from).to_vec();
                for command in commands {
                    words.push(command.len().to_string().into());
                    words.extend_from_slice(command);
                }
                client.call(&words)?
            }
        };
        ensure!(!reply.is_error(), "{self:?} => {reply}");
        Ok(reply.items()?.to_vec())
    }
}
