//! The clients that run side by side. Each call of a `step` does a little of one's work.

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Reply};

use super::shapes::{Command, REQUEST_BYTES_MAX, Way, bytes_of, name, value};
use crate::support::abridged;

const KEYS_PER_TYPE: usize = 16;

/// Commands for each type, whose replies have one right order. `KEY` and `OTHER` stand for keys of
/// the type, `NAME` for a field or member, `N` for a number, and `MANY` for a thousand members.
#[rustfmt::skip]
const TYPES: [&[&str]; 6] = [
    &["SET KEY VALUE", "APPEND KEY VALUE", "SETRANGE KEY N VALUE", "GET KEY", "GETRANGE KEY N -9"],
    &[
        "HSET KEY NAME VALUE NAME VALUE", "HSET KEY MANY", "HGET KEY NAME", "HDEL KEY NAME", "HLEN KEY",
        "HPEXPIREAT KEY 7258118400000 FIELDS 1 NAME",
    ],
    &[
        "RPUSH KEY VALUE VALUE", "LPUSH KEY MANY", "LPOP KEY", "LRANGE KEY -5 -1", "LTRIM KEY N -1",
        "LINDEX KEY N",
    ],
    &["SADD KEY NAME", "SADD KEY MANY", "SREM KEY NAME", "SISMEMBER KEY NAME", "SINTERSTORE KEY KEY OTHER"],
    &[
        "ZADD KEY N NAME", "ZADD KEY MANY", "ZADD KEY MANY", "ZINCRBY KEY N NAME", "ZRANK KEY NAME",
        "ZRANGE KEY -9 -1", "ZUNIONSTORE KEY 2 KEY KEY AGGREGATE MAX", "ZREMRANGEBYRANK KEY N -1000",
    ],
    &["XADD KEY ID field VALUE", "XADD KEY MAXLEN 50 ID NAME VALUE", "XREVRANGE KEY + - COUNT 3", "XLEN KEY"],
];

/// Writes keys that nobody else does, and that never expire. Redis must give the same replies.
pub struct Keeper {
    pub ours: Client,
    pub redis: Client,
    rng: Rng,
    owner: String,
    /// About the bytes that each key has been sent.
    sizes: Vec<usize>,
    bytes_max: usize,
    last_id: u64,
}

impl Keeper {
    pub fn new(ours: Client, redis: Client, mut rng: Rng, bytes_max: usize) -> Self {
        let owner = format!("kept{}", rng.u64(..));
        let sizes = vec![0; TYPES.len() * KEYS_PER_TYPE];
        Self { ours, redis, rng, owner, sizes, bytes_max, last_id: 0 }
    }

    pub fn keys(&self) -> Vec<Vec<u8>> {
        (0..self.sizes.len()).map(|number| name(&self.owner, number)).collect()
    }

    pub fn step(&mut self) -> Result<()> {
        let mut commands = Vec::new();
        for _ in 0..self.rng.usize(1..12) {
            commands.push(self.command());
            if bytes_of(&commands) > REQUEST_BYTES_MAX {
                commands.pop();
            }
        }
        let way = Way::pick(&mut self.rng);
        let ours = way.send(&mut self.ours, &commands)?;
        let theirs = way.send(&mut self.redis, &commands)?;
        ensure!(ours.len() == theirs.len(), "{way:?} gave {} replies", ours.len());
        for ((command, ours), theirs) in commands.iter().zip(ours).zip(theirs) {
            let command = command[0].escape_ascii();
            let shown = |reply| abridged(reply, 200);
            ensure!(ours == theirs, "{way:?} {command}: {}, not {}", shown(ours), shown(theirs));
        }
        Ok(())
    }

    fn command(&mut self) -> Command {
        let rng = &mut self.rng;
        let kind = rng.usize(..TYPES.len());
        // The first keys of each type get most of the commands, and so grow large.
        let mut pick = || {
            let end = rng.usize(1..=KEYS_PER_TYPE);
            kind + TYPES.len() * rng.usize(..end)
        };
        let (key, other) = (pick(), pick());
        let line = if self.sizes.iter().sum::<usize>() > self.bytes_max {
            self.sizes[key] = 0;
            "DEL KEY"
        } else if rng.u8(..50) == 0 {
            self.sizes[key] = self.sizes[other].max(self.sizes[key]);
            "COPY OTHER KEY REPLACE"
        } else {
            TYPES[kind][rng.usize(..TYPES[kind].len())]
        };
        let mut command = Command::new();
        for word in line.split(' ') {
            match word {
                "KEY" => command.push(name(&self.owner, key)),
                "OTHER" => command.push(name(&self.owner, other)),
                "NAME" => command.push(name("element", rng.usize(..600))),
                "VALUE" => command.push(value(rng)),
                "N" => command.push(rng.u16(..3000).to_string().into()),
                "MANY" => command.extend((0..2000).map(|_| rng.u32(..).to_string().into())),
                "ID" => {
                    self.last_id += 1;
                    command.push(format!("{}-1", self.last_id).into());
                }
                _ => command.push(word.into()),
            }
        }
        self.sizes[key] += command[2..].iter().map(|word| word.len() + 8).sum::<usize>();
        command
    }
}

/// Writes keys with lifetimes, more than the disk holds. Each must be whole or gone.
pub struct Cache {
    pub client: Client,
    pub rng: Rng,
    /// The keys that have been written.
    pub count: usize,
}

impl Cache {
    pub fn step(&mut self) -> Result<()> {
        let content = |number: usize| value(&mut Rng::with_seed(number as u64));
        let mut writes = Vec::new();
        while writes.len() < 60 && bytes_of(&writes) < REQUEST_BYTES_MAX / 4 {
            let (key, content) = (name("cached", self.count), content(self.count));
            let lifetime = if self.rng.bool() { self.rng.u32(1..5000) } else { 3_600_000 };
            let lifetime = Vec::from(lifetime.to_string());
            if self.count.is_multiple_of(5) {
                writes.push(vec!["HSET".into(), key.clone(), "field".into(), content]);
                writes.push(vec!["PEXPIRE".into(), key, lifetime]);
            } else {
                writes.push(vec!["SET".into(), key, content, "PX".into(), lifetime]);
            }
            self.count += 1;
        }
        for reply in Way::pick(&mut self.rng).send(&mut self.client, &writes)? {
            ensure!(!reply.is_error(), "a write to the cache => {reply}");
        }
        let number = self.rng.usize(..self.count);
        let key = name("cached", number);
        let reply = if number.is_multiple_of(5) {
            self.client.call(&[b"HGET", &key[..], b"field"])?
        } else {
            self.client.call(&[b"GET", &key[..]])?
        };
        ensure!(reply.is_null() || reply == Reply::bulk(content(number)), "key {number} is wrong");
        Ok(())
    }
}

/// Fills a disk of `bytes` with keys that may be evicted, so that a short run gets to evict too.
pub fn fill_disk(client: &mut Client, bytes: u64, rng: &mut Rng) -> Result<()> {
    let mut filler = vec![0; 100_000];
    for number in 0..bytes / 4 * 3 / filler.len() as u64 {
        rng.fill(&mut filler);
        let key = format!("filler{number}");
        let reply = client.call(&[b"SET", key.as_bytes(), &filler, b"EX", b"3600"])?;
        ensure!(reply == Reply::ok(), "{key} => {reply}");
    }
    Ok(())
}

/// The keys of [`transfer`].
pub const ACCOUNTS: [&str; 2] = ["credit", "debit"];

/// A small write that keeps the sum of the [`ACCOUNTS`] at zero.
pub fn transfer(client: &mut Client) -> Result<()> {
    let commands = [["INCR", ACCOUNTS[0]], ["DECR", ACCOUNTS[1]]];
    let replies = Way::Multi.send(client, &commands.map(|it| it.map(Vec::from).to_vec()))?;
    ensure!(replies[0].integer()? == -replies[1].integer()?, "{replies:?}");
    Ok(())
}

pub fn expect_balance(client: &mut Client) -> Result<()> {
    let reply = client.call(&["MGET", ACCOUNTS[0], ACCOUNTS[1]])?;
    let amounts = reply.items()?.iter().map(|amount| Ok(amount.text()?.parse::<i64>()?));
    ensure!(amounts.sum::<Result<i64>>()? == 0, "half of a transaction shows: {reply}");
    Ok(())
}
