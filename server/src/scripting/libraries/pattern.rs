//! Lua 5.1's patterns. The stock matcher recurses without limit, and can backtrack for years where
//! no hook reaches it.

use std::ops::Range;

use thermocline_proto::words::is_space;

use super::NESTING_MAX;
use crate::scripting::lua::Lua;

const CAPTURES_MAX: usize = 32;

/// Steps of the matcher are short, so they are reported in batches.
const STEPS_PER_REPORT: usize = 4096;

#[derive(Clone, Copy)]
enum Capture {
    Open(usize),
    Closed(usize, usize),
    Position(usize),
}

pub struct Matcher<'l> {
    lua: Lua<'l>,
    subject: &'l [u8],
    pattern: &'l [u8],
    captures: [Capture; CAPTURES_MAX],
    capture_count: usize,
    steps: usize,
}

impl<'l> Matcher<'l> {
    /// A leading `^` is the caller's business.
    pub fn new(lua: Lua<'l>, subject: &'l [u8], pattern: &'l [u8]) -> Self {
        let captures = [Capture::Open(0); CAPTURES_MAX];
        Self { lua, subject, pattern, captures, capture_count: 0, steps: 0 }
    }

    /// The end of the match that begins at `start`.
    pub fn match_at(&mut self, start: usize) -> Option<usize> {
        self.capture_count = 0;
        self.rest(start, self.pattern, 0)
    }

    /// Pushes every capture, or else the `whole` match, and returns how many values that is.
    pub fn push_captures(&self, whole: Option<Range<usize>>) -> i32 {
        let count = self.capture_count.max(whole.is_some().into());
        self.lua.check_stack(count as i32, "too many captures");
        (0..count).for_each(|number| self.push_capture(number, whole.clone().unwrap_or_default()));
        count as i32
    }

    pub fn push_capture(&self, number: usize, whole: Range<usize>) {
        match self.captures[..self.capture_count].get(number) {
            Some(&Capture::Closed(start, end)) => self.lua.push_bytes(&self.subject[start..end]),
            Some(&Capture::Position(at)) => self.lua.push_number(at as f64 + 1.0),
            Some(Capture::Open(_)) => self.lua.fail("unfinished capture"),
            None if number == 0 => self.lua.push_bytes(&self.subject[whole]),
            None => self.lua.fail("invalid capture index"),
        }
    }

    #[inline]
    fn spend(&mut self, steps: usize) {
        self.steps += steps;
        if self.steps > STEPS_PER_REPORT {
            self.lua.spend(std::mem::take(&mut self.steps));
        }
    }

    /// Matches what is left of the pattern against the subject from `at` on.
    fn rest(&mut self, mut at: usize, mut pattern: &'l [u8], depth: i32) -> Option<usize> {
        if depth > NESTING_MAX {
            self.lua.fail("pattern too complex");
        }
        loop {
            self.spend(1);
            (at, pattern) = match pattern {
                [] => return Some(at),
                [b'$'] => return (at == self.subject.len()).then_some(at),
                [b'(', b')', rest @ ..] => {
                    return self.open(Capture::Position(at), at, rest, depth);
                }
                [b'(', rest @ ..] => return self.open(Capture::Open(at), at, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b', open, close, rest @ ..] => (self.balanced(at, *open, *close)?, rest),
                [b'%', b'b', ..] => self.lua.fail("unbalanced pattern"),
                [b'%', b'f', rest @ ..] => (at, self.frontier(at, rest)?),
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(at, *digit)?, rest),
                _ => {
                    let (class, rest) = self.split_class(pattern);
                    let is_match = self.is_in_class(at, class);
                    match rest {
                        [b'?', rest @ ..] => {
                            if is_match && let Some(end) = self.rest(at + 1, rest, depth + 1) {
                                return Some(end);
                            }
                            (at, rest)
                        }
                        [b'*', rest @ ..] => return self.longest(at, class, rest, depth),
                        [b'-', rest @ ..] => return self.shortest(at, class, rest, depth),
                        _ if !is_match => return None,
                        [b'+', rest @ ..] => return self.longest(at + 1, class, rest, depth),
                        _ => (at + 1, rest),
                    }
                }
            };
        }
    }

    fn longest(&mut self, at: usize, class: &[u8], rest: &'l [u8], depth: i32) -> Option<usize> {
        let mut end = at;
        while self.is_in_class(end, class) {
            end += 1;
        }
        (at..=end).rev().find_map(|end| self.rest(end, rest, depth + 1))
    }

    fn shortest(&mut self, at: usize, class: &[u8], rest: &'l [u8], depth: i32) -> Option<usize> {
        let mut end = at;
        loop {
            let found = self.rest(end, rest, depth + 1);
            if found.is_some() || !self.is_in_class(end, class) {
                return found;
            }
            end += 1;
        }
    }

    fn open(&mut self, capture: Capture, at: usize, rest: &'l [u8], depth: i32) -> Option<usize> {
        if self.capture_count == CAPTURES_MAX {
            self.lua.fail("too many captures");
        }
        self.captures[self.capture_count] = capture;
        self.capture_count += 1;
        let found = self.rest(at, rest, depth + 1);
        self.capture_count -= usize::from(found.is_none());
        found
    }

    fn close(&mut self, at: usize, rest: &'l [u8], depth: i32) -> Option<usize> {
        let innermost = (0..self.capture_count).rev().find_map(|number| {
            if let Capture::Open(start) = self.captures[number] {
                Some((number, start))
            } else {
                None
            }
        });
        let Some((number, start)) = innermost else { self.lua.fail("invalid pattern capture") };
        self.captures[number] = Capture::Closed(start, at);
        let found = self.rest(at, rest, depth + 1);
        if found.is_none() {
            self.captures[number] = Capture::Open(start);
        }
        found
    }

    fn balanced(&mut self, at: usize, open: u8, close: u8) -> Option<usize> {
        let inside = self.subject[at..].strip_prefix(&[open])?;
        let mut unclosed = 1;
        let len = inside.iter().position(|&byte| {
            unclosed += if byte == close { -1 } else { i64::from(byte == open) };
            unclosed == 0
        });
        self.spend(len.unwrap_or(inside.len()));
        Some(at + len? + 2)
    }

    /// Returns the pattern after the set. Both ends of the subject count as a zero byte.
    fn frontier(&mut self, at: usize, pattern: &'l [u8]) -> Option<&'l [u8]> {
        if !pattern.starts_with(b"[") {
            self.lua.fail("missing '[' after '%f' in pattern");
        }
        let (set, rest) = self.split_class(pattern);
        let has = |at: usize| set_has(set, self.subject.get(at).copied().unwrap_or(0));
        (!has(at.wrapping_sub(1)) && has(at)).then_some(rest)
    }

    fn repeated(&mut self, at: usize, digit: u8) -> Option<usize> {
        match self.captures[..self.capture_count].get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&Capture::Closed(start, end)) => {
                self.spend(end - start);
                self.subject[at..]
                    .starts_with(&self.subject[start..end])
                    .then_some(at + end - start)
            }
            Some(Capture::Position(_)) => None,
            _ => self.lua.fail("invalid capture index"),
        }
    }

    /// Splits off what matches one byte: a literal, `.`, `%x` or `[set]`.
    fn split_class(&self, pattern: &'l [u8]) -> (&'l [u8], &'l [u8]) {
        let len = match pattern {
            [b'%'] => self.lua.fail("malformed pattern (ends with '%')"),
            [b'%', ..] => 2,
            [b'[', ..] => {
                // The first member may be `]`.
                let mut end = if pattern.get(1) == Some(&b'^') { 2 } else { 1 };
                loop {
                    end += if pattern.get(end) == Some(&b'%') { 2 } else { 1 };
                    match pattern.get(end) {
                        Some(b']') => break end + 1,
                        Some(_) => {}
                        None => self.lua.fail("malformed pattern (missing ']')"),
                    }
                }
            }
            _ => 1,
        };
        pattern.split_at(len)
    }

    #[inline]
    fn is_in_class(&mut self, at: usize, class: &[u8]) -> bool {
        self.spend(class.len());
        self.subject.get(at).is_some_and(|&byte| match class {
            [b'.'] => true,
            [literal] => *literal == byte,
            [b'%', letter] => named_class_has(*letter, byte),
            set => set_has(set, byte),
        })
    }
}

/// `set` includes its brackets.
fn set_has(set: &[u8], byte: u8) -> bool {
    let (is_negated, mut members) = match &set[1..] {
        [b'^', members @ ..] => (true, members),
        members => (false, members),
    };
    loop {
        let has;
        (has, members) = match members {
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
