//! All that a server holds and a replica must repeat, read in a way that suits every server.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use thermocline_tests::reply::Quoted;
use thermocline_tests::{Client, Reply};

use crate::differential::dataset::DATABASES;
use crate::support::abridged;

/// How a stream is laid out, and when each server last heard from a consumer, are its own business.
const REPEATED_OF_STREAMS: [&str; 13] = [
    "length",
    "last-generated-id",
    "max-deleted-entry-id",
    "entries-added",
    "recorded-first-entry-id",
    "entries",
    "groups",
    "name",
    "last-delivered-id",
    "entries-read",
    "pel-count",
    "pending",
    "consumers",
];

/// What each key holds, by its database and name.
pub struct Contents(BTreeMap<String, Reply>);

impl Contents {
    pub fn of(client: &mut Client) -> Result<Self> {
        let mut contents = BTreeMap::new();
        for database in DATABASES {
            client.run_ok(&format!("SELECT {database}"))?;
            for key in client.run("KEYS *")?.items()? {
                let key = key.bytes()?;
                let value = vec![value_of(client, key)?, client.call(&[b"PEXPIRETIME", key])?];
                contents.insert(format!("{database} {}", Quoted(key)), Reply::Array(value));
            }
            contents.insert(format!("{database} size"), client.run("DBSIZE")?);
        }
        let libraries = client.run("FUNCTION LIST WITHCODE")?;
        contents.insert("functions".into(), sorted(libraries.leaves().into_iter().cloned()));
        client.run_ok("SELECT 0")?;
        Ok(Self(contents))
    }

    /// Describes a key in which `other` is like neither this nor the `excuse`.
    pub fn difference(&self, other: &Self, excuse: Option<&Self>) -> Option<String> {
        let is_like = |model: &Self, name| model.0.get(name) == other.0.get(name);
        let is_right = |name| is_like(self, name) || excuse.is_some_and(|it| is_like(it, name));
        let name = self.0.keys().chain(other.0.keys()).find(|name| !is_right(*name))?;
        let [own, theirs] =
            [self, other].map(|it| it.0.get(name).map(Reply::leaves).unwrap_or_default());
        let same = own.iter().zip(&theirs).take_while(|(a, b)| a == b).count().saturating_sub(6);
        let [own, theirs] =
            [own, theirs].map(|leaves| abridged(format!("{:?}", &leaves[same..]), 400));
        Some(format!("{name}, from element {same} on:\n  expected {own}\n  found    {theirs}"))
    }
}

fn sorted(items: impl Iterator<Item = Reply>) -> Reply {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    Reply::Array(items)
}

fn value_of(client: &mut Client, key: &[u8]) -> Result<Reply> {
    let kind = client.call(&[b"TYPE", key])?;
    let mut read = |before: &str, after: &str| {
        let [before, after] = [before, after].map(|it| it.split_whitespace().map(str::as_bytes));
        client.call(&before.chain([key]).chain(after).collect::<Vec<_>>())
    };
    let value = match kind.text()? {
        // It has just expired.
        "none" => Reply::Null,
        "string" => read("GET", "")?,
        "list" => read("LRANGE", "0 -1")?,
        "set" => sorted(read("SMEMBERS", "")?.items()?.iter().cloned()),
        "zset" => {
            let members = read("ZRANGE", "0 -1 WITHSCORES")?;
            // Redis keeps the sign of a zero only in large sorted sets.
            members.map_leaves(&|it| {
                if *it == Reply::bulk("-0") { Reply::bulk("0") } else { it.clone() }
            })
        }
        "stream" => repeated(&read("XINFO STREAM", "FULL COUNT 0")?)?,
        "hash" => {
            let all = read("HGETALL", "")?;
            let (pairs, mut request) = (all.pairs()?, vec![&b"HPEXPIRETIME"[..], key, b"FIELDS"]);
            let count = pairs.len().to_string();
            request.push(count.as_bytes());
            request.extend(pairs.iter().filter_map(|(field, _)| field.bytes().ok()));
            let deadlines = client.call(&request)?;
            let fields = pairs.iter().zip(deadlines.items().unwrap_or_default());
            sorted(fields.map(|((field, value), at)| {
                Reply::Array([*field, *value, at].map(Reply::clone).into())
            }))
        }
        other => bail!("a key of type {other}"),
    };
    Ok(Reply::Array(vec![kind, value]))
}

/// Keeps what is repeated of the fields of a stream, a group or a consumer.
fn repeated(fields: &Reply) -> Result<Reply> {
    let mut kept = Vec::new();
    for (name, value) in fields.pairs().unwrap_or_default() {
        match name.text()? {
            "groups" | "consumers" => {
                let items = value.items()?.iter().map(repeated).collect::<Result<_>>()?;
                kept.extend([name.clone(), Reply::Array(items)]);
            }
            // `XSETID` cannot bring a replica's greatest deleted id back to `0-0`.
            "max-deleted-entry-id" if *value == Reply::bulk("0-1") => {
                kept.extend([name.clone(), Reply::bulk("0-0")])
            }
            known if REPEATED_OF_STREAMS.contains(&known) => {
                kept.extend([name.clone(), value.clone()])
            }
            _ => {}
        }
    }
    Ok(Reply::Array(kept))
}
