//! The subcommands. Some work on a data directory that no server is using, and others ask a running
//! server.
//!
//! ```text
//! thermocline TOOL OPERAND [CONFIG] [--flag ...] [--name value ...]
//! ```

mod check;
mod cluster;
mod export;
mod import;
mod ping;
mod preflight;
mod remote;
mod restore;
mod salvage;
mod usage;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use thermocline_storage::{Options, Storage, locate_data};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::settings::logging::own_lines;
use crate::settings::{Invocation, Settings, from_command_line};
use crate::state::server::store_options;
use crate::sys::memory;

const TOOLS: &[Tool] = &[
    check::TOOL,
    cluster::TOOL,
    export::TOOL,
    import::TOOL,
    ping::TOOL,
    preflight::TOOL,
    restore::TOOL,
    salvage::TOOL,
    usage::TOOL,
];

pub struct Tool {
    name: &'static str,
    pub usage: &'static str,
    /// The tool's own options. One that takes a value is given as `--name VALUE`. All other options are
    /// server settings.
    flags: &'static [&'static str],
    run: fn(Job) -> Result<()>,
}

/// What a tool was asked to do.
struct Job {
    operand: PathBuf,
    more_operands: Vec<OsString>,
    /// The tool's own options, each with its value or an empty one.
    flags: Vec<(&'static str, OsString)>,
    settings: Settings,
}

impl Job {
    fn has(&self, name: &str) -> bool {
        self.value_of(name).is_some()
    }

    fn value_of(&self, name: &str) -> Option<&OsStr> {
        self.flags.iter().rfind(|(given, _)| *given == name).map(|(_, value)| &**value)
    }

    fn number(&self, name: &str, default: u32) -> Result<usize> {
        let number = self.value_of(name).map_or(Some(default), |it| it.to_str()?.parse().ok());
        Ok(number.with_context(|| format!("{name} takes a whole number"))? as usize)
    }
}

pub fn find(name: &OsStr) -> Option<&'static Tool> {
    TOOLS.iter().find(|tool| name == tool.name)
}

impl Tool {
    /// Runs the tool with the arguments that follow its name.
    pub fn run(&self, mut args: impl Iterator<Item = OsString>) -> Result<()> {
        let (mut flags, mut others) = (Vec::new(), Vec::new());
        while let Some(arg) = args.next() {
            let mut known = self.flags.iter().map(|it| it.split_once(' ').unwrap_or((it, "")));
            match known.find(|(name, _)| arg == *name) {
                Some((name, "")) => flags.push((name, OsString::new())),
                Some((name, value)) => {
                    flags.push((
                        name,
                        args.next().with_context(|| format!("{name} needs {value}"))?,
                    ));
                }
                None => others.push(arg),
            }
        }
        if others.iter().any(|arg| arg == "-h" || arg == "--help") {
            print!("{}", self.usage);
            return Ok(());
        }
        let mut args = others.into_iter().peekable();
        let mut next_operand = || args.next_if(|arg| !arg.as_encoded_bytes().starts_with(b"--"));
        let operand = next_operand();
        // After any other tool's operand, a word is the configuration file.
        let takes_more = self.name == cluster::TOOL.name;
        let more_operands = std::iter::from_fn(|| takes_more.then(&mut next_operand)?).collect();
        let (Some(operand), Invocation::Serve(settings)) = (operand, from_command_line(args)?)
        else {
            bail!("{}", self.usage.lines().next().unwrap_or_default());
        };
        memory::choose_page_size(settings.maxmemory);
        // Log to standard error: standard output may be carrying data, and `logfile` belongs to the
        // server.
        let logs = tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr);
        logs.with_max_level(settings.loglevel).finish().with(own_lines(settings.loglevel)).init();
        crate::sys::descriptors::raise_open_files_limit()?;
        (self.run)(Job { operand: operand.into(), more_operands, flags, settings: *settings })
    }
}

/// Runs `work` on the data in `dir`, which is created if there is none.
fn with_store<T>(settings: &Settings, work: impl FnOnce(&Storage) -> Result<T>) -> Result<T> {
    let path = locate_data(&settings.dir)?;
    // The archive goes on at the next start, even if the tool was not told of it.
    let options = Options { is_archived: Storage::was_archived(&path), ..store_options(settings) };
    let store = Storage::open(&path, settings.databases, options)?;
    #[expect(unsafe_code, reason = "only start-up knows that every mapped file stays")]
    // SAFETY: only looking up a name maps or unmaps a file, and a tool on a directory looks up none.
    unsafe { memory::release_startup_code() }.unwrap_or_default();
    let result = work(&store);
    let closed = store.close();
    let value = result?;
    closed?;
    Ok(value)
}
