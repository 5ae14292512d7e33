//! `save`: when the server writes an RDB by itself.

use thermocline_proto::number::parse_i64;

use super::format::Format;

/// A save is due once both this much time and this many changes have followed the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SavePoint {
    pub seconds: u64,
    pub changes: u64,
}

/// Pairs of seconds and changes.
pub(super) struct SavePoints;

impl Format<Vec<SavePoint>> for SavePoints {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Vec<SavePoint>, String> {
        let words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let numbers: Vec<_> = words.map(parse_i64).collect();
        let point = |pair: &[Option<i64>]| match *pair {
            [Some(seconds @ 1..), Some(changes @ 0..)] => {
                Ok(SavePoint { seconds: seconds as u64, changes: changes as u64 })
            }
            _ => Err("Invalid save parameters".to_owned()),
        };
        numbers.chunks(2).map(point).collect()
    }

    fn print(&self, points: &Vec<SavePoint>) -> String {
        let pairs = points.iter().map(|point| format!("{} {}", point.seconds, point.changes));
        pairs.collect::<Vec<_>>().join(" ")
    }
}
