//! A user's passwords and permissions, and the rules that change and describe them.
//!
//! Invariant: [`User::rules`], saved to a file and loaded again, give the same user.

use indexmap::IndexSet;
use ring::digest::{SHA256, digest};
use subtle::{Choice, ConstantTimeEq};
use thermocline_proto::request::Request;
use thermocline_proto::words;

use super::denial::Denial;
use super::selector::Selector;
use crate::settings::PASSWORD_BYTES_MAX;
use crate::state::command::{Command, Keyword};
use crate::state::events::channels::Topic;

/// Like a password, a name must fit into the small request that an unauthenticated client may send.
pub const NAME_BYTES_MAX: usize = 1024;

/// The rules that are a fixed word, and long enough for a misspelling to be recognised.
pub const KEYWORDS: [&str; 13] = [
    "allchannels",
    "allcommands",
    "alldbs",
    "allkeys",
    "clearselectors",
    "nocommands",
    "nopass",
    "reset",
    "resetchannels",
    "resetkeys",
    "resetpass",
    "sanitize-payload",
    "skip-sanitize-payload",
];

/// What is wrong with a rule, in Redis's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mistake {
    #[error("Syntax error")]
    Syntax,
    #[error("Unknown command or category name in ACL")]
    UnknownName,
    #[error("Allowing first-arg of a subcommand is not supported")]
    ArgumentOfSubcommand,
    #[error(
        "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not \
         have any effect. Try 'resetkeys' to start with an empty list of patterns"
    )]
    AfterAllKeys,
    #[error(
        "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does \
         not have any effect. Try 'resetchannels' to start with an empty list of channels"
    )]
    AfterAllChannels,
    #[error("The password you are trying to remove from the user does not exist")]
    NoSuchPassword,
    #[error(
        "The password hash must be exactly 64 characters and contain only lowercase hexadecimal \
         characters"
    )]
    BadHash,
    #[error("Unmatched parenthesis in selector definition")]
    OpenSelector,
    #[error("A password can have at most {PASSWORD_BYTES_MAX} bytes")]
    LongPassword,
    #[error("The selector has too many command rules")]
    TooManyRules,
    #[error(
        "A user cannot be limited to some databases. Use 'alldbs', and limit it by key patterns"
    )]
    SomeDatabases,
}

pub struct BadRule {
    /// The index of the rule's first word.
    pub index: usize,
    /// The rule as it may be shown, without any password or hash.
    pub shown: Vec<u8>,
    pub mistake: Mistake,
}

impl BadRule {
    fn new(index: usize, rule: &[u8], mistake: Mistake) -> Self {
        let starts_word =
            |at: usize| at == 0 || is_blank(rule[at - 1]) || b"('\"".contains(&rule[at - 1]);
        let shown =
            match (0..rule.len()).find(|at| b"><#!".contains(&rule[*at]) && starts_word(*at)) {
                Some(sigil) => [&rule[..=sigil], b"(redacted)"].concat(),
                None => rule.to_vec(),
            };
        Self { index, shown, mistake }
    }
}

pub fn is_blank(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == b'\x0b'
}

/// Finds a no-break space. Text copied from a web page has them, and one would join two rules.
pub fn has_no_break_space(text: &[u8]) -> bool {
    text.windows(2).any(|pair| pair == "\u{a0}".as_bytes())
}

pub fn is_one_word(text: &[u8]) -> bool {
    !has_no_break_space(text) && !text.iter().any(|byte| *byte == 0 || is_blank(*byte))
}

pub fn check_name(name: &[u8]) -> Result<(), String> {
    match name.len() {
        _ if !is_one_word(name) => Err("Usernames can't contain spaces or null characters".into()),
        1..=NAME_BYTES_MAX => Ok(()),
        _ => Err(format!("Usernames must have from 1 to {NAME_BYTES_MAX} bytes")),
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A password's SHA-256.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(password: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, password).as_ref());
        Self(bytes)
    }

    fn parse(text: &[u8]) -> Result<Self, Mistake> {
        let value = |digit| b"0123456789abcdef".iter().position(|known| *known == digit);
        let bytes =
            text.chunks(2).map(|pair| Some((value(pair[0])? << 4 | value(*pair.get(1)?)?) as u8));
        let bytes = bytes.collect::<Option<Vec<_>>>().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or(Mistake::BadHash)
    }
}

#[derive(Clone)]
pub struct User {
    is_enabled: bool,
    /// `None` is `nopass`: any password will do.
    passwords: Option<IndexSet<Digest>>,
    /// The `skip-sanitize-payload` flag. It has no effect, since every payload is checked.
    skips_sanitizing: bool,
    pub root: Selector,
    /// A request is allowed if the root or one of these allows all of it.
    pub selectors: Vec<Selector>,
}

impl User {
    /// A user who can neither log in nor run anything.
    pub fn new(has_all_channels: bool) -> Self {
        Self {
            is_enabled: false,
            passwords: Some(IndexSet::new()),
            skips_sanitizing: false,
            root: Selector::new(has_all_channels),
            selectors: Vec::new(),
        }
    }

    /// The default user where nothing else defines it.
    pub fn unrestricted(requirepass: &str) -> Self {
        let user = Self { is_enabled: true, root: Selector::unrestricted(), ..Self::new(false) };
        user.with_password(requirepass)
    }

    /// The user with this password alone, or `nopass` if it is empty.
    pub fn with_password(self, password: &str) -> Self {
        let passwords = (!password.is_empty()).then(|| [Digest::of(password.as_bytes())].into());
        Self { passwords, ..self }
    }

    /// Applies rules. A selector may be one word, or spread from one that starts with `(` to one
    /// that ends with `)`.
    pub fn with_rules(mut self, words: &[&[u8]], has_all_channels: bool) -> Result<Self, BadRule> {
        let mut rules = Vec::new();
        let mut start = 0;
        while let Some(first) = words.get(start) {
            let is_last = |word: &&[u8]| !first.starts_with(b"(") || word.ends_with(b")");
            let more = words[start..].iter().position(is_last);
            let end = start
                + 1
                + more.ok_or_else(|| BadRule::new(start, first, Mistake::OpenSelector))?;
            rules.push((start, words[start..end].join(&b' ')));
            start = end;
        }
        for (index, rule) in rules {
            self.apply(&rule, has_all_channels)
                .map_err(|mistake| BadRule::new(index, &rule, mistake))?;
        }
        Ok(self)
    }

    fn apply(&mut self, rule: &[u8], has_all_channels: bool) -> Result<(), Mistake> {
        match (&*Keyword::of(rule), rule) {
            (_, []) => {}
            (b"ON", _) => self.is_enabled = true,
            (b"OFF", _) => self.is_enabled = false,
            (b"SKIP-SANITIZE-PAYLOAD", _) => self.skips_sanitizing = true,
            (b"SANITIZE-PAYLOAD", _) => self.skips_sanitizing = false,
            (b"NOPASS", _) => self.passwords = None,
            (b"RESETPASS", _) => self.passwords = Some(IndexSet::new()),
            (b"CLEARSELECTORS", _) => self.selectors.clear(),
            (b"RESET", _) => *self = Self::new(has_all_channels),
            (_, [b'>', password @ ..]) if password.len() > PASSWORD_BYTES_MAX => {
                return Err(Mistake::LongPassword);
            }
            (_, [b'>', password @ ..]) => self.add_password(Digest::of(password)),
            (_, [b'#', hash @ ..]) => self.add_password(Digest::parse(hash)?),
            (_, [b'<', password @ ..]) => self.remove_password(Digest::of(password))?,
            (_, [b'!', hash @ ..]) => self.remove_password(Digest::parse(hash)?)?,
            (_, [b'(', rules @ .., b')']) => {
                let mut selector = Selector::new(has_all_channels);
                for rule in words::split(rules).map_err(|_| Mistake::Syntax)? {
                    selector.apply(&rule)?;
                    // A rule with a quote or a final `)` would be misread once saved and loaded.
                    if rule.ends_with(b")") || rule.contains(&b'"') || rule.contains(&b'\'') {
                        return Err(Mistake::Syntax);
                    }
                }
                self.selectors.push(selector);
            }
            _ => self.root.apply(rule)?,
        }
        Ok(())
    }

    fn add_password(&mut self, digest: Digest) {
        self.passwords.get_or_insert_default().insert(digest);
    }

    fn remove_password(&mut self, digest: Digest) -> Result<(), Mistake> {
        let had_it = self.passwords.as_mut().is_some_and(|known| known.shift_remove(&digest));
        if had_it { Ok(()) } else { Err(Mistake::NoSuchPassword) }
    }

    pub fn needs_no_password(&self) -> bool {
        self.passwords.is_none()
    }

    /// Whether this user, if it is the default one, lets in clients that never authenticate.
    pub fn is_open(&self) -> bool {
        self.is_enabled && self.needs_no_password()
    }

    /// Checks a password. The time taken tells nothing of which password matched, or how nearly.
    pub fn accepts(&self, given: Digest) -> bool {
        let matches = |known: &IndexSet<Digest>| {
            known.iter().fold(Choice::from(0), |any, known| any | known.0.ct_eq(&given.0)).into()
        };
        self.is_enabled & self.passwords.as_ref().is_none_or(matches)
    }

    fn all_selectors(&self) -> impl Iterator<Item = &Selector> {
        std::iter::once(&self.root).chain(&self.selectors)
    }

    pub fn is_unrestricted(&self) -> bool {
        self.all_selectors().any(Selector::is_unrestricted)
    }

    /// Succeeds if any selector allows the request. Otherwise returns the denial of the selector
    /// that got furthest through the checks.
    pub fn check<'a>(&self, command: &Command, request: Request<'a>) -> Result<(), Denial<'a>> {
        let mut furthest = Denial::of_command(command);
        for selector in self.all_selectors() {
            let Err(denial) = selector.check(command, request) else { return Ok(()) };
            if (denial.reason, denial.place) > (furthest.reason, furthest.place) {
                furthest = denial;
            }
        }
        Err(furthest)
    }

    /// Whether the request may also read keys that it does not name.
    pub fn may_read_any_key_in(&self, command: &Command, request: Request<'_>) -> bool {
        self.all_selectors().any(|it| it.reads_every_key() && it.check(command, request).is_ok())
    }

    pub fn allows_channel(&self, topic: Topic, name: &[u8]) -> bool {
        self.all_selectors().any(|selector| selector.allows_channel(topic, name))
    }

    pub fn has_same_channels(&self, other: &Self) -> bool {
        self.selectors.len() == other.selectors.len()
            && self.all_selectors().zip(other.all_selectors()).all(|(a, b)| a.has_same_channels(b))
    }

    pub fn flags(&self) -> Vec<&'static str> {
        let mut flags = vec![if self.is_enabled { "on" } else { "off" }];
        flags.extend(self.needs_no_password().then_some("nopass"));
        flags.push(if self.skips_sanitizing {
            "skip-sanitize-payload"
        } else {
            "sanitize-payload"
        });
        flags
    }

    pub fn hashes(&self) -> Vec<String> {
        self.passwords.iter().flatten().map(|digest| hex(&digest.0)).collect()
    }

    /// The words that make a new user into this one.
    pub fn rules(&self) -> Vec<Vec<u8>> {
        let mut words: Vec<Vec<u8>> = self.flags().into_iter().map(Vec::from).collect();
        words.extend(self.hashes().iter().map(|hash| format!("#{hash}").into()));
        words.extend(self.root.rules());
        for mut rules in self.selectors.iter().map(Selector::rules) {
            if let Some(first) = rules.first_mut() {
                first.insert(0, b'(');
            }
            if let Some(last) = rules.last_mut() {
                last.push(b')');
            }
            words.extend(rules);
        }
        words
    }

    /// The user's line in `ACL LIST` and in the ACL file.
    pub fn line(&self, name: &[u8]) -> Vec<u8> {
        [b"user", name, &self.rules().join(&b' ')].join(&b' ')
    }
}
