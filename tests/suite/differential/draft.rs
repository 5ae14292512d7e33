//! The toolkit that generators build a command with, one argument after another.
//!
//! Most commands are sensible, so that data builds up. A few are *wild*: their arguments are often
//! edge cases or nonsense. No argument may make a reply depend on timing, or make it enormous.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::rules::Rule;

/// The 1st of January 2100, in seconds. Absolute deadlines lie within `FIXED_DATES` after it.
pub const YEAR_2100: i64 = 4_102_444_800;
pub const FIXED_DATES: i64 = 4;

/// How many distinct members each key of a pool draws from. They straddle Redis's thresholds.
const UNIVERSES: [usize; 7] = [4, 12, 12, 60, 200, 600, 800];

/// The key whose members are all integers.
const INTEGER_KEY: usize = 5;

#[rustfmt::skip]
const BAD_INTEGERS: &[&str] = &[
    "", "x", "1.5", " 1", "1 ", "+1", "01", "-0", "1e3", "0x10", "-", "9223372036854775808",
    "-9223372036854775809", "123456789012345678901234567890",
];

#[rustfmt::skip]
const EDGE_INTEGERS: &[i64] = &[
    0, 1, -1, i32::MAX as i64, i32::MIN as i64, 1 << 31, 1 << 32, -(1 << 32), i64::MAX,
    i64::MAX - 1, i64::MIN, i64::MIN + 1,
];

#[rustfmt::skip]
const EDGE_FLOATS: &[&str] = &[
    "inf", "-inf", "+inf", "Infinity", "-0", "0.0", "+1.5", ".5", "5.", "1e3", "1E-7", "007",
    "1e17", "1e21", "9007199254740993", "1.7976931348623157e308", "-1e308", "5e-324", "0x1p4",
    "1e400", "1e-400", "nan", "", "x", " 1", "1 ", "1e", "1,5", "--1",
];

/// A few keys that a command group keeps its values in, named by a prefix.
#[derive(Clone, Copy, PartialEq)]
pub enum Pool {
    /// Any command may land on these keys, so they sometimes hold another type.
    Shared(&'static str),
    /// Only generators that name this pool touch it, so its keys can keep an invariant.
    Private(&'static str),
}

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds = 1,
    Milliseconds = 1000,
}

/// Whether collections are growing or shrinking at this point of the run.
#[derive(Clone, Copy, PartialEq)]
pub enum Tide {
    Flood,
    Ebb,
}

pub struct Command {
    pub args: Vec<Vec<u8>>,
    /// The positions of keys in `args`.
    pub keys: Vec<usize>,
    pub rule: Rule,
}

impl Command {
    pub fn new(args: &[impl AsRef<[u8]>], rule: Rule) -> Self {
        Self {
            args: args.iter().map(|arg| arg.as_ref().to_vec()).collect(),
            keys: Vec::new(),
            rule,
        }
    }

    /// The command `template`, with `key` in place of the word `KEY`.
    pub fn on_key(template: &str, key: &[u8], rule: Rule) -> Self {
        let words = || template.split(' ');
        let args = words().map(|word| if word == "KEY" { key } else { word.as_bytes() }.to_vec());
        let keys = words().position(|word| word == "KEY").into_iter().collect();
        Self { args: args.collect(), keys, rule }
    }

    pub fn keys(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.keys.iter().filter_map(|&position| self.args.get(position))
    }

    pub fn has(&self, word: &str) -> bool {
        self.args.iter().any(|arg| arg.eq_ignore_ascii_case(word.as_bytes()))
    }
}

pub struct Draft {
    pub rng: Rng,
    /// Stands in for the time in stream ids, which must grow.
    pub clock: u64,
    command: Command,
    /// The shared pools of the command groups in this run.
    pools: Vec<Pool>,
    tide: Tide,
    wild: bool,
    /// The pool of the last key, and its place there, which decides what members it gets.
    last_key: (Pool, usize),
    /// While set, members are consecutive, so that bulk commands really fill or drain a key.
    next_member: Option<usize>,
    is_spared: bool,
}

/// A step of a generator, as an argument to another.
pub trait Part: Fn(&mut Draft) -> &mut Draft {}
impl<F: Fn(&mut Draft) -> &mut Draft> Part for F {}

impl Draft {
    pub fn new(seed: u64, pools: Vec<Pool>) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            clock: 0,
            command: Command::new(&[""], Rule::Exact),
            last_key: (pools[0], 0),
            pools,
            tide: Tide::Flood,
            wild: false,
            next_member: None,
            is_spared: false,
        }
    }

    /// Runs a generator, and now and then damages the result.
    pub fn generate(&mut self, name: &str, rule: Rule, tide: Tide, build: impl Part) -> Command {
        (self.tide, self.wild) = (tide, self.chance(12));
        self.command = Command::new(&[""; 0], rule);
        name.split(' ').for_each(|word| _ = self.word(word));
        build(self);
        if !std::mem::take(&mut self.is_spared) && self.chance(4) {
            self.damage();
        }
        std::mem::replace(&mut self.command, Command::new(&[""; 0], rule))
    }

    /// Keeps the command from damage, which could make its reply a matter of chance.
    pub fn spared(&mut self) -> &mut Self {
        self.is_spared = true;
        self
    }

    /// Makes one mistake after the first key. Keys stay keys, and no number is invented.
    fn damage(&mut self) {
        let junk = self.pick(&["junk", "", "two\r\nlines"]).as_bytes().to_vec();
        let Command { args, keys, .. } = &mut self.command;
        let at = self.rng.usize(keys.first().map_or(1, |first| first + 1)..=args.len());
        let is_plain = at < args.len() && !keys.contains(&at);
        match self.rng.u8(..4) {
            0 if is_plain => drop(args.remove(at)),
            1 if is_plain => args[at] = junk,
            2 => args.truncate(self.rng.usize(1..=args.len())),
            _ => args.insert(at, junk),
        }
    }

    // Choices.

    pub fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// Whether the next argument should be an edge case or nonsense.
    pub fn is_odd(&mut self) -> bool {
        self.wild && self.chance(40)
    }

    /// How many distinct members the last key draws from.
    pub fn universe(&self) -> usize {
        UNIVERSES[self.last_key.1]
    }

    /// A distance into the last key: short, middling, or beyond its likely end.
    pub fn reach(&mut self) -> i64 {
        let universe = self.universe() as i64;
        self.pick(&[3, universe / 6, universe / 2, universe])
    }

    // Structure.

    pub fn maybe(&mut self, percent: u32, part: impl Part) -> &mut Self {
        if self.chance(percent) { part(self) } else { self }
    }

    pub fn either(&mut self, percent: u32, first: impl Part, second: impl Part) -> &mut Self {
        if self.chance(percent) { first(self) } else { second(self) }
    }

    pub fn times(&mut self, count: usize, part: impl Part) -> &mut Self {
        (0..count).fold(self, |draft, _| part(draft))
    }

    /// One to four times.
    pub fn few(&mut self, part: impl Part) -> &mut Self {
        let count = self.pick(&[1, 1, 1, 2, 2, 3, 4]);
        self.times(count, part)
    }

    /// A few times, but during `tide` often for a long run of members.
    pub fn many_in(&mut self, tide: Tide, part: impl Part) -> &mut Self {
        // Ebbs are gentler than floods, or most lookups would find nothing.
        let percent = match (tide, self.tide) {
            (Tide::Flood, Tide::Flood) => 35,
            (Tide::Flood, Tide::Ebb) => 8,
            (Tide::Ebb, Tide::Ebb) => 15,
            (Tide::Ebb, Tide::Flood) => 0,
        };
        if !self.chance(percent) {
            return self.few(part);
        }
        let count = self.rng.usize(1..=self.universe());
        self.next_member = Some(self.rng.usize(..self.universe()));
        self.times(count, part).next_member = None;
        self
    }

    /// Some of the options, in any order. A wild command may repeat one.
    pub fn options(&mut self, percent: u32, options: &[fn(&mut Self) -> &mut Self]) -> &mut Self {
        let mut options = options.to_vec();
        if self.is_odd() {
            options.extend_from_within(..);
        }
        self.rng.shuffle(&mut options);
        options.into_iter().fold(self, |draft, option| draft.maybe(percent, option))
    }

    // Words.

    pub fn arg(&mut self, arg: impl AsRef<[u8]>) -> &mut Self {
        self.command.args.push(arg.as_ref().to_vec());
        self
    }

    pub fn arg_of(&mut self, choices: &[&str]) -> &mut Self {
        let arg = self.pick(choices);
        self.arg(arg)
    }

    /// A keyword, in either case.
    pub fn word(&mut self, word: &str) -> &mut Self {
        if self.chance(15) { self.arg(word.to_lowercase()) } else { self.arg(word) }
    }

    pub fn word_of(&mut self, words: &[&str]) -> &mut Self {
        let word = self.pick(words);
        self.word(word)
    }

    /// At most one of some keywords that exclude each other. A wild command may have two.
    pub fn flag(&mut self, percent: u32, words: &[&str]) -> &mut Self {
        let count = usize::from(self.chance(percent)) + usize::from(self.is_odd());
        self.times(count, |draft| draft.word_of(words))
    }

    // Keys.

    /// A key of `pool`, or now and then one that is meant for another type.
    pub fn key(&mut self, pool: Pool) -> &mut Self {
        if matches!(pool, Pool::Shared(_)) && self.chance(2) {
            return self.any_key();
        }
        self.key_in(pool)
    }

    pub fn any_key(&mut self) -> &mut Self {
        let pool = self.pools[self.rng.usize(..self.pools.len())];
        self.key_in(pool)
    }

    /// A key from the pool of the last one.
    pub fn similar_key(&mut self) -> &mut Self {
        self.key(self.last_key.0)
    }

    fn key_in(&mut self, pool: Pool) -> &mut Self {
        let (Pool::Shared(prefix) | Pool::Private(prefix)) = pool;
        let place = self.rng.usize(..UNIVERSES.len());
        self.last_key = (pool, place);
        self.command.keys.push(self.command.args.len());
        match place {
            0 if pool == self.pools[0] => self.arg(""),
            1 => self.arg([prefix.as_bytes(), b":\0\xff\r\n"].concat()),
            2 => self.arg(format!("{{tag}}{prefix}{}", ":long".repeat(20))),
            _ => self.arg(format!("{prefix}:{place}")),
        }
    }

    /// A count of keys, and then the keys. Returns how many there are.
    pub fn counted_keys(&mut self, key: impl Part) -> usize {
        let count = self.pick(&[1, 2, 2, 2, 3, 4]);
        self.integer(count as i64..=count as i64).times(count, key);
        count
    }

    // Data.

    /// The name of a field or member of the last key.
    pub fn member(&mut self) -> &mut Self {
        let member = self.member_name();
        self.arg(member)
    }

    pub fn member_name(&mut self) -> Vec<u8> {
        let number = self.next_member.unwrap_or_else(|| self.rng.usize(..)) % self.universe();
        self.next_member = self.next_member.map(|_| number + 1);
        match number {
            _ if self.last_key.1 == INTEGER_KEY => ((number as i64 - 99).pow(5)).to_string().into(),
            7 => Vec::new(),
            _ if number.is_multiple_of(5) => number.to_string().into(),
            // These begin alike, and differ only in the bytes that an encoding might mistake.
            _ if number % 7 == 3 => {
                let bits = format!("{:b}", number / 7);
                b"m".iter()
                    .copied()
                    .chain(bits.bytes().skip(1).map(|b| (b - b'0') * 0xff))
                    .collect()
            }
            _ if number % 50 == 49 => format!("{}{number}", "long".repeat(17 + number / 20)).into(),
            _ => format!("m{number}").into(),
        }
    }

    /// Mostly short and often a number, sometimes binary, empty or long.
    pub fn value(&mut self) -> &mut Self {
        let length = match self.rng.u32(..2000) {
            ..700 => return self.integer(-100..=100),
            700..850 => return self.float(),
            850..900 => 0,
            900..1900 => self.rng.usize(1..20),
            1900..1980 => self.rng.usize(20..100),
            1980..1999 => self.rng.usize(100..1000),
            _ => self.rng.usize(1000..20_000),
        };
        let mut bytes = vec![0; length];
        match self.rng.u8(..10) {
            0 => {}
            1..4 => self.rng.fill(&mut bytes),
            _ => bytes.fill_with(|| self.rng.u8(b'a'..=b'z')),
        }
        self.arg(bytes)
    }

    /// A glob that matches some keys or members.
    #[rustfmt::skip]
    pub fn glob(&mut self) -> &mut Self {
        self.arg_of(&[
            "*", "", "m*", "*1*", "m?", "??", "*:[3-5]", "*[^0-9]", "[a-m]*", "[z-a]*", "*\\:*",
            "{tag}*", "m1", "hash:3", "**0", "*[", "m[1", "*\\", "[]*", "[^]*", "*\0*", "M*",
        ])
    }

    /// `0` and the options that all SCAN commands have.
    pub fn scan_arguments(&mut self) -> &mut Self {
        if self.is_odd() {
            self.arg_of(&["x", "1.5", "18446744073709551616"])
        } else {
            self.arg("0")
        }
        .options(50, &[|d| d.word("MATCH").glob(), |d| d.word("COUNT").integer(3..=200)])
    }

    // Numbers.

    /// An integer in `range`. A wild command may have any integer, or something that is not one.
    pub fn integer(&mut self, range: RangeInclusive<i64>) -> &mut Self {
        self.integer_or(range, EDGE_INTEGERS)
    }

    /// Like `integer`, where only the given edge cases are harmless.
    pub fn integer_or(&mut self, range: RangeInclusive<i64>, edges: &[i64]) -> &mut Self {
        let number = match self.is_odd() {
            true if self.chance(35) => return self.arg_of(BAD_INTEGERS),
            true => self.pick(edges),
            false => self.rng.i64(range),
        };
        self.arg(number.to_string())
    }

    /// A position in the last key, counted from either end.
    pub fn index(&mut self) -> &mut Self {
        let reach = self.reach();
        self.integer(-reach..=reach)
    }

    /// Two positions in the last key, usually with a short stretch between them.
    pub fn index_range(&mut self) -> &mut Self {
        if self.chance(25) {
            return self.index().index();
        }
        let reach = self.reach();
        let start = self.rng.i64(-reach..=reach);
        self.integer(start..=start).integer(start - 1..=start + 12)
    }

    /// The count of a random pick. A huge negative one would ask for an endless reply.
    pub fn pick_count(&mut self) -> &mut Self {
        let reach = if self.chance(70) { 5 } else { self.universe() as i64 };
        self.integer_or(-reach..=reach, &[0, 1 << 40, i64::MAX, i64::MIN])
    }

    pub fn float(&mut self) -> &mut Self {
        let text = self.float_text();
        self.arg(text)
    }

    /// Often a small whole number, so that there are ties.
    pub fn float_text(&mut self) -> String {
        if self.is_odd() {
            return self.pick(EDGE_FLOATS).into();
        }
        match self.rng.u32(..200) {
            ..70 => self.rng.i32(-5..=5).to_string(),
            70..150 => self.rng.i32(-500..=500).to_string(),
            150..185 => (f64::from(self.rng.i32(-50_000..=50_000)) / 100.0).to_string(),
            185..199 => format!("{:e}", (self.rng.f64() - 0.5) * 10f64.powi(self.rng.i32(-9..22))),
            _ => self.pick(&["inf", "-inf"]).into(),
        }
    }

    /// A time to live that outlasts any run. The two servers count it from different moments, so
    /// it is drawn from a range so wide that two deadlines are never close enough for that to show.
    pub fn time_to_live(&mut self, unit: Unit) -> &mut Self {
        let scale = unit as i64;
        let overflowing = i64::MAX / 1000 * scale;
        let edges = [0, -1, -100_000, overflowing, i64::MAX, i64::MIN];
        self.integer_or(1_000_000 * scale..=50_000_000_000 * scale, &edges)
    }

    /// A Unix time far in the future, or in a wild command long past.
    pub fn deadline(&mut self, unit: Unit) -> &mut Self {
        let scale = unit as i64;
        let quarters = self.rng.i64(0..FIXED_DATES * 4);
        let deadline = YEAR_2100 * scale + quarters * scale / 4;
        let edges = [0, 1, -1, 1_000_000_000, i64::MAX / 1000, i64::MAX, i64::MIN];
        self.integer_or(deadline..=deadline, &edges)
    }
}
