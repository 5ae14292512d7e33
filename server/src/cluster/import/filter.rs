//! Picks from a source's stream the commands that concern some slots, and applies them.

use anyhow::{Context, Result, ensure};
use thermocline_proto::request::{Request, RequestQueue, encode};
use thermocline_proto::slot::SlotSet;

use crate::applier::Applier;
use crate::settings::text_file::printable;
use crate::state::cluster::routing::Slots;
use crate::state::cluster::{ATTACH, DISCARD};
use crate::state::command::{self, Flags, Keyword};

/// A long request is given to the applier in pieces of this size, which it can put on the disk.
const PIECE_LEN: usize = 1 << 20;

enum Verdict {
    Apply,
    Skip,
    /// The source was flushed.
    Discard,
}

pub(super) struct Filter<'s> {
    requests: RequestQueue,
    applier: Applier<'s>,
    slots: SlotSet,
    mirrors_functions: bool,
    offset: u64,
}

impl<'s> Filter<'s> {
    pub fn new(applier: Applier<'s>, slots: SlotSet, offset: u64, mirrors_functions: bool) -> Self {
        let mut requests = RequestQueue::default();
        requests.set_limits(usize::MAX / 4, usize::MAX / 4);
        Self { requests, applier, slots, mirrors_functions, offset }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn take(&mut self, bytes: &[u8]) -> Result<()> {
        self.requests.input().extend_from_slice(bytes);
        self.requests.parse()?;
        for index in 0..self.requests.len() {
            let bytes = self.requests.bytes_of(index..index + 1);
            self.offset += bytes.len() as u64;
            match self.judge(self.requests.get(index))? {
                Verdict::Apply => {
                    for (number, piece) in bytes.chunks(PIECE_LEN).enumerate() {
                        if number > 0 {
                            self.applier.apply()?;
                        }
                        self.applier.input().extend_from_slice(piece);
                    }
                }
                Verdict::Skip => {}
                Verdict::Discard => {
                    let words = [DISCARD.to_owned(), self.slots.to_string()];
                    encode(words.iter().map(String::as_bytes), self.applier.input());
                }
            }
        }
        self.requests.clear();
        self.requests.shrink();
        Ok(self.applier.apply().map(drop)?)
    }

    fn judge(&self, request: Request<'_>) -> Result<Verdict> {
        let word = |index| request.get(index).unwrap_or_default();
        let applies = |is_wanted| Ok(if is_wanted { Verdict::Apply } else { Verdict::Skip });
        match &*Keyword::of(word(0)) {
            b"MULTI" | b"EXEC" => return applies(true),
            // `TRIMSLOTS` is how Redis discards slots that have left.
            b"PING" | b"REPLCONF" | b"TRIMSLOTS" => return applies(false),
            b"FUNCTION" => return applies(self.mirrors_functions),
            b"FLUSHALL" | b"FLUSHDB" => return Ok(Verdict::Discard),
            b"SELECT" => ensure!(word(1) == b"0", "the source uses another database than 0"),
            name if name.eq_ignore_ascii_case(DISCARD.as_bytes()) => {
                let gone: SlotSet = str::from_utf8(word(1))?.parse()?;
                ensure!(
                    gone.intersection(&self.slots).is_empty(),
                    "the slots have left the source"
                );
            }
            name if name.eq_ignore_ascii_case(ATTACH.as_bytes()) => {}
            _ => {
                let command = command::find_in_stream(request)
                    .with_context(|| format!("this server cannot apply {}", printable(word(0))))?;
                return match Slots::of(command, request) {
                    _ if command.flags.contains(Flags::PUBLISHES) => applies(false),
                    Slots::None => applies(false),
                    Slots::One(slot) => applies(self.slots.contains(slot)),
                    Slots::Several => anyhow::bail!("a {} uses several slots", command.name),
                };
            }
        }
        applies(false)
    }
}
