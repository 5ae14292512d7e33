//! Compares everything that the two servers hold, to catch damage that no command has read yet.

use anyhow::{Context, Result};

use super::draft::{Command, Unit};
use super::generators::GROUPS;
use super::pair::{Pair, Step};
use super::rules::Rule;

/// The databases that generators use.
pub const DATABASES: [&str; 3] = ["0", "1", "15"];

/// Where each server restores what the other has dumped.
const COPY: &[u8] = b"restored";

pub fn compare(pair: &mut Pair) -> Result<()> {
    let selected = pair.database()?;
    for database in DATABASES {
        pair.run(Command::new(&["SELECT", database], Rule::Exact))?;
        pair.run(Command::new(&["DBSIZE"], Rule::Exact))?;
        pair.run(Command::new(&["KEYS", "*"], Rule::AnyOrder))?;
        let mut keys = pair.oracle.run("KEYS *")?.items()?.to_vec();
        keys.sort_unstable();
        let mut steps = Vec::new();
        for key in keys {
            let key = key.bytes()?;
            let kind = pair.oracle.call(&[b"TYPE", key])?;
            let kind = kind.text()?;
            let reads = (GROUPS.iter().find_map(|it| it.reads.filter(|(it, _)| *it == kind)))
                .with_context(|| format!("no command group says how to read a {kind}"))?;
            let common = [
                ("TYPE KEY", Rule::Exact),
                ("PEXPIRETIME KEY", Rule::Deadline(Unit::Milliseconds)),
            ];
            for &(template, rule) in common.iter().chain(reads.1) {
                steps.push(Step::Both(Command::on_key(template, key, rule)));
            }
            let is_unused = kind == "stream" && is_unused_stream(pair, key)?;
            pair.restore_from_each_other(key, COPY)?;
            let digest = ("DEBUG DIGEST-VALUE KEY", Rule::Exact);
            let reads =
                reads.1.iter().filter(|_| !is_unused).chain([&digest, &("DEL KEY", Rule::Exact)]);
            let reads = reads.map(|&(template, rule)| Command::on_key(template, COPY, rule));
            pair.pipeline(reads.map(Step::Both).collect())
                .with_context(|| format!("in the copy of {}", key.escape_ascii()))?;
        }
        pair.pipeline(steps)?;
    }
    pair.run(Command::new(&["SELECT", &selected], Rule::Exact))
}

/// Whether a stream has never had an entry. Its dump may be of an old version, on loading which
/// Redis records the highest id as the first.
fn is_unused_stream(pair: &mut Pair, key: &[u8]) -> Result<bool> {
    let info = pair.oracle.call(&[&b"XINFO"[..], b"STREAM", key])?;
    for (name, value) in info.pairs()? {
        if name.text()? == "entries-added" {
            return Ok(value.integer()? == 0);
        }
    }
    Ok(false)
}
