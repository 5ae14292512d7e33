//! An etcd cluster on loopback.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::peers;
use crate::process::{Port, Process, wait_for};

/// Elections take half as long as by default, and so a lease may be as short as a second.
pub const QUICK: &[&str] = &["--heartbeat-interval=50", "--election-timeout=500"];

pub struct Member {
    process: Process,
    pub port: Port,
    _peer_port: Port,
    args: Vec<String>,
    folder: TempDir,
}

fn spawn(args: &[String], folder: &TempDir) -> Result<Process> {
    let log = File::options().create(true).append(true).open(folder.path().join("log"))?;
    let mut command = Command::new(peers::etcd()?);
    command.args(args).arg("--data-dir").arg(folder.path().join("data"));
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    Process::spawn(command)
}

impl Member {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// The folder of its data.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.process.signal(signal)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.process.signal(Signal::KILL)?;
        self.process.wait().map(drop)
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.process = spawn(&self.args, &self.folder)?;
        Ok(())
    }

    /// Starts a member that was killed, with nothing of what it held.
    pub fn start_empty(&mut self) -> Result<()> {
        std::fs::remove_dir_all(self.data())?;
        self.start_again()
    }

    /// Sends a request over HTTP, and returns the whole response.
    pub fn request(&self, method_and_path: &str, body: &str) -> Result<String> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number))?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        write!(
            socket,
            "{method_and_path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        let mut response = String::new();
        socket.read_to_string(&mut response)?;
        Ok(response)
    }

    fn leads(&self) -> bool {
        self.request("GET /metrics", "").is_ok_and(|it| it.contains("\netcd_server_is_leader 1"))
    }
}

pub struct Etcd {
    pub members: Vec<Member>,
}

impl Etcd {
    /// Starts `count` members, and waits until they have a leader. `extra` may override any option.
    pub fn start(count: usize, extra: &[&str]) -> Result<Self> {
        let ports = (0..count).map(|_| Ok((Port::reserve()?, Port::reserve()?)));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let url = |port: &Port| format!("http://127.0.0.1:{}", port.number);
        let peers =
            ports.iter().enumerate().map(|(index, (_, it))| format!("m{index}={}", url(it)));
        let all = Vec::from_iter(peers).join(",");
        let members = ports.into_iter().enumerate().map(|(index, (port, peer_port))| {
            let mut args = vec![format!("--name=m{index}"), format!("--initial-cluster={all}")];
            args.extend(
                ["listen", "advertise"].map(|it| format!("--{it}-client-urls={}", url(&port))),
            );
            args.extend(
                ["listen", "initial-advertise"]
                    .map(|it| format!("--{it}-peer-urls={}", url(&peer_port))),
            );
            args.extend(extra.iter().map(|arg| arg.replace("$PORT", &port.number.to_string())));
            let folder = TempDir::with_prefix("thermocline-etcd-")?;
            Ok(Member {
                process: spawn(&args, &folder)?,
                port,
                _peer_port: peer_port,
                args,
                folder,
            })
        });
        let etcd = Self { members: members.collect::<Result<_>>()? };
        etcd.leader()?;
        Ok(etcd)
    }

    /// The index of the member that leads.
    pub fn leader(&self) -> Result<usize> {
        wait_for("etcd to have a leader", || Ok(self.members.iter().position(Member::leads)))
    }

    pub fn urls(&self) -> String {
        urls(self.members.iter().map(|member| member.port.number))
    }
}

/// The value of `cluster-etcd` for these ports.
pub fn urls(ports: impl Iterator<Item = u16>) -> String {
    Vec::from_iter(ports.map(|port| format!("http://127.0.0.1:{port}"))).join(",")
}
