//! The expected side of a transcript's row.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use thermocline_tests::Reply;
use thermocline_tests::client::take_quoted;

#[derive(Clone, Debug)]
pub enum Pattern {
    Exactly(Reply),
    /// `nil`: a null of any kind.
    Null,
    /// `*`.
    Anything,
    /// `10..20`, both ends included.
    Between(RangeInclusive<i64>),
    /// `[a, b]`.
    InOrder(Vec<Pattern>),
    /// `{a, b}`: an array whose runs of `width` elements may come in any order.
    AnyOrder {
        items: Vec<Pattern>,
        width: usize,
    },
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self> {
        let mut input = text.as_bytes();
        let pattern = Self::take(&mut input, b"")?;
        ensure!(input.is_empty(), "text after the reply");
        Ok(pattern)
    }

    /// Takes one pattern off the front of `input`. Unquoted text ends at any of `stops`.
    fn take(input: &mut &[u8], stops: &[u8]) -> Result<Self> {
        match input.first() {
            Some(b'"') => return Ok(Self::Exactly(Reply::Bulk(take_quoted(input)?))),
            Some(b'[') => return Ok(Self::InOrder(Self::take_items(input, b']')?)),
            Some(b'{') => {
                return Ok(Self::AnyOrder { items: Self::take_items(input, b'}')?, width: 1 });
            }
            _ => {}
        }
        let word;
        let end = input.iter().position(|byte| stops.contains(byte)).unwrap_or(input.len());
        (word, *input) = input.split_at(end);
        let word = str::from_utf8(word)?.trim_end();
        if let Ok(number) = word.parse() {
            return Ok(Self::Exactly(Reply::Integer(number)));
        }
        Ok(match (word.as_bytes(), word.split_once("..")) {
            (b"nil", _) => Self::Null,
            (b"nil-bulk", _) => Self::Exactly(Reply::NullBulk),
            (b"nil-array", _) => Self::Exactly(Reply::NullArray),
            (b"*", _) => Self::Anything,
            (_, Some((low, high))) if low.parse::<i64>().is_ok() => {
                Self::Between(low.parse()?..=high.parse()?)
            }
            ([b'+', text @ ..], _) => Self::Exactly(Reply::simple(text)),
            ([b'-', text @ ..], _) => Self::Exactly(Reply::error(text)),
            _ => bail!("{word:?} is not a reply"),
        })
    }

    fn take_items(input: &mut &[u8], close: u8) -> Result<Vec<Self>> {
        let mut items = Vec::new();
        *input = input[1..].trim_ascii_start();
        while *input.first().context("an array is not closed")? != close {
            if !items.is_empty() {
                *input = input.strip_prefix(b",").context("a comma is missing")?.trim_ascii_start();
            }
            items.push(Self::take(input, &[b',', close])?);
            *input = input.trim_ascii_start();
        }
        *input = &input[1..];
        Ok(items)
    }

    pub fn matches(&self, reply: &Reply) -> bool {
        let all_match = |patterns: &[Self], replies: &[Reply]| {
            patterns.len() == replies.len()
                && patterns.iter().zip(replies).all(|(pattern, reply)| pattern.matches(reply))
        };
        match (self, reply) {
            // Some errors end in a space, which editors would strip from a transcript.
            (Self::Exactly(Reply::Error(expected)), Reply::Error(text)) => {
                expected == text.trim_ascii_end()
            }
            (Self::Exactly(expected), _) => expected == reply,
            (Self::Null, _) => reply.is_null(),
            (Self::Anything, _) => !reply.is_error(),
            (Self::Between(range), Reply::Integer(number)) => range.contains(number),
            (Self::InOrder(items), Reply::Array(replies)) => all_match(items, replies),
            (Self::AnyOrder { items, width }, Reply::Array(replies)) => {
                let mut unmatched: Vec<_> = replies.chunks(*width).collect();
                let found = items.chunks(*width).all(|run| {
                    let position = unmatched.iter().position(|replies| all_match(run, replies));
                    position.map(|position| unmatched.swap_remove(position)).is_some()
                });
                found && unmatched.is_empty()
            }
            _ => false,
        }
    }

    /// Gives up the order that Redis keeps only for small collections, in a reply to `args`.
    pub fn forget_packed_order(&mut self, args: &[Vec<u8>]) {
        let has = |word: &str| args.iter().any(|arg| arg.eq_ignore_ascii_case(word.as_bytes()));
        let name = args[0].to_ascii_uppercase();
        let width = match name.as_slice() {
            b"HGETALL" | b"ZSCAN" => 2,
            b"HSCAN" => 2 - usize::from(has("NOVALUES")),
            b"HRANDFIELD" | b"ZRANDMEMBER" => 1 + usize::from(args.len() == 4),
            b"HKEYS" | b"HVALS" | b"SMEMBERS" | b"SINTER" | b"SUNION" | b"SDIFF" | b"SPOP"
            | b"SRANDMEMBER" | b"SSCAN" => 1,
            _ => return,
        };
        let elements = match self {
            Self::InOrder(page) if name.ends_with(b"SCAN") => page.last_mut(),
            _ => Some(self),
        };
        if let Some(elements) = elements
            && let Self::InOrder(items) = elements
        {
            *elements = Self::AnyOrder { items: std::mem::take(items), width };
        }
    }
}

#[test]
fn patterns_reject_what_differs() -> Result<()> {
    let reply = Reply::Array(vec![Reply::bulk("1"), Reply::Integer(-2), Reply::NullBulk]);
    for text in [r#"["1", -2, nil]"#, r#"{nil-bulk, "1", -3..0}"#, "[*, *, *]"] {
        assert!(Pattern::parse(text)?.matches(&reply), "{text}");
    }
    let wrong = [r#"[1, -2, nil]"#, r#"[-2, "1", nil]"#, r#"{"1", -2}"#, r#"{"1", "1", nil}"#];
    for text in wrong.into_iter().chain(["[*, -1..0, *]", "[*, *, nil-array]", "[*, *]", "nil"]) {
        assert!(!Pattern::parse(text)?.matches(&reply), "{text}");
    }
    Ok(())
}
