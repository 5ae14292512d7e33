use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Program, Reply, Server};

use super::start;
use crate::support::expect;

/// The flags that mean something on this server.
const FLAGS: &str = "write readonly denyoom admin pubsub noscript blocking stale skip_slowlog fast \
    no_auth movablekeys";

/// Our own commands, and those of Redis 8.10.
const UNKNOWN: &str = "backup preload lmovem blmovem sunioncard sdiffcard cluster|change \
    cluster|deliver cluster|hold-shard cluster|hold-slots cluster|probes cluster|report \
    cluster|slot-sizes cluster|stage";

/// By name: the arity, flags, key positions, categories and tips.
fn summarize(entries: &[Reply], summaries: &mut BTreeMap<String, String>) -> Result<()> {
    for entry in entries {
        let [name, arity, flags, first, last, step, categories, tips, _, subcommands] =
            entry.items()?
        else {
            panic!("{entry}")
        };
        let flags: Vec<_> = flags.items()?.iter().map(Reply::text).collect::<Result<_>>()?;
        let mut flags: Vec<_> =
            flags.into_iter().filter(|flag| FLAGS.split(' ').any(|it| it == *flag)).collect();
        // Only data that grows is ever refused for lack of disk space.
        flags.retain(|flag| *flag != "denyoom" || !categories.to_string().contains("@pubsub"));
        // A script may not administer a cluster, since that waits for etcd.
        let runs_cluster = name.text()?.starts_with("cluster|") && flags.contains(&"admin");
        flags.retain(|flag| *flag != "noscript" || !runs_cluster);
        let tips = BTreeSet::from_iter(tips.items()?.iter().map(Reply::to_string));
        let summary = format!("{arity} {flags:?} {first} {last} {step} {categories} {tips:?}");
        summaries.insert(name.text()?.into(), summary);
        summarize(subcommands.items()?, summaries)?;
    }
    Ok(())
}

#[test]
fn every_command_is_declared_as_in_redis() -> Result<()> {
    if skip_without(Program::Redis)? || skip_without(Program::Valkey)? {
        return Ok(());
    }
    let [ours, redis, valkey] =
        [Program::Thermocline, Program::Redis, Program::Valkey].map(|program| -> Result<_> {
            let (server, mut summaries) = (Server::start(program, &[])?, BTreeMap::new());
            summarize(server.client()?.run("COMMAND")?.items()?, &mut summaries)?;
            Ok(summaries)
        });
    let (ours, mut theirs) = (ours?, valkey?);
    theirs.extend(redis?);
    // Redis declares no subcommands of DEBUG, and this build of it has no modules.
    let is_ours_alone = |name: &str| {
        ["debug", "usage"].iter().any(|it| name.starts_with(it))
            || UNKNOWN.split(' ').any(|it| it == name)
            || name.contains('.')
    };
    let differences: Vec<_> = (ours.iter())
        .filter(|(name, summary)| !is_ours_alone(name) && theirs.get(*name) != Some(summary))
        .map(|(name, summary)| {
            format!(
                "{name}\n  ours   {summary}\n  theirs {}",
                theirs.get(name).map_or("", String::as_str)
            )
        })
        .collect();
    assert!(ours.len() > 250 && differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}

#[test]
fn the_subcommands_agree_on_what_exists() -> Result<()> {
    let server = start()?;
    let mut client = server.client()?;
    for protocol in ["2", "3"] {
        client.call(&["HELLO", protocol])?;
        let (table, mut names) = (client.run("COMMAND")?, BTreeMap::new());
        summarize(table.items()?, &mut names)?;
        expect(&mut client, "COMMAND COUNT", &table.items()?.len().to_string())?;
        assert_eq!(client.run("COMMAND DOCS")?.pairs()?.len(), table.items()?.len());
        assert_eq!(client.run("COMMAND LIST")?.items()?.len(), names.len());
    }
    Ok(())
}

#[test]
fn key_specs_are_redis_s_where_they_can_be() -> Result<()> {
    crate::support::on_both(|server| {
        let info = server.client()?.run("COMMAND INFO zunion")?;
        let expected = r#"[["flags", [+RO, +access], "begin_search", ["type", "index", "spec", ["index", 1]], "find_keys", ["type", "keynum", "spec", ["keynumidx", 0, "firstkey", 1, "keystep", 1]]]]"#;
        assert_eq!(info.items()?[0].items()?[8].to_string(), expected);
        Ok(())
    })
}
