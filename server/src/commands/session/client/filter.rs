//! The conditions by which `CLIENT LIST` and `CLIENT KILL` choose connections.

use std::sync::Arc;

use thermocline_proto::number::parse_i64;

use crate::commands::prelude::*;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::profile::{ClientState, Label};
use crate::state::replication::Peer;

/// The filters' syntax.
macro_rules! filters {
    () => {
        "[SKIPME <YES | NO>] [MAXAGE seconds] [IDLE seconds] \
         [<ID | NOT-ID> client-id [client-id ...]] \
         [<TYPE | NOT-TYPE> <NORMAL | MASTER | REPLICA | PUBSUB>] [<USER | NOT-USER> username] \
         [<ADDR | NOT-ADDR> ip:port] [<LADDR | NOT-LADDR> ip:port] [<IP | NOT-IP> ip] \
         [<NAME | NOT-NAME> name] [<LIB-NAME | NOT-LIB-NAME> libname] \
         [<LIB-VER | NOT-LIB-VER> libver] [<DB | NOT-DB> index] [<FLAGS | NOT-FLAGS> flags] \
         [<CAPA | NOT-CAPA> capabilities]"
    };
}
pub(super) use filters;

/// The flags that a client can have in Valkey. No client here has some of them.
const FLAGS: &[u8] = b"AbBcdeEiIMNOPrRStTuUx";
const CAPABILITIES: &[u8] = b"r";

/// The state of a client. The caller's own is read directly, since its profile is updated only after
/// its current batch of commands.
pub fn state(context: &Context<'_, '_>, of: &Mailbox, out: &Output) -> ClientState {
    match of.id == context.client.id() {
        true => ClientState::of(context.client, context.txn.db(), out.protocol),
        false => of.profile.state(),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Normal,
    Subscriber,
    Peer(Peer),
}

fn class(name: &[u8]) -> Outcome<Class> {
    match &*Keyword::of(name) {
        b"NORMAL" => Ok(Class::Normal),
        b"PUBSUB" => Ok(Class::Subscriber),
        b"MASTER" | b"PRIMARY" => Ok(Class::Peer(Peer::Primary)),
        b"REPLICA" | b"SLAVE" => Ok(Class::Peer(Peer::Replica)),
        _ => Err(Error::quoting("ERR Unknown client type '", name, "'")),
    }
}

enum Test<'a> {
    /// In ascending order.
    Ids(Vec<u64>),
    Class(Class),
    User(&'a [u8]),
    Peer(&'a [u8]),
    Local(&'a [u8]),
    Ip(&'a [u8]),
    Label(Label, &'a [u8]),
    Database(u32),
    Flags(&'a [u8]),
    Capabilities(&'a [u8]),
    AgeMin(u64),
    IdleMin(u64),
}

impl<'a> Test<'a> {
    /// Reads the arguments of the filter `name`, which came after `NOT-` if it `is_negated`.
    fn parse(
        context: &Context<'_, '_>,
        name: &[u8],
        is_negated: bool,
        args: &mut Args<'a>,
    ) -> Outcome<Self> {
        let letters = |given: &'a [u8], known: &[u8], what: &str| {
            if given.iter().all(|letter| known.contains(letter)) {
                return Ok(given);
            }
            let filter =
                if is_negated { format!("NOT-{}", what.to_uppercase()) } else { "provided".into() };
            Err(Error::quoting(
                &format!("ERR Unknown {what} found in the {filter} filter: "),
                given,
                "",
            ))
        };
        Ok(match name {
            b"ID" => Self::Ids(ids(args)?),
            b"TYPE" => Self::Class(class(args.bytes()?)?),
            b"USER" => match args.bytes()? {
                user if context.server.acl.user(user).is_some() => Self::User(user),
                user => return Err(Error::quoting("ERR No such user '", user, "'")),
            },
            b"ADDR" => Self::Peer(args.bytes()?),
            b"LADDR" => Self::Local(args.bytes()?),
            b"IP" => Self::Ip(args.bytes()?),
            b"NAME" => Self::Label(Label::Name, args.bytes()?),
            b"LIB-NAME" => Self::Label(Label::LibraryName, args.bytes()?),
            b"LIB-VER" => Self::Label(Label::LibraryVersion, args.bytes()?),
            b"DB" => {
                let name = if is_negated { "NOT-DB" } else { "DB" };
                let last = context.txn.database_count() - 1;
                let db = u32::try_from(number(args, name)?).ok().filter(|db| *db <= last);
                Self::Database(
                    db.ok_or_else(|| format!("ERR {name} number should be between 0 and {last}"))?,
                )
            }
            b"FLAGS" => Self::Flags(letters(args.bytes()?, FLAGS, "flags")?),
            b"CAPA" => Self::Capabilities(letters(args.bytes()?, CAPABILITIES, "capa")?),
            b"MAXAGE" if !is_negated => Self::AgeMin(seconds(args, "maxage")?),
            b"IDLE" if !is_negated => Self::IdleMin(seconds(args, "idle")?),
            _ => return Err(Error::SYNTAX),
        })
    }

    fn holds(&self, context: &Context<'_, '_>, client: &Mailbox, out: &Output) -> bool {
        let state = || state(context, client, out);
        let has_all =
            |text: &str, letters: &[u8]| letters.iter().all(|it| text.as_bytes().contains(it));
        match *self {
            Self::Ids(ref ids) => ids.binary_search(&client.id).is_ok(),
            Self::Class(class) => match client.profile.peer() {
                Some(peer) => class == Class::Peer(peer),
                None if state().is_subscriber() => class == Class::Subscriber,
                None => class == Class::Normal,
            },
            Self::User(user) => user == client.account().name,
            Self::Peer(peer) => peer == client.endpoints.peer().as_bytes(),
            Self::Local(local) => local == client.endpoints.local().as_bytes(),
            Self::Ip(ip) => {
                let peer = client.endpoints.peer();
                let host = peer.rsplit_once(':').map(|(host, _)| host.trim_matches(['[', ']']));
                host.is_some_and(|host| host.as_bytes() == ip)
            }
            Self::Label(label, text) => {
                !text.is_empty() && text == client.profile.label(label).as_bytes()
            }
            Self::Database(db) => db == state().db,
            Self::Flags(letters) => {
                let is_blocked = context.server.waiters.holds(client.id);
                let tracker = context.server.tracking.tracker(client.id);
                has_all(&client.flags(state(), is_blocked, tracker.as_ref()), letters)
            }
            Self::Capabilities(letters) => has_all(state().capabilities(), letters),
            Self::AgeMin(seconds) => client.profile.connected_at.elapsed().as_secs() >= seconds,
            Self::IdleMin(seconds) => client.idle_seconds(state()) >= seconds,
        }
    }
}

/// Reads one id, and all that follow it.
fn ids(args: &mut Args<'_>) -> Outcome<Vec<u64>> {
    let mut ids = Vec::new();
    while ids.is_empty() || args.peek().and_then(parse_i64).is_some() {
        ids.push(args.at_least(1, "ERR client-id should be greater than 0")?);
    }
    ids.sort_unstable();
    Ok(ids)
}

fn number(args: &mut Args<'_>, name: &str) -> Outcome<i64> {
    parse_i64(args.bytes()?)
        .ok_or_else(|| format!("ERR {name} is not an integer or out of range").into())
}

fn seconds(args: &mut Args<'_>, name: &str) -> Outcome<u64> {
    match number(args, name)? {
        seconds @ 1.. => Ok(seconds as u64),
        _ => Err(format!("ERR {name} should be greater than 0").into()),
    }
}

pub struct Filter<'a> {
    /// Each test, with its keyword and the outcome that it must have.
    tests: Vec<(Keyword, Test<'a>, bool)>,
    skips_caller: bool,
}

impl<'a> Filter<'a> {
    pub fn by_address(peer: &'a [u8]) -> Self {
        Self { tests: vec![(Keyword::of(b"ADDR"), Test::Peer(peer), true)], skips_caller: false }
    }

    /// Reads the filters, of which a repeated one replaces the earlier. `skips_caller` is the default
    /// for `SKIPME`.
    pub fn parse(
        context: &Context<'_, '_>,
        mut args: Args<'a>,
        skips_caller: bool,
    ) -> Outcome<Self> {
        let mut filter = Self { tests: Vec::new(), skips_caller };
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"SKIPME" if args.eat("YES") => filter.skips_caller = true,
                b"SKIPME" if args.eat("NO") => filter.skips_caller = false,
                word => {
                    let negated = word.strip_prefix(b"NOT-");
                    let is_negated = negated.is_some();
                    let test =
                        Test::parse(context, negated.unwrap_or(word), is_negated, &mut args)?;
                    filter.tests.retain(|(earlier, ..)| **earlier != *word);
                    filter.tests.push((keyword, test, !is_negated));
                }
            }
        }
        Ok(filter)
    }

    pub fn select(&self, context: &Context<'_, '_>, out: &Output) -> Vec<Arc<Mailbox>> {
        let span = self.tests.iter().find_map(|test| match test {
            (_, Test::Ids(ids), true) => Some(*ids.first()?..=*ids.last()?),
            _ => None,
        });
        // The tests take other locks, so the list's is released first.
        let mut clients: Vec<_> = (context.server.clients.lock())
            .range(span.unwrap_or(0..=u64::MAX))
            .map(|(_, client)| client.clone())
            .collect();
        clients.retain(|client| {
            !(self.skips_caller && client.id == context.client.id())
                && self
                    .tests
                    .iter()
                    .all(|(_, test, wanted)| test.holds(context, client, out) == *wanted)
        });
        clients
    }
}
