//! The subcommands, which work on a data directory that no server is using.
//!
//! ```text
//! thermocline TOOL OPERAND [CONFIG] [--flag ...] [--name value ...]
//! ```

mod check;
mod export;
mod import;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use anyhow::{Result, bail};
use thermocline_storage::{Storage, locate_data};

use crate::settings::{Invocation, Settings, from_command_line};
use crate::state::server::store_options;
use crate::sys::memory;

const TOOLS: &[Tool] = &[check::TOOL, export::TOOL, import::TOOL];

pub struct Tool {
    name: &'static str,
    pub usage: &'static str,
    /// The tool's own options, none of which takes a value. All other options are server settings.
    flags: &'static [&'static str],
    run: fn(Job) -> Result<()>,
}

/// What a tool was asked to do.
struct Job {
    operand: PathBuf,
    flags: Vec<OsString>,
    settings: Settings,
}

pub fn find(name: &OsStr) -> Option<&'static Tool> {
    TOOLS.iter().find(|tool| name == tool.name)
}

impl Tool {
    /// Runs the tool with the arguments that follow its name.
    pub fn run(&self, args: impl Iterator<Item = OsString>) -> Result<()> {
        let (flags, args): (Vec<_>, Vec<_>) =
            args.partition(|arg| self.flags.iter().any(|flag| arg == flag));
        if args.iter().any(|arg| arg == "-h" || arg == "--help") {
            print!("{}", self.usage);
            return Ok(());
        }
        let mut args = args.into_iter();
        let operand = args.next().filter(|arg| !arg.as_encoded_bytes().starts_with(b"--"));
        let (Some(operand), Invocation::Serve(settings)) = (operand, from_command_line(args)?)
        else {
            bail!("{}", self.usage.lines().next().unwrap_or_default());
        };
        memory::choose_page_size(settings.maxmemory);
        // Log to standard error: standard output may be carrying data, and `logfile` belongs to the
        // server.
        let logs = tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr);
        logs.with_max_level(settings.loglevel).init();
        crate::sys::descriptors::raise_open_files_limit()?;
        (self.run)(Job { operand: operand.into(), flags, settings: *settings })
    }
}

/// Runs `work` on the data in `dir`, which is created if there is none.
fn with_store<T>(settings: &Settings, work: impl FnOnce(&Storage) -> Result<T>) -> Result<T> {
    let path = locate_data(&settings.dir)?;
    let store = Storage::open(&path, settings.databases, store_options(settings))?;
    let result = work(&store);
    let closed = store.close();
    let value = result?;
    closed?;
    Ok(value)
}
