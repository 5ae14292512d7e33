//! Configuration files. Directives are applied in order, so the last mention of a setting wins.
//!
//! A bad line may hold a password anywhere: after a misspelt name, joined to the line before, or
//! wrapped onto a line of its own. So a message repeats at most a name and one value, never the line.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use thermocline_proto::words;

use super::table::STATEMENTS;
use super::text_file::{BYTES_MAX, lines, printable, read_path};
use super::{Settings, setting, spelling};

/// The one setting whose lines add up, as in Redis, until an empty `save` clears them. A `save`
/// with no value counts as empty, since a container's command line often loses the `""`.
pub(super) const SAVE: &str = "save";

const INCLUDE_DEPTH_MAX: usize = 16;
const INCLUDES_MAX: usize = 1000;

/// One line of a file, or one option with its values.
#[derive(Clone, Debug, PartialEq)]
pub struct Directive {
    /// Where the user wrote it, for messages.
    pub origin: String,
    name: Vec<u8>,
    pub values: Vec<Vec<u8>>,
}

/// Applies directives, and those of the files that they include.
#[derive(Default)]
pub(super) struct Loader {
    pub settings: Settings,
    /// The name of each directive that was applied, with the byte range of its line if the line is
    /// in the main file rather than an included one.
    pub mentions: Vec<(&'static str, Option<Range<usize>>)>,
    /// Where the current line lies in its file, without its line end.
    line: Range<usize>,
    depth: usize,
    includes: usize,
    bytes: usize,
}

impl Loader {
    pub fn load_file(&mut self, path: &Path) -> Result<()> {
        let (name, text) = read_path(path)?;
        self.load(&name, &text)
    }

    pub fn load(&mut self, name: &str, text: &[u8]) -> Result<()> {
        self.bytes += text.len();
        ensure!(self.bytes <= BYTES_MAX, "{name} is too large to be a configuration file");
        for (number, range) in (1_u32..).zip(lines(text)) {
            let line = text[range.clone()].trim_ascii_start();
            if !line.starts_with(b"#")
                && let Some(directive) = Directive::parse(format!("{name}:{number}"), line)?
            {
                self.line = range;
                self.apply(directive)?;
            }
        }
        Ok(())
    }

    pub fn apply(&mut self, directive: Directive) -> Result<()> {
        let origin = &directive.origin;
        if let Some((name, setting)) = setting::find(&directive.name) {
            let mut value = directive.value(name, setting.is_list)?;
            if name == SAVE && !value.is_empty() {
                value = [setting.print(&self.settings).into_bytes(), value].join(&b' ');
            }
            setting.parse(&mut self.settings, &value).map_err(|reason| {
                let shown = match directive.values.as_slice() {
                    [only] if !setting.is_secret => format!(" '{}'", printable(only)),
                    _ => String::new(),
                };
                anyhow!("{origin}: bad {name}{shown}: {reason}")
            })?;
            self.mentions.push((setting.name(), (self.depth == 0).then(|| self.line.clone())));
        } else if directive.is("include") {
            self.include(origin, &directive.value("include", false)?)?;
        } else if let Some(name) = STATEMENTS.iter().find(|name| directive.is(name)) {
            self.mentions.push((name, (self.depth == 0).then(|| self.line.clone())));
            self.settings.statements.push(directive);
        } else if directive.is("loadmodule") {
            // Arguments would set the module's defaults, which are fixed here.
            let path = directive.values.join(&b' ');
            let file = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
            ensure!(
                matches!(file, b"rejson.so" | b"librejson.so" | b"redisbloom.so"),
                "{origin}: loadmodule cannot work: there are no modules, but JSON and Bloom filters \
                 are built in"
            );
        } else {
            bail!("{origin}: {}", directive.describe_unknown());
        }
        Ok(())
    }

    fn include(&mut self, origin: &str, pattern: &[u8]) -> Result<()> {
        ensure!(
            self.depth < INCLUDE_DEPTH_MAX,
            "{origin}: includes are more than {INCLUDE_DEPTH_MAX} deep: does a file include itself?"
        );
        let paths = self.expand(pattern).with_context(|| format!("{origin}: bad include"))?;
        self.depth += 1;
        for path in paths {
            self.includes += 1;
            ensure!(self.includes <= INCLUDES_MAX, "{origin}: more than {INCLUDES_MAX} includes");
            let (name, text) = read_path(&path).with_context(|| origin.to_owned())?;
            self.load(&name, &text)?;
        }
        self.depth -= 1;
        Ok(())
    }

    /// The files that an `include` names. A glob may match nothing, whereas a plain path must
    /// exist.
    fn expand(&self, pattern: &[u8]) -> Result<Vec<PathBuf>> {
        let dir = &self.settings.dir;
        if !pattern.iter().any(|byte| b"*?[".contains(byte)) {
            return Ok(vec![dir.join(OsStr::from_bytes(pattern))]);
        }
        let dir = glob::Pattern::escape(&dir.to_string_lossy());
        let pattern = Path::new(&dir).join(str::from_utf8(pattern)?);
        // As in a shell, `*` does not match a leading dot, so an editor's hidden copies are
        // skipped.
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let paths = glob::glob_with(&pattern.to_string_lossy(), options)?;
        Ok(paths.take(INCLUDES_MAX + 1).collect::<Result<_, _>>()?)
    }
}

impl Directive {
    /// Gives `None` for a blank line.
    pub(super) fn parse(origin: String, line: &[u8]) -> Result<Option<Self>> {
        let mut words =
            words::split(line).map_err(|error| anyhow!("{origin}: {error}"))?.into_iter();
        Ok(words.next().map(|name| Self { origin, name, values: words.collect() }))
    }

    pub(super) fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.as_bytes())
    }

    /// The values as one text, as `CONFIG SET` would take them.
    fn value(&self, name: &str, is_list: bool) -> Result<Vec<u8>> {
        let Self { origin, values, .. } = self;
        match values.as_slice() {
            [] if name != SAVE => bail!("{origin}: {name} needs a value"),
            [_, later @ ..] if later.iter().any(|word| word.starts_with(b"#")) => {
                bail!("{origin}: bad {name}: a comment needs a line of its own")
            }
            [sign, _, ..] if sign == b"=" || sign == b":" => {
                bail!("{origin}: bad {name}: only a space separates name and value")
            }
            [_, _, ..] if !is_list => {
                bail!("{origin}: bad {name}: expected one value, found {}", values.len())
            }
            _ => Ok(values.join(&b' ')),
        }
    }

    fn describe_unknown(&self) -> String {
        let name = leading_name(&self.name);
        let after = String::from_utf8_lossy(&self.name[name.len()..]).chars().next();
        let shown = printable(name);
        let meant = spelling::nearest(name, known_names(), (name.len() / 4).clamp(1, 4));
        let advice = meant.map(|meant| format!(": did you mean '{meant}'?")).unwrap_or_default();
        match after {
            Some(next) if is_known(name) => {
                format!("{shown} must be followed by a space, not {next:?}")
            }
            Some(next) if name.is_empty() => format!("a setting cannot start with {next:?}"),
            // A lone word is not quoted: it may be a password wrapped onto its own line.
            _ if self.values.is_empty() => format!("one word alone is not a setting{advice}"),
            Some(next) => format!("unknown setting '{shown}', followed by {next:?}{advice}"),
            None => format!("unknown setting '{shown}'{advice}"),
        }
    }
}

fn known_names() -> impl Iterator<Item = &'static str> {
    let settings = setting::all().flat_map(|setting| setting.names);
    settings.chain(STATEMENTS).chain(&["include", "loadmodule"]).copied()
}

pub(super) fn is_known(name: &[u8]) -> bool {
    known_names().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

/// As much of the start of `text` as could be a setting's name.
pub(super) fn leading_name(text: &[u8]) -> &[u8] {
    let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    &text[..text.iter().take_while(is_in_name).count()]
}
