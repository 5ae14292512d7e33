//! One set of permissions: commands, and the keys and channels that they may name.

use indexmap::{IndexMap, IndexSet};
use thermocline_proto::glob;
use thermocline_proto::request::Request;

use super::commands::Commands;
use super::denial::{Denial, Reason};
use super::user::{Mistake, is_one_word};
use crate::state::command::{Access, Channels, Command, Flags, Keyword};
use crate::state::events::channels::{self, Topic};

#[derive(Clone)]
pub struct Selector {
    pub commands: Commands,
    /// What each pattern grants. `None` is every key.
    keys: Option<IndexMap<Vec<u8>, Access>>,
    /// `None` is every channel.
    channels: Option<IndexSet<Vec<u8>>>,
}

fn grants(granted: Access, needed: Access) -> bool {
    granted == needed || granted == Access::ReadWrite || needed == Access::Metadata
}

/// Reads `~pattern`, `%R~pattern`, `%W~pattern` or `%RW~pattern`.
fn key_pattern(rule: &[u8]) -> Result<(&[u8], Access), Mistake> {
    let mut parts = rule.splitn(2, |byte| *byte == b'~');
    let access = match &parts.next().unwrap_or_default().to_ascii_uppercase()[..] {
        b"%R" => Access::Read,
        b"%W" => Access::Write,
        b"" | b"%RW" | b"%WR" => Access::ReadWrite,
        _ => return Err(Mistake::Syntax),
    };
    Ok((parts.next().unwrap_or_default(), access))
}

/// The channels that a request publishes or subscribes to. Anyone may unsubscribe.
fn channels_in<'a>(command: &Command, request: Request<'a>) -> (Topic, Request<'a>) {
    match command.channels {
        Some(Channels::First(topic)) => (topic, request.slice(1..2)),
        Some(Channels::All(topic)) => (topic, request.slice(1..)),
        None => (Topic::Channel, request.slice(..0)),
    }
}

impl Selector {
    pub fn new(has_all_channels: bool) -> Self {
        let channels = (!has_all_channels).then(IndexSet::new);
        Self { commands: Commands::new(false), keys: Some(IndexMap::new()), channels }
    }

    pub fn unrestricted() -> Self {
        Self { commands: Commands::new(true), keys: None, channels: None }
    }

    pub fn is_unrestricted(&self) -> bool {
        self.keys.is_none() && self.channels.is_none() && self.commands.allows_all()
    }

    pub fn apply(&mut self, rule: &[u8]) -> Result<(), Mistake> {
        match (&*Keyword::of(rule), rule) {
            (b"ALLKEYS" | b"~*", _) => self.keys = None,
            (b"RESETKEYS", _) => self.keys = Some(IndexMap::new()),
            (b"ALLCHANNELS" | b"&*", _) => self.channels = None,
            (b"RESETCHANNELS", _) => self.channels = Some(IndexSet::new()),
            (b"ALLCOMMANDS", _) => self.commands = Commands::new(true),
            (b"NOCOMMANDS", _) => self.commands = Commands::new(false),
            // Valkey saves `alldbs` with every user, so it is accepted. Valkey's other two database
            // rules restrict access, which this server cannot enforce, so they fail.
            (b"ALLDBS", _) => {}
            (b"RESETDBS", _) | (_, [b'd' | b'D', b'b' | b'B', b'=', ..]) => {
                return Err(Mistake::SomeDatabases);
            }
            (_, [sign @ (b'+' | b'-'), name @ ..]) => self.commands.apply(name, *sign == b'+')?,
            (_, [b'~' | b'%', ..]) if self.keys.is_none() => return Err(Mistake::AfterAllKeys),
            (_, [b'&', ..]) if self.channels.is_none() => return Err(Mistake::AfterAllChannels),
            (_, [b'~' | b'%', ..]) if is_one_word(rule) => {
                let (pattern, access) = key_pattern(rule)?;
                let keys = self.keys.get_or_insert_default();
                let granted = keys.entry(pattern.to_vec()).or_insert(access);
                if *granted != access {
                    *granted = Access::ReadWrite;
                }
                // Full access to `*` is saved as `~*`, after which loading refuses any pattern. So
                // it replaces all other patterns.
                if pattern == b"*" && *granted == Access::ReadWrite {
                    self.keys = None;
                }
            }
            (_, [b'&', pattern @ ..]) if is_one_word(rule) => {
                self.channels.get_or_insert_default().insert(pattern.to_vec());
            }
            _ => return Err(Mistake::Syntax),
        }
        Ok(())
    }

    /// `request` must have passed [`crate::state::command::resolve`].
    pub fn check<'a>(&self, command: &Command, request: Request<'a>) -> Result<(), Denial<'a>> {
        if !command.flags.contains(Flags::NO_AUTH) && !self.commands.allows(command, request) {
            return Err(Denial::of_command(command));
        }
        if let Some(patterns) = &self.keys {
            let keys = command.keys.iter().flat_map(|keys| {
                let needed = keys.access_in(request);
                keys.of(request).map(move |key| (key, needed))
            });
            for (place, (key, needed)) in keys.enumerate() {
                let mut granting = patterns.iter().filter(|(_, granted)| grants(**granted, needed));
                if !granting.any(|(pattern, _)| glob::matches(pattern, key)) {
                    return Err(Denial { reason: Reason::Key, place, object: key });
                }
            }
        }
        let (topic, names) = channels_in(command, request);
        match names.iter().enumerate().find(|(_, name)| !self.allows_channel(topic, name)) {
            Some((place, object)) => Err(Denial { reason: Reason::Channel, place, object }),
            None => Ok(()),
        }
    }

    /// Whether the channel is allowed. A pattern subscription must equal an allowed pattern
    /// exactly.
    pub fn allows_channel(&self, topic: Topic, name: &[u8]) -> bool {
        self.channels.as_ref().is_none_or(|patterns| match topic {
            Topic::Pattern => patterns.contains(name),
            _ => patterns.iter().any(|pattern| channels::matches(pattern, name)),
        })
    }

    pub fn has_same_channels(&self, other: &Self) -> bool {
        self.channels == other.channels
    }

    pub fn reads_every_key(&self) -> bool {
        self.keys.as_ref().is_none_or(|patterns| patterns.get(&b"*"[..]) == Some(&Access::Read))
    }

    pub fn key_rules(&self) -> Vec<Vec<u8>> {
        let Some(patterns) = &self.keys else { return vec![b"~*".to_vec()] };
        let prefix = |access: &Access| match access {
            Access::Read => "%R~",
            Access::Write => "%W~",
            _ => "~",
        };
        patterns.iter().map(|(key, access)| [prefix(access).as_bytes(), key].concat()).collect()
    }

    pub fn channel_rules(&self) -> Vec<Vec<u8>> {
        let Some(patterns) = &self.channels else { return vec![b"&*".to_vec()] };
        patterns.iter().map(|pattern| [b"&", &pattern[..]].concat()).collect()
    }

    /// The rules that make a new selector into this one, whatever `acl-pubsub-default` is.
    pub fn rules(&self) -> Vec<Vec<u8>> {
        let reset = self.channels.iter().map(|_| b"resetchannels".to_vec()).collect();
        [self.key_rules(), reset, self.channel_rules(), self.commands.rules()].concat()
    }
}
