//! A server process with a port and a temporary directory of its own, both kept across restarts.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::{Port, Process, wait_for};
use crate::{Client, Reply, peers};

/// Names and values, passed as `--name value`.
pub type Settings<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Thermocline,
    Redis,
    Valkey,
    Kvrocks,
}

impl Program {
    /// What a test needs beyond the program's defaults. A caller's settings override these.
    fn base_settings(self) -> Settings<'static> {
        match self {
            Self::Thermocline => &[],
            Self::Redis | Self::Valkey => {
                &[("bind", "127.0.0.1"), ("save", ""), ("enable-debug-command", "yes")]
            }
            Self::Kvrocks => &[("bind", "127.0.0.1"), ("log-dir", "stdout")],
        }
    }
}

pub struct Server {
    // First, so that the process is dead before its directory is removed.
    process: Process,
    launch: Launch,
}

struct Launch {
    program: Program,
    file: Option<PathBuf>,
    settings: Vec<(String, String)>,
    variables: Vec<(String, OsString)>,
    open_files_max: Option<u64>,
    port: Port,
    dir: PathBuf,
    root: TempDir,
}

impl Launch {
    fn log_path(&self) -> PathBuf {
        self.root.path().join("log")
    }

    fn tool(&self) -> Result<Command> {
        self.command(Program::Thermocline)
    }

    fn command(&self, program: Program) -> Result<Command> {
        let binary = peers::binary(program)?;
        let Some(limit) = self.open_files_max else { return Ok(Command::new(binary)) };
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"ulimit -n {limit} && exec "$@""#), "sh"]).arg(binary);
        Ok(shell)
    }

    fn spawn(&self) -> Result<Process> {
        let log = File::options().create(true).append(true).open(self.log_path())?;
        let mut command = self.command(self.program)?;
        command.args(&self.file);
        command.arg("--port").arg(self.port.number.to_string()).arg("--dir").arg(&self.dir);
        for (name, value) in &self.settings {
            command.arg(format!("--{name}")).arg(value);
        }
        command.envs(self.variables.iter().cloned());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Process::spawn(command)
    }
}

impl Server {
    /// Starts a server on an empty directory under `$TMPDIR`, and waits until it serves.
    pub fn start(program: Program, settings: Settings) -> Result<Self> {
        Self::start_with_file(program, None, settings)
    }

    /// The same with a configuration file, which `settings` override.
    pub fn start_with_file(
        program: Program,
        file: Option<PathBuf>,
        settings: Settings,
    ) -> Result<Self> {
        let root = TempDir::with_prefix("thermocline-test-")?;
        let dir = root.path().join("data");
        fs::create_dir(&dir)?;
        let workers = std::env::var("THERMOCLINE_WORKERS").ok();
        let workers = workers.as_deref().filter(|_| program == Program::Thermocline);
        let workers = workers.map(|count| ("io-threads", count));
        let settings = (program.base_settings().iter().chain(&workers).chain(settings))
            .map(|&(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        let launch = Launch {
            program,
            file,
            settings,
            variables: Vec::new(),
            open_files_max: None,
            port: Port::reserve()?,
            dir,
            root,
        };
        let mut server = Self { process: launch.spawn()?, launch };
        server.wait_until_serving()?;
        Ok(server)
    }

    pub fn port(&self) -> u16 {
        self.launch.port.number
    }

    /// The server's `dir` setting.
    pub fn dir(&self) -> &Path {
        &self.launch.dir
    }

    /// Changes a setting for later starts.
    pub fn set(&mut self, name: &str, value: &str) {
        self.launch.settings.push((name.into(), value.into()));
    }

    /// Sets an environment variable for later starts.
    pub fn set_variable(&mut self, name: &str, value: impl Into<OsString>) {
        self.launch.variables.push((name.into(), value.into()));
    }

    /// Sets the hard limit for later starts and tools.
    pub fn limit_open_files(&mut self, most: u64) {
        self.launch.open_files_max = Some(most);
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.process.status()?.is_none())
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Fails if the process has ever exceeded `bytes` by more than the governor's 15% of slack.
    pub fn expect_peak_memory(&self, bytes: u64) -> Result<()> {
        let peak = self.process.peak_memory()?.context("the server is not running")?;
        ensure!(peak <= bytes / 100 * 115, "a peak of {} MB in {} MB", peak >> 20, bytes >> 20);
        Ok(())
    }

    /// All that the server has printed, across restarts.
    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.launch.log_path())?).into_owned())
    }

    /// The end of the log, to explain a failure.
    pub fn log_tail(&self) -> String {
        let log = self.log().unwrap_or_else(|error| error.to_string());
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(30)..].join("\n");
        format!("{:?}'s log ends with:\n{tail}", self.launch.program)
    }

    pub fn client(&self) -> Result<Client> {
        Client::connect(self.port())
    }

    /// `kill -9`. It is an error if the server had already died by itself.
    pub fn kill(&mut self) -> Result<()> {
        self.ensure_running()?;
        self.process.signal(Signal::KILL)?;
        self.wait().map(drop)
    }

    /// Stops all its threads until [`Server::resume`].
    pub fn pause(&mut self) -> Result<()> {
        self.process.signal(Signal::STOP)
    }

    pub fn resume(&mut self) -> Result<()> {
        self.process.signal(Signal::CONT)
    }

    /// Sends SIGTERM, and expects exit code 0.
    pub fn stop(&mut self) -> Result<()> {
        self.process.signal(Signal::TERM)?;
        let status = self.wait()?;
        ensure!(status.success(), "SIGTERM gave {status}. {}", self.log_tail());
        Ok(())
    }

    /// Waits until the process exits.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.process.wait().with_context(|| self.log_tail())
    }

    /// Starts the server again after it has exited, and waits until it serves.
    pub fn start_again(&mut self) -> Result<()> {
        self.spawn_again()?;
        self.wait_until_serving()
    }

    /// The same without waiting.
    pub fn spawn_again(&mut self) -> Result<()> {
        ensure!(self.process.status()?.is_some(), "the server is still running");
        self.process = self.launch.spawn()?;
        Ok(())
    }

    /// A subcommand of Thermocline, with this server's directory and settings.
    pub fn tool(&self, name: &str, operand: impl AsRef<Path>) -> Result<Command> {
        let mut command = self.launch.tool()?;
        command.arg(name).arg(operand.as_ref()).arg("--dir").arg(self.dir());
        for (name, value) in &self.launch.settings {
            command.arg(format!("--{name}")).arg(value);
        }
        Ok(command)
    }

    pub fn restart(&mut self) -> Result<()> {
        self.stop()?;
        self.start_again()
    }

    pub fn kill_and_restart(&mut self) -> Result<()> {
        self.kill()?;
        self.start_again()
    }

    /// Runs `thermocline check` on the directory of a server that has exited. Returns its report.
    pub fn check(&self) -> Result<String> {
        let output = self.launch.tool()?.arg("check").arg(self.dir()).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "the check ended with {}:\n{report}", output.status);
        Ok(report)
    }

    /// `kill -9`, and then a check of what that left.
    pub fn kill_and_check(&mut self) -> Result<()> {
        self.kill()?;
        self.check().map(drop)
    }

    fn ensure_running(&mut self) -> Result<()> {
        match self.process.status()? {
            Some(status) => bail!("the server ended with {status}. {}", self.log_tail()),
            None => Ok(()),
        }
    }

    fn wait_until_serving(&mut self) -> Result<()> {
        wait_for("the server to serve", || {
            self.ensure_running()?;
            // Any other reply than LOADING will do: a server with a password says NOAUTH.
            let reply = self.client().and_then(|mut client| client.run("PING")).ok();
            Ok(reply.filter(|it| !matches!(it, Reply::Error(text) if text.starts_with(b"LOADING"))))
        })
        .map(drop)
    }
}
