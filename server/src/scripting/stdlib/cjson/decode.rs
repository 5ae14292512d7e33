//! JSON to Lua values. A zero byte ends the text.

use std::ffi::CStr;

use super::{Options, Switch, options_for_conversion};
use crate::scripting::lua::{Buffer, Error, Lua, Result, numbers};
use crate::scripting::stdlib::NESTING_MAX;

pub fn decode(lua: &mut Lua<'_>) -> Result<i32> {
    let options = options_for_conversion(lua)?;
    if let [0, _, ..] | [_, 0, ..] = lua.check_bytes(1)? {
        return Err(Error::message("JSON parser does not support UTF-16 or UTF-32"));
    }
    let text = lua.check_text(1)?;
    let mut decoder = Decoder { lua, options, text, at: 0, token_start: 0 };
    let first = decoder.token()?;
    decoder.value(first, 0)?;
    match decoder.token()? {
        Token::End => Ok(1),
        token => Err(decoder.unexpected("the end", token)),
    }
}

/// Reading a token that is a value also pushes it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Token {
    ObjectStart,
    ObjectEnd,
    ArrayStart,
    ArrayEnd,
    Colon,
    Comma,
    String,
    Number,
    Boolean,
    Null,
    End,
    Invalid(&'static str),
}

struct Decoder<'d, 'l> {
    lua: &'d mut Lua<'l>,
    options: Options,
    text: &'l CStr,
    at: usize,
    /// Where the last token began, or where it went wrong.
    token_start: usize,
}

impl<'l> Decoder<'_, 'l> {
    fn rest(&self) -> &'l [u8] {
        &self.text.to_bytes()[self.at..]
    }

    fn unexpected(&self, expected: &str, token: Token) -> Error {
        let found = match token {
            Token::ObjectStart => "T_OBJ_BEGIN",
            Token::ObjectEnd => "T_OBJ_END",
            Token::ArrayStart => "T_ARR_BEGIN",
            Token::ArrayEnd => "T_ARR_END",
            Token::Colon => "T_COLON",
            Token::Comma => "T_COMMA",
            Token::String => "T_STRING",
            Token::Number => "T_NUMBER",
            Token::Boolean => "T_BOOLEAN",
            Token::Null => "T_NULL",
            Token::End => "T_END",
            Token::Invalid(reason) => reason,
        };
        let position = self.token_start + 1;
        Error::message(format!("Expected {expected} but found {found} at character {position}"))
    }

    fn value(&mut self, token: Token, depth: i32) -> Result<()> {
        match token {
            Token::String | Token::Number | Token::Boolean | Token::Null => Ok(()),
            Token::ObjectStart => self.object(depth + 1),
            Token::ArrayStart => self.array(depth + 1),
            _ => Err(self.unexpected("value", token)),
        }
    }

    fn push_table(&self, depth: i32) -> Result<()> {
        if depth > self.options.decode_depth_max.min(NESTING_MAX) || !self.lua.reserve(7) {
            let at = self.at;
            return Err(Error::message(format!(
                "Found too many nested data structures ({depth}) at character {at}"
            )));
        }
        self.lua.push_table(0)
    }

    fn object(&mut self, depth: i32) -> Result<()> {
        self.push_table(depth)?;
        let mut next = self.first_element(Token::ObjectEnd)?;
        while let Some(key) = next {
            let token = self.after_key(key)?;
            self.value(token, depth)?;
            self.lua.set(-3)?;
            next = self.after_comma(Token::ObjectEnd, "comma or object end")?;
        }
        Ok(())
    }

    fn array(&mut self, depth: i32) -> Result<()> {
        self.push_table(depth)?;
        let mut next = self.first_element(Token::ArrayEnd)?;
        let mut len = 0;
        while let Some(token) = next {
            self.value(token, depth)?;
            len += 1;
            self.lua.set_element(-2, len)?;
            next = self.after_comma(Token::ArrayEnd, "comma or array end")?;
        }
        Ok(())
    }

    /// The token that begins the first element, unless `end` comes first.
    fn first_element(&mut self, end: Token) -> Result<Option<Token>> {
        let token = self.token()?;
        Ok(if token == end { None } else { Some(token) })
    }

    /// The token that begins the value for `key`.
    fn after_key(&mut self, key: Token) -> Result<Token> {
        if key != Token::String {
            return Err(self.unexpected("object key string", key));
        }
        match self.token()? {
            Token::Colon => self.token(),
            token => Err(self.unexpected("colon", token)),
        }
    }

    /// The token that begins the next element, unless `end` comes first.
    fn after_comma(&mut self, end: Token, expected: &str) -> Result<Option<Token>> {
        self.lua.spend(1)?;
        match self.token()? {
            Token::Comma => self.token().map(Some),
            token if token == end => Ok(None),
            token => Err(self.unexpected(expected, token)),
        }
    }

    fn token(&mut self) -> Result<Token> {
        self.at += self.rest().iter().take_while(|byte| b" \t\n\r".contains(byte)).count();
        self.token_start = self.at;
        let rest = self.rest();
        let is_lenient = self.options.decode_invalid_numbers == Switch::On;
        let (token, len) = match rest {
            [] => (Token::End, 0),
            [b'{', ..] => (Token::ObjectStart, 1),
            [b'}', ..] => (Token::ObjectEnd, 1),
            [b'[', ..] => (Token::ArrayStart, 1),
            [b']', ..] => (Token::ArrayEnd, 1),
            [b':', ..] => (Token::Colon, 1),
            [b',', ..] => (Token::Comma, 1),
            [b'"', ..] => return self.string(),
            [b'-' | b'0'..=b'9', ..] if is_lenient || !is_beyond_json(rest) => self.number(),
            [b'-' | b'0'..=b'9', ..] => (Token::Invalid("invalid number"), 0),
            [b't', b'r', b'u', b'e', ..] => {
                self.lua.push_boolean(true);
                (Token::Boolean, 4)
            }
            [b'f', b'a', b'l', b's', b'e', ..] => {
                self.lua.push_boolean(false);
                (Token::Boolean, 5)
            }
            [b'n', b'u', b'l', b'l', ..] => {
                self.lua.push_null();
                (Token::Null, 4)
            }
            _ if is_lenient && is_beyond_json(rest) => self.number(),
            _ => (Token::Invalid("invalid token"), 0),
        };
        self.at += len;
        Ok(token)
    }

    fn number(&self) -> (Token, usize) {
        let (number, len) = numbers::parse_prefix(&self.text[self.at..]);
        self.lua.push_number(number);
        (if len == 0 { Token::Invalid("invalid number") } else { Token::Number }, len)
    }

    /// Reads a string and pushes it. It is not inlined, so that its buffer does not enlarge every
    /// stack frame of the recursive parser.
    #[inline(never)]
    fn string(&mut self) -> Result<Token> {
        let mut unescaped = Buffer::new(self.lua);
        self.at += 1;
        let reason = loop {
            let rest = self.rest();
            let len = memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
            self.at += len;
            if rest.get(len) == Some(&b'"') {
                if unescaped.bytes().is_empty() {
                    self.lua.push_bytes(&rest[..len])?;
                } else {
                    unescaped.extend(&rest[..len])?;
                    self.lua.push_bytes(unescaped.bytes())?;
                }
                self.at += 1;
                return Ok(Token::String);
            }
            let (character, escape_len) = match rest[len..] {
                [] => break "unexpected end of string",
                [_, byte @ (b'"' | b'\\' | b'/'), ..] => (char::from(byte), 2),
                [_, b'b', ..] => ('\x08', 2),
                [_, b'f', ..] => ('\x0c', 2),
                [_, b'n', ..] => ('\n', 2),
                [_, b'r', ..] => ('\r', 2),
                [_, b't', ..] => ('\t', 2),
                [_, b'u', ..] => match unicode_escape(&rest[len..]) {
                    Some(character) => (character, 6 * character.len_utf16()),
                    None => break "invalid unicode escape code",
                },
                _ => break "invalid escape code",
            };
            unescaped.extend(&rest[..len])?;
            unescaped.extend(character.encode_utf8(&mut [0; 4]).as_bytes())?;
            self.at += escape_len;
        };
        self.token_start = self.at;
        Ok(Token::Invalid(reason))
    }
}

/// The character of the `\uXXXX`, or of the surrogate pair, that starts `text`.
fn unicode_escape(text: &[u8]) -> Option<char> {
    let units = text.chunks_exact(6).map_while(|escape| {
        let digit = |unit: u16, byte: &u8| Some(unit << 4 | char::from(*byte).to_digit(16)? as u16);
        escape.strip_prefix(b"\\u")?.iter().try_fold(0, digit)
    });
    char::decode_utf16(units).next()?.ok()
}

/// Whether `text` starts like a number that C reads but JSON does not allow.
fn is_beyond_json(text: &[u8]) -> bool {
    match text.strip_prefix(b"-").unwrap_or(text) {
        _ if text.starts_with(b"+") => true,
        [b'0', b'x' | b'X' | b'0'..=b'9', ..] => true,
        digits => digits.get(..3).is_some_and(|word| {
            word.eq_ignore_ascii_case(b"inf") || word.eq_ignore_ascii_case(b"nan")
        }),
    }
}
