//! RedisJSON's paths.
//!
//! ```text
//! path        "$" step ...        or a legacy path: "."  |  step ...  |  what follows a first "."
//! step        "." name  |  ".*"  |  "."? "[" selector "]"  |  ".." (name | "*" | "[" selector "]")
//! selector    "*"  |  index, ...  |  string, ...  |  start? ":" end? (":" stride?)?  |  "?" any
//! any         all "||" ...
//! all         test "&&" ...
//! test        "(" any ")"  |  operand  |  operand (== != < <= > >= =~) operand
//! operand     ("@" | "$") (name | "*")? step ...  |  number  |  string  |  true  |  false  |  null
//! ```
//!
//! Spaces may stand between any two of these.

use std::borrow::Cow;
use std::ops::Range;

use regex::bytes::{Regex, RegexBuilder};
use smallvec::{SmallVec, smallvec};

use super::{Error, Number, text};

/// These bound the stack that following a path takes, and the memory and time that reading it takes.
const FILTER_DEPTH_MAX: usize = 8;
const PARENTHESES_MAX: usize = 16;
const PATTERNS_MAX: usize = 16;
const PATTERN_SIZE_MAX: usize = 2 << 20;
const LEN_MAX: usize = 1 << 20;

#[derive(Debug)]
pub struct Path<'p> {
    pub steps: Steps<'p>,
    /// Whether it is of the dialect in which a reply is one value, rather than one for each match.
    pub is_legacy: bool,
}

pub type Steps<'p> = SmallVec<[Step<'p>; 4]>;

#[derive(Debug)]
pub enum Step<'p> {
    /// Members, by their names as canonical text spells them between the quotes.
    Names(SmallVec<[Cow<'p, [u8]>; 1]>),
    Indexes(SmallVec<[i64; 1]>),
    Slice {
        start: i64,
        end: i64,
        stride: u64,
    },
    Children,
    /// The value itself, and all that lie within it.
    Descendants,
    /// The children that pass a test.
    Filter(Box<Test<'p>>),
}

#[derive(Debug)]
pub enum Test<'p> {
    Any(Vec<Self>),
    All(Vec<Self>),
    Exists(Operand<'p>),
    /// Holds if any value of one side stands in the relation to any of the other.
    Compare(Operand<'p>, Relation, Operand<'p>),
    Not(Box<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Equal,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// The right side is a regular expression, which is found in the left.
    Matches,
}

#[derive(Debug)]
pub enum Operand<'p> {
    /// Canonical text.
    Literal(Vec<u8>),
    Pattern(Pattern),
    FromCurrent(Vec<Step<'p>>),
    FromRoot(Vec<Step<'p>>),
}

/// A regular expression.
#[derive(Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn new(source: &[u8]) -> Option<Self> {
        let source = str::from_utf8(source).ok().filter(|source| source.len() <= LEN_MAX)?;
        RegexBuilder::new(source).size_limit(PATTERN_SIZE_MAX).build().ok().map(Self)
    }

    pub fn is_in(&self, string: &[u8]) -> bool {
        self.0.is_match(string)
    }
}

/// The rank that an index stands for among `len` elements, or `len` if it is beyond them. As in
/// RedisJSON, an index from before the start stands for the first.
#[inline]
pub fn rank_of(index: i64, len: u64) -> u64 {
    if index < 0 { len.saturating_add_signed(index) } else { len.min(index as u64) }
}

/// The ranks between a slice's bounds.
pub fn ranks_of(start: i64, end: i64, len: u64) -> Range<u64> {
    let start = rank_of(start, len);
    start..rank_of(end, len).max(start)
}

impl<'p> Path<'p> {
    #[inline]
    pub fn parse(input: &'p [u8]) -> Result<Self, Error> {
        let mut parser = Parser { input, at: 0, filters: 0, parentheses: 0, patterns: 0 };
        if input.len() > LEN_MAX {
            return parser.fail("it is over 1 MB long");
        }
        if let Err(error) = str::from_utf8(input) {
            parser.at = error.valid_up_to();
            return parser.fail("it is not UTF-8");
        }
        let is_legacy = !matches!(input, [b'$'] | [b'$', b'.' | b'[', ..]);
        let mut steps = Steps::new();
        if !is_legacy || input == b"." {
            parser.at = 1;
        } else if !input.starts_with(b".") {
            steps.push(parser.after_dot()?);
        }
        parser.steps(&mut steps)?;
        if parser.peek().is_some() {
            return parser.fail("expected '.' or '['; a name with other characters goes in [\"\"]");
        }
        Ok(Self { steps, is_legacy })
    }

    /// The path that is meant where a command is given none.
    pub fn legacy_root() -> Self {
        Self { steps: Steps::new(), is_legacy: true }
    }

    #[inline]
    pub fn is_root(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether each step names one child, so that there is at most one match.
    pub fn is_static(&self) -> bool {
        self.steps.iter().all(|step| match step {
            Step::Names(names) => names.len() == 1,
            Step::Indexes(indexes) => indexes.len() == 1,
            _ => false,
        })
    }
}

struct Parser<'p> {
    input: &'p [u8],
    at: usize,
    /// How many filters and parentheses are open, and how many patterns have been read.
    filters: usize,
    parentheses: usize,
    patterns: usize,
}

impl<'p> Parser<'p> {
    #[cold]
    fn fail<T>(&self, problem: &'static str) -> Result<T, Error> {
        Err(Error::Path { position: self.at, problem })
    }

    #[inline]
    fn take_while(&mut self, is_wanted: impl Fn(u8) -> bool) -> &'p [u8] {
        let rest = &self.input[self.at..];
        let len = rest.iter().take_while(|byte| is_wanted(**byte)).count();
        self.at += len;
        &rest[..len]
    }

    #[inline]
    fn peek(&mut self) -> Option<u8> {
        self.take_while(|byte| byte == b' ');
        self.input.get(self.at).copied()
    }

    #[inline]
    fn eat(&mut self, word: &str) -> bool {
        self.peek();
        let is_next = self.input[self.at..].starts_with(word.as_bytes());
        if is_next {
            self.at += word.len();
        }
        is_next
    }

    #[inline]
    fn steps(&mut self, steps: &mut Steps<'p>) -> Result<(), Error> {
        loop {
            if self.eat("..") {
                steps.push(Step::Descendants);
            } else if !self.eat(".") && self.peek() != Some(b'[') {
                return Ok(());
            }
            steps.push(self.after_dot()?);
        }
    }

    #[inline]
    fn after_dot(&mut self) -> Result<Step<'p>, Error> {
        if let Some(step) = self.bare_step() {
            return Ok(step);
        }
        if !self.eat("[") {
            return self.fail("expected a name, '*' or '['");
        }
        let step = self.selector()?;
        if self.eat("]") { Ok(step) } else { self.fail("expected ']'") }
    }

    /// A name without quotes, or `*`.
    #[inline]
    fn bare_step(&mut self) -> Option<Step<'p>> {
        if self.eat("*") {
            return Some(Step::Children);
        }
        let name = self.take_while(|byte| {
            byte.is_ascii_alphanumeric()
                || matches!(
                    byte,
                    b'-' | b'_' | b'`' | b'~' | b'+' | b'#' | b'%' | b'$' | b'^' | b'/' | b':'
                )
        });
        (!name.is_empty()).then(|| Step::Names(smallvec![name.into()]))
    }

    fn selector(&mut self) -> Result<Step<'p>, Error> {
        if self.eat("*") {
            return Ok(Step::Children);
        }
        if self.eat("?") {
            self.filters += 1;
            if self.filters > FILTER_DEPTH_MAX {
                return self.fail("too many filters lie within each other");
            }
            let test = self.any()?;
            self.filters -= 1;
            return Ok(Step::Filter(test.into()));
        }
        if matches!(self.peek(), Some(b'"' | b'\'')) {
            let mut names = SmallVec::new();
            loop {
                names.push(text::escape(&self.string()?).into_owned().into());
                if !self.eat(",") {
                    return Ok(Step::Names(names));
                }
            }
        }
        let first = self.index();
        if self.eat(":") {
            let end = self.index().unwrap_or(i64::MAX);
            let stride = if self.eat(":") { self.index().unwrap_or(1) } else { 1 };
            if stride < 1 {
                return self.fail("a slice's step must be positive");
            }
            return Ok(Step::Slice { start: first.unwrap_or(0), end, stride: stride as u64 });
        }
        let Some(first) = first else {
            return self.fail("expected an index, a slice, a quoted name, '*' or '?'");
        };
        let mut indexes: SmallVec<_> = smallvec![first];
        while self.eat(",") {
            let Some(index) = self.index() else { return self.fail("expected an index") };
            indexes.push(index);
        }
        Ok(Step::Indexes(indexes))
    }

    /// An optional minus and digits, of which the first is 0 only if it is alone.
    fn integer(&mut self) -> Option<&'p [u8]> {
        self.peek();
        let rest = &self.input[self.at..];
        let sign = usize::from(rest.starts_with(b"-"));
        let digits = match rest.get(sign)? {
            b'0' => 1,
            b'1'..=b'9' => rest[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count(),
            _ => return None,
        };
        self.at += sign + digits;
        Some(&rest[..sign + digits])
    }

    fn index(&mut self) -> Option<i64> {
        Some(match Number::of(self.integer()?) {
            Number::Integer(index) => index,
            Number::Float(beyond) => beyond as i64,
        })
    }

    /// A quoted string, in which only its own quote and the backslash are escaped.
    fn string(&mut self) -> Result<Vec<u8>, Error> {
        let Some(quote @ (b'"' | b'\'')) = self.peek() else {
            return self.fail("expected a quoted name");
        };
        self.at += 1;
        let mut bytes = Vec::new();
        loop {
            bytes.extend_from_slice(self.take_while(|byte| byte != quote && byte != b'\\'));
            match self.input[self.at..] {
                [] => return self.fail("a string has no end"),
                [b'\\', escaped, ..] if escaped == quote || escaped == b'\\' => bytes.push(escaped),
                [b'\\', ..] => return self.fail("a backslash escapes only a quote or itself"),
                _ => {
                    self.at += 1;
                    return Ok(bytes);
                }
            }
            self.at += 2;
        }
    }

    fn any(&mut self) -> Result<Test<'p>, Error> {
        self.joined("||", Self::all, Test::Any)
    }

    fn all(&mut self) -> Result<Test<'p>, Error> {
        self.joined("&&", Self::test, Test::All)
    }

    fn joined(
        &mut self,
        joint: &str,
        part: fn(&mut Self) -> Result<Test<'p>, Error>,
        join: fn(Vec<Test<'p>>) -> Test<'p>,
    ) -> Result<Test<'p>, Error> {
        let mut parts = vec![part(self)?];
        while self.eat(joint) {
            parts.push(part(self)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
    }

    fn test(&mut self) -> Result<Test<'p>, Error> {
        if self.eat("(") {
            self.parentheses += 1;
            if self.parentheses > PARENTHESES_MAX {
                return self.fail("too many parentheses lie within each other");
            }
            let test = self.any()?;
            self.parentheses -= 1;
            return if self.eat(")") { Ok(test) } else { self.fail("expected ')'") };
        }
        let left = self.operand()?;
        if self.eat("!=") {
            return Ok(Test::Not(Test::Compare(left, Relation::Equal, self.operand()?).into()));
        }
        let relations = [
            ("==", Relation::Equal),
            ("<=", Relation::LessOrEqual),
            ("<", Relation::Less),
            (">=", Relation::GreaterOrEqual),
            (">", Relation::Greater),
            ("=~", Relation::Matches),
        ];
        let Some((_, relation)) = relations.into_iter().find(|(sign, _)| self.eat(sign)) else {
            return Ok(Test::Exists(left));
        };
        let is_pattern = relation == Relation::Matches && matches!(self.peek(), Some(b'"' | b'\''));
        let right = if is_pattern { self.pattern()? } else { self.operand()? };
        Ok(Test::Compare(left, relation, right))
    }

    fn pattern(&mut self) -> Result<Operand<'p>, Error> {
        self.patterns += 1;
        if self.patterns > PATTERNS_MAX {
            return self.fail("it has too many regular expressions");
        }
        match Pattern::new(&self.string()?) {
            Some(pattern) => Ok(Operand::Pattern(pattern)),
            None => self.fail("the regular expression is invalid, or too large"),
        }
    }

    fn operand(&mut self) -> Result<Operand<'p>, Error> {
        if let Some(origin @ (b'@' | b'$')) = self.peek() {
            self.at += 1;
            let mut steps = Steps::from_iter(self.bare_step());
            self.steps(&mut steps)?;
            let operand = if origin == b'@' { Operand::FromCurrent } else { Operand::FromRoot };
            return Ok(operand(steps.into_vec()));
        }
        let mut literal = Vec::new();
        let start = self.at;
        if matches!(self.peek(), Some(b'"' | b'\'')) {
            text::push_string(&mut literal, &self.string()?);
        } else if self.integer().is_some() {
            if matches!(self.input[self.at..], [b'.', b'0'..=b'9', ..]) {
                self.at += 1;
                self.take_while(|byte| byte.is_ascii_digit());
            }
            let number = Number::of(&self.input[start..self.at]);
            if !number.as_float().is_finite() {
                return self.fail("a number is out of range");
            }
            literal.extend_from_slice(&number.text());
        } else if let Some(word) = ["true", "false", "null"].into_iter().find(|it| self.eat(it)) {
            literal.extend_from_slice(word.as_bytes());
        } else {
            return self.fail("expected '@', '$', a number, a string, true, false or null");
        }
        Ok(Operand::Literal(literal))
    }
}
