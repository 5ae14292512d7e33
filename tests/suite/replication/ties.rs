//! A replica of Redis or Valkey stores what its primary stored, also where ties decide.

use anyhow::Result;
use fastrand::Rng;
use thermocline_tests::Program;
use thermocline_tests::client::{encode, split};
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;

use super::Node;
use crate::support::seed;

/// Runs `test` on a primary of each kind, and a replica of it with `settings`.
pub(super) fn behind_peers(
    settings: Settings,
    test: impl Fn(&mut Node, &mut Node) -> Result<()>,
) -> Result<()> {
    for program in [Program::Redis, Program::Valkey] {
        if !skip_without(program)? {
            let mut primary = Node::start(program, &[])?;
            let mut replica = Node::start(Program::Thermocline, settings)?;
            replica.follow(&mut primary)?;
            test(&mut primary, &mut replica)?;
        }
    }
    Ok(())
}

/// Runs `line`, which writes `result`, and expects the same on both after so many full copies.
#[track_caller]
fn expect_same(primary: &mut Node, replica: &mut Node, line: &str, copies: u32) -> Result<()> {
    let before = primary.syncs()?.0;
    primary.client.run(line)?.integer()?;
    replica.catch_up(primary)?;
    let read = match primary.client.run("TYPE result")?.to_string().as_str() {
        "+list" => "LRANGE result 0 -1",
        _ => "ZRANGE result 0 -1",
    };
    assert_eq!(replica.client.run(read)?, primary.client.run(read)?, "{line}");
    assert_eq!(primary.syncs()?.0 - before, copies, "{line}: {}", replica.server.log_tail());
    Ok(())
}

fn words(count: usize, word: impl FnMut(usize) -> String) -> String {
    (0..count).map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_part_of_an_order_is_chosen_as_the_primary_chose_it() -> Result<()> {
    behind_peers(&[], |primary, replica| {
        let mut rng = Rng::with_seed(seed()?);
        for len in [2, 6, 7, 8, 9, 23, 40, 41, 42, 100, 333, 1500] {
            for distinct in [1, 3, len / 3 + 1] {
                let places = words(len, |index| {
                    let spot = rng.usize(..distinct);
                    format!("13.{:03} 38.{} e{index}", spot * 7 % 1000, spot % 3)
                });
                let weights = words(len, |index| format!("w:e{index} {}", rng.usize(..distinct)));
                primary.client.run_ok("FLUSHALL")?;
                primary.client.run(&format!("GEOADD places {places}"))?.integer()?;
                primary.client.run_ok(&format!("MSET {weights}"))?;
                // Some elements have no weight, and some come twice.
                let elements = words(len, |_| format!("e{}", rng.usize(..len + len / 4)));
                primary.client.run(&format!("RPUSH list {elements}"))?.integer()?;
                for order in ["ASC", "DESC"] {
                    let (offset, count) = (rng.usize(..len), rng.usize(1..len));
                    let around = "FROMLONLAT 13.3 38.1 BYBOX 300 300 km";
                    for line in [
                        format!(
                            "SORT list BY w:* ALPHA {order} LIMIT {offset} {count} STORE result"
                        ),
                        format!("SORT list BY w:* {order} LIMIT {offset} {count} STORE result"),
                        format!("GEOSEARCHSTORE result places {around} {order} COUNT {count}"),
                        format!("GEOSEARCHSTORE result places {around} {order} COUNT {count} ANY"),
                        format!("GEORADIUSBYMEMBER places e0 60 km COUNT {count} STOREDIST result"),
                    ] {
                        expect_same(primary, replica, &line, 0)?;
                    }
                }
            }
        }
        Ok(())
    })
}

#[test]
fn a_choice_that_cannot_be_repeated_brings_a_full_copy() -> Result<()> {
    // It leaves a command the memory to sort 256 elements.
    behind_peers(&[("max-dirty-size", "4kb")], |primary, replica| {
        let elements = words(300, |index| format!("e{index}"));
        for line in [
            format!("SADD set {elements}"),
            format!("RPUSH list {elements}"),
            format!("GEOADD places 13.2 38 near {}", words(300, |index| format!("13 38 e{index}"))),
            "MSET w:e1 a w:e2 b".into(),
            "ZADD ordered 1 b 2 a 3 d 4 c".into(),
            "ZADD result 1 c 2 a 3 d 4 b".into(),
        ] {
            assert!(!primary.client.run(&line)?.is_error());
        }
        let search = "GEOSEARCHSTORE result places FROMLONLAT 13.3 38 BYRADIUS 99 km";
        for (line, copies) in [
            ("ZREMRANGEBYLEX result [a [c", 1),
            ("ZRANGESTORE result ordered [c + BYLEX", 0),
            ("SORT set BY nosort LIMIT 5 9 STORE result", 0),
            ("SORT set BY w:* ALPHA DESC LIMIT 0 2 STORE result", 0),
            ("SORT set BY w:* ALPHA DESC LIMIT 0 3 STORE result", 1),
            ("SORT list BY w:* ALPHA LIMIT 0 3 STORE result", 1),
            (&format!("{search} COUNT 1"), 0),
            (&format!("{search} COUNT 2"), 1),
        ] {
            expect_same(primary, replica, line, copies)?;
            // The pause before a copy would otherwise double each time.
            replica.client.run("CLIENT KILL TYPE master")?;
            replica.catch_up(primary)?;
        }
        replica.wait_for_log("its result cannot be repeated here")
    })
}

#[test]
fn an_append_only_file_with_such_a_choice_is_refused_with_the_way_out() -> Result<()> {
    let script = r#"EVAL "redis.call('SET', 'result', redis.pcall('SMEMBERS', 'set')[1])" 0"#;
    for (write, cause) in [
        ("SORT set BY w:* ALPHA LIMIT 0 1 STORE result", "equal weights in a hash table"),
        (script, "a reply that a script has read"),
    ] {
        let mut log = Vec::new();
        for line in ["SADD set c b a", write] {
            encode(&split(line)?, &mut log);
        }
        let Node { mut server, .. } = Node::ours()?;
        server.stop()?;
        std::fs::write(server.dir().join("appendonly.aof"), log)?;
        server.spawn_again()?;
        assert_eq!(server.wait()?.code(), Some(1));
        let message = format!("{cause}. Have Redis load the file and SAVE");
        assert!(server.log()?.contains(&message), "{}", server.log_tail());
    }
    Ok(())
}
