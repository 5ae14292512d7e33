//! Running as a service: in the background, under systemd, or with a pid file.

use std::fs::{
    File, {self},
};
use std::io::{
    PipeWriter, Read, Write, {self},
};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::{WaitOptions, setsid, wait};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::settings::{Settings, Supervision};

/// A file that lasts as long as the server runs.
pub struct RunFile(PathBuf);

impl RunFile {
    pub fn adopt(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl Drop for RunFile {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.0) {
            tracing::warn!("cannot remove {:?}: {error}", self.0);
        }
    }
}

pub struct Service {
    systemd: Option<SocketAddr>,
    /// The process that went on in the foreground waits for a byte.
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
        // Systemd follows the process that it started.
        let forks = settings.daemonize && systemd.is_none();
        let parent = forks.then(fork).transpose().context("cannot daemonize")?;
        Ok(Self { systemd, parent, pid_file: None })
    }

    /// Comes once the data is locked, so that a second server cannot take the first one's pid file.
    pub fn write_pid_file(&mut self, settings: &Settings) {
        if let Some(path) = settings.locate(&settings.pidfile) {
            // Not fatal, as in Redis, whose stock file names a path that only root can write.
            match write_pid(&path) {
                Ok(()) => self.pid_file = Some(RunFile(path)),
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

/// Returns in the child. The parent exits once that is ready or has failed, and says which.
fn fork() -> Result<PipeWriter> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the only other threads are the allocator's, which prepares for a fork.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error().into()),
        0 => {
            setsid()?;
            // A fork turns the allocator's threads off.
            tikv_jemalloc_ctl::background_thread::write(true).map_err(anyhow::Error::msg)?;
            Ok(writer)
        }
        _ => {
            drop(writer);
            if reader.read_exact(&mut [0]).is_ok() {
                std::process::exit(0);
            }
            // The child prints why.
            wait(WaitOptions::empty())?;
            std::process::exit(1)
        }
    }
}

fn write_pid(path: &Path) -> io::Result<()> {
    let mut options = File::options();
    // Pid files often lie in folders where others could plant a link.
    options.write(true).create(true).truncate(true).custom_flags(libc::O_NOFOLLOW);
    options.open(path)?.write_all(format!("{}\n", std::process::id()).as_bytes())
}
