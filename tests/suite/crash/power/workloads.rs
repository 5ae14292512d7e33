//! Writes that bring about what a power cut should meet.

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::Client;
use thermocline_tests::client::split;

use crate::crash::Workload;
use crate::crash::modelled::{Changes, Modelled, State, fresh_value, put_all, read_keys};

/// Transactions over strings and a hash. Each leaves its mark, so only one prefix gives the data.
pub fn ledger() -> Box<dyn Workload> {
    Modelled::boxed("a ledger", write_ledger, read_ledger)
}

fn write_ledger(_: &State, rng: &mut Rng) -> (String, Changes) {
    let (mut lines, mut changes) = ("MULTI\n".to_owned(), Vec::new());
    for _ in 0..rng.u8(1..5) {
        let (prefix, name) = if rng.bool() { ("SET", "ledger:") } else { ("HSET ledger", "") };
        let (line, change) =
            put_all(prefix, vec![(format!("{name}{}", rng.u32(..300)), fresh_value(rng))]);
        lines += &(line + "\n");
        changes.extend(change);
    }
    (lines + "EXEC", changes)
}

fn read_ledger(client: &mut Client) -> Result<State> {
    let mut state = read_keys(client, "ledger:*")?;
    for (field, value) in client.run("HGETALL ledger")?.pairs()? {
        state.insert(field.text()?.into(), value.text()?.into());
    }
    Ok(state)
}

/// Fills journal segments quickly. The rare huge value brings a flush, which lets segments go.
pub fn blobs() -> Box<dyn Workload> {
    let write = |_: &State, rng: &mut Rng| {
        let (name, repeats) = if rng.u8(..) == 0 { (0, 100_000) } else { (rng.u8(1..8), 1900) };
        let value = format!("{:016x}", rng.u64(..)).repeat(repeats);
        put_all("SET", vec![(format!("blob:{name}"), value)])
    };
    Modelled::boxed("blobs", write, |client| read_keys(client, "blob:*"))
}

/// Values that are alike, and soon enough of them to train a dictionary and be compressed with it.
pub fn documents() -> Box<dyn Workload> {
    let write = |_: &State, rng: &mut Rng| {
        let first = rng.u32(..10) * 20;
        let document = |number| {
            let fields = (0..60).map(|field| format!("field{field}:value{},", rng.u8(..)));
            (format!("document:{number}"), fields.collect())
        };
        put_all("MSET", (first..first + 20).map(document).collect())
    };
    Modelled::boxed("documents", write, |client| read_keys(client, "document:*"))
}

const PAGES: usize = 1000;
const PAGES_PER_WRITE: usize = 25;
const PAGE_LEN: usize = 2000;

/// The chunks of the string `book` lie this far apart.
const CHUNK_LEN: usize = 8192;

/// Stamps the end of each page in turn, both in a key and in a chunk of `book`. A checkpoint follows each
/// round, and so has enough of both tables for their drafts.
pub fn pages() -> Box<dyn Workload> {
    Modelled::boxed("pages", write_pages, read_pages)
}

fn write_pages(state: &State, rng: &mut Rng) -> (String, Changes) {
    let first = state.get("pages:next").and_then(|next| next.parse().ok()).unwrap_or(0);
    let next = (first + PAGES_PER_WRITE) % PAGES;
    let (line, mut changes) = put_all("SET", vec![("pages:next".into(), next.to_string())]);
    let mut lines = format!("MULTI\n{line}\n");
    for page in first..first + PAGES_PER_WRITE {
        let (stamp, offset) = (format!("{:08x}", rng.u32(..)), page * CHUNK_LEN + PAGE_LEN);
        lines += &format!("SETRANGE page:{page} {PAGE_LEN} {stamp}\n");
        lines += &format!("SETRANGE book {offset} {stamp}\n");
        changes.extend(["page", "book"].map(|it| (format!("{it}:{page}"), Some(stamp.clone()))));
    }
    (lines + if next == 0 { "EXEC\nDEBUG EVICT" } else { "EXEC" }, changes)
}

fn read_pages(client: &mut Client) -> Result<State> {
    let mut state = read_keys(client, "pages:*")?;
    let pages = if state.is_empty() { 0..0 } else { 0..PAGES };
    for page in pages.clone() {
        let offset = page * CHUNK_LEN + PAGE_LEN;
        client.send(&split(&format!("GETRANGE page:{page} {PAGE_LEN} -1"))?);
        client.send(&split(&format!("GETRANGE book {offset} {}", offset + 7))?);
    }
    for name in pages.flat_map(|page| ["page", "book"].map(|it| format!("{it}:{page}"))) {
        let stamp = client.read()?.text()?.to_owned();
        state.extend((!stamp.is_empty()).then_some((name, stamp)));
    }
    Ok(state)
}

const MEMBERS: i64 = 1500;

/// Builds the sorted set `target` as a large result, and shortens it by bulk removals. It always
/// has the members from some `first` up, each scored with its number times a `weight`.
pub fn bulk() -> Box<dyn Workload> {
    Modelled::boxed("bulk commands", write_bulk, read_bulk)
}

fn set(name: &str, value: i64) -> (String, Option<String>) {
    (name.into(), Some(value.to_string()))
}

fn write_bulk(state: &State, rng: &mut Rng) -> (String, Changes) {
    if !state.contains_key("source") {
        let members: String = (1..=MEMBERS).map(|number| format!(" {number} {number}")).collect();
        return (format!("ZADD source{members}"), vec![set("source", MEMBERS)]);
    }
    if rng.u8(..3) == 0 {
        return put_all("SET", vec![("bulk:mark".into(), fresh_value(rng))]);
    }
    if state.get("first").is_some_and(|first| first == "1") {
        let count = rng.i64(MEMBERS * 3 / 4..MEMBERS);
        return (format!("ZREMRANGEBYRANK target 0 {}", count - 1), vec![set("first", count + 1)]);
    }
    let weight = rng.i64(1..1_000_000);
    let line = format!("ZUNIONSTORE target 1 source WEIGHTS {weight}");
    (line, vec![set("first", 1), set("weight", weight)])
}

fn read_bulk(client: &mut Client) -> Result<State> {
    let mut state = read_keys(client, "bulk:*")?;
    if let count @ 1.. = client.run("ZCARD source")?.integer()? {
        state.insert("source".into(), count.to_string());
    }
    let listing = client.run("ZRANGE target 0 -1 WITHSCORES")?;
    let target: Vec<_> = (listing.pairs()?.into_iter())
        .map(|(member, score)| Ok((member.integer()?, score.integer()?)))
        .collect::<Result<_>>()?;
    if let Some(&(first, score)) = target.first() {
        let weight = score / first;
        let whole = (first..=MEMBERS).map(|number| (number, number * weight));
        ensure!(whole.eq(target), "the target is a mixture");
        state.insert("first".into(), first.to_string());
        state.insert("weight".into(), weight.to_string());
    }
    Ok(state)
}
