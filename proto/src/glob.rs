//! Redis's glob patterns: `*`, `?`, `[a-c]`, `[^a]`, and `\` to escape.
//!
//! Every token but `*` takes exactly one byte, so only the latest `*` is ever retried, and the time
//! is at most the product of the two lengths.

/// Redis gives up on a pattern with more runs of `*` than this, a trailing one aside.
const STARS_MAX: usize = 1000;

/// Whether all of `text` matches. As in `KEYS` and `SCAN`, the empty text matches only the empty
/// pattern and a lone `*`.
pub fn matches(pattern: &[u8], text: &[u8]) -> bool {
    matches_folded(pattern, text, |byte| byte)
}

/// Like [`matches`], without regard to the case of ASCII letters.
pub fn matches_ignoring_case(pattern: &[u8], text: &[u8]) -> bool {
    matches_folded(pattern, text, |byte| byte.to_ascii_lowercase())
}

fn matches_folded(mut pattern: &[u8], mut text: &[u8], fold: impl Fn(u8) -> u8 + Copy) -> bool {
    if text.is_empty() {
        return matches!(pattern, b"" | b"*");
    }
    let mut retry: Option<(&[u8], &[u8])> = None;
    let mut stars = 0;
    while let [byte, text_rest @ ..] = text {
        if pattern.first() == Some(&b'*') {
            pattern = skip_stars(pattern);
            stars += 1;
            if pattern.is_empty() || stars > STARS_MAX {
                return pattern.is_empty();
            }
            retry = Some((pattern, text_rest));
        }
        if let Some(pattern_rest) = match_token(pattern, *byte, fold) {
            (pattern, text) = (pattern_rest, text_rest);
        } else if let Some(resume) = retry {
            (pattern, text) = resume;
            retry = text.get(1..).map(|later| (pattern, later));
        } else {
            return false;
        }
    }
    skip_stars(pattern).is_empty()
}

fn skip_stars(pattern: &[u8]) -> &[u8] {
    &pattern[pattern.iter().take_while(|&&byte| byte == b'*').count()..]
}

/// The pattern after its first token, if that token accepts `byte`.
fn match_token(pattern: &[u8], byte: u8, fold: impl Fn(u8) -> u8) -> Option<&[u8]> {
    let (accepted, rest) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => {
            let (found, rest) = search_class(class, byte, fold);
            (!found, rest)
        }
        [b'[', class @ ..] => search_class(class, byte, fold),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (fold(*literal) == fold(byte), rest),
    };
    accepted.then_some(rest)
}

/// Whether the class holds `byte`, and the pattern after it. An unclosed class runs to the end.
fn search_class(mut class: &[u8], byte: u8, fold: impl Fn(u8) -> u8) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (hit, width) = match *class {
            [] => return (found, class),
            [b']', ..] => return (found, &class[1..]),
            [b'\\', literal, ..] => (literal == byte, 2),
            [from, b'-', to, ..] => {
                // Redis compares C's signed `char`s, and takes the ends in either order.
                let signed = |byte: u8| fold(byte) as i8;
                let (low, high) = if from as i8 <= to as i8 { (from, to) } else { (to, from) };
                ((signed(low)..=signed(high)).contains(&signed(byte)), 3)
            }
            [literal, ..] => (fold(literal) == fold(byte), 1),
        };
        found |= hit;
        class = &class[width..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_as_redis_does() {
        let cases: &[(&[u8], &[u8], bool)] = &[
            (b"", b"", true),
            (b"*", b"", true),
            (b"**", b"", false),
            (b"", b"a", false),
            (b"a**", b"a", true),
            (b"h?llo", b"hello", true),
            (b"h?llo", b"hllo", false),
            (b"*ab*c", b"aab/abc", true),
            (b"*ab", b"aba", false),
            (b"[a-c]", b"b", true),
            (b"[c-a]", b"b", true),
            (b"[^a-c]", b"b", false),
            (b"[!a]", b"b", false),
            (b"[]", b"]", false),
            (b"[^]", b"x", true),
            (b"[^", b"x", true),
            (b"[", b"[", false),
            (b"[ab", b"b", true),
            (b"[a-]", b"^", true),
            (b"[a-]", b"-", false),
            (br"[\]]", b"]", true),
            (b"[a-\xff]", b"0", true),
            (b"[a-\xff]", b"z", false),
            (br"\*", b"*", true),
            (br"\*", b"a", false),
            (br"a\", br"a\", true),
            (b"A", b"a", false),
        ];
        for &(pattern, text, expected) in cases {
            let case = (pattern.escape_ascii().to_string(), text.escape_ascii().to_string());
            assert_eq!(matches(pattern, text), expected, "{case:?}");
        }
    }

    #[test]
    fn ignores_case_on_request() {
        assert!(matches_ignoring_case(b"MAX*[X-Z]", b"maxmemory"));
        assert!(matches_ignoring_case(b"[p]ort", b"PORT"));
        assert!(!matches_ignoring_case(b"[^P]ort", b"port"));
    }

    #[test]
    fn many_stars_do_not_backtrack_exponentially() {
        let text = [b'a'; 2000];
        assert!(!matches(("a*".repeat(500) + "b").as_bytes(), &text));
        assert!(matches("*a".repeat(STARS_MAX).as_bytes(), &text));
        assert!(!matches("*a".repeat(STARS_MAX + 1).as_bytes(), &text));
    }
}
