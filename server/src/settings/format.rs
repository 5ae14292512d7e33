//! How each kind of value is read and printed. Errors use Redis's words where it has them.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};

use thermocline_proto::number::{parse_f64, parse_i64};

use super::BindAddress;
use super::PASSWORD_BYTES_MAX;
use super::machine::{MAXMEMORY_MIN, default_maxmemory, maxmemory_max};
use crate::settings::keyspace_events::Classes;

pub(super) trait Format<T> {
    /// Whether the text may be several words, separated by blanks.
    const IS_LIST: bool = false;
    /// Whether the text is a password, which no message may repeat.
    const IS_SECRET: bool = false;

    fn parse(&self, text: &[u8]) -> Result<T, String>;
    fn print(&self, value: &T) -> String;

    /// Parses `text` into `value`. A format overrides this if a text may give only part of the
    /// value.
    fn update(&self, value: &mut T, text: &[u8]) -> Result<(), String> {
        self.parse(text).map(|parsed| *value = parsed)
    }
}

pub(super) struct YesNo;

impl Format<bool> for YesNo {
    fn parse(&self, text: &[u8]) -> Result<bool, String> {
        let choice = Choice(&[("yes", true), ("no", false)]).parse(text);
        choice.map_err(|_| "argument must be 'yes' or 'no'".to_owned())
    }

    fn print(&self, value: &bool) -> String {
        if *value { "yes" } else { "no" }.to_owned()
    }
}

/// Any UTF-8 text.
pub(super) struct AnyText<const IS_LIST: bool, const IS_SECRET: bool>;

pub(super) const TEXT: AnyText<false, false> = AnyText;
pub(super) const WORDS: AnyText<true, false> = AnyText;
pub(super) const PASSWORD: AnyText<false, true> = AnyText;

impl<const LIST: bool, const SECRET: bool> Format<String> for AnyText<LIST, SECRET> {
    const IS_LIST: bool = LIST;
    const IS_SECRET: bool = SECRET;

    fn parse(&self, text: &[u8]) -> Result<String, String> {
        String::from_utf8(text.to_vec()).map_err(|_| "argument must be UTF-8 text".to_owned())
    }

    fn print(&self, text: &String) -> String {
        text.clone()
    }
}

/// A password that a client can still send before it is authenticated.
pub(super) struct UserPassword;

impl Format<String> for UserPassword {
    const IS_SECRET: bool = true;

    fn parse(&self, text: &[u8]) -> Result<String, String> {
        if text.len() > PASSWORD_BYTES_MAX {
            return Err(format!("argument must be at most {PASSWORD_BYTES_MAX} bytes long"));
        }
        PASSWORD.parse(text)
    }

    fn print(&self, password: &String) -> String {
        password.clone()
    }
}

pub(super) struct Percentiles;

impl Format<Vec<f64>> for Percentiles {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Vec<f64>, String> {
        const NAME: &str = "latency-tracking-info-percentiles";
        let words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let percentile = |word| match parse_f64(word) {
            Some(percentile @ 0.0..=100.0) => Ok(percentile),
            Some(_) => Err(format!("{NAME} parameters should sit between [0.0,100.0]")),
            None => Err(format!("Invalid {NAME} parameters")),
        };
        words.map(percentile).collect()
    }

    fn print(&self, percentiles: &Vec<f64>) -> String {
        percentiles.iter().map(f64::to_string).collect::<Vec<_>>().join(" ")
    }
}

/// A file's mode, in octal.
pub(super) struct Permissions;

impl Format<u32> for Permissions {
    fn parse(&self, text: &[u8]) -> Result<u32, String> {
        let mode = str::from_utf8(text).ok().and_then(|text| u32::from_str_radix(text, 8).ok());
        mode.filter(|mode| *mode <= 0o777)
            .ok_or_else(|| "argument must be an octal number between 0 and 777".to_owned())
    }

    fn print(&self, mode: &u32) -> String {
        format!("{mode:o}")
    }
}

/// A whole number in a range.
pub(super) struct Integer(pub RangeInclusive<i64>);

impl<T: TryFrom<i128> + ToString> Format<T> for Integer {
    fn parse(&self, text: &[u8]) -> Result<T, String> {
        let value = parse_i64(text).ok_or("argument couldn't be parsed into an integer")?;
        within(&self.0, value.into())
    }

    fn print(&self, value: &T) -> String {
        value.to_string()
    }
}

/// A number of bytes in a range, with an optional unit.
pub(super) struct Size(pub RangeInclusive<i64>);

impl<T: TryFrom<i128> + ToString> Format<T> for Size {
    fn parse(&self, text: &[u8]) -> Result<T, String> {
        within(&self.0, parse_size(text).ok_or("argument must be a memory value")?)
    }

    fn print(&self, value: &T) -> String {
        value.to_string()
    }
}

/// Saturates, so that a huge size is out of range and never wraps around to a small one.
fn parse_size(text: &[u8]) -> Option<i128> {
    let (digits, unit) = text.split_at(text.iter().take_while(|b| b.is_ascii_digit()).count());
    let unit_bytes = match unit.to_ascii_lowercase().as_slice() {
        b"" | b"b" => 1,
        b"k" => 1_000,
        b"m" => 1_000_000,
        b"g" => 1_000_000_000,
        b"kb" => 1 << 10,
        b"mb" => 1 << 20,
        b"gb" => 1 << 30,
        _ => return None,
    };
    let count = digits
        .iter()
        .map(|digit| i128::from(digit - b'0'))
        .reduce(|count, digit| count.saturating_mul(10).saturating_add(digit))?;
    Some(count.saturating_mul(unit_bytes))
}

fn within<T: TryFrom<i128>>(range: &RangeInclusive<i64>, value: i128) -> Result<T, String> {
    let (min, max) = (i128::from(*range.start()), i128::from(*range.end()));
    T::try_from(value)
        .ok()
        .filter(|_| (min..=max).contains(&value))
        .ok_or_else(|| format!("argument must be between {min} and {max} inclusive"))
}

/// `maxmemory`: a size that the server can work in, or 0 for the default. It is lowered to fit the
/// container's limit, since more would get the process killed, whereas less only costs disk reads.
pub(super) struct Budget;

impl Format<u64> for Budget {
    fn parse(&self, text: &[u8]) -> Result<u64, String> {
        match Size(0..=i64::MAX).parse(text)? {
            0 => Ok(default_maxmemory()),
            bytes @ MAXMEMORY_MIN.. => Ok(bytes.min(maxmemory_max())),
            _ => Err(format!(
                "argument must be at least {}mb, or 0 for a quarter of the available memory",
                MAXMEMORY_MIN >> 20
            )),
        }
    }

    fn print(&self, bytes: &u64) -> String {
        bytes.to_string()
    }
}

/// `maxdisk`: a size that leaves the journal and compactions enough disk space, or 0 for none.
pub(super) struct DiskCap;

impl Format<u64> for DiskCap {
    fn parse(&self, text: &[u8]) -> Result<u64, String> {
        const MEGABYTES_MIN: u64 = 32;
        match Size(0..=i64::MAX).parse(text)? {
            bytes if bytes == 0 || bytes >= MEGABYTES_MIN << 20 => Ok(bytes),
            _ => Err(format!("argument must be at least {MEGABYTES_MIN}mb, or 0 for no limit")),
        }
    }

    fn print(&self, bytes: &u64) -> String {
        bytes.to_string()
    }
}

/// The letters of `notify-keyspace-events`.
pub(super) struct EventClasses;

impl Format<Classes> for EventClasses {
    fn parse(&self, text: &[u8]) -> Result<Classes, String> {
        Classes::parse(text).ok_or_else(|| {
            "Invalid event class character. Use 'Ag$lshzxeKEtmdnocaSTIV'.".to_owned()
        })
    }

    fn print(&self, classes: &Classes) -> String {
        classes.to_string()
    }
}

/// One of a few words, in any letter case. Of two words for one value, the first is printed.
pub(super) struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Format<T> for Choice<T> {
    fn parse(&self, text: &[u8]) -> Result<T, String> {
        let choice = self.0.iter().find(|(word, _)| text.eq_ignore_ascii_case(word.as_bytes()));
        let words = || self.0.iter().map(|&(word, _)| word).collect::<Vec<_>>();
        choice.map(|&(_, value)| value).ok_or_else(|| not_one_of(&words()))
    }

    fn print(&self, value: &T) -> String {
        let choice = self.0.iter().find(|(_, choice)| choice == value);
        choice.map(|&(word, _)| word.to_owned()).unwrap_or_default()
    }
}

/// Any number of a few words, in any letter case.
pub(super) struct SeveralOf(pub &'static [&'static str]);

impl Format<Vec<&'static str>> for SeveralOf {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Vec<&'static str>, String> {
        text.split(|byte| *byte == b' ').map(|word| pick(self.0, word)).collect()
    }

    fn print(&self, words: &Vec<&'static str>) -> String {
        words.join(" ")
    }
}

pub(super) fn pick(choices: &[&'static str], word: &[u8]) -> Result<&'static str, String> {
    let choice = choices.iter().find(|choice| word.eq_ignore_ascii_case(choice.as_bytes()));
    choice.copied().ok_or_else(|| not_one_of(choices))
}

fn not_one_of(words: &[&str]) -> String {
    format!("argument(s) must be one of the following: {}", words.join(", "))
}

/// A path. It prints as an absolute one, since a client does not share our working directory.
pub(super) struct Directory;

impl Format<PathBuf> for Directory {
    fn parse(&self, text: &[u8]) -> Result<PathBuf, String> {
        if text.is_empty() {
            return Err("argument must not be empty".to_owned());
        }
        Ok(OsStr::from_bytes(text).into())
    }

    fn print(&self, directory: &PathBuf) -> String {
        path::absolute(directory).as_ref().unwrap_or(directory).display().to_string()
    }
}

/// A path for `Settings::locate`. An empty one means none.
pub(super) struct FilePath;

impl Format<PathBuf> for FilePath {
    fn parse(&self, text: &[u8]) -> Result<PathBuf, String> {
        Ok(OsStr::from_bytes(text).into())
    }

    fn print(&self, path: &PathBuf) -> String {
        path.display().to_string()
    }
}

/// The name of something in `dir`.
pub(super) struct FileName;

impl Format<PathBuf> for FileName {
    fn parse(&self, text: &[u8]) -> Result<PathBuf, String> {
        if text.contains(&b'/') || matches!(text, b"" | b"." | b"..") {
            return Err("argument can't be a path, just a filename".to_owned());
        }
        FilePath.parse(text)
    }

    fn print(&self, name: &PathBuf) -> String {
        FilePath.print(name)
    }
}

/// The addresses to listen on.
pub(super) struct Addresses;

impl Format<Vec<BindAddress>> for Addresses {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Vec<BindAddress>, String> {
        String::from_utf8_lossy(text).split_ascii_whitespace().map(parse_address).collect()
    }

    fn print(&self, addresses: &Vec<BindAddress>) -> String {
        let words: Vec<_> = addresses.iter().map(print_address).collect();
        words.join(" ")
    }
}

fn parse_address(word: &str) -> Result<BindAddress, String> {
    let ip = match word.strip_prefix('-').unwrap_or(word) {
        "*" => Ipv4Addr::UNSPECIFIED.into(),
        "::*" => Ipv6Addr::UNSPECIFIED.into(),
        host if host.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
        host => host.parse().map_err(|_| format!("{word:?} is not an IP address"))?,
    };
    Ok(BindAddress { ip, optional: word.starts_with('-') })
}

fn print_address(&BindAddress { ip, optional }: &BindAddress) -> String {
    let prefix = if optional { "-" } else { "" };
    if ip.is_unspecified() {
        format!("{prefix}{}", if ip.is_ipv4() { "*" } else { "::*" })
    } else {
        format!("{prefix}{ip}")
    }
}
