//! Set algebra gives Redis's results, from the smallest inputs to those beyond the workspace.

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, abridged, expect, fill, on_both, seed};

/// Each size is there as a set and as a sorted set: `s40` and `z40`. They are chosen so that inputs
/// are merged, probed, and both in one command.
const SIZES: &[usize] = &[40, 700, 1100, 2500, 3000, 9500];
const UNIVERSE: usize = 10_000;

const COMMANDS: &str = "
    SUNION s3000 s40 s2500 nothing
    SINTER s9500 s3000 s1100 s2500
    SINTER s9500 s700
    SDIFF s1100 s9500 s700 s40
    SDIFF s3000 s3000
    SINTERCARD 2 s3000 s2500
    SINTERCARD 2 s3000 s2500 LIMIT 7
    SINTERCARD 2 s3000 s2500 LIMIT 500
    SINTERCARD 3 s3000 s2500 s1100 LIMIT 100
    SUNIONSTORE target s3000 s2500 s1100
    SDIFFSTORE target target s700 s2500
    SINTERSTORE target target s9500
    SINTERSTORE target target s40
    ZUNION 4 z3000 z1100 s700 z2500 WEIGHTS 0.1 0.7 0.3 1e3 WITHSCORES
    ZINTER 4 z9500 z3000 z1100 s9500 WEIGHTS 0.1 0.7 0.3 1e3 WITHSCORES
    ZINTER 3 z2500 z2500 z3000 AGGREGATE MAX WEIGHTS 1 2 3 WITHSCORES
    ZDIFF 4 z1100 z9500 s2500 z40 WITHSCORES
    ZINTERCARD 2 z9500 s1100
    ZINTERCARD 2 z9500 z3000 LIMIT 20
    ZUNIONSTORE target 3 z3000 z2500 s1100 AGGREGATE MIN
    ZUNIONSTORE target 1 target WEIGHTS -0.3
    ZINTERSTORE target 2 target z9500
    ZDIFFSTORE target 2 target s3000
    ZRANGESTORE target target 100 -100 REV
    ZRANGESTORE target z3000 500 +inf BYSCORE LIMIT 10 20";

#[test]
fn beyond_the_workspace() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let settings = [NO_FSYNC, &[("max-dirty-size", "32kb")]].concat();
    let servers =
        [Server::start(Program::Redis, &[])?, Server::start(Program::Thermocline, &settings)?];
    let mut clients = [servers[0].client()?, servers[1].client()?];
    let mut rng = Rng::with_seed(seed()?);
    for &size in SIZES {
        let members = rng.choose_multiple(0..UNIVERSE, size).into_iter();
        let pairs: Vec<_> =
            members.map(|it| [(1.0 + rng.f64() * 1000.0).to_string(), format!("m{it}")]).collect();
        for client in &mut clients {
            fill(client, &format!("ZADD z{size}"), pairs.iter().cloned())?;
            fill(client, &format!("SADD s{size}"), pairs.iter().map(|pair| [pair[1].clone()]))?;
        }
    }
    let sample: String = (0..UNIVERSE).step_by(7).map(|number| format!(" m{number}")).collect();
    for command in COMMANDS.lines().map(str::trim).filter(|line| !line.is_empty()) {
        compare(&mut clients, command)?;
        if command.contains("STORE") {
            let (list, look_up) = match &command[..1] {
                "S" => ("SMEMBERS target", "SMISMEMBER"),
                _ => ("ZRANGE target 0 -1 WITHSCORES", "ZMSCORE"),
            };
            compare(&mut clients, list)?;
            compare(&mut clients, &format!("{look_up} target{sample}"))?;
        }
    }
    Ok(())
}

fn compare([redis, ours]: &mut [Client; 2], line: &str) -> Result<()> {
    let [mut expected, mut actual] = [redis.run(line)?, ours.run(line)?];
    if let (Reply::Array(expected), Reply::Array(actual)) = (&mut expected, &mut actual)
        && line.starts_with('S')
        && !line.starts_with("SMISMEMBER")
    {
        expected.sort_unstable();
        actual.sort_unstable();
    }
    ensure!(
        expected == actual && !actual.is_error(),
        "{}\nRedis: {}\nours:  {}",
        abridged(line, 100),
        abridged(&expected, 300),
        abridged(&actual, 300)
    );
    Ok(())
}

/// Redis promises no order, but its users see this one, and their tests come to rely on it.
#[test]
fn small_sets_keep_the_order_of_redis() -> Result<()> {
    on_both(|server| {
        let client = &mut server.client()?;
        for (line, reply) in [
            ("SADD numbers 10 -3 9 -20 -4", "5"),
            ("SADD mixed 9 2 b 1 a", "5"),
            ("SADD more 7 -30", "2"),
            ("SMEMBERS numbers", r#"["-20", "-4", "-3", "9", "10"]"#),
            ("SMEMBERS mixed", r#"["2", "9", "b", "1", "a"]"#),
            ("SUNION numbers more", r#"["-30", "-20", "-4", "-3", "7", "9", "10"]"#),
            ("SUNIONSTORE both mixed more", "7"),
            ("SMEMBERS both", r#"["2", "9", "b", "1", "a", "-30", "7"]"#),
            ("SINTER both mixed", r#"["2", "9", "b", "1", "a"]"#),
            ("SUNIONSTORE both numbers more", "7"),
            ("SADD both 8", "1"),
            ("SMEMBERS both", r#"["-30", "-20", "-4", "-3", "7", "8", "9", "10"]"#),
        ] {
            expect(client, line, reply)?;
        }
        Ok(())
    })
}
