//! The tables of rows, in `commands.txt` and `ways.txt`.
//!
//! A line has a name, the data and a [template](super::template). An indented line continues the
//! one above.
//!
//! - The name starts with the command that it measures, up to any `-`. With `-absent` the command
//!   finds nothing, on purpose. With `-all` it asks for all of a key, or looks at all of it.
//! - The data is a list of [kinds](super::kinds), each with the sizes that get a row, and then of
//!   [`Flag`]s: `set:SML,set-int:M,+costly`.
//! - The template may start with a prologue and `=>`. Each client sends that once.

use anyhow::{Context, Result, bail, ensure};

use super::dataset::Size;
use super::kinds::{KINDS, Kind};
use super::template::Template;

pub const COMMANDS: &str = include_str!("commands.txt");
pub const WAYS: &str = include_str!("ways.txt");

#[derive(Clone, Copy, PartialEq)]
pub enum Flag {
    /// `+idle`: it finds nothing to do, on purpose.
    Idle,
    /// `+reads`: its command can write, but here it only reads.
    Reads,
    /// `+hot`: Kvrocks answers the command without doing its work, so there is no cold row.
    HotOnly,
    /// `+alone`: it takes so long that only one client sends it.
    Alone,
    /// `+scan`: it reads the keys in order from the disk, and so has no target when hot.
    Scan,
    /// `+costly`: a read that a second worker should speed up.
    Costly,
}

pub struct Line {
    pub name: String,
    pub data: Vec<(&'static Kind, Size)>,
    flags: Vec<Flag>,
    pub prologue: Template,
    pub template: Template,
}

pub fn parse(table: &str) -> Result<Vec<Line>> {
    let table = table.replace("\n ", " ");
    let lines = table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| Line::parse(line).with_context(|| line.to_owned())).collect()
}

impl Line {
    fn parse(text: &str) -> Result<Self> {
        let (name, rest) = text.split_once(' ').context("the data is missing")?;
        let (data, rest) = rest.trim_start().split_once(' ').context("the template is missing")?;
        let (prologue, template) = rest.split_once(" => ").unwrap_or(("", rest));
        let mut line = Self {
            name: name.to_owned(),
            data: Vec::new(),
            flags: Vec::new(),
            prologue: Template::parse(prologue)?,
            template: Template::parse(template)?,
        };
        if line.is_variant("absent") {
            line.flags.push(Flag::Idle);
        }
        for item in data.split(',') {
            match item.split_once(':') {
                Some((kind, sizes)) => line.add_data(kind, sizes)?,
                None => line.flags.push(parse_flag(item)?),
            }
        }
        ensure!(!line.data.is_empty(), "it names no data");
        Ok(line)
    }

    fn add_data(&mut self, name: &str, sizes: &str) -> Result<()> {
        let kind = KINDS.iter().find(|kind| kind.name == name).context("an unknown kind")?;
        for letter in sizes.chars() {
            let size = match letter {
                'S' => Size::Small,
                'M' => Size::Medium,
                'L' => Size::Large,
                _ => bail!("there is no size {letter}"),
            };
            ensure!(kind.sizes[size as usize] > 0, "{name} has no size {letter}");
            self.data.push((kind, size));
        }
        Ok(())
    }

    /// The command that it measures, with a `.` before any subcommand.
    pub fn command(&self) -> &str {
        self.name.split('-').next().unwrap_or_default()
    }

    pub fn is_variant(&self, word: &str) -> bool {
        self.name.split('-').skip(1).any(|it| it == word)
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags.contains(&flag)
    }

    /// Whether it is of a type that Redis has only through a module.
    pub fn needs_module(&self) -> bool {
        self.data.iter().any(|(kind, _)| ["json", "bloom"].contains(&kind.name))
    }
}

fn parse_flag(text: &str) -> Result<Flag> {
    Ok(match text {
        "+idle" => Flag::Idle,
        "+reads" => Flag::Reads,
        "+hot" => Flag::HotOnly,
        "+alone" => Flag::Alone,
        "+scan" => Flag::Scan,
        "+costly" => Flag::Costly,
        _ => bail!("there is no flag {text}"),
    })
}
