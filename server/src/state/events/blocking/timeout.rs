//! How long a command may wait.

use std::time::Duration;

use thermocline_proto::number::{LongDouble, parse_i64};
use thermocline_storage::clock;

use crate::state::command::Outcome;

/// In milliseconds; 0 is for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(u64);

impl Timeout {
    /// Reads seconds, which may have a fraction.
    pub fn seconds(argument: &[u8]) -> Outcome<Self> {
        let seconds =
            LongDouble::parse(argument).ok_or("ERR timeout is not a float or out of range")?;
        Self::checked(seconds.ceil_times(1000))
    }

    /// Reads whole milliseconds.
    pub fn millis(argument: &[u8]) -> Outcome<Self> {
        Self::checked(parse_i64(argument).ok_or("ERR timeout is not an integer or out of range")?)
    }

    pub fn at_least(duration: Duration) -> Self {
        Self(duration.as_millis() as u64 + 1)
    }

    fn checked(millis: i64) -> Outcome<Self> {
        let millis = u64::try_from(millis).map_err(|_| "ERR timeout is negative")?;
        if millis > 0 && i64::try_from(millis + clock()).is_err() {
            return Err("ERR timeout is out of range".into());
        }
        Ok(Self(millis))
    }

    pub fn duration(self) -> Option<Duration> {
        (self.0 > 0).then(|| Duration::from_millis(self.0))
    }
}
