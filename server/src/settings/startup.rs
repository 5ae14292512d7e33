//! The command line and the configuration file.
//!
//! Both become one list of directives, applied in order, so the last mention of a setting wins.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, anyhow, bail, ensure};
use thermocline_proto::words;

use super::{Settings, table};

pub const USAGE: &str = "\
Usage: thermocline [FILE] [--name value ...]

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
  --loglevel LEVEL       debug, verbose, notice, warning or nothing (notice)

  -h, --help             Print this text
  -v, --version          Print the version

config/thermocline.conf explains every setting.
";

/// A larger file is something else, such as a dump named by mistake.
const FILE_BYTES_MAX: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What the command line asks for.
#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is one, at start-up")]
pub enum Invocation {
    Serve(Settings),
    Help,
    Version,
}

/// One line of a file, or one option with its values.
pub(super) struct Directive {
    /// Where the user wrote it, for messages.
    origin: String,
    pub name: Vec<u8>,
    values: Vec<Vec<u8>>,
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
    let mut directives = Vec::new();
    if let Some(path) = options.first().filter(|arg| !arg.starts_with(b"-")) {
        directives = read_file(&printable(path), File::open(OsStr::from_bytes(path)))?;
        options = &options[1..];
    }
    if let Some(rest) = strip_dash(options) {
        directives.extend(read_file("standard input", Ok(io::stdin()))?);
        options = rest;
    }
    directives.extend(read_options(options)?);

    let mut settings = Settings::default();
    for directive in &directives {
        directive.apply(&mut settings)?;
    }
    Ok(Invocation::Serve(settings))
}

/// The options without a first or last `-`, if there is one. It asks to read standard input.
fn strip_dash(options: &[Vec<u8>]) -> Option<&[Vec<u8>]> {
    let dash = [b"-".to_vec()];
    options.strip_prefix(&dash).or_else(|| options.strip_suffix(&dash))
}

fn read_options(args: &[Vec<u8>]) -> Result<Vec<Directive>> {
    let mut directives: Vec<Directive> = Vec::new();
    for arg in args {
        match (arg.strip_prefix(b"--"), directives.last_mut()) {
            // A first value may itself start with dashes, provided that it names no setting.
            (Some(rest), Some(last)) if last.values.is_empty() && table::find(rest).is_none() => {
                last.values.push(arg.clone());
            }
            // The name and the value may also share one argument.
            (Some(line), _) => {
                let directive = Directive::parse("command line".to_owned(), line)?;
                directives.push(directive.ok_or_else(|| unexpected(arg))?);
            }
            (None, Some(last)) => last.values.push(arg.clone()),
            (None, None) => return Err(unexpected(arg)),
        }
    }
    Ok(directives)
}

fn unexpected(arg: &[u8]) -> anyhow::Error {
    anyhow!("unexpected argument '{}': options look like --port 6379 (see --help)", printable(arg))
}

pub(super) fn read_file(name: &str, file: io::Result<impl Read>) -> Result<Vec<Directive>> {
    let mut text = Vec::new();
    file.and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut text))
        .map_err(|error| anyhow!("cannot read the configuration from {name}: {error}"))?;
    ensure!(text.len() as u64 <= FILE_BYTES_MAX, "{name} is too large to be a configuration file");
    ensure!(!text.contains(&0), "{name} holds NUL bytes: save it as UTF-8 text, not UTF-16");

    // A lone CR ends a line too, or a comment would swallow the settings after it.
    let lines = text
        .strip_prefix(BYTE_ORDER_MARK)
        .unwrap_or(&text)
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
    (1_u32..)
        .zip(lines)
        .filter(|(_, line)| !line.trim_ascii_start().starts_with(b"#"))
        .filter_map(|(number, line)| Directive::parse(format!("{name}:{number}"), line).transpose())
        .collect()
}

impl Directive {
    /// Gives `None` for a blank line.
    fn parse(origin: String, line: &[u8]) -> Result<Option<Self>> {
        let mut words =
            words::split(line).map_err(|error| anyhow!("{origin}: {error}"))?.into_iter();
        Ok(words.next().map(|name| Self { origin, name, values: words.collect() }))
    }

    fn apply(&self, settings: &mut Settings) -> Result<()> {
        let Self { origin, name, values } = self;
        let Some((name, setting)) = table::find(name) else {
            let has_separator = name.contains(&b'=') || name.contains(&b':');
            let hint = if has_separator { " (a space separates name and value)" } else { "" };
            bail!("{origin}: unknown setting '{}'{hint}", printable(name));
        };
        let value = values.join(&b' ');
        let outcome = match values.as_slice() {
            [] => bail!("{origin}: {name} needs a value"),
            [_, later @ ..] if later.iter().any(|word| word.starts_with(b"#")) => {
                Err("a comment needs a line of its own".to_owned())
            }
            [_, _, ..] if !setting.is_list => {
                Err(format!("expected one value, found {}", values.len()))
            }
            _ => (setting.parse)(settings, &value),
        };
        outcome.map_err(|reason| anyhow!("{origin}: bad {name} '{}': {reason}", printable(&value)))
    }
}

/// Keeps a message on one line, and makes invisible characters visible.
fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).escape_debug().to_string()
}
