//! Child processes that cannot outlive the test, and ports that no other test can take.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, getrlimit, kill_process, set_parent_process_death_signal,
    setrlimit,
};

/// How long a test waits for something that should happen. It only turns a hang into a failure.
pub static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    let seconds = std::env::var("THERMOCLINE_PATIENCE").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(60))
});

/// Polls until `poll` yields a value.
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = poll()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < *PATIENCE, "waited {:?} for {what}", *PATIENCE);
        thread::sleep(Duration::from_millis(1) + start.elapsed() / 20);
    }
}

pub fn raise_open_files_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// A child that is killed when this is dropped, or when this process dies.
pub struct Process(Child);

impl Process {
    pub fn spawn(mut command: Command) -> Result<Self> {
        type Request = (Command, mpsc::Sender<io::Result<Child>>);
        // Linux sends the death signal when the parent *thread* ends, so one that never ends is
        // the parent of every child.
        static PARENT: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
            let (sender, requests) = mpsc::channel::<Request>();
            thread::spawn(|| {
                requests.into_iter().try_for_each(|(mut command, to)| to.send(command.spawn()))
            });
            sender
        });

        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let failure = format!("cannot start {command:?}");
        let (sender, child) = mpsc::channel();
        PARENT.send((command, sender)).map_err(|_| anyhow!("the parent thread has ended"))?;
        Ok(Self(child.recv()?.context(failure)?))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Does nothing once the child has exited, since its id may be another process's by then.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if self.status()?.is_none() {
            kill_process(Pid::from_child(&self.0), signal)?;
        }
        Ok(())
    }

    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("the process to exit", || self.status())
    }

    /// The peak of its resident bytes so far, unless it is exiting.
    pub fn peak_memory(&self) -> Result<Option<u64>> {
        let text = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let line = text.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(line.map(|it| it.trim().parse::<u64>()).transpose()?.map(|kilobytes| kilobytes << 10))
    }

    /// Like [`Process::wait`], and also returns the peak of its resident bytes, as last seen.
    pub fn watch(&mut self, patience: Duration) -> Result<(ExitStatus, u64)> {
        let (start, mut peak) = (Instant::now(), 0);
        loop {
            if let Some(status) = self.status()? {
                return Ok((status, peak));
            }
            ensure!(start.elapsed() < patience, "waited {patience:?} for the process to exit");
            peak = self.peak_memory()?.unwrap_or(peak);
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A loopback port, reserved by a socket that is bound and never listens.
///
/// The kernel hands such a port to nobody else, even between a server's restarts, yet lets a server
/// that sets `SO_REUSEADDR` listen on it.
pub struct Port {
    pub number: u16,
    _reservation: OwnedFd,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        let address = SocketAddrV4::try_from(net::getsockname(&socket)?)?;
        Ok(Self { number: address.port(), _reservation: socket })
    }
}
