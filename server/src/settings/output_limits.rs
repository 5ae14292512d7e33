//! `client-output-buffer-limit`: how far each class of client may fall behind its replies.

use super::format::{Format, Integer, Size};

/// In bytes, where 0 means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputLimit {
    pub hard: u64,
    /// May be exceeded for `soft_seconds`.
    pub soft: u64,
    pub soft_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputLimits {
    pub normal: OutputLimit,
    pub replica: OutputLimit,
    pub pubsub: OutputLimit,
}

impl Default for OutputLimits {
    fn default() -> Self {
        Self {
            normal: OutputLimit::default(),
            replica: OutputLimit { hard: 256 << 20, soft: 64 << 20, soft_seconds: 60 },
            pubsub: OutputLimit { hard: 32 << 20, soft: 8 << 20, soft_seconds: 60 },
        }
    }
}

/// Groups of `class hard soft seconds`. A class that is not named keeps its limits.
pub(super) struct ByClass;

impl Format<OutputLimits> for ByClass {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<OutputLimits, String> {
        let mut limits = OutputLimits::default();
        self.update(&mut limits, text).map(|()| limits)
    }

    fn update(&self, limits: &mut OutputLimits, text: &[u8]) -> Result<(), String> {
        let failed = |what: &str| format!("{what} in buffer limit configuration.");
        let words: Vec<_> =
            text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
        let (groups, []) = words.as_chunks() else {
            return Err(failed("Wrong number of arguments"));
        };
        for [class, hard, soft, seconds] in groups {
            let limit = match class.to_ascii_lowercase().as_slice() {
                b"normal" => &mut limits.normal,
                b"replica" | b"slave" => &mut limits.replica,
                b"pubsub" => &mut limits.pubsub,
                _ => return Err(failed("Invalid client class specified")),
            };
            let size = |text| Size(0..=i64::MAX).parse(text);
            let (Ok(hard), Ok(soft), Ok(soft_seconds)) =
                (size(hard), size(soft), Integer(0..=i64::MAX).parse(seconds))
            else {
                return Err(failed("Error in hard, soft or soft_seconds setting"));
            };
            *limit = OutputLimit { hard, soft, soft_seconds };
        }
        Ok(())
    }

    fn print(&self, limits: &OutputLimits) -> String {
        [("normal", limits.normal), ("slave", limits.replica), ("pubsub", limits.pubsub)]
            .map(|(class, it)| format!("{class} {} {} {}", it.hard, it.soft, it.soft_seconds))
            .join(" ")
    }
}
