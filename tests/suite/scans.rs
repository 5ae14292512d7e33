//! A walk returns every element that was there throughout, and none that never was during it,
//! whatever happens between its pages.

use std::collections::BTreeSet;

use anyhow::Result;
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::{Program, Server};

use crate::support::{NO_FSYNC, TINY, scan_page, seed};

#[test]
fn scan() -> Result<()> {
    keeps_its_guarantees("SCAN", 1, "SET NAME 1", "DEL NAME")
}

#[test]
fn hscan() -> Result<()> {
    keeps_its_guarantees("HSCAN key", 2, "HSET key NAME 1", "HDEL key NAME")
}

#[test]
fn zscan() -> Result<()> {
    // Adding a member again gives it another score, and so another rank.
    keeps_its_guarantees("ZSCAN key", 2, "ZINCRBY key 1 NAME", "ZREM key NAME")
}

#[test]
fn a_step_is_a_long_command_only_if_it_needs_more_than_a_short_page() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    client.pipeline((0..600).map(|it| ["SET".into(), format!("key:{it}"), "1".into()]))?;
    client.run_ok("DEBUG EVICT")?;
    client.run_ok("RENAME key:60 key:600")?;
    for (count, is_long) in [(100, false), (1000, true)] {
        let before = client.info("tiers", "long_commands")?;
        let (mut cursor, mut found) = (None, Vec::new());
        while cursor != Some(0) {
            let step = format!("SCAN {} MATCH key:60* COUNT {count}", cursor.unwrap_or(0));
            let reply = client.run(&step)?;
            let (next, page) = scan_page(&reply)?;
            cursor = Some(next);
            found.extend(page.iter().map(|name| name.text().map(str::to_owned)));
        }
        assert_eq!(found.into_iter().collect::<Result<Vec<_>>>()?, ["key:600"]);
        assert_eq!(client.info("tiers", "long_commands")? != before, is_long, "COUNT {count}");
    }
    Ok(())
}

/// `add` and `remove` have `NAME` in place of the element. A page has `width` replies to each.
fn keeps_its_guarantees(scan: &str, width: usize, add: &str, remove: &str) -> Result<()> {
    let mut rng = Rng::with_seed(seed()?);
    let settings = [NO_FSYNC, TINY, &[("max-dirty-size", "32kb")]].concat();
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let (mut walker, mut writer) = (server.client()?, server.client()?);
    let command = |template: &str, name: &str| split(&template.replace("NAME", name));
    let names = |prefix: &str, count| (0..count).map(|it| format!("{prefix}{it}")).collect();
    let [stable, gone, passing]: [Vec<String>; 3] =
        [names("stable", 600), names("gone", 300), names("passing", 600)];
    for (template, names) in [(add, &stable), (add, &gone), (add, &passing), (remove, &gone)] {
        let commands = names.iter().map(|name| command(template, name));
        writer.pipeline(commands.collect::<Result<Vec<_>>>()?)?;
        if template == add {
            writer.run_ok("DEBUG EVICT")?;
        }
    }

    let (mut cursor, mut pages, mut found) = (0, 0, BTreeSet::new());
    let mut last_page: Vec<String> = Vec::new();
    while cursor != 0 || pages == 0 {
        // Remove what the cursor has just passed, add and remove elsewhere, and rewrite some.
        let mut changes: Vec<_> = last_page
            .iter()
            .filter(|it| it.starts_with("passing"))
            .map(|it| (remove, it))
            .collect();
        for _ in 0..10 {
            changes.push(([add, remove][rng.usize(..2)], &passing[rng.usize(..passing.len())]));
            changes.push((add, &stable[rng.usize(..stable.len())]));
        }
        for (template, name) in &changes {
            writer.send(&command(template, name)?);
        }
        writer.flush()?;
        let reply = walker.run(&format!("{scan} {cursor} COUNT 20"))?;
        for _ in changes {
            assert!(!writer.read()?.is_error());
        }

        let page;
        (cursor, page) = scan_page(&reply)?;
        last_page = page.chunks(width).map(|it| Ok(it[0].text()?.into())).collect::<Result<_>>()?;
        found.extend(last_page.clone());
        pages += 1;
        assert!(pages < 1000, "the walk does not end");
        if pages % 20 == 10 {
            server.kill_and_restart()?;
            (walker, writer) = (server.client()?, server.client()?);
        } else if pages % 4 == 0 {
            writer.run_ok("DEBUG EVICT")?;
        }
    }
    assert!(pages > 20, "COUNT 20 gave only {pages} pages");
    found.retain(|name| !name.starts_with("passing"));
    let stable = BTreeSet::from_iter(stable);
    let wrong: Vec<_> = found.symmetric_difference(&stable).collect();
    assert!(wrong.is_empty(), "missed, or returned though absent: {wrong:?}");
    Ok(())
}
