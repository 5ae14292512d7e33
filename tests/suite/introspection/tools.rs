use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::{Program, Server};

use super::start;
use crate::support::expect;

fn tool(server: &Server, name: &str, args: &[&str]) -> Result<Command> {
    let mut command = Command::new(redis_tool(name)?);
    command.args(["-h", "127.0.0.1", "-p", &server.port().to_string()]).args(args);
    Ok(command)
}

/// What a tool prints, which must be no warning.
fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let (text, warnings) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(output.status.success() && warnings.is_empty(), "{command:?}: {text}{warnings}");
    Ok(text)
}

#[test]
fn redis_cli_loads_scans_and_weighs() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let server = start()?;
    let input = server.dir().join("commands");
    let sets: String = (0..300).map(|number| format!("SET key:{number} v\r\n")).collect();
    fs::write(&input, sets + "SET long 0123456789\r\nRPUSH list a b c\r\nXADD log * f v\r\n")?;
    let cli = |args| tool(&server, "redis-cli", args);
    let loaded = output(cli(&["--pipe"])?.stdin(fs::File::open(input)?))?;
    assert!(loaded.contains("errors: 0, replies: 303"), "{loaded}");
    server.client()?.run_ok("DEBUG EVICT")?;

    assert_eq!(output(&mut cli(&["--scan", "--pattern", "key:*"])?)?.lines().count(), 300);
    let big = output(&mut cli(&["--bigkeys"])?)?;
    assert!(big.contains(r#"string found "long" has 10 bytes"#), "{big}");
    assert!(big.contains(r#"list found "list" has 3 items"#), "{big}");
    let heavy = output(&mut cli(&["--memkeys"])?)?;
    assert!(
        heavy.contains("Sampled 303 keys") && heavy.contains(r#"stream found "log""#),
        "{heavy}"
    );

    let mut stat = cli(&["--stat", "-i", "0.01"])?.stdout(Stdio::piped()).spawn()?;
    let row = stat.stdout.take().and_then(|rows| BufReader::new(rows).lines().nth(2));
    stat.kill()?;
    stat.wait()?;
    let row = row.context("no row")??;
    assert!(row.starts_with("303 ") && !row.contains("-9223372036854775808"), "{row}");
    Ok(())
}

#[test]
fn redis_cli_builds_its_hints_from_the_docs() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let server = start()?;
    for (typed, hint) in [
        ("zadd k nx ", "[GT|LT] [CH] [INCR] score member [score member ...]"),
        ("xread count 1 ", "[BLOCK milliseconds] STREAMS key [key ...] id [id ...]"),
        ("client pause ", "timeout [WRITE|ALL]"),
        ("latency histogram ", "[command [command ...]]"),
    ] {
        assert_eq!(output(&mut tool(&server, "redis-cli", &["--test_hint", typed])?)?.trim(), hint);
    }
    Ok(())
}

#[test]
fn redis_benchmark_runs_without_a_warning() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let server = start()?;
    let report = output(&mut tool(&server, "redis-benchmark", &["-n", "200", "-q"])?)?;
    assert!(report.contains("XADD") && !report.contains("WARN"), "{report}");
    expect(&mut server.client()?, "INFO errorstats", r##""# Errorstats\r\n""##)
}
