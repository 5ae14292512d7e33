//! The scripts of the docs, run word for word against a Redis that has a password and takes writes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use thermocline_tests::peers::{binary, redis_tool, skip_without};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Client, Program, Reply, Server};

use super::sentinel::{PASSWORDS, Sentinel, spawn_logged};
use super::writers::{Writers, log_in};
use super::{Node, PROMPT_COPIES};
use crate::support::expect;

const MIGRATION: &str = include_str!("../../../docs/migration.md");
const REPLICATION: &str = include_str!("../../../docs/replication.md");

const PASSWORD: &str = "it's a \"$ecret\"";

/// Given by `CONFIG SET`, so that no file has them at first.
const SETTINGS: [(&str, &str); 5] = [
    ("requirepass", PASSWORD),
    ("maxmemory", "209715200"),
    ("timeout", "321"),
    ("notify-keyspace-events", "xE"),
    ("hash-max-listpack-entries", "77"),
];

/// Runs the first script under `heading`. Only the values in its first paragraph are replaced.
fn run_script(page: &str, heading: &str, values: &[(&str, String)], folder: &Path) -> Result<()> {
    let section = page.split_once(&format!("# {heading}\n")).context("no such heading")?.1;
    let script = section.split("```").nth(1).and_then(|it| it.strip_prefix("bash\n"));
    let (variables, body) = script.and_then(|it| it.split_once("\n\n")).context("no script")?;
    let names = variables.lines().map(|line| line.split('=').next().unwrap_or_default());
    assert!(names.eq(values.iter().map(|(name, _)| *name)), "{variables}");

    let programs = [binary(Program::Thermocline)?, redis_tool("redis-cli")?];
    let inherited = env::var_os("PATH").unwrap_or_default();
    let folders = programs.iter().filter_map(|it| it.parent().map(PathBuf::from));
    let mut bash = Command::new("bash");
    bash.env("PATH", env::join_paths(folders.chain(env::split_paths(&inherited)))?);
    bash.envs(values.iter().cloned()).args(["-xc", body]).current_dir(folder);
    let log = folder.join("script.log");
    let outcome = spawn_logged(bash, &log)?.wait();
    ensure!(
        outcome.is_ok_and(|it| it.success()),
        "the script failed:\n{}",
        fs::read_to_string(log)?
    );
    Ok(())
}

/// A server that a script may have left running in the background.
struct Daemon(u16);

impl Daemon {
    fn client(&self) -> Result<Client> {
        log_in(self.0, Some(PASSWORD))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.client().and_then(|mut client| client.run("SHUTDOWN NOSAVE NOW"));
    }
}

/// A Redis whose running settings and users are ahead of its files.
struct Source {
    server: Server,
    folder: TempDir,
    file: PathBuf,
    has_extra_files: bool,
}

impl Source {
    /// The extra files are a log, an ACL file, append-only files, a socket and a pid file.
    fn start(has_extra_files: bool) -> Result<Self> {
        let folder = TempDir::new()?;
        let (file, path) = (folder.path().join("redis.conf"), folder.path().display());
        let mut text = "requirepass outdated\n".to_owned();
        if has_extra_files {
            fs::write(folder.path().join("users.acl"), "user default on >outdated ~* &* +@all\n")?;
            text += &format!(
                "logfile {path}/redis.log\naclfile {path}/users.acl\nappendonly yes\n\
                 unixsocket {path}/redis.sock\npidfile {path}/redis.pid\n"
            );
        }
        fs::write(&file, text)?;
        let server = Server::start_with_file(Program::Redis, Some(file.clone()), PROMPT_COPIES)?;
        let mut client = log_in(server.port(), Some("outdated"))?;
        for (name, value) in SETTINGS {
            assert_eq!(client.call(&["CONFIG", "SET", name, value])?, Reply::ok());
        }
        client.run_ok("ACL SETUSER reader on >for-reading ~public:* +get")?;
        client.run_ok("SET public:1 one")?;
        Ok(Self { server, folder, file, has_extra_files })
    }

    fn assert_settings_kept(&self, new: &Daemon, dir: &Path) -> Result<()> {
        let mut client = new.client()?;
        client.info("server", "thermocline_version")?;
        for (name, value) in SETTINGS {
            assert_eq!(client.call(&["CONFIG", "GET", name])?.items()?[1].text()?, value, "{name}");
        }
        let mut reader = Client::connect(new.0)?;
        expect(&mut reader, "GET public:1", "-NOAUTH Authentication required.")?;
        assert!(reader.run("AUTH outdated")?.is_error());
        reader.run_ok("AUTH reader for-reading")?;
        expect(&mut reader, "GET public:1", "\"one\"")?;
        assert!(reader.run("GET private")?.to_string().starts_with("-NOPERM"));
        let log = match self.has_extra_files {
            true => self.folder.path().join("redis.log"),
            false => dir.join("thermocline.log"),
        };
        assert!(fs::read_to_string(log)?.contains("Thermocline"));
        Ok(())
    }
}

#[test]
fn moving_in_redis_s_directory_loses_no_write_and_no_setting() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    for has_extra_files in [false, true] {
        let source = Source::start(has_extra_files)?;
        let new = Daemon(source.server.port());
        let writers = Writers::start(&[new.0], Some(PASSWORD))?;
        let values = [
            ("password", PASSWORD.into()),
            ("redis_conf", source.file.display().to_string()),
            ("port", new.0.to_string()),
        ];
        run_script(MIGRATION, "In Redis's directory", &values, source.folder.path())?;
        writers.stop()?.assert_kept(&mut new.client()?)?;
        source.assert_settings_kept(&new, source.server.dir())?;
    }
    Ok(())
}

#[test]
fn moving_without_downtime_loses_no_write_and_no_setting() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    for has_extra_files in [false, true] {
        let (mut source, port) = (Source::start(has_extra_files)?, Port::reserve()?);
        let (new, dir) = (Daemon(port.number), source.folder.path().join("new"));
        let writers = Writers::start(&[source.server.port(), new.0], Some(PASSWORD))?;
        let values = [
            ("password", PASSWORD.into()),
            ("redis_conf", source.file.display().to_string()),
            ("old_port", source.server.port().to_string()),
            ("new_port", new.0.to_string()),
            ("new_dir", dir.display().to_string()),
        ];
        run_script(MIGRATION, "Without downtime", &values, source.folder.path())?;
        let written = writers.stop()?;
        written.assert_kept(&mut new.client()?)?;
        source.assert_settings_kept(&new, &dir)?;

        // The file that the script leaves is all that the next start needs.
        source.server.kill()?;
        drop(new);
        let new = Daemon(port.number);
        let mut start = Command::new(binary(Program::Thermocline)?);
        start.arg(dir.join("thermocline.conf"));
        wait_for("the next start", || Ok(start.output()?.status.success().then_some(())))?;
        written.assert_kept(&mut new.client()?)?;
        source.assert_settings_kept(&new, &dir)?;
    }
    Ok(())
}

#[test]
fn changing_primaries_under_sentinel_loses_no_write_and_no_setting() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let ([sentinel_password, password], folder) = (PASSWORDS, TempDir::new()?);
    let mut nodes = Vec::<Node>::new();
    let file_of = |index: usize| folder.path().join(format!("{index}.conf"));
    for program in [Program::Redis, Program::Thermocline, Program::Thermocline] {
        let file = file_of(nodes.len());
        fs::write(
            &file,
            format!("requirepass {password}\nmasterauth {password}\nreplica-priority 50\n"),
        )?;
        let server = Server::start_with_file(program, Some(file), PROMPT_COPIES)?;
        let mut node = Node { client: log_in(server.port(), Some(password))?, server };
        if let Some(primary) = nodes.first_mut() {
            node.follow(primary)?;
        }
        nodes.push(node);
    }
    let ports: Vec<_> = nodes.iter().map(|node| node.server.port()).collect();
    let mut sentinels = Sentinel::trio(folder.path(), ports[0], true)?;

    for (old, new) in [(0, 1), (1, 2), (2, 0)] {
        let writers = Writers::start(&ports, Some(password))?;
        let values = [
            ("password", password.into()),
            ("old_host", "127.0.0.1".into()),
            ("old_port", ports[old].to_string()),
            ("new_host", "127.0.0.1".into()),
            ("new_port", ports[new].to_string()),
            ("sentinel_password", sentinel_password.into()),
            ("sentinel_host", "127.0.0.1".into()),
            ("sentinel_port", sentinels[0].port.number.to_string()),
        ];
        run_script(REPLICATION, "With Sentinel", &values, folder.path())?;
        for sentinel in &mut sentinels {
            sentinel.wait_for("MASTER", &format!(r#""port", "{}""#, ports[new]), 1)?;
            sentinel.wait_for("REPLICAS", &format!(r#""master-port", "{}""#, ports[new]), 2)?;
            sentinel.wait_for("REPLICAS", r#""master-link-status", "ok""#, 2)?;
        }
        let written = writers.stop()?;
        // Sentinel has disconnected the clients of each server whose role it has set.
        for node in &mut nodes {
            node.client = log_in(node.server.port(), Some(password))?;
        }
        let mut primary = nodes.remove(new);
        written.assert_kept(&mut primary.client)?;
        primary.expect("CONFIG GET replica-priority", r#"["replica-priority", "50"]"#)?;
        assert!(fs::read_to_string(file_of(new))?.contains("replica-priority 50"));
        for replica in &mut nodes {
            replica.catch_up(&mut primary)?;
            written.assert_kept(&mut replica.client)?;
        }
        nodes.insert(new, primary);
    }
    Ok(())
}
