//! The command line. Its options are directives too, applied after those of the file.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Result, anyhow};

use super::file::{self, Directive, Loader, SAVE, leading_name};
use super::{Settings, text_file};

pub const USAGE: &str = "\
Usage: thermocline [FILE] [--name value ...]
       thermocline check DIR
       thermocline cluster ACTION NODE...
       thermocline import FILE [--replace] [--dir PATH]
       thermocline export FILE [--dir PATH]
       thermocline restore LOCATION [--list] [--until TIME] [--dir PATH]
       thermocline salvage DAMAGED [--dir PATH]
       thermocline usage HOST:PORT
       thermocline preflight HOST:PORT
       thermocline ping HOST:PORT

A Redis-compatible server whose data lives on disk.

FILE holds a setting on each line, as redis.conf does; - reads standard input.
Options override it. The main ones:

  --port PORT            TCP port (6379)
  --bind ADDRESS...      Addresses to listen on (127.0.0.1 -::1)
  --dir PATH             Where the data lives (the working directory)
  --maxmemory SIZE       Memory for the whole process, 64mb at least
                         (a quarter of the machine's or the container's)
  --appendfsync POLICY   always, everysec or no (always)
  --databases COUNT      Number of databases (16)
  --unixsocket PATH      Also listen on a Unix socket
  --tls-port PORT        Also listen for TLS (needs --tls-cert-file and more)
  --daemonize yes        Go into the background once ready
  --logfile PATH         Where to log (standard output)
  --loglevel LEVEL       debug, verbose, notice, warning or nothing (notice)

  -h, --help             Print this text
  -v, --version          Print the version

config/thermocline.conf explains every setting.
";

const ORIGIN: &str = "command line";

/// What the command line asks for.
#[derive(Debug, PartialEq)]
pub enum Invocation {
    Serve(Box<Settings>),
    Help,
    Version,
}

/// Reads the arguments that follow the program's name. An error is one line.
pub fn from_command_line(args: impl Iterator<Item = OsString>) -> Result<Invocation> {
    let args: Vec<_> = args.map(OsString::into_vec).collect();
    for arg in &args {
        match arg.as_slice() {
            b"-h" | b"--help" => return Ok(Invocation::Help),
            b"-v" | b"--version" => return Ok(Invocation::Version),
            _ => {}
        }
    }

    let mut options = args.as_slice();
    let mut loader = Loader::default();
    if let Some(path) = options.first().filter(|arg| !arg.starts_with(b"-")) {
        let path = Path::new(OsStr::from_bytes(path));
        loader.load_file(path)?;
        loader.settings.file = Some(path.to_owned());
        options = &options[1..];
    }
    if let Some(rest) = strip_dash(options) {
        loader.load("standard input", &text_file::read("standard input", Ok(io::stdin()))?)?;
        options = rest;
    }
    for directive in read_options(options)? {
        loader.apply(directive)?;
    }
    Ok(Invocation::Serve(Box::new(loader.settings)))
}

/// If the first or last option is a lone `-`, which asks to read the configuration from standard
/// input, returns the other options.
fn strip_dash(options: &[Vec<u8>]) -> Option<&[Vec<u8>]> {
    let dash = [b"-".to_vec()];
    options.strip_prefix(&dash).or_else(|| options.strip_suffix(&dash))
}

fn read_options(args: &[Vec<u8>]) -> Result<Vec<Directive>> {
    let mut directives: Vec<Directive> = Vec::new();
    for arg in args {
        match (arg.strip_prefix(b"--"), directives.last_mut()) {
            // A first value may itself start with dashes, provided that it names no setting.
            (Some(rest), Some(last))
                if last.values.is_empty()
                    && !last.is(SAVE)
                    && !file::is_known(leading_name(rest)) =>
            {
                last.values.push(arg.clone());
            }
            // The name and the value may also share one argument.
            (Some(line), _) => {
                let directive = Directive::parse(ORIGIN.to_owned(), line)?;
                directives.push(directive.ok_or_else(|| unexpected(arg))?);
            }
            (None, Some(last)) => last.values.push(arg.clone()),
            (None, None) => return Err(unexpected(arg)),
        }
    }
    Ok(directives)
}

/// The error for an unexpected argument. It quotes only what looks like an option's name, since
/// anything else may be a password.
fn unexpected(arg: &[u8]) -> anyhow::Error {
    let name = String::from_utf8_lossy(leading_name(arg));
    let quoted = if name.starts_with('-') { format!(" '{name}'") } else { String::new() };
    anyhow!("unexpected argument{quoted}: options look like --port 6379 (see --help)")
}
