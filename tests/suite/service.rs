//! Running from a redis.conf, in the background, under systemd and on a Unix socket.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use thermocline_tests::peers::{self, skip_without};
use thermocline_tests::process::{Process, wait_for};
use thermocline_tests::{Program, Reply};

/// A folder for a server that reads `redis.conf` and listens only on the Unix socket `socket`.
struct Home(TempDir);

impl Home {
    fn with(configuration: &str) -> Result<Self> {
        let home = Self(TempDir::new()?);
        fs::write(home.path("redis.conf"), configuration)?;
        Ok(home)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.path(name)).with_context(|| name.to_owned())
    }

    fn command(&self, file: impl Into<PathBuf>) -> Result<Command> {
        let mut command = Command::new(peers::binary(Program::Thermocline)?);
        command.arg(file.into()).arg("--dir").arg(self.0.path()).env_remove("NOTIFY_SOCKET");
        command.args(["--port", "0", "--unixsocket", "socket", "--pidfile", "pid"]);
        let output = File::options().create(true).append(true).open(self.path("output"))?;
        command.stdout(output.try_clone()?).stderr(output);
        Ok(command)
    }

    fn spawn(&self) -> Result<Process> {
        Process::spawn(self.command(self.path("redis.conf"))?)
    }

    fn run(&self, line: &str) -> Result<String> {
        let is_ready = |reply: String| (!reply.starts_with("-LOADING")).then_some(());
        let ping = || Ok(self.run_at_once("PING").ok().and_then(is_ready));
        wait_for("the server to serve", ping).with_context(|| self.output())?;
        self.run_at_once(line)
    }

    fn run_at_once(&self, line: &str) -> Result<String> {
        let mut stream = UnixStream::connect(self.path("socket"))?;
        stream.write_all(format!("{line}\r\n").as_bytes())?;
        Ok(Reply::read(&mut BufReader::new(stream))?.to_string())
    }

    fn output(&self) -> String {
        self.read("output").unwrap_or_default()
    }
}

/// A daemon is nobody's child, so it is stopped through its pid file.
struct Daemon<'h>(&'h Home);

impl Daemon<'_> {
    fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.0.read("pid")?.trim().parse()?).context("bad pid")?;
        Ok(kill_process(pid, signal)?)
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
    }
}

#[test]
fn the_stock_file_of_redis_starts_the_server() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let stock = peers::binary(Program::Redis)?.with_file_name("../etc/redis.conf");
    let text = fs::read_to_string(stock)?;
    let home = Home::with(&text)?;
    let _server = home.spawn()?;
    assert_eq!(home.run("CONFIG GET appendonly")?, r#"["appendonly", "yes"]"#);
    assert_eq!(home.output().matches("rdbcompression").count(), 1, "{}", home.output());
    assert!(home.output().contains("'appendonly no' has no effect"), "{}", home.output());

    assert_eq!(home.run("CONFIG SET timeout 77")?, "+OK");
    assert_eq!(home.run("CONFIG REWRITE")?, "+OK");
    let rewritten = home.read("redis.conf")?;
    let changed = text.lines().zip(rewritten.lines()).filter(|(old, new)| old != new);
    let names: Vec<_> = changed.filter_map(|(_, new)| new.split(' ').next()).collect();
    assert_eq!(names, ["port", "timeout", "pidfile", "dir"]);
    Ok(())
}

#[test]
fn neither_appendonly_no_nor_save_turns_the_journal_off() -> Result<()> {
    let home = Home::with("appendonly no\nsave \"\"\n")?;
    let server = home.spawn()?;
    assert_eq!(home.run("SET a 1")?, "+OK");
    assert_eq!(home.run("CONFIG SET appendonly no save \"60 1\"")?, "+OK");
    assert_eq!(home.run("SET b 2")?, "+OK");
    // The kill also leaves a stale socket and pid file.
    drop(server);
    let _server = home.spawn()?;
    assert_eq!(home.run("MGET a b")?, r#"["1", "2"]"#);
    Ok(())
}

#[test]
fn a_daemon_is_ready_when_its_command_returns() -> Result<()> {
    let home = Home::with("daemonize yes\nlogfile log\nunixsocketperm 660\n")?;
    let daemon = Daemon(&home);
    assert!(home.spawn()?.wait()?.success(), "{}", home.output());
    assert!(home.read("log")?.contains("Ready to accept connections"));
    assert_eq!(fs::metadata(home.path("socket"))?.permissions().mode() & 0o777, 0o660);
    let pid = home.read("pid")?;
    assert!(home.run("INFO server")?.contains(&format!("process_id:{}", pid.trim())));

    assert_eq!(home.spawn()?.wait()?.code(), Some(1));
    assert!(home.output().ends_with("the socket is in use\n"), "{}", home.output());
    assert_eq!(home.read("pid")?, pid);

    fs::rename(home.path("log"), home.path("log.1"))?;
    daemon.signal(Signal::HUP)?;
    assert_eq!(home.run("PING")?, "+PONG");
    daemon.signal(Signal::TERM)?;
    wait_for("the pid file to go", || Ok((!home.path("pid").exists()).then_some(())))?;
    assert!(home.read("log")?.contains("all data is saved") && !home.path("socket").exists());
    Ok(())
}

#[test]
fn systemd_is_told_and_keeps_the_process_that_it_started() -> Result<()> {
    let home = Home::with("daemonize yes\nsupervised auto\n")?;
    let systemd = UnixDatagram::bind(home.path("notify"))?;
    systemd.set_read_timeout(Some(Duration::from_secs(60)))?;
    let next_message = || -> Result<String> {
        let mut message = [0; 256];
        let len = systemd.recv(&mut message)?;
        Ok(String::from_utf8_lossy(&message[..len]).into_owned())
    };
    let mut command = home.command(home.path("redis.conf"))?;
    command.env("NOTIFY_SOCKET", home.path("notify"));
    let mut server = Process::spawn(command)?;
    assert!(next_message()?.starts_with("READY=1\n"));
    assert_eq!(home.read("pid")?, format!("{}\n", server.id()));
    server.signal(Signal::TERM)?;
    assert_eq!(next_message()?, "STOPPING=1\n");
    assert!(server.wait()?.success());
    Ok(())
}

#[test]
fn a_dash_reads_standard_input() -> Result<()> {
    let home = Home::with("timeout 12\n")?;
    let mut command = home.command("-")?;
    command.stdin(File::open(home.path("redis.conf"))?);
    let _server = Process::spawn(command)?;
    assert_eq!(home.run("CONFIG GET timeout")?, r#"["timeout", "12"]"#);
    assert_eq!(home.run("CONFIG REWRITE")?, "-ERR The server is running without a config file");
    Ok(())
}

#[test]
fn what_cannot_work_stops_the_start() -> Result<()> {
    for (text, cause) in [
        ("\nrename-command FLUSHAL \"\"", "redis.conf:2: rename-command: there is no such command"),
        ("rename-command GET set", "redis.conf:1: rename-command: another command has"),
        ("logfile absent/log", "cannot open the logfile"),
        ("tls-port 1", "tls-port needs tls-cert-file"),
        ("", "a file that is not a socket is in the way"),
    ] {
        let home = Home::with(text)?;
        fs::write(home.path("socket"), "precious")?;
        assert_eq!(home.spawn()?.wait()?.code(), Some(1), "{text}");
        assert!(home.output().contains(cause), "{}", home.output());
        assert_eq!(home.read("socket")?, "precious");
    }
    Ok(())
}

#[test]
fn a_rewrite_saves_the_users() -> Result<()> {
    let home =
        Home::with("USER al on \">open sesame\" +ping\r\nuser bo on\r\nuser cy\r\n# end\r\n")?;
    let mut process = home.spawn()?;
    for line in ["ACL DELUSER bo", "ACL SETUSER cy on", "ACL SETUSER di \"~it's\" (+get)"] {
        assert!(!home.run(line)?.starts_with('-'), "{line}");
    }
    assert_eq!(home.run("CONFIG REWRITE")?, "+OK");
    let expected = [
        "USER al on \">open sesame\" +ping",
        "user cy on sanitize-payload resetchannels -@all",
        "# end",
    ];
    let text = home.read("redis.conf")?;
    assert!(text.starts_with(&expected.join("\r\n")) && text.contains("\nuser di "), "{text}");
    let users = home.run("ACL LIST")?;
    process.signal(Signal::TERM)?;
    process.wait()?;
    let _process = home.spawn()?;
    assert_eq!(home.run("ACL LIST")?, users);
    assert_eq!(home.run("AUTH al \"open sesame\"")?, "+OK");
    Ok(())
}

#[test]
fn bad_users_stop_start_up() -> Result<()> {
    for (configuration, message) in [
        ("\nuser al >open sesame", "redis.conf:2: rule 2: Syntax error"),
        ("user al\nuser al >sesame", "redis.conf:2: Duplicate user 'al'"),
        ("user al >sesame\naclfile users.acl", "redis.conf:1: users belong either in aclfile or"),
        ("aclfile users.acl", "users.acl: No such file"),
    ] {
        let home = Home::with(configuration)?;
        assert!(!home.spawn()?.wait()?.success());
        let output = home.output();
        assert!(output.contains(message) && !output.contains("sesame"), "{output}");
    }
    Ok(())
}
