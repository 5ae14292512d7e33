//! A matcher for Lua 5.1's patterns. It replaces the stock matcher, which recurses without limit
//! and can backtrack for years in C code, where the hook cannot kill the script.

use std::ops::{Range, RangeInclusive};

use thermocline_proto::words::is_space;

use super::NESTING_MAX;
use crate::scripting::lua::{Budget, Error, Lua, Result};

const CAPTURES_MAX: usize = 32;

/// The matcher's steps are short, so they are charged to the script's budget in batches of this
/// size.
const STEPS_PER_REPORT: usize = 4096;

/// The offset in the subject at which a match ends, or `None` if there is no match.
type End = Result<Option<usize>>;

#[derive(Clone, Copy)]
enum Capture {
    Open(usize),
    Closed(usize, usize),
    Position(usize),
}

pub struct Matcher<'l> {
    budget: Budget<'l>,
    pub subject: &'l [u8],
    pattern: &'l [u8],
    captures: [Capture; CAPTURES_MAX],
    capture_count: usize,
    /// The steps that have not been reported to `budget` yet.
    steps: usize,
}

impl<'l> Matcher<'l> {
    /// The caller must strip a leading `^`, and anchor the search itself.
    pub fn new(budget: Budget<'l>, subject: &'l [u8], pattern: &'l [u8]) -> Self {
        let captures = [Capture::Open(0); CAPTURES_MAX];
        Self { budget, subject, pattern, captures, capture_count: 0, steps: 0 }
    }

    /// Matches the pattern at exactly `start`.
    pub fn match_at(&mut self, start: usize) -> End {
        self.capture_count = 0;
        self.match_rest(start, self.pattern, 0)
    }

    /// The first match that begins at one of `starts`.
    pub fn find(&mut self, starts: RangeInclusive<usize>) -> Result<Option<Range<usize>>> {
        for start in starts {
            if let Some(end) = self.match_at(start)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    /// Pushes every capture, or else the `whole` match, and returns how many values that is.
    pub fn push_captures(&self, lua: &Lua<'_>, whole: Option<Range<usize>>) -> Result<i32> {
        let count = self.capture_count.max(whole.is_some().into());
        lua.check_stack(count as i32, "too many captures")?;
        for number in 0..count {
            self.push_capture(lua, number, whole.clone().unwrap_or_default())?;
        }
        Ok(count as i32)
    }

    pub fn push_capture(&self, lua: &Lua<'_>, number: usize, whole: Range<usize>) -> Result<()> {
        match self.captures[..self.capture_count].get(number) {
            Some(&Capture::Closed(start, end)) => lua.push_bytes(&self.subject[start..end]),
            Some(&Capture::Position(at)) => {
                lua.push_number(at as f64 + 1.0);
                Ok(())
            }
            Some(Capture::Open(_)) => Err(Error::message("unfinished capture")),
            None if number == 0 => lua.push_bytes(&self.subject[whole]),
            None => Err(Error::message("invalid capture index")),
        }
    }

    #[inline]
    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps += steps;
        if self.steps > STEPS_PER_REPORT {
            self.budget.spend(std::mem::take(&mut self.steps))?;
        }
        Ok(())
    }

    /// Matches what is left of the pattern against the subject from `at` on.
    fn match_rest(&mut self, mut at: usize, mut pattern: &'l [u8], depth: i32) -> End {
        if depth > NESTING_MAX {
            return Err(Error::message("pattern too complex"));
        }
        loop {
            self.spend(1)?;
            let (end, rest) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] if at == self.subject.len() => return Ok(Some(at)),
                [b'$'] => return Ok(None),
                [b'(', b')', rest @ ..] => {
                    return self.open(Capture::Position(at), at, rest, depth);
                }
                [b'(', rest @ ..] => return self.open(Capture::Open(at), at, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b' | b'f' | b'0'..=b'9', ..] => self.match_special(at, pattern)?,
                _ => {
                    let (class, rest) = split_class(pattern)?;
                    let is_match = self.is_in_class(at, class)?;
                    match rest {
                        [b'?', rest @ ..] => {
                            if is_match
                                && let Some(end) = self.match_rest(at + 1, rest, depth + 1)?
                            {
                                return Ok(Some(end));
                            }
                            (Some(at), rest)
                        }
                        [b'*', rest @ ..] => return self.longest(at, class, rest, depth),
                        [b'-', rest @ ..] => return self.shortest(at, class, rest, depth),
                        _ if !is_match => return Ok(None),
                        [b'+', rest @ ..] => return self.longest(at + 1, class, rest, depth),
                        _ => (Some(at + 1), rest),
                    }
                }
            };
            let Some(end) = end else { return Ok(None) };
            at = end;
            pattern = rest;
        }
    }

    /// Matches the `%b`, `%f` or back reference that starts `pattern`. Returns where the match
    /// ends, if there is one, and the rest of the pattern.
    fn match_special(&mut self, at: usize, pattern: &'l [u8]) -> Result<(Option<usize>, &'l [u8])> {
        match &pattern[1..] {
            [b'b', open, close, rest @ ..] => Ok((self.balanced(at, *open, *close)?, rest)),
            [b'f', b'[', ..] => {
                let (set, rest) = split_class(&pattern[2..])?;
                // Both ends of the subject count as a zero byte.
                let has = |at: usize| set_has(set, self.subject.get(at).copied().unwrap_or(0));
                let is_frontier = !has(at.wrapping_sub(1)) && has(at);
                Ok((if is_frontier { Some(at) } else { None }, rest))
            }
            [b'f', ..] => Err(Error::message("missing '[' after '%f' in pattern")),
            [digit @ b'0'..=b'9', rest @ ..] => Ok((self.back_reference(at, *digit)?, rest)),
            _ => Err(Error::message("unbalanced pattern")),
        }
    }

    fn longest(&mut self, at: usize, class: &[u8], rest: &'l [u8], depth: i32) -> End {
        let mut end = at;
        while self.is_in_class(end, class)? {
            end += 1;
        }
        loop {
            let found = self.match_rest(end, rest, depth + 1)?;
            if found.is_some() || end == at {
                return Ok(found);
            }
            end -= 1;
        }
    }

    fn shortest(&mut self, at: usize, class: &[u8], rest: &'l [u8], depth: i32) -> End {
        let mut end = at;
        loop {
            let found = self.match_rest(end, rest, depth + 1)?;
            if found.is_some() || !self.is_in_class(end, class)? {
                return Ok(found);
            }
            end += 1;
        }
    }

    fn open(&mut self, capture: Capture, at: usize, rest: &'l [u8], depth: i32) -> End {
        if self.capture_count == CAPTURES_MAX {
            return Err(Error::message("too many captures"));
        }
        self.captures[self.capture_count] = capture;
        self.capture_count += 1;
        let found = self.match_rest(at, rest, depth + 1)?;
        if found.is_none() {
            self.capture_count -= 1;
        }
        Ok(found)
    }

    /// Closes the innermost open capture.
    fn close(&mut self, at: usize, rest: &'l [u8], depth: i32) -> End {
        for number in (0..self.capture_count).rev() {
            let Capture::Open(start) = self.captures[number] else { continue };
            self.captures[number] = Capture::Closed(start, at);
            let found = self.match_rest(at, rest, depth + 1)?;
            if found.is_none() {
                self.captures[number] = Capture::Open(start);
            }
            return Ok(found);
        }
        Err(Error::message("invalid pattern capture"))
    }

    fn balanced(&mut self, at: usize, open: u8, close: u8) -> End {
        let Some(inside) = self.subject[at..].strip_prefix(&[open]) else { return Ok(None) };
        let mut unclosed = 1;
        let len = inside.iter().position(|&byte| {
            unclosed += if byte == close { -1 } else { i64::from(byte == open) };
            unclosed == 0
        });
        self.spend(len.unwrap_or(inside.len()))?;
        Ok(len.map(|len| at + len + 2))
    }

    fn back_reference(&mut self, at: usize, digit: u8) -> End {
        match self.captures[..self.capture_count].get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&Capture::Closed(start, end)) => {
                self.spend(end - start)?;
                let is_match = self.subject[at..].starts_with(&self.subject[start..end]);
                Ok(if is_match { Some(at + end - start) } else { None })
            }
            Some(Capture::Position(_)) => Ok(None),
            _ => Err(Error::message("invalid capture index")),
        }
    }

    #[inline]
    fn is_in_class(&mut self, at: usize, class: &[u8]) -> Result<bool> {
        self.spend(class.len())?;
        Ok(self.subject.get(at).is_some_and(|&byte| match class {
            [b'.'] => true,
            [literal] => *literal == byte,
            [b'%', letter] => named_class_has(*letter, byte),
            set => set_has(set, byte),
        }))
    }
}

/// Splits off what matches one byte: a literal, `.`, `%x` or `[set]`.
#[inline]
fn split_class(pattern: &[u8]) -> Result<(&[u8], &[u8])> {
    let len = match pattern {
        [b'%'] => return Err(Error::message("malformed pattern (ends with '%')")),
        [b'%', ..] => 2,
        [b'[', ..] => {
            // The first member may be `]`.
            let mut end = if pattern.get(1) == Some(&b'^') { 2 } else { 1 };
            loop {
                end += if pattern.get(end) == Some(&b'%') { 2 } else { 1 };
                match pattern.get(end) {
                    Some(b']') => break end + 1,
                    Some(_) => {}
                    None => return Err(Error::message("malformed pattern (missing ']')")),
                }
            }
        }
        _ => 1,
    };
    Ok(pattern.split_at(len))
}

/// Whether `byte` is in `set`, which includes its brackets.
fn set_has(set: &[u8], byte: u8) -> bool {
    let (is_negated, mut members) = match &set[1..] {
        [b'^', members @ ..] => (true, members),
        members => (false, members),
    };
    loop {
        let (has, rest) = match members {
            [] | [_] => return is_negated,
            [b'%', letter, rest @ ..] => (named_class_has(*letter, byte), rest),
            [first, b'-', last, rest @ ..] if !rest.is_empty() => {
                ((*first..=*last).contains(&byte), rest)
            }
            [literal, rest @ ..] => (*literal == byte, rest),
        };
        if has {
            return !is_negated;
        }
        members = rest;
    }
}

fn named_class_has(letter: u8, byte: u8) -> bool {
    let has = match letter.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => is_space(byte),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return letter == byte,
    };
    has == letter.is_ascii_lowercase()
}
