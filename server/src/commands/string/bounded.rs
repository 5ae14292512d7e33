//! `INCREX`: a counter with bounds and a lifetime.

use thermocline_proto::number::{LongDouble, parse_i64};
use thermocline_storage::types::StringValue;

use super::counters::number;
use super::values::{Lifetime, propagate_set};
use crate::commands::prelude::*;

const SYNTAX: &str = "key [BYFLOAT increment | BYINT increment] [SATURATE] [LBOUND lower-bound] \
    [UBOUND upper-bound] [EX seconds | PX milliseconds | EXAT unix-time-seconds | \
    PXAT unix-time-milliseconds | PERSIST] [ENX]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("increx", -2, increx).emits("incrby").fast().grows().also_reads()
        .doc(SYNTAX, "Adds to a number within bounds, and returns it with the increment applied.", "O(1)"),
];

/// An integer or a float.
trait Number: Copy + PartialOrd {
    const ZERO: Self;
    const EVENT: &str;
    /// What an error says that a text is not.
    const DESCRIPTION: &str;

    fn parse(text: &[u8]) -> Option<Self>;
    /// The least and the greatest.
    fn extremes() -> [Self; 2];
    fn is_finite(self) -> bool;
    /// The sum, unless it overflows.
    fn plus(self, other: Self) -> Option<Self>;
    fn increment_since(self, old: Self) -> Outcome<Self>;
    fn text(self) -> impl AsRef<[u8]>;
    fn reply(self, out: &mut Output);

    fn invalid(name: &str) -> Error {
        format!("ERR {name} is not {}", Self::DESCRIPTION).into()
    }

    fn argument(text: &[u8], name: &str) -> Outcome<Self> {
        Self::parse(text).ok_or_else(|| Self::invalid(name))
    }
}

impl Number for i64 {
    const ZERO: Self = 0;
    const EVENT: &str = "incrby";
    const DESCRIPTION: &str = "an integer or out of range";

    fn parse(text: &[u8]) -> Option<Self> {
        parse_i64(text)
    }

    fn extremes() -> [Self; 2] {
        [Self::MIN, Self::MAX]
    }

    fn is_finite(self) -> bool {
        true
    }

    fn plus(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn increment_since(self, old: Self) -> Outcome<Self> {
        self.checked_sub(old).ok_or("ERR applied increment would overflow".into())
    }

    fn text(self) -> impl AsRef<[u8]> {
        smallvec::SmallVec::<[u8; 24]>::from_slice(itoa::Buffer::new().format(self).as_bytes())
    }

    fn reply(self, out: &mut Output) {
        out.integer(self);
    }
}

impl Number for LongDouble {
    const ZERO: Self = Self::ZERO;
    const EVENT: &str = "incrbyfloat";
    const DESCRIPTION: &str = "a valid float";

    fn parse(text: &[u8]) -> Option<Self> {
        Self::parse(text)
    }

    fn extremes() -> [Self; 2] {
        [Self::largest().negated(), Self::largest()]
    }

    fn is_finite(self) -> bool {
        self.is_finite()
    }

    fn plus(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn increment_since(self, old: Self) -> Outcome<Self> {
        self.checked_add(old.negated()).ok_or("ERR applied increment would be Infinity".into())
    }

    fn text(self) -> impl AsRef<[u8]> {
        self.to_text()
    }

    fn reply(self, out: &mut Output) {
        out.double_text(&self.to_text());
    }
}

#[derive(Default)]
struct Options<'a> {
    lower: Option<&'a [u8]>,
    upper: Option<&'a [u8]>,
    saturates: bool,
    lifetime: Option<Lifetime<'a>>,
    /// `ENX`: the lifetime is only for a key that has none.
    spares_deadline: bool,
}

fn increx(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut options = Options::default();
    let mut whole = None;
    let mut float = None;
    while let Some(keyword) = args.keyword() {
        let has_increment = whole.is_some() || float.is_some();
        match &*keyword {
            b"BYINT" if !has_increment => whole = Some(i64::argument(args.bytes()?, "Increment")?),
            b"BYFLOAT" if !has_increment => match LongDouble::argument(args.bytes()?, "Increment")?
            {
                increment if increment.is_finite() => float = Some(increment),
                _ => return Err("ERR BYFLOAT increment cannot be Infinity".into()),
            },
            b"LBOUND" if options.lower.is_none() => options.lower = Some(args.bytes()?),
            b"UBOUND" if options.upper.is_none() => options.upper = Some(args.bytes()?),
            b"SATURATE" if !options.saturates => options.saturates = true,
            b"ENX" if !options.spares_deadline => options.spares_deadline = true,
            other if options.lifetime.is_none() => {
                options.lifetime = Some(Lifetime::parse(None, other, b"PERSIST", &mut args)?);
            }
            _ => return Err(Error::SYNTAX),
        }
        if options.spares_deadline && matches!(options.lifetime, Some(Lifetime::Flag)) {
            return Err(Error::SYNTAX);
        }
    }
    match float {
        Some(increment) => add(txn, key, increment, &options, out),
        None => add(txn, key, whole.unwrap_or(1), &options, out),
    }
}

fn add<N: Number>(
    txn: &mut Txn<'_>,
    key: &[u8],
    increment: N,
    options: &Options<'_>,
    out: &mut Output,
) -> Outcome {
    let [least, greatest] = N::extremes();
    let lower = options.lower.map_or(Ok(least), |text| N::argument(text, "LBOUND"))?;
    let upper = options.upper.map_or(Ok(greatest), |text| N::argument(text, "UBOUND"))?;
    if lower > upper {
        return Err("ERR LBOUND can't be greater than UBOUND".into());
    }
    if options.spares_deadline && options.lifetime.is_none() {
        return Err("ERR ENX flag requires an expiration".into());
    }
    let given = Lifetime::deadline(options.lifetime, txn, "increx")?;
    let text = StringValue::open(txn, key)?;
    let old = number(txn, &text, N::ZERO, N::parse)?.ok_or_else(|| N::invalid("value"))?;
    if !old.is_finite() {
        return Err("ERR value cannot be Infinity".into());
    }
    out.array(2);
    let new = match old.plus(increment) {
        Some(sum) if (lower..=upper).contains(&sum) => sum,
        _ if !options.saturates => {
            old.reply(out);
            N::ZERO.reply(out);
            return Ok(());
        }
        Some(sum) if sum < lower => lower,
        None if increment < N::ZERO => lower,
        _ => upper,
    };
    let applied = new.increment_since(old)?;
    new.reply(out);
    applied.reply(out);

    let mut entry = text.into_entry();
    let earlier = entry.deadline();
    let given = given.filter(|_| !options.spares_deadline || earlier.is_none());
    if given.is_some_and(|deadline| deadline <= txn.expiry_time()) {
        txn.events().set("del");
        propagate_as!(txn, b"DEL", key);
        entry.delete(txn)?;
        return Ok(());
    }
    let keeps_deadline = !matches!(options.lifetime, Some(Lifetime::Flag));
    let value = new.text();
    txn.events().set(N::EVENT);
    StringValue::set(txn, entry, value.as_ref(), given.or(earlier).filter(|_| keeps_deadline))?;
    propagate_set(txn, (key, value.as_ref()), given, keeps_deadline);
    if given.is_some() {
        txn.events().add("expire");
    } else if earlier.is_some() && !keeps_deadline {
        txn.events().add("persist");
    }
    Ok(())
}
