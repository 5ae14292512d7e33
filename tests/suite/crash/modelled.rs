//! Workloads of one pipelining client, whose data is known exactly after each of its writes.
//!
//! To add one, give a function that makes up a write and one that reads the data back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::{Client, Reply};

use super::{Workload, read_board};
use crate::support::{abridged, scan_all};

pub fn workloads() -> Vec<Box<dyn Workload>> {
    vec![
        Modelled::boxed("strings", write_strings, read_strings),
        Modelled::boxed("a large hash", write_hash, read_hash),
        Modelled::boxed("a board", write_board, read_scores),
    ]
}

/// A workload's data, flattened to names and values in whatever way suits it.
pub type State = BTreeMap<String, String>;

/// New values for some names. `None` removes one.
pub type Changes = Vec<(String, Option<String>)>;

/// Makes up one command, or the lines of one transaction, and says what it changes.
type Writer = fn(&State, &mut Rng) -> (String, Changes);

type Reader = fn(&mut Client) -> Result<State>;

pub struct Modelled {
    name: &'static str,
    write: Writer,
    read: Reader,
    model: Mutex<Model>,
}

#[derive(Default)]
struct Model {
    /// The data after every write that was sent.
    state: State,
    /// The writes without a reply, each with the changes that undo it.
    unanswered: VecDeque<(String, Changes)>,
    /// Those before them, since the data was last verified.
    answered: VecDeque<(String, Changes)>,
}

impl Model {
    /// Returns the changes that undo these.
    fn apply(&mut self, changes: Changes) -> Changes {
        let undo = changes.into_iter().map(|(name, value)| match value {
            Some(value) => (name.clone(), self.state.insert(name, value)),
            None => (name.clone(), self.state.remove(&name)),
        });
        let mut undo: Changes = undo.collect();
        undo.reverse();
        undo
    }
}

impl Modelled {
    pub fn boxed(name: &'static str, write: Writer, read: Reader) -> Box<dyn Workload> {
        Box::new(Self { name, write, read, model: Mutex::default() })
    }
}

impl Workload for Modelled {
    fn name(&self) -> &str {
        self.name
    }

    fn clients(&self) -> usize {
        1
    }

    fn step(&self, _: usize, client: &mut Client, rng: &mut Rng) -> Result<()> {
        let mut model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        for _ in 0..rng.usize(1..20) {
            let (lines, changes) = (self.write)(&model.state, rng);
            for line in lines.lines() {
                client.send(&split(line)?);
            }
            let undo = model.apply(changes);
            model.unanswered.push_back((lines, undo));
        }
        while let Some((lines, _)) = model.unanswered.front() {
            for line in lines.lines() {
                let reply = client.read()?;
                ensure!(!reply.leaves().into_iter().any(Reply::is_error), "{line} => {reply}");
            }
            let write = model.unanswered.pop_front();
            model.answered.extend(write);
        }
        Ok(())
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let mut model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        let actual = (self.read)(client)?;
        let mut undone = Vec::new();
        while model.state != actual {
            let Some((lines, undo)) = model.unanswered.pop_back() else {
                let names = BTreeSet::from_iter(model.state.keys().chain(actual.keys()));
                let differences: Vec<_> = (names.into_iter())
                    .map(|name| (name, model.state.get(name), actual.get(name)))
                    .filter(|(_, acknowledged, found)| acknowledged != found)
                    .collect();
                bail!(
                    "no prefix of the writes gives the data. (name, acknowledged, found): {}\n\
                     unanswered, last first: {undone:#?}",
                    abridged(format!("{differences:?}"), 3000),
                );
            };
            model.apply(undo);
            undone.push(abridged(lines, 200));
        }
        model.unanswered.clear();
        model.answered.clear();
        Ok(())
    }

    fn allow_loss(&self) -> bool {
        let model = &mut *self.model.lock().unwrap_or_else(PoisonError::into_inner);
        model.answered.append(&mut model.unanswered);
        model.unanswered = std::mem::take(&mut model.answered);
        true
    }
}

/// A value that no other write has, and that is sometimes long.
pub fn fresh_value(rng: &mut Rng) -> String {
    format!("{:x}", rng.u64(..)).repeat(if rng.u8(..10) == 0 { rng.usize(2..20) } else { 1 })
}

/// `prefix` followed by the names and values.
pub fn put_all(prefix: &str, pairs: Vec<(String, String)>) -> (String, Changes) {
    let args: String = pairs.iter().map(|(name, value)| format!(" {name} {value}")).collect();
    (format!("{prefix}{args}"), pairs.into_iter().map(|(name, it)| (name, Some(it))).collect())
}

/// `prefix` followed by the names.
fn remove_all(prefix: &str, names: Vec<String>) -> (String, Changes) {
    (format!("{prefix} {}", names.join(" ")), removals(&names))
}

fn removals<'a>(names: impl IntoIterator<Item = &'a String>) -> Changes {
    names.into_iter().map(|name| (name.clone(), None)).collect()
}

fn several<T>(rng: &mut Rng, count_max: usize, item: impl Fn(&mut Rng) -> T) -> Vec<T> {
    (0..rng.usize(1..=count_max)).map(|_| item(rng)).collect()
}

fn write_strings(state: &State, rng: &mut Rng) -> (String, Changes) {
    let name = |rng: &mut Rng| format!("string:{}", rng.u32(..400));
    let (key, value) = (name(rng), fresh_value(rng));
    match (rng.u8(..6), state.get(&key)) {
        (0, _) => put_all("MSET", several(rng, 12, |rng| (name(rng), fresh_value(rng)))),
        (1, _) => remove_all("DEL", several(rng, 4, name)),
        (2, Some(old)) => {
            (format!("APPEND {key} {value}"), vec![(key, Some(old.clone() + &value))])
        }
        (3, Some(old)) => {
            let to = name(rng);
            (format!("RENAME {key} {to}"), vec![(key, None), (to, Some(old.clone()))])
        }
        (4, _) => (format!("SET {key} {value} EX 100000"), vec![(key, Some(value))]),
        _ => put_all("SET", vec![(key, value)]),
    }
}

fn read_strings(client: &mut Client) -> Result<State> {
    read_keys(client, "string:*")
}

pub fn read_keys(client: &mut Client, pattern: &str) -> Result<State> {
    let keys = client.call(&["KEYS", pattern])?;
    let keys = keys.items()?.iter().map(Reply::text).collect::<Result<Vec<_>>>()?;
    let values = client.pipeline(keys.iter().map(|key| ["GET", key]))?;
    keys.iter().zip(values).map(|(&key, value)| Ok((key.into(), value.text()?.into()))).collect()
}

fn write_hash(state: &State, rng: &mut Rng) -> (String, Changes) {
    let name = |rng: &mut Rng| format!("f{}", rng.u32(..2000));
    match rng.u32(..1000) {
        0 => ("DEL hash".into(), removals(state.keys())),
        1..350 => remove_all("HDEL hash", several(rng, 10, name)),
        _ => put_all("HSET hash", several(rng, 16, |rng| (name(rng), fresh_value(rng)))),
    }
}

fn read_hash(client: &mut Client) -> Result<State> {
    let to_state = |flat: Reply| -> Result<State> {
        let pairs = flat.pairs()?.into_iter();
        pairs.map(|(field, value)| Ok((field.text()?.into(), value.text()?.into()))).collect()
    };
    let state = to_state(client.run("HGETALL hash")?)?;
    let length = client.run("HLEN hash")?.integer()?;
    ensure!(length == state.len() as i64, "HLEN is {length}, but HGETALL has {}", state.len());
    let scanned = to_state(Reply::Array(scan_all(client, "HSCAN hash")?))?;
    ensure!(scanned == state, "HSCAN ({} fields) and HGETALL ({length}) differ", scanned.len());
    Ok(state)
}

const PLAYERS: u32 = 1000;

fn write_board(state: &State, rng: &mut Rng) -> (String, Changes) {
    let name = |rng: &mut Rng| format!("p{}", rng.u32(..PLAYERS));
    let number = |score: &String| score.parse::<i64>().unwrap_or_default();
    match rng.u8(..20) {
        0 => {
            let low = rng.i64(-500..500);
            let high = low + rng.i64(0..50);
            let within = state.iter().filter(|(_, score)| (low..=high).contains(&number(score)));
            (format!("ZREMRANGEBYSCORE board {low} {high}"), removals(within.map(|it| it.0)))
        }
        1 => {
            let lowest = state.iter().min_by_key(|&(member, score)| (number(score), member));
            ("ZPOPMIN board".into(), removals(lowest.map(|it| it.0)))
        }
        2..5 => remove_all("ZREM board", several(rng, 5, name)),
        5..12 => {
            let (member, gain) = (name(rng), rng.i64(1..50));
            let score = state.get(&member).map_or(0, number) + gain;
            (format!("ZINCRBY board {gain} {member}"), vec![(member, Some(score.to_string()))])
        }
        _ => {
            let scores = several(rng, 10, |rng| (name(rng), rng.i64(-500..500)));
            let args: String = scores.iter().map(|(it, score)| format!(" {score} {it}")).collect();
            let changes = scores.into_iter().map(|(it, score)| (it, Some(score.to_string())));
            (format!("ZADD board{args}"), changes.collect())
        }
    }
}

fn read_scores(client: &mut Client) -> Result<State> {
    let players: Vec<_> = (0..PLAYERS).map(|number| format!("p{number}")).collect();
    let board = read_board(client, "board", &players)?;
    Ok(board.into_iter().map(|(score, member)| (member, score.to_string())).collect())
}
