//! How each kind of value is read and printed. Errors use Redis's words where it has them.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};

use thermocline_proto::number::parse_i64;

use super::BindAddress;
use super::machine::{MAXMEMORY_MIN, default_maxmemory};

pub(super) trait Format<T> {
    /// Whether the text may be several words, separated by blanks.
    const IS_LIST: bool = false;

    fn parse(&self, text: &[u8]) -> Result<T, String>;
    fn print(&self, value: &T) -> String;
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

/// The memory of the process: a size that the server can work in, or 0 for the default.
pub(super) struct Budget;

impl Format<u64> for Budget {
    fn parse(&self, text: &[u8]) -> Result<u64, String> {
        match Size(0..=i64::MAX).parse(text)? {
            0 => Ok(default_maxmemory()),
            bytes @ MAXMEMORY_MIN.. => Ok(bytes),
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

/// One of a few words, in any letter case.
pub(super) struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Format<T> for Choice<T> {
    fn parse(&self, text: &[u8]) -> Result<T, String> {
        let choice = self.0.iter().find(|(word, _)| text.eq_ignore_ascii_case(word.as_bytes()));
        choice.map(|&(_, value)| value).ok_or_else(|| {
            let words: Vec<_> = self.0.iter().map(|&(word, _)| word).collect();
            format!("argument(s) must be one of the following: {}", words.join(", "))
        })
    }

    fn print(&self, value: &T) -> String {
        self.0.iter().filter(|(_, choice)| choice == value).map(|&(word, _)| word).collect()
    }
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

/// The addresses to listen on.
pub(super) struct Addresses;

impl Format<Vec<BindAddress>> for Addresses {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Vec<BindAddress>, String> {
        if text.trim_ascii().is_empty() {
            return Err("argument must name at least one address".to_owned());
        }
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
