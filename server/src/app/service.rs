//! Running as a service: in the background, under systemd, or with a pid file.

use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::settings::{Settings, Supervision};
use crate::sys::process;
use crate::sys::run_file::RunFile;

pub struct Service {
    systemd: Option<SocketAddr>,
    /// After daemonizing, the pipe to the parent process, which exits once it reads a byte.
    parent: Option<PipeWriter>,
    pid_file: Option<RunFile>,
}

impl Service {
    /// Must come before the first thread is started, since it may fork.
    pub fn start(settings: &Settings) -> Result<Self> {
        let socket = std::env::var_os("NOTIFY_SOCKET");
        let socket = socket.filter(|_| settings.supervised != Supervision::None);
        let systemd = socket.map(|socket| match socket.as_bytes() {
            [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
            _ => SocketAddr::from_pathname(socket),
        });
        let systemd = systemd.transpose().context("bad NOTIFY_SOCKET")?;
        // Do not fork under systemd, which tracks the process that it started.
        let forks = settings.daemonize && systemd.is_none();
        let parent = forks.then(process::daemonize).transpose().context("cannot daemonize")?;
        Ok(Self { systemd, parent, pid_file: None })
    }

    /// Must be called after the data is locked, so that a second server cannot take the first one's pid file.
    pub fn write_pid_file(&mut self, settings: &Settings) {
        if let Some(path) = settings.locate(&settings.pidfile) {
            // A failure is not fatal, as in Redis, whose stock configuration names a path that only
            // root can write.
            match write_pid(&path) {
                Ok(()) => self.pid_file = Some(RunFile::adopt(&path)),
                Err(error) => tracing::warn!("cannot write the pid file {path:?}: {error}"),
            }
        }
    }

    pub fn announce_ready(&mut self, settings: &Settings) -> Result<()> {
        if settings.supervised == Supervision::Systemd && self.systemd.is_none() {
            tracing::warn!("'supervised systemd' has no effect without NOTIFY_SOCKET");
        }
        self.notify("READY=1\nSTATUS=Ready to accept connections\n");
        if let Some(mut parent) = self.parent.take() {
            let null = File::options().read(true).write(true).open("/dev/null")?;
            dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
            // The parent may have been interrupted, which is no reason to stop.
            let _ = parent.write_all(b"+");
        }
        Ok(())
    }

    pub fn announce_stopping(&self) {
        self.notify("STOPPING=1\n");
    }

    fn notify(&self, state: &str) {
        let Some(address) = &self.systemd else { return };
        let sent =
            UnixDatagram::unbound().and_then(|it| it.send_to_addr(state.as_bytes(), address));
        if let Err(error) = sent {
            tracing::warn!("cannot notify systemd: {error}");
        }
    }
}

fn write_pid(path: &Path) -> io::Result<()> {
    let mut options = File::options();
    // Do not follow a symbolic link: pid files often lie in folders where others can plant one.
    options.write(true).create(true).truncate(true).custom_flags(libc::O_NOFOLLOW);
    options.open(path)?.write_all(format!("{}\n", std::process::id()).as_bytes())
}
