//! A failover by three stock Sentinels, under a redis-py client that asks them for the primary.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use thermocline_tests::peers::{installed_at, redis_tool, skip_unless};
use thermocline_tests::process::{Port, Process, wait_for};
use thermocline_tests::{Client, Program, Reply, Server};

use super::Node;
use super::readiness::start_without_data;
use super::writers::log_in;

const EXAMPLE: &str = include_str!("../../../config/sentinel.conf");
const APPS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/apps");

/// The example's passwords, for the Sentinels and for the servers.
pub const PASSWORDS: [&str; 2] = ["a-long-password", "another-long-password"];

pub struct Sentinel {
    _process: Process,
    pub port: Port,
    pub client: Client,
}

pub fn spawn_logged(mut command: Command, log: &Path) -> Result<Process> {
    let log = File::options().create(true).append(true).open(log)?;
    command.stdout(log.try_clone()?).stderr(log);
    Process::spawn(command)
}

impl Sentinel {
    /// The example, with the test's ports and less patience.
    fn start(folder: &Path, primary: u16, has_passwords: bool) -> Result<Self> {
        let port = Port::reserve()?;
        let file = folder.join(format!("sentinel-{}.conf", port.number));
        let mut text = EXAMPLE
            .replace(" 6379 ", &format!(" {primary} "))
            .replace("port 26379", &format!("port {}", port.number));
        if has_passwords {
            text = text
                .replace("# requirepass", "requirepass")
                .replace("# sentinel auth", "sentinel auth");
        }
        fs::write(&file, text)?;
        let mut command = Command::new(redis_tool("redis-sentinel")?);
        command.arg(file).current_dir(folder);
        let _process = spawn_logged(command, &folder.join("log"))?;
        let mut client = wait_for("Sentinel to listen", || {
            Ok(log_in(port.number, has_passwords.then_some(PASSWORDS[0])).ok())
        })?;
        client.run_ok("SENTINEL SET thermocline down-after-milliseconds 1500")?;
        client.run_ok("SENTINEL SET thermocline failover-timeout 5000")?;
        client.run_ok("SENTINEL DEBUG publish-period 300 info-period 500 tilt-period 1000")?;
        Ok(Self { _process, port, client })
    }

    /// Three that have found each other, and a replica.
    pub fn trio(folder: &Path, primary: u16, has_passwords: bool) -> Result<Vec<Self>> {
        let sentinels = (0..3).map(|_| Self::start(folder, primary, has_passwords));
        let mut sentinels = sentinels.collect::<Result<Vec<_>>>()?;
        for sentinel in &mut sentinels {
            wait_for("Sentinel to find the others", || {
                Ok(sentinel.knows_everyone()?.then_some(()))
            })?;
        }
        Ok(sentinels)
    }

    /// Waits until the reply to `SENTINEL question thermocline` has `text` so many times.
    pub fn wait_for(&mut self, question: &str, text: &str, times: usize) -> Result<()> {
        wait_for(&format!("{text} in Sentinel's {question}"), || {
            let reply = self.client.run(&format!("SENTINEL {question} thermocline"))?;
            Ok((reply.to_string().matches(text).count() == times).then_some(()))
        })
    }

    fn knows_everyone(&mut self) -> Result<bool> {
        let mut count = |line| anyhow::Ok(self.client.run(line)?.items()?.len());
        Ok(count("SENTINEL SENTINELS thermocline")? == 2
            && (self.client.run("SENTINEL REPLICAS thermocline")?.to_string())
                .contains(r#""master-link-status", "ok""#))
    }
}

fn written(node: &mut Node) -> Result<Vec<Reply>> {
    let mut members = node.client.run("SMEMBERS written")?.items()?.to_vec();
    members.sort_unstable();
    Ok(members)
}

fn fail_over(folder: &Path, python: &Path) -> Result<()> {
    let files = ["old.conf", "new.conf"].map(|name| folder.join(name));
    let start = |file: &Path, text: String| {
        fs::write(file, text)?;
        Node::of(Server::start_with_file(Program::Thermocline, Some(file.into()), &[])?)
    };
    let mut old = start(&files[0], String::new())?;
    let mut new = start(&files[1], format!("replicaof 127.0.0.1 {}\n", old.server.port()))?;
    new.catch_up(&mut old)?;
    let sentinels = Sentinel::trio(folder, old.server.port(), false)?;

    let mut command = Command::new(python);
    command.arg(Path::new(APPS).join("sentinel/writer.py"));
    command.args(sentinels.iter().map(|sentinel| sentinel.port.number.to_string()));
    let mut writer = spawn_logged(command, &folder.join("log"))?;
    wait_for("writes", || Ok((old.client.run("SCARD written")?.integer()? > 100).then_some(())))?;
    old.server.kill()?;

    // Sentinel disconnects the clients of a server whose role it changes.
    let wait_for_role = |node: &mut Node, role: &str| {
        wait_for(role, || {
            node.client = node.server.client()?;
            Ok(node.info("role").is_ok_and(|it| it == role).then_some(()))
        })
    };
    wait_for_role(&mut new, "master")?;
    let at_promotion = written(&mut new)?.len();
    wait_for(
        "the client to go on",
        || Ok((written(&mut new)?.len() > at_promotion).then_some(())),
    )?;
    old.server.start_again()?;
    wait_for_role(&mut old, "slave")?;
    ensure!(writer.wait()?.success(), "the client failed");

    old.catch_up(&mut new)?;
    assert_eq!(written(&mut old)?, written(&mut new)?);
    let [old_file, new_file] = files.map(fs::read_to_string);
    assert!(old_file?.contains(&format!("replicaof 127.0.0.1 {}\n", new.server.port())));
    assert!(!new_file?.contains("replicaof 127"));
    Ok(())
}

#[test]
fn killing_the_primary_promotes_its_replica_and_loses_no_confirmed_write() -> Result<()> {
    let python = Path::new(APPS).join(".venv/bin/python");
    if skip_unless(redis_tool("redis-sentinel"))? || skip_unless(installed_at(python.clone()))? {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    fail_over(folder.path(), &python)
        .with_context(|| fs::read_to_string(folder.path().join("log")).unwrap_or_default())
}

#[test]
fn a_replica_that_has_lost_its_data_is_alive_but_never_promoted() -> Result<()> {
    if skip_unless(redis_tool("redis-sentinel"))? {
        return Ok(());
    }
    let (folder, mut primary) = (tempfile::tempdir()?, Node::ours()?);
    let address = format!("127.0.0.1 {}", primary.server.port());
    let mut replica = Node::start(Program::Thermocline, &[("replicaof", &address)])?;
    replica.catch_up(&mut primary)?;
    let mut sentinel = Sentinel::start(folder.path(), primary.server.port(), false)?;
    sentinel.wait_for("REPLICAS", r#""slave-priority", "100""#, 1)?;

    primary.client.run_ok("ACL SETUSER default -psync")?;
    replica.server.kill()?;
    fs::remove_dir_all(replica.server.dir().join("thermocline"))?;
    sentinel.wait_for("REPLICAS", "s_down", 1)?;
    start_without_data(&mut replica)?;
    sentinel.wait_for("REPLICAS", r#""flags", "slave""#, 1)?;
    sentinel.wait_for("REPLICAS", r#""slave-priority", "0""#, 1)?;
    let reply = sentinel.client.run("SENTINEL FAILOVER thermocline")?.to_string();
    assert!(reply.starts_with("-NOGOODSLAVE"), "{reply}");
    Ok(())
}
