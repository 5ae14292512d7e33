//! Random commands on a JSON document, against a plain model: hot, evicted and restarted.

use std::fmt::{self, Display};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Reply, Server};

use crate::support::{CONSTANT_CUTS, NO_FSYNC, SUB_KEYED, TINY, knob, seed};

/// Each name as JSON text spells it, and as a path does.
const NAMES: [(&str, &str); 8] = [
    ("a", ".a"),
    ("b", ".b"),
    ("c", "['c']"),
    ("d-1", ".d-1"),
    ("", "['']"),
    ("é]", r#"["é]"]"#),
    (r#"q\"\\"#, r#"["q\"\\"]"#),
    ("a-name-that-is-rather-long", ".a-name-that-is-rather-long"),
];

/// Stretches of strings as JSON text spells them, and their lengths in bytes.
const STRETCHES: [(&str, usize); 6] =
    [("x", 1), ("},[", 3), (r#"\""#, 1), (r"\\", 1), (r"\u0001\n", 2), ("ünï", 5)];

#[derive(Clone, PartialEq)]
enum Value {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    /// Indexes of [`STRETCHES`].
    String(Vec<usize>),
    Array(Vec<Value>),
    /// With indexes of [`NAMES`].
    Object(Vec<(usize, Value)>),
}

fn joined(parts: impl Iterator<Item = impl Display>) -> String {
    parts.map(|part| part.to_string()).collect::<Vec<_>>().join(",")
}

impl Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => write!(out, "null"),
            Self::Boolean(it) => write!(out, "{it}"),
            Self::Integer(it) => write!(out, "{it}"),
            Self::Float(it) => write!(out, "{it:?}"),
            Self::String(it) => {
                write!(out, "\"{}\"", it.iter().map(|it| STRETCHES[*it].0).collect::<String>())
            }
            Self::Array(it) => write!(out, "[{}]", joined(it.iter())),
            Self::Object(it) => {
                let members = it.iter().map(|(name, it)| format!("\"{}\":{it}", NAMES[*name].0));
                write!(out, "{{{}}}", joined(members))
            }
        }
    }
}

impl Value {
    fn random(rng: &mut Rng, depth: usize) -> Self {
        let len_max = if rng.u8(..5) == 0 { 14 } else { 4 };
        match rng.u8(..if depth == 0 { 6 } else { 12 }) {
            0 => Self::Null,
            1 => Self::Boolean(rng.bool()),
            2 | 3 => Self::Integer(rng.i64(-3..12)),
            4 => Self::Float(f64::from(rng.i8(..)) / 4.0),
            5 => Self::string(rng, len_max * len_max),
            6..9 => Self::Array(
                (0..rng.usize(..len_max)).map(|_| Self::random(rng, depth - 1)).collect(),
            ),
            _ => {
                let mut names: Vec<_> = (0..NAMES.len()).collect();
                rng.shuffle(&mut names);
                names.truncate(rng.usize(..len_max));
                Self::Object(
                    names.into_iter().map(|it| (it, Self::random(rng, depth - 1))).collect(),
                )
            }
        }
    }

    fn string(rng: &mut Rng, len_max: usize) -> Self {
        Self::String((0..rng.usize(..len_max)).map(|_| rng.usize(..STRETCHES.len())).collect())
    }

    fn children(&self) -> Vec<&Self> {
        match self {
            Self::Array(elements) => elements.iter().collect(),
            Self::Object(members) => members.iter().map(|(_, value)| value).collect(),
            _ => Vec::new(),
        }
    }

    fn at(&mut self, address: &[usize]) -> &mut Self {
        match (self, address) {
            (Self::Array(elements), [first, rest @ ..]) => elements[*first].at(rest),
            (Self::Object(members), [first, rest @ ..]) => members[*first].1.at(rest),
            (value, _) => value,
        }
    }

    fn rank_of(&self, name: usize) -> Option<usize> {
        let Self::Object(members) = self else { return None };
        members.iter().position(|(known, _)| *known == name)
    }

    fn remove(&mut self, rank: usize) {
        match self {
            Self::Array(elements) => drop(elements.remove(rank)),
            Self::Object(members) => drop(members.remove(rank)),
            _ => {}
        }
    }

    fn merge(&mut self, patch: &Self) {
        let Self::Object(changes) = patch else { return *self = patch.clone() };
        if !matches!(self, Self::Object(_)) {
            *self = Self::Object(Vec::new());
        }
        for (name, change) in changes {
            match (self.rank_of(*name), change, &mut *self) {
                (Some(rank), Self::Null, _) => self.remove(rank),
                (Some(rank), ..) => self.at(&[rank]).merge(change),
                (None, Self::Null, _) => {}
                (None, _, object) => {
                    let mut value = Self::Null;
                    value.merge(change);
                    object.add(*name, value);
                }
            }
        }
    }

    fn add(&mut self, name: usize, value: Self) {
        if let Self::Object(members) = self {
            members.push((name, value));
        }
    }
}

#[derive(Clone, Copy)]
enum Step {
    Name(usize),
    Index(i64),
    TwoIndexes(i64, i64),
    Slice(i64, i64, usize),
    Children,
    /// `..` with a name.
    Deep(usize),
    /// The children that are numbers above this.
    Above(i64),
    /// The children that have a member of this name.
    Having(usize),
}

impl Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Name(name) => write!(out, "{}", NAMES[name].1),
            Self::Index(index) => write!(out, "[{index}]"),
            Self::TwoIndexes(first, second) => write!(out, "[{first}, {second}]"),
            Self::Slice(start, end, stride) => write!(out, "[{start}:{end}:{stride}]"),
            Self::Children => write!(out, "[*]"),
            Self::Deep(name) => write!(out, "..{}", NAMES[name].1.trim_start_matches('.')),
            Self::Above(bound) => write!(out, "[?(@ > {bound})]"),
            Self::Having(name) => write!(out, "[?(@{})]", NAMES[name].1),
        }
    }
}

fn rank(index: i64, len: usize) -> usize {
    (if index < 0 { len as i64 + index } else { index }).clamp(0, len as i64) as usize
}

/// Adds the addresses of the matches to `found`.
fn select(value: &Value, steps: &[Step], address: Vec<usize>, found: &mut Vec<Vec<usize>>) {
    let Some((step, rest)) = steps.split_first() else { return found.push(address) };
    let children = value.children();
    let len = if matches!(value, Value::Array(_)) { children.len() } else { 0 };
    let all = 0..children.len();
    let ranks: Vec<_> = match *step {
        Step::Name(name) | Step::Deep(name) => value.rank_of(name).into_iter().collect(),
        Step::Index(index) => [rank(index, len)].into_iter().filter(|it| *it < len).collect(),
        Step::TwoIndexes(a, b) => {
            [rank(a, len), rank(b, len)].into_iter().filter(|it| *it < len).collect()
        }
        Step::Slice(start, end, stride) => {
            (rank(start, len)..rank(end, len)).step_by(stride).collect()
        }
        Step::Children => all.collect(),
        Step::Having(name) => all.filter(|it| children[*it].rank_of(name).is_some()).collect(),
        Step::Above(bound) => {
            let is_above = |rank: &usize| match *children[*rank] {
                Value::Integer(number) => number > bound,
                Value::Float(number) => number > bound as f64,
                _ => false,
            };
            all.filter(is_above).collect()
        }
    };
    for rank in ranks {
        select(children[rank], rest, [&address[..], &[rank]].concat(), found);
    }
    if matches!(step, Step::Deep(_)) {
        for (rank, child) in children.iter().enumerate() {
            select(child, steps, [&address[..], &[rank]].concat(), found);
        }
    }
}

/// A path that mostly leads somewhere.
fn random_steps(rng: &mut Rng, mut value: &Value) -> Vec<Step> {
    let mut steps = Vec::new();
    while steps.is_empty() || (!value.children().is_empty() && rng.u8(..4) > 0) {
        let children = value.children();
        let chosen = rng.usize(..children.len().max(1));
        let name = rng.usize(..NAMES.len());
        steps.push(match (rng.u8(..16), value) {
            (0, _) => Step::Name(name),
            (1, _) => Step::TwoIndexes(rng.i64(-2..3), rng.i64(-2..3)),
            (2, _) => Step::Slice(rng.i64(-4..4), rng.i64(-3..9), rng.usize(1..3)),
            (3 | 4, _) => Step::Children,
            (5, _) => Step::Deep(name),
            (6, _) => Step::Above(rng.i64(-2..6)),
            (7, _) => Step::Having(name),
            (_, Value::Object(members)) => Step::Name(members.get(chosen).map_or(name, |it| it.0)),
            _ => Step::Index(chosen as i64 - if rng.bool() { children.len() as i64 } else { 0 }),
        });
        value = children.get(chosen).copied().unwrap_or(&Value::Null);
    }
    steps
}

/// Changes `document` as a random command should. Returns the command's name, its arguments after
/// the key, and its reply.
fn random_command(rng: &mut Rng, document: &mut Value) -> (&'static str, Vec<String>, Reply) {
    let mut steps = random_steps(rng, document);
    let choice = rng.u8(..20);
    if choice < 3 {
        steps.push(Step::Name(rng.usize(..NAMES.len())));
    }
    let mut args = vec![format!("${}", steps.iter().map(Step::to_string).collect::<String>())];
    let mut matches = Vec::new();
    select(document, &steps, Vec::new(), &mut matches);
    let mut outermost = matches.clone();
    outermost.sort();
    outermost.dedup_by(|inner, outer| inner.starts_with(outer));
    let value = Value::random(rng, 2);
    let (index, stop) = (rng.i64(-3..4), rng.i64(-3..12));
    let count = |count: usize| Reply::Integer(count as i64);

    // Edits each match, from the last in the document to the first.
    let mut each = |edit: &mut dyn FnMut(&mut Value) -> Option<Reply>| {
        let mut order: Vec<_> = (0..matches.len()).collect();
        order.sort_by(|a, b| matches[*b].cmp(&matches[*a]));
        let mut replies = vec![Reply::NullBulk; matches.len()];
        for index in order {
            replies[index] = edit(document.at(&matches[index])).unwrap_or(Reply::NullBulk);
        }
        replies
    };
    let (name, reply) = match choice {
        0..7 => {
            args.push(value.to_string());
            let is_merge = choice.is_multiple_of(3);
            let reply = if matches.is_empty() {
                add_member(document, &steps, value)
            } else {
                if is_merge {
                    each(&mut |old| {
                        old.merge(&value);
                        None
                    });
                } else {
                    outermost.iter().for_each(|address| *document.at(address) = value.clone());
                }
                Reply::ok()
            };
            (if is_merge { "MERGE" } else { "SET" }, reply)
        }
        7 => {
            for (rank, parent) in outermost.iter().rev().filter_map(|it| it.split_last()) {
                document.at(parent).remove(*rank);
            }
            ("DEL", count(outermost.len()))
        }
        8 => ("CLEAR", count(outermost.iter().filter(|it| clear(document.at(it))).count())),
        9 => {
            args.push(index.to_string());
            let texts = each(&mut |it| {
                match it {
                    Value::Integer(number) => *number += index,
                    Value::Float(number) => *number += index as f64,
                    _ => return None,
                }
                Some(Reply::bulk(it.to_string()))
            });
            let texts = texts.iter().map(|it| it.text().unwrap_or("null"));
            ("NUMINCRBY", Reply::bulk(format!("[{}]", joined(texts))))
        }
        10 => {
            let replies = each(&mut |it| {
                let Value::Boolean(is_true) = it else { return None };
                *is_true = !*is_true;
                Some(count(usize::from(*is_true)))
            });
            ("TOGGLE", Reply::Array(replies))
        }
        11 | 12 => {
            let suffix = Value::string(rng, 30);
            args.push(suffix.to_string());
            let replies = each(&mut |it| {
                let (Value::String(own), Value::String(suffix)) = (it, &suffix) else {
                    return None;
                };
                own.extend(suffix);
                Some(count(own.iter().map(|it| STRETCHES[*it].1).sum()))
            });
            ("STRAPPEND", Reply::Array(replies))
        }
        13..19 => {
            let values = [value, Value::random(rng, 1)];
            let shortest =
                each(&mut |it| matches!(it, Value::Array(_)).then(|| count(it.children().len())));
            let shortest = shortest.iter().filter_map(|it| it.integer().ok()).min().unwrap_or(0);
            let within = index.clamp(-shortest, shortest);
            let (name, more) = match choice {
                13 | 14 => ("ARRAPPEND", values.iter().map(Value::to_string).collect()),
                15 | 16 => (
                    "ARRINSERT",
                    vec![within.to_string(), values[0].to_string(), values[1].to_string()],
                ),
                17 => ("ARRPOP", vec![index.to_string()]),
                _ => ("ARRTRIM", vec![index.to_string(), stop.to_string()]),
            };
            args.extend(more);
            let replies = each(&mut |it| {
                let Value::Array(elements) = it else { return None };
                let len = elements.len();
                let nearest = |index: i64| rank(index, len).min(len.saturating_sub(1));
                match name {
                    "ARRAPPEND" => elements.extend(values.clone()),
                    "ARRINSERT" => {
                        drop(elements.splice(rank(within, len)..rank(within, len), values.clone()))
                    }
                    "ARRPOP" if len == 0 => return None,
                    "ARRPOP" => {
                        return Some(Reply::bulk(elements.remove(nearest(index)).to_string()));
                    }
                    _ => {
                        elements.truncate(nearest(stop) + 1);
                        elements.drain(..rank(index, len).min(elements.len()));
                    }
                }
                Some(count(elements.len()))
            });
            (name, Reply::Array(replies))
        }
        _ => {
            let texts = matches.iter().map(|address| document.at(address).to_string());
            ("GET", Reply::bulk(format!("[{}]", joined(texts))))
        }
    };
    (name, args, reply)
}

fn add_member(document: &mut Value, steps: &[Step], value: Value) -> Reply {
    if !steps.iter().all(|step| matches!(step, Step::Name(_) | Step::Index(_))) {
        return Reply::error("ERR wrong static path");
    }
    let Some((Step::Name(name), parent)) = steps.split_last() else {
        return Reply::error("ERR array index out of range");
    };
    let mut parents = Vec::new();
    select(document, parent, Vec::new(), &mut parents);
    match parents.first().map(|address| document.at(address)) {
        Some(object @ Value::Object(_)) => object.add(*name, value),
        _ => return Reply::NullBulk,
    }
    Reply::ok()
}

fn clear(value: &mut Value) -> bool {
    let cleared = match value {
        Value::Integer(_) => Value::Integer(0),
        Value::Float(number) if *number != 0.0 => Value::Integer(0),
        Value::Array(_) => Value::Array(Vec::new()),
        Value::Object(_) => Value::Object(Vec::new()),
        _ => return false,
    };
    std::mem::replace(value, cleared) != *value
}

fn holds_against_the_model(settings: Settings) -> Result<()> {
    let mut rng = Rng::with_seed(seed()?);
    let mut server = Server::start(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
    let mut client = server.client()?;
    let mut document = Value::Null;
    for round in 1..=knob("THERMOCLINE_JSON_COMMANDS", 1500)? {
        if round % 150 == 0 || !(100..20_000).contains(&document.to_string().len()) {
            document =
                Value::Object((0..5).map(|name| (name, Value::random(&mut rng, 3))).collect());
            assert_eq!(client.call(&["JSON.SET", "k", "$", &document.to_string()])?, Reply::ok());
        }
        let before = document.to_string();
        let (name, args, expected) = random_command(&mut rng, &mut document);
        let request = [vec![format!("JSON.{name}"), "k".into()], args].concat();
        let reply = client.call(&request).with_context(|| server.log_tail())?;
        ensure!(reply == expected, "{request:?} on {before}\n gave {reply}\n, not {expected}");
        if round % 400 == 0 {
            server.kill_and_check()?;
            server.start_again()?;
            client = server.client()?;
        }
        let found = client.run("JSON.GET k")?;
        let is_deleted = name == "DEL" && document.children().is_empty();
        let expected = if is_deleted { Reply::NullBulk } else { Reply::bulk(document.to_string()) };
        ensure!(found == expected, "{request:?} on {before}\n left {found}\n, not {expected}");
        if rng.u8(..16) == 0 {
            let payload = client.run("DUMP k")?;
            if !is_deleted && rng.bool() {
                assert_eq!(super::restore(&mut client, "k", payload.bytes()?)?, "+OK");
            }
            client.run_ok("DEBUG EVICT")?;
        }
    }
    server.kill_and_check()
}

#[test]
fn packed() -> Result<()> {
    holds_against_the_model(&[])
}

#[test]
fn partly_in_trees() -> Result<()> {
    holds_against_the_model(&[TINY, &[("string-max-inline-size", "120")]].concat())
}

#[test]
fn wholly_in_trees() -> Result<()> {
    holds_against_the_model(SUB_KEYED)
}

/// The workspace is so small that many edits go on in a copy.
#[test]
fn as_long_commands() -> Result<()> {
    let settings: Settings = &[("string-max-inline-size", "60"), ("inline-work-limit", "1")];
    holds_against_the_model(&[TINY, CONSTANT_CUTS, settings].concat())
}
