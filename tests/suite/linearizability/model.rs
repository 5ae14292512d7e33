//! Commands on a few keys, and what each must answer if nothing else runs meanwhile.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use thermocline_tests::Reply;

const STRINGS: usize = 3;
const FIELDS: usize = 2;
const BOARDS: usize = 2;

/// The sorted set `source` has the members 1 to this, each with its number as the score.
pub const MEMBERS: i64 = 80;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    strings: [Option<i64>; STRINGS],
    fields: [i64; FIELDS],
    queue: VecDeque<i64>,
    boards: [Board; BOARDS],
}

/// The members of `source` in a range, with their scores times a weight.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Board {
    members: Range<i64>,
    weight: i64,
}

impl Board {
    fn len(&self) -> i64 {
        self.members.end - self.members.start
    }
}

#[derive(Clone, Debug)]
pub enum Command {
    Get(usize),
    Swap(usize, i64),
    Increment(usize),
    Delete(usize),
    SetPair(usize, i64),
    GetAll,
    Rename(usize),
    AddToField(usize, i64),
    GetFields,
    Push(i64),
    Pop,
    /// A script that moves the head of the queue to a string.
    Take(usize),
    /// A large result.
    Build(usize, i64),
    /// Another, from the other board.
    Copy(usize),
    /// A bulk removal.
    Shorten(usize, i64),
    List(usize),
    Count(usize),
    Score(usize, i64),
    Discard(usize),
    Transaction(Vec<Command>),
}

const TAKE: &str = "local job = redis.call('LPOP', 'queue') \
    if job then redis.call('SET', KEYS[1], job) end return job";

fn bulk(number: Option<i64>) -> Reply {
    number.map_or(Reply::NullBulk, |number| Reply::bulk(number.to_string()))
}

impl Command {
    pub fn random(rng: &mut Rng) -> Self {
        match rng.u8(..8) {
            0 => Self::Transaction((0..rng.u8(2..5)).map(|_| Self::single(rng)).collect()),
            _ => Self::single(rng),
        }
    }

    fn single(rng: &mut Rng) -> Self {
        let (string, board) = (rng.usize(..STRINGS), rng.usize(..BOARDS));
        let value = rng.i64(1..1 << 30);
        match rng.u8(..24) {
            0 | 1 => Self::Get(string),
            2 => Self::Swap(string, value),
            3 => Self::Increment(string),
            4 => Self::Delete(string),
            5 => Self::SetPair(string, value),
            6 | 7 => Self::GetAll,
            8 => Self::Rename(string),
            9 => Self::AddToField(rng.usize(..FIELDS), value),
            10 => Self::GetFields,
            11 => Self::Push(value),
            12 => Self::Pop,
            13 => Self::Take(string),
            14 | 15 => Self::Build(board, value),
            16 => Self::Copy(board),
            17 | 18 => Self::Shorten(board, rng.i64(1..MEMBERS)),
            19 => Self::List(board),
            20 => Self::Count(board),
            21 | 22 => Self::Score(board, rng.i64(1..=MEMBERS)),
            _ => Self::Discard(board),
        }
    }

    pub fn only_reads(&self) -> bool {
        use Command::{Count, Get, GetAll, GetFields, List, Score};
        matches!(self, Get(_) | GetAll | GetFields | List(_) | Count(_) | Score(..))
    }

    /// The last line's reply is the command's.
    pub fn lines(&self) -> String {
        match *self {
            Self::Get(key) => format!("GET s{key}"),
            Self::Swap(key, value) => format!("SET s{key} {value} GET"),
            Self::Increment(key) => format!("INCR s{key}"),
            Self::Delete(key) => format!("DEL s{key}"),
            Self::SetPair(key, it) => format!("MSET s{key} {it} s{} {it}", (key + 1) % STRINGS),
            Self::GetAll => "MGET s0 s1 s2".into(),
            Self::Rename(key) => format!("RENAME s{key} s{}", (key + 1) % STRINGS),
            Self::AddToField(field, value) => format!("HINCRBY hash f{field} {value}"),
            Self::GetFields => "HMGET hash f0 f1".into(),
            Self::Push(value) => format!("RPUSH queue {value}"),
            Self::Pop => "LPOP queue".into(),
            Self::Take(key) => format!("EVAL \"{TAKE}\" 1 s{key}"),
            Self::Build(key, weight) => format!("ZUNIONSTORE b{key} 1 source WEIGHTS {weight}"),
            Self::Copy(key) => format!("COPY b{} b{key} REPLACE", 1 - key),
            Self::Shorten(key, count) => format!("ZREMRANGEBYRANK b{key} 0 {}", count - 1),
            Self::List(key) => format!("ZRANGE b{key} 0 -1 WITHSCORES"),
            Self::Count(key) => format!("ZCARD b{key}"),
            Self::Score(key, member) => format!("ZSCORE b{key} {member}"),
            Self::Discard(key) => format!("DEL b{key}"),
            Self::Transaction(ref commands) => {
                let lines: String = commands.iter().map(|it| it.lines() + "\n").collect();
                format!("MULTI\n{lines}EXEC")
            }
        }
    }

    pub fn apply(&self, state: &mut State) -> Reply {
        let State { strings, fields, queue, boards } = state;
        let nonzero = |number: i64| (number != 0).then_some(number);
        match *self {
            Self::Get(key) => bulk(strings[key]),
            Self::Swap(key, value) => bulk(strings[key].replace(value)),
            Self::Increment(key) => {
                let sum = strings[key].unwrap_or(0) + 1;
                Reply::Integer(*strings[key].insert(sum))
            }
            Self::Delete(key) => Reply::Integer(strings[key].take().is_some().into()),
            Self::SetPair(key, value) => {
                (strings[key], strings[(key + 1) % STRINGS]) = (Some(value), Some(value));
                Reply::ok()
            }
            Self::GetAll => Reply::Array(strings.map(bulk).into()),
            Self::Rename(key) => {
                let Some(value) = strings[key].take() else {
                    return Reply::error("ERR no such key");
                };
                strings[(key + 1) % STRINGS] = Some(value);
                Reply::ok()
            }
            Self::AddToField(field, value) => {
                fields[field] += value;
                Reply::Integer(fields[field])
            }
            Self::GetFields => Reply::Array(fields.map(nonzero).map(bulk).into()),
            Self::Push(value) => {
                queue.push_back(value);
                Reply::Integer(queue.len() as i64)
            }
            Self::Pop => bulk(queue.pop_front()),
            Self::Take(key) => bulk(queue.pop_front().inspect(|job| strings[key] = Some(*job))),
            Self::Build(key, weight) => {
                boards[key] = Board { members: 1..MEMBERS + 1, weight };
                Reply::Integer(MEMBERS)
            }
            Self::Copy(key) if boards[1 - key].len() == 0 => Reply::Integer(0),
            Self::Copy(key) => {
                boards[key] = boards[1 - key].clone();
                Reply::Integer(1)
            }
            Self::Shorten(key, count) => {
                let removed = count.min(boards[key].len());
                boards[key].members.start += removed;
                Reply::Integer(removed)
            }
            Self::List(key) => {
                let Board { members, weight } = boards[key].clone();
                Reply::Array(members.flat_map(|it| [it, it * weight]).map(Some).map(bulk).collect())
            }
            Self::Count(key) => Reply::Integer(boards[key].len()),
            Self::Score(key, member) => {
                bulk(boards[key].members.contains(&member).then(|| member * boards[key].weight))
            }
            Self::Discard(key) => Reply::Integer(std::mem::take(&mut boards[key]).len().min(1)),
            Self::Transaction(ref all) => {
                Reply::Array(all.iter().map(|it| it.apply(state)).collect())
            }
        }
    }
}
