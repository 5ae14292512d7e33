//! Starting, refusing to start, stopping, and recovering from a damaged directory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use tempfile::TempDir;
use thermocline_tests::process::{Port, Process, wait_for};
use thermocline_tests::{Client, Program, Server, peers};

use crate::support::{expect, files_under, noise, wait_for_info};

struct Outcome {
    status: ExitStatus,
    stdout: String,
    stderr: String,
}

/// Runs the binary, which must exit by itself.
fn run(args: &[&str]) -> Result<Outcome> {
    let scratch = TempDir::new()?;
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| scratch.path().join(name));
    let mut command = Command::new(peers::binary(Program::Thermocline)?);
    command.args(args).current_dir(&scratch);
    command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
    let status = Process::spawn(command)?.wait()?;
    Ok(Outcome { status, stdout: fs::read_to_string(stdout)?, stderr: fs::read_to_string(stderr)? })
}

/// Asserts that the server will not start on `dir` with `args`, and names the `cause` in one line.
fn assert_refuses(dir: &Path, args: &[&str], cause: &str) -> Result<()> {
    let port = Port::reserve()?;
    let (number, dir) = (port.number.to_string(), dir.to_string_lossy());
    let mut args = args.to_vec();
    // After the file, if there is one, and before the options that may override them.
    let first_option = args.iter().position(|arg| arg.starts_with("--")).unwrap_or(args.len());
    args.splice(first_option..first_option, ["--port", &number, "--dir", &dir]);
    let Outcome { status, stderr, .. } = run(&args)?;
    assert!(status.code().is_some_and(|code| code != 0), "{args:?} gave {status}: {stderr}");
    assert_eq!(stderr.lines().count(), 1, "{args:?} printed {stderr:?}");
    assert!(stderr.contains(cause), "{args:?} printed {stderr:?}, without {cause:?}");
    Ok(())
}

fn contents(dir: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    files_under(dir)?.into_iter().map(|path| Ok((path.clone(), fs::read(path)?))).collect()
}

#[test]
fn help_and_version() -> Result<()> {
    let help = run(&["--help"])?;
    assert!(help.status.success() && help.stderr.is_empty(), "{}", help.stderr);
    for setting in ["port", "dir", "maxmemory", "appendfsync"] {
        assert!(help.stdout.contains(setting), "--help omits {setting}:\n{}", help.stdout);
    }
    assert_eq!(run(&["help"])?.stdout, help.stdout);
    assert_eq!(run(&["help", "check"])?.stdout, run(&["check", "--help"])?.stdout);
    let version = run(&["--version"])?;
    assert!(version.status.success(), "{}", version.stderr);
    assert!(version.stdout.contains(env!("CARGO_PKG_VERSION")), "{}", version.stdout);
    Ok(())
}

#[test]
fn every_clean_shutdown_exits_0_and_keeps_the_data() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[("appendfsync", "no")])?;
    let ways = ["SIGTERM", "SHUTDOWN", "SHUTDOWN NOSAVE", "shutdown save now"];
    for (way, count) in ways.into_iter().zip(1..) {
        // Neither an idle client nor one in the middle of a frame holds the server up.
        let (mut client, mut stalled) = (server.client()?, server.client()?);
        stalled.send_raw(b"*2\r\n$3\r\nGET\r\n$5\r\nab");
        stalled.flush()?;
        expect(&mut client, "INCR shutdowns", &count.to_string())?;
        if way == "SIGTERM" {
            server.stop()?;
        } else {
            client.send_raw(format!("{way}\r\n").as_bytes());
            client.flush()?;
            assert!(client.is_closed()?, "{way} was answered");
            assert_eq!(server.wait()?.code(), Some(0), "{way}");
        }
        server.start_again()?;
    }
    let mut client = server.client()?;
    expect(&mut client, "SHUTDOWN SOON", "-ERR syntax error")?;
    expect(&mut client, "GET shutdowns", "\"4\"")
}

#[test]
fn shutdown_returns_once_the_dump_is_written_and_the_next_server_can_start() -> Result<()> {
    let http = Port::reserve()?;
    let settings = [("http-port", &*http.number.to_string()), ("appendfsync", "no")];
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let mut client = server.client()?;
    client.pipeline((0..500).map(|key| ["SET".into(), key.to_string(), noise(10_000, key)]))?;
    client.send_raw(b"INCR last\r\nSHUTDOWN SAVE\r\n");
    assert_eq!(client.read()?.to_string(), "1");
    assert!(client.is_closed()?);
    File::open(server.dir().join("thermocline"))?.try_lock()?;
    assert!(fs::metadata(server.dir().join("dump.rdb"))?.len() > 4_000_000);
    for port in [server.port(), http.number] {
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    }
    assert!(server.wait()?.success());
    Ok(())
}

#[test]
fn a_shutdown_whose_save_fails_leaves_the_server_running_unless_forced() -> Result<()> {
    for program in [Program::Redis, Program::Thermocline] {
        if program == Program::Redis && peers::skip_without(program)? {
            continue;
        }
        let mut server = Server::start(program, &[])?;
        let mut client = server.client()?;
        fs::create_dir_all(server.dir().join("dump.rdb/in-the-way"))?;
        client.send_raw(b"INCR n\r\nSHUTDOWN SAVE NOW\r\nINCR n\r\n");
        for reply in ["1", "-ERR Errors trying to SHUTDOWN. Check logs.", "2"] {
            assert_eq!(client.read()?.to_string(), reply, "{program:?}");
        }
        expect(&mut server.client()?, "INCR n", "3")?;
        assert!(client.run("SHUTDOWN SAVE FORCE").is_err());
        assert!(server.wait()?.success(), "{}", server.log_tail());
    }
    Ok(())
}

#[test]
fn a_signal_saves_as_configured_and_stops_the_server_even_if_that_fails() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[("shutdown-on-sigterm", "save")])?;
    let dump = server.dir().join("dump.rdb");
    server.restart()?;
    fs::remove_file(&dump)?;
    fs::create_dir(&dump)?;
    server.stop()?;
    assert!(server.log()?.contains("cannot save"), "{}", server.log_tail());
    Ok(())
}

#[test]
fn shutdown_does_not_wait_for_a_slot_among_the_long_commands() -> Result<()> {
    const SLOTS: usize = 8;
    let mut server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    expect(&mut client, "SADD set ''", "1")?;
    let mut busy = (0..SLOTS).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    for client in &mut busy {
        client.send(&["SRANDMEMBER", "set", "-100000000"]);
        client.flush()?;
    }
    wait_for_info(&mut client, "long_commands", SLOTS)?;
    client.send(&["SHUTDOWN"]);
    client.flush()?;
    assert_eq!(server.wait()?.code(), Some(0));
    for client in &mut busy {
        assert!(client.is_closed()?, "a long command ended first");
    }
    Ok(())
}

#[test]
fn a_taken_port_is_refused() -> Result<()> {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = taken.local_addr()?.port().to_string();
    assert_refuses(TempDir::new()?.path(), &["--port", &port], &port)
}

#[test]
fn a_directory_in_use_is_refused() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    server.client()?.run_ok("SET before 1")?;
    assert_refuses(server.dir(), &[], &server.dir().to_string_lossy())?;
    server.client()?.run_ok("SET after 2")?;
    server.kill_and_restart()?;
    expect(&mut server.client()?, "MGET before after", r#"["1", "2"]"#)
}

#[test]
fn an_unknown_format_is_refused_and_left_untouched() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    server.client()?.run_ok("SET kept 1")?;
    server.kill()?;
    let format = server.dir().join("thermocline/FORMAT");
    assert_eq!(fs::read_to_string(&format)?.trim(), "2");
    fs::write(&format, "9876\n")?;
    let before = contents(server.dir())?;
    assert_refuses(server.dir(), &[], "9876")?;
    assert!(contents(server.dir())? == before, "the directory has changed");
    fs::write(&format, "2\n")?;
    server.start_again()?;
    expect(&mut server.client()?, "GET kept", "\"1\"")
}

#[test]
fn bad_settings_are_refused() -> Result<()> {
    let dir = TempDir::new()?;
    for (name, value) in [
        ("no-such-setting", "1"),
        ("port", "70000"),
        ("maxmemory", "lots"),
        ("maxmemory", "1mb"),
        ("appendfsync", "sometimes"),
        ("appendfsync", "two\nlines"),
        ("databases", "0"),
        ("hash-max-listpack-entries", "-1"),
    ] {
        assert_refuses(dir.path(), &[&format!("--{name}"), value], name)?;
    }
    assert_refuses(dir.path(), &["--maxmemory"], "maxmemory")?;
    assert_refuses(dir.path(), &["absent.conf"], "absent.conf")?;
    assert!(files_under(dir.path())?.is_empty(), "a refused start left files behind");
    Ok(())
}

#[test]
fn options_override_the_file() -> Result<()> {
    let (dir, port) = (TempDir::new()?, Port::reserve()?);
    let file = dir.path().join("my settings.conf");
    let text = "# Saved on Windows.\r\n\r\n  MaxMemory\t100MB \r\nappendfsync no\r\nport";
    fs::write(&file, format!("{text} {}", port.number))?;
    let mut command = Command::new(peers::binary(Program::Thermocline)?);
    command.arg(&file).args(["--appendfsync", "everysec", "--loglevel", "nothing"]);
    command.current_dir(&dir);
    let _process = Process::spawn(command)?;
    let mut client = wait_for("the server to listen", || Ok(Client::connect(port.number).ok()))?;
    wait_for_info(&mut client, "loading", 0)?;
    expect(&mut client, "CONFIG GET maxmemory", r#"["maxmemory", "104857600"]"#)?;
    expect(&mut client, "CONFIG GET appendfsync", r#"["appendfsync", "everysec"]"#)?;
    assert!(dir.path().join("thermocline/FORMAT").is_file(), "dir is not the working directory");
    Ok(())
}

/// The last journal segment that holds anything, its bytes, and where its preallocated zeros begin.
fn journal_tail(server: &Server) -> Result<(PathBuf, Vec<u8>, usize)> {
    let segments = contents(&server.dir().join("thermocline/journal"))?;
    let mut written = segments.into_iter().filter_map(|(path, bytes)| {
        let last = bytes.iter().rposition(|&byte| byte != 0)?;
        (path.extension()? == "journal").then_some((path, bytes, last + 1))
    });
    written.next_back().context("the journal is empty")
}

#[test]
fn a_torn_journal_tail_is_dropped() -> Result<()> {
    let tears: [fn(&mut Vec<u8>, usize); 3] = [
        |bytes, end| bytes[end - 100..end].fill(0),
        |bytes, end| bytes[end - 100] ^= 1,
        |bytes, end| bytes.truncate(end - 100),
    ];
    for tear in tears {
        let mut server = Server::start(Program::Thermocline, &[])?;
        let mut client = server.client()?;
        client.run_ok("SET early 1")?;
        client.run_ok("CONFIG SET appendfsync no")?;
        client.run_ok(&format!("MSET early 2 torn {}", noise(1000, 0)))?;
        server.kill()?;
        let (path, mut bytes, end) = journal_tail(&server)?;
        tear(&mut bytes, end);
        fs::write(path, bytes)?;

        server.start_again()?;
        expect(&mut server.client()?, "MGET early torn", r#"["1", nil]"#)?;
        // What is left of the torn record must not hide or damage the records that follow.
        server.client()?.run_ok("SET late 3")?;
        server.kill_and_restart()?;
        expect(&mut server.client()?, "MGET early torn late", r#"["1", nil, "3"]"#)?;
    }
    Ok(())
}

#[test]
fn damage_before_the_journal_tail_is_refused() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    for number in 0..10 {
        client.run_ok(&format!("SET key:{number} {}", noise(1000, number)))?;
    }
    server.kill()?;
    let (path, mut bytes, end) = journal_tail(&server)?;
    bytes[end / 2] ^= 1;
    fs::write(&path, &bytes)?;
    assert_refuses(server.dir(), &[], "journal")?;

    // The refusal cost nothing: once the file is repaired, all the data is there.
    bytes[end / 2] ^= 1;
    fs::write(&path, &bytes)?;
    server.start_again()?;
    expect(&mut server.client()?, "DBSIZE", "10")
}
