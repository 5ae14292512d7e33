//! `replicaof`: the address of the server to follow.

use std::fmt;

use thermocline_proto::number::parse_i64;

use super::format::Format;

/// The longest name in the DNS.
const HOST_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Primary {
    pub host: String,
    pub port: u16,
}

/// A name or an address that `INFO` and a configuration file can show as it is.
pub fn host_name(text: &[u8]) -> Option<&str> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_:%".contains(byte);
    let is_valid = (1..=HOST_BYTES_MAX).contains(&text.len()) && text.iter().all(is_plain);
    str::from_utf8(text).ok().filter(|_| is_valid)
}

impl Primary {
    /// Reads a host and a port, or `NO ONE`.
    pub fn parse(host: &[u8], port: &[u8]) -> Result<Option<Self>, &'static str> {
        if host.eq_ignore_ascii_case(b"no") && port.eq_ignore_ascii_case(b"one") {
            return Ok(None);
        }
        let port = parse_i64(port).and_then(|port| u16::try_from(port).ok());
        let port = port.ok_or("Invalid master port")?;
        Ok(Some(Self { host: host_name(host).ok_or("Invalid master host")?.to_owned(), port }))
    }

    /// Like [`Primary::parse`], but with both words in one text. An empty text means `NO ONE`.
    pub fn parse_line(text: &[u8]) -> Result<Option<Self>, &'static str> {
        let words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match words.collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [host, port] => Self::parse(host, port),
            _ => Err("expected a host, a space and a port, or 'no one'"),
        }
    }
}

impl fmt::Display for Primary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.host, self.port)
    }
}

pub(super) struct HostAndPort;

impl Format<Option<Primary>> for HostAndPort {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Option<Primary>, String> {
        Primary::parse_line(text).map_err(str::to_owned)
    }

    fn print(&self, primary: &Option<Primary>) -> String {
        primary.as_ref().map(Primary::to_string).unwrap_or_default()
    }
}
