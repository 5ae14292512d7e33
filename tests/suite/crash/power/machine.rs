//! A server under the recorder, on a modelled disk.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use fastrand::Rng;
use rustix::process::Signal;
use tempfile::TempDir;
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Server};

use super::disk::{Disk, Fate};
use crate::sample::{Files, write_files};
use crate::support::build_preload;

/// Kills the server `more` changes after one that matches, as `recorder.c` describes.
#[derive(Debug)]
pub struct Trap {
    pub pattern: &'static str,
    pub skipped: u32,
    pub more: u32,
}

pub struct Machine {
    pub server: Server,
    pub recorder: Recorder,
    disk: Disk,
}

/// The folder with the recorder and its files.
pub struct Recorder(TempDir);

impl Recorder {
    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn set_trap(&self, Trap { pattern, skipped, more }: &Trap) -> Result<()> {
        fs::write(self.file("draft"), format!("{skipped} {more} {pattern}"))?;
        Ok(fs::rename(self.file("draft"), self.file("trap"))?)
    }
}

impl Machine {
    /// The server is yet to be started, on an empty disk that ignores syncs of the paths `ignored`.
    pub fn new(settings: Settings, ignored: &str) -> Result<Self> {
        let recorder = Recorder(TempDir::with_prefix("thermocline-power-")?);
        let library = build_preload(recorder.0.path(), include_str!("recorder.c"))?;
        let mut server = Server::start(Program::Thermocline, settings)?;
        server.kill()?;
        fs::remove_dir_all(server.dir().join("thermocline"))?;
        server.set_variable("LD_PRELOAD", library);
        server.set_variable("RECORDER_ROOT", server.dir().canonicalize()?);
        server.set_variable("RECORDER_TRACE", recorder.file("trace"));
        server.set_variable("RECORDER_TRAP", recorder.file("trap"));
        server.set_variable("RECORDER_IGNORED", ignored);
        Ok(Self { disk: Disk::holding(server.dir())?, server, recorder })
    }

    /// Puts a synced file in the server's `dir`.
    pub fn place(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        fs::write(self.server.dir().join(name), bytes)?;
        Disk::holding(self.server.dir()).map(|disk| self.disk = disk)
    }

    /// Replaces all that is in the server's `dir` with synced files.
    pub fn place_all(&mut self, files: &Files) -> Result<()> {
        write_files(self.server.dir(), files)?;
        Disk::holding(self.server.dir()).map(|disk| self.disk = disk)
    }

    /// Starts the server with the trap set. If it gets as far as serving, writes until it is dead.
    pub fn start_into(&mut self, trap: &Trap) -> Result<()> {
        self.recorder.set_trap(trap)?;
        if self.server.start_again().is_ok()
            && let Ok(mut client) = self.server.client()
        {
            while client.run("INCR pokes").is_ok() {}
        }
        Ok(())
    }

    /// Waits for the trap to spring. The files are then as after `kill -9`.
    pub fn wait_for_trap(&mut self) -> Result<()> {
        let status = self.server.wait()?;
        ensure!(status.signal() == Some(Signal::KILL.as_raw()), "the server ended with {status}");
        fs::remove_file(self.recorder.file("trap"))?;
        self.follow_trace()?;
        self.disk.compare(self.server.dir())
    }

    /// Call it once after each exit of the server, unless that was by a trap.
    pub fn follow_trace(&mut self) -> Result<()> {
        self.disk.follow(&fs::read(self.recorder.file("trace"))?)
    }

    pub fn lose_power(&mut self, fates: &[Fate], rng: &mut Rng) -> Result<()> {
        self.disk.lose_power(self.server.dir(), fates, rng)
    }
}
