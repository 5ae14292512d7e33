//! Redis's glob patterns: `*`, `?`, `[a-c]`, `[^a]`, and `\` to escape.
//!
//! Every token but `*` takes exactly one byte, so only the latest `*` is ever retried. Where those
//! retries add up, an automaton takes over, which follows 64 tokens with each machine word.

/// Redis gives up on a pattern with more runs of `*` than this, a trailing one aside.
const STARS_MAX: usize = 1000;

/// The limit on what follows a pattern's first `*`, since matching costs that much for each byte of
/// the text.
pub const TAIL_LEN_MAX: usize = 4096;

/// About what it costs to build the automaton, for each byte of the pattern.
const AUTOMATON_COST: usize = 256;

/// Whether the pattern is beyond [`TAIL_LEN_MAX`]. It can still be matched, but not quickly.
pub fn is_too_long(pattern: &[u8]) -> bool {
    memchr::memchr(b'*', pattern).is_some_and(|star| pattern.len() - star - 1 > TAIL_LEN_MAX)
}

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
    // The retries may cost this much before the automaton is the cheaper way.
    let mut budget = AUTOMATON_COST * pattern.len() + 4 * text.len();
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
            pattern = pattern_rest;
            text = text_rest;
        } else if let Some(resume) = retry {
            // A class that fails to match still took time to read, and it may be the whole rest of
            // the pattern.
            let width = if pattern.first() == Some(&b'[') { pattern.len() } else { 1 };
            budget = budget.saturating_sub(resume.0.len() - pattern.len() + width);
            (pattern, text) = resume;
            if budget == 0 {
                return matches_after_star(pattern, text, stars, fold);
            }
            retry = text.get(1..).map(|later| (pattern, later));
        } else {
            return false;
        }
    }
    skip_stars(pattern).is_empty()
}

/// Whether `*` and then `pattern` match, by the automaton. `stars` counts the runs of `*` so far,
/// including that one. Bit n of the state says that n tokens can have matched.
#[cold]
fn matches_after_star(
    mut pattern: &[u8],
    text: &[u8],
    mut stars: usize,
    fold: impl Fn(u8) -> u8 + Copy,
) -> bool {
    let words = pattern.len() / 64 + 1;
    // `accepting` has, for each byte, the tokens that accept it. `starred` has the states that
    // follow a `*`, and so accept any byte without advancing.
    let mut accepting = vec![0u64; 256 * words];
    let mut starred = vec![0u64; words];
    let mut tokens = 0;
    starred[0] = 1;
    while let Some(first) = pattern.first() {
        let word = tokens / 64;
        let bit = 1 << (tokens % 64);
        if *first == b'*' {
            pattern = skip_stars(pattern);
            starred[word] |= bit;
            stars += usize::from(!pattern.is_empty());
            continue;
        }
        let mut after = None;
        for byte in 0..=u8::MAX {
            if let Some(rest) = match_token(pattern, byte, fold) {
                accepting[usize::from(byte) * words + word] |= bit;
                after = Some(rest);
            }
        }
        let Some(rest) = after else { return false };
        pattern = rest;
        tokens += 1;
    }
    let mut state = vec![0u64; words];
    state[0] = 1;
    for byte in text {
        let accepting = &accepting[usize::from(*byte) * words..][..words];
        let mut carry = 0;
        for ((state, accepting), starred) in state.iter_mut().zip(accepting).zip(&starred) {
            let taken = *state & accepting;
            *state = taken << 1 | carry | *state & starred;
            carry = taken >> 63;
        }
    }
    stars <= STARS_MAX && state[tokens / 64] >> (tokens % 64) & 1 == 1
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
    fn the_automaton_agrees_with_retrying_on_random_patterns() {
        let (mut rng, mut matched) = (fastrand::Rng::with_seed(1), 0);
        for round in 0..4000 {
            let run = "a".repeat(if round % 8 == 0 { rng.usize(55..135) } else { 0 });
            let mut noise = |alphabet: &[u8], most| {
                let len = rng.usize(1..most);
                run.bytes().chain((0..len).map(|_| *rng.choice(alphabet).unwrap())).collect()
            };
            let (pattern, text): (Vec<_>, Vec<_>) =
                (noise(br"aab**?[]^-\", 7), noise(br"aaab-]\", 7));
            let expected = matches(&[b"*", &pattern[..]].concat(), &text);
            let case = (pattern.escape_ascii().to_string(), text.escape_ascii().to_string());
            assert_eq!(matches_after_star(&pattern, &text, 1, |it| it), expected, "{case:?}");
            matched += usize::from(expected);
        }
        assert!(matched > 400, "{matched}");
    }

    #[test]
    fn a_long_near_miss_is_found_at_the_end_of_a_long_text() {
        let (pattern, text) = (format!("*{}b*c", "a".repeat(4000)), "a".repeat(100_000));
        assert!(matches(pattern.as_bytes(), format!("{text}b-c").as_bytes()));
        assert!(!matches(pattern.as_bytes(), format!("{text}c").as_bytes()));
    }

    #[test]
    fn many_stars_do_not_backtrack_exponentially() {
        let text = [b'a'; 2000];
        assert!(!matches(("a*".repeat(500) + "b").as_bytes(), &text));
        assert!(matches("*a".repeat(STARS_MAX).as_bytes(), &text));
        assert!(!matches("*a".repeat(STARS_MAX + 1).as_bytes(), &text));
    }
}
