//! The formats of the settings for the archive.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::format::{Format, Integer};

/// Where an archive is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl Location {
    /// The error repeats nothing of `text`, in which somebody may have put credentials.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let url = str::from_utf8(text).ok().and_then(|text| text.split_once("://"));
        let rest = match url {
            None => return Ok(Self::Folder(OsStr::from_bytes(text).into())),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => rest,
            Some(_) => return Err("an archive is a folder or s3://BUCKET/PREFIX".into()),
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |char: char| char.is_ascii_alphanumeric() || "-_./".contains(char);
        if bucket.is_empty() || !rest.chars().all(is_plain) {
            return Err("s3://BUCKET/PREFIX may hold only letters, digits and - _ . /; \
                the endpoint and the keys have settings of their own"
                .into());
        }
        Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(formatter),
            Self::S3 { bucket, prefix } => write!(formatter, "s3://{bucket}/{prefix}"),
        }
    }
}

/// A [`Location`], or nothing.
pub(super) struct ArchiveLocation;

impl Format<Option<Location>> for ArchiveLocation {
    const IS_SECRET: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Option<Location>, String> {
        (!text.is_empty()).then(|| Location::parse(text)).transpose()
    }

    fn print(&self, location: &Option<Location>) -> String {
        location.as_ref().map(Location::to_string).unwrap_or_default()
    }
}

/// A number of seconds, or of the unit that follows it.
pub(super) struct Period;

impl Period {
    const UNITS: [(u8, u64); 4] = [(b'd', 86_400), (b'h', 3600), (b'm', 60), (b's', 1)];
}

impl Format<u64> for Period {
    fn parse(&self, text: &[u8]) -> Result<u64, String> {
        let text = text.to_ascii_lowercase();
        let with_unit = |(letter, seconds)| Some((text.strip_suffix(&[letter])?, seconds));
        let (digits, unit) = Self::UNITS.into_iter().find_map(with_unit).unwrap_or((&text, 1));
        let count: Result<u64, _> = Integer(0..=(u32::MAX as u64 / unit) as i64).parse(digits);
        count.map(|count| count * unit).map_err(|_| "argument must be like 7d, 12h or 90m".into())
    }

    fn print(&self, seconds: &u64) -> String {
        seconds.to_string()
    }
}
