//! The archive, and `thermocline restore`.

mod faults;
mod moments;
mod s3;
mod servers;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, SecondsFormat, Utc};
use tempfile::TempDir;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Server, peers};

use crate::support::{NO_FSYNC, files_under};

/// A place for an archive, and a server to restore into.
struct Archive {
    location: String,
    /// What reaching the location takes.
    settings: Vec<(&'static str, String)>,
    restored: Server,
    _folder: Option<TempDir>,
}

/// A time, and the digest of the data then.
struct Moment {
    time: String,
    digest: String,
}

fn now() -> String {
    DateTime::<Utc>::from(SystemTime::now()).to_rfc3339_opts(SecondsFormat::Micros, true)
}

fn digest(server: &Server) -> Result<String> {
    Ok(server.client()?.run("DEBUG DIGEST")?.to_string())
}

fn info(server: &Server, field: &str) -> Result<String> {
    server.client()?.info("default", field)
}

fn wait_until(server: &Server, field: &str, is_right: impl Fn(&str) -> bool) -> Result<()> {
    let mut client = server.client()?;
    wait_for(field, || Ok(is_right(&client.info("default", field)?).then_some(())))
        .with_context(|| server.log_tail())
}

/// Waits until the present can be restored. Nobody may be writing.
fn archived(server: &Server) -> Result<Moment> {
    let digest = digest(server)?;
    // After a staged load, only the moments from its base copy on can be restored.
    wait_for_the_present(server)?;
    let time = now();
    wait_for_the_present(server)?;
    Ok(Moment { time, digest })
}

fn wait_for_the_present(server: &Server) -> Result<()> {
    let time = now();
    wait_until(server, "archive_restorable_until", |until| *until > *time)
}

fn run_all(client: &mut Client, lines: &[&str]) -> Result<()> {
    for line in lines {
        let reply = client.run(line)?;
        ensure!(!reply.is_error(), "{line} => {reply}");
    }
    Ok(())
}

/// Writes, and waits until that is archived.
fn write(server: &Server, lines: &[&str]) -> Result<Moment> {
    run_all(&mut server.client()?, lines)?;
    archived(server)
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    ensure!(Command::new("cp").arg("-a").arg(from).arg(to).status()?.success());
    Ok(())
}

fn data_of(server: &Server) -> PathBuf {
    server.dir().join("thermocline")
}

impl Archive {
    fn at(location: String, settings: Vec<(&'static str, String)>) -> Result<Self> {
        let restored = Server::start(Program::Thermocline, NO_FSYNC)?;
        Ok(Self { location, settings, restored, _folder: None })
    }

    fn in_folder() -> Result<Self> {
        let folder = TempDir::new()?;
        let location = folder.path().join("archive").display().to_string();
        Ok(Self { _folder: Some(folder), ..Self::at(location, Vec::new())? })
    }

    /// Starts a server that archives here, without waiting for that.
    fn spawn(&self, more: Settings) -> Result<Server> {
        let mut settings = vec![("archive", &*self.location), ("archive-interval", "20")];
        settings.extend(self.settings.iter().map(|(name, value)| (*name, value.as_str())));
        Server::start(Program::Thermocline, &[NO_FSYNC, &settings, more].concat())
    }

    fn start(&self, more: Settings) -> Result<Server> {
        let server = self.spawn(more)?;
        wait_for_the_present(&server).map(|()| server)
    }

    /// The objects in a folder whose paths contain `part`, sorted.
    fn objects(&self, part: &str) -> Result<Vec<PathBuf>> {
        let mut paths = files_under(Path::new(&self.location))?;
        paths.retain(|path| path.to_string_lossy()[self.location.len()..].contains(part));
        paths.sort();
        Ok(paths)
    }

    /// Runs `thermocline restore`. Returns what it has printed, which is also the error.
    fn run(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new(peers::binary(Program::Thermocline)?);
        command.args(["restore", &self.location]).args(args).arg("--dir").arg(self.restored.dir());
        for (name, value) in &self.settings {
            command.arg(format!("--{name}")).arg(value);
        }
        let output = command.output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.success(), "{text}");
        Ok(text)
    }

    fn clear_restored(&mut self) -> Result<()> {
        if self.restored.is_running()? {
            self.restored.kill()?;
        }
        fs::remove_dir_all(self.restored.dir())?;
        Ok(fs::create_dir(self.restored.dir())?)
    }

    /// Restores, and starts a server on the result. Returns what the restore has printed.
    fn restore(&mut self, args: &[&str]) -> Result<String> {
        self.clear_restored()?;
        let text = self.run(args)?;
        self.restored.start_again()?;
        Ok(text)
    }

    #[track_caller]
    fn expect(&mut self, args: &[&str], moment: &Moment) -> Result<()> {
        let text = self.restore(args)?;
        assert_eq!(digest(&self.restored)?, moment.digest, "{args:?}: {text}");
        Ok(())
    }

    #[track_caller]
    fn expect_moment(&mut self, moment: &Moment) -> Result<()> {
        self.expect(&["--until", &moment.time], moment)
    }

    /// Expects a restore to fail with `complaint`, and to leave nothing behind.
    #[track_caller]
    fn expect_refusal(&mut self, args: &[&str], complaint: &str) -> Result<()> {
        self.clear_restored()?;
        let outcome = self.run(args).map_err(|error| error.to_string());
        assert!(outcome.as_ref().is_err_and(|it| it.contains(complaint)), "{args:?}: {outcome:?}");
        assert_eq!(fs::read_dir(self.restored.dir())?.count(), 0);
        Ok(())
    }

    /// The id of the last span that `--list` shows for a server.
    fn span_of(&self, server: &Server) -> Result<String> {
        let (list, port) = (self.run(&["--list"])?, format!(":{}", server.port()));
        let line = list.lines().rfind(|line| line.ends_with(&port)).context(list.clone())?;
        Ok(line[..16].to_owned())
    }
}
