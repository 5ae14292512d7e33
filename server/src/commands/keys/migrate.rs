//! `MIGRATE`. It talks to the target as a long command: off the lock, with its keys locked. So others
//! go on reading those keys, and no write to them can be lost between the copy and the deletion.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::time::{Duration, Instant};

use thermocline_proto::request::Request;
use thermocline_storage::{Entry, Stop, TransferError};

use super::DANGEROUS_KEYSPACE;
use super::dump::write_payload;
use crate::commands::prelude::*;
use crate::io::idle_sockets::{self, Purpose};
use crate::state::command::integer;

const SYNTAX: &str = "host port key destination-db timeout [COPY] [REPLACE] \
    [AUTH password | AUTH2 username password] [KEYS key [key ...]]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("migrate", -6, migrate)
        .emits("del").keys(&[Keys::found_by(find_keys, Access::ReadWrite)]).counts_lookups().flags(Flags::CONNECTS_OUT)
        .routed_by(3, 3).secrets(is_secret).in_categories(DANGEROUS_KEYSPACE).varies()
        .doc(SYNTAX, "Moves or copies keys to another server.", "O(n)"),
];

const KEY_INDEX: usize = 3;
const FIRST_OPTION_INDEX: usize = 6;

/// The longest payload that is kept in memory. A longer one is produced twice, since its length has
/// to be sent first.
const HELD_LEN_MAX: usize = 1 << 20;

const REPLY_LEN_MAX: u64 = 1024;

const CANNOT_CONNECT: &str = "IOERR error or timeout connecting to the client";
const CANNOT_WRITE: &str = "IOERR error or timeout writing to target instance";
const CANNOT_READ: &str = "IOERR error or timeout reading to target instance";

/// The index of each word that stands where an option belongs, up to `KEYS`.
fn options(request: Request<'_>) -> impl Iterator<Item = (usize, Keyword)> {
    let at = move |index| Some((index, Keyword::of(request.get(index)?)));
    std::iter::successors(at(FIRST_OPTION_INDEX), move |(index, option)| match &**option {
        b"KEYS" => None,
        b"AUTH" => at(index + 2),
        b"AUTH2" => at(index + 3),
        _ => at(index + 1),
    })
}

fn find_keys(request: Request<'_>) -> Range<usize> {
    match options(request).find(|(_, option)| **option == *b"KEYS") {
        Some((index, _)) if request.get(KEY_INDEX) == Some(b"") => index + 1..request.len(),
        Some(_) => 0..0,
        None => KEY_INDEX..KEY_INDEX + 1,
    }
}

/// Hides every word among the options that is not a known keyword, since it may be a password.
fn is_secret(request: Request<'_>, index: usize) -> bool {
    options(request).take_while(|(at, _)| *at <= index).last().is_some_and(|(at, option)| {
        let is_known = matches!(&*option, b"COPY" | b"REPLACE" | b"AUTH" | b"AUTH2");
        *option != *b"KEYS" && !(is_known && at == index)
    })
}

struct Migration<'a> {
    host: &'a [u8],
    port: &'a [u8],
    db: &'a [u8],
    timeout: Duration,
    is_copy: bool,
    replaces: bool,
    credentials: Vec<&'a [u8]>,
    keys: Vec<&'a [u8]>,
}

impl<'a> Migration<'a> {
    fn parse(mut args: Args<'a>) -> Outcome<Self> {
        let (host, port, key) = (args.bytes()?, args.bytes()?, args.bytes()?);
        let (db, timeout) = (args.bytes()?, args.bytes()?);
        let mut is_copy = false;
        let mut replaces = false;
        let mut credentials = vec![];
        let mut keys = vec![key];
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"COPY" => is_copy = true,
                b"REPLACE" => replaces = true,
                b"AUTH" => credentials = vec![args.bytes()?],
                b"AUTH2" => credentials = vec![args.bytes()?, args.bytes()?],
                b"KEYS" if key.is_empty() => keys = args.by_ref().collect(),
                b"KEYS" => {
                    let rule = "the key argument must be set to the empty string";
                    return Err(format!("ERR When using MIGRATE KEYS option, {rule}").into());
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        let timeout = match (integer(timeout)?, integer(db)?).0 {
            ..=0 => Duration::from_secs(1),
            millis => Duration::from_millis(millis as u64),
        };
        Ok(Self { host, port, db, timeout, is_copy, replaces, credentials, keys })
    }

    fn purpose(&self) -> Purpose {
        let words = [self.host, self.port, self.db].into_iter().chain(self.credentials.clone());
        words.map(<[u8]>::to_vec).collect()
    }

    fn connect(&self) -> Option<TcpStream> {
        let port: u16 = str::from_utf8(self.port).ok()?.parse().ok()?;
        let mut addresses = (str::from_utf8(self.host).ok()?, port).to_socket_addrs().ok()?;
        let socket = addresses.find_map(|it| TcpStream::connect_timeout(&it, self.timeout).ok())?;
        socket.set_nodelay(true).ok()?;
        // Close with a reset: an orderly close holds the local port for a minute, so a loop of
        // failing `MIGRATE`s would run out of ports.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).ok()?;
        Some(socket)
    }
}

fn migrate(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    txn.replication().drop_draft();
    let mut migration = Migration::parse(args)?;
    if txn.is_nested() {
        return Err("ERR MIGRATE is not allowed inside a transaction or a script".into());
    } else if txn.is_inline() {
        return Err(Stop::Detach.into());
    }
    txn.replication().make_unrepeatable();
    // Once every key is locked, nothing can make the command start again.
    for key in std::mem::take(&mut migration.keys) {
        if txn.open(key)?.exists() {
            migration.keys.push(key);
        }
    }
    if migration.keys.is_empty() {
        out.status("NOKEY");
        return Ok(());
    }
    let purpose = migration.purpose();
    let mut kept = idle_sockets::take(&purpose);
    let (socket, outcome) = loop {
        let (is_kept, started) = (kept.is_some(), Instant::now());
        let socket = kept.take().or_else(|| migration.connect()).ok_or(CANNOT_CONNECT)?;
        let mut target = Target::on(&socket, migration.timeout).map_err(|_| CANNOT_CONNECT)?;
        let outcome = transfer(txn, &migration, &mut target, is_kept);
        let has_replied = target.end();
        // A kept connection may have died unnoticed, and then fails at once.
        if !is_kept || has_replied || started.elapsed() >= migration.timeout / 2 {
            break (socket, outcome);
        }
    };
    match outcome {
        Ok(()) => {
            idle_sockets::keep(purpose, socket);
            out.ok();
        }
        // Reply with the error instead of returning it, so that the deletion of the keys that did
        // arrive still commits.
        Err(Error::Reply(text)) => out.error(text),
        Err(error) => return Err(error),
    }
    Ok(())
}

fn transfer(
    txn: &mut Txn<'_>,
    migration: &Migration<'_>,
    target: &mut Target<'_>,
    has_selected: bool,
) -> Outcome {
    // The replies to `AUTH` and `SELECT` are awaited, or a refusal would put the keys in the wrong
    // database.
    if !migration.credentials.is_empty() {
        target.call(&[&[&b"AUTH"[..]], &migration.credentials[..]].concat())?;
    }
    if !has_selected {
        target.call(&[b"SELECT", migration.db])?;
    }
    for key in &migration.keys {
        let entry = txn.open_target(key)?;
        target.restore(txn, &entry, migration.replaces).map_err(|error| match error {
            TransferError::Stop(stop) => Error::from(stop),
            TransferError::Rdb(_) => CANNOT_WRITE.into(),
        })?;
    }
    target.requests.flush().map_err(|_| CANNOT_WRITE)?;
    let mut outcome = Ok(());
    for key in &migration.keys {
        match target.reply() {
            Some(Ok(())) if migration.is_copy => {}
            Some(Ok(())) => {
                txn.open_target(key)?.delete(txn)?;
                txn.replication().send(&[b"DEL", key]);
            }
            Some(refusal) => outcome = outcome.and(refusal),
            None => return outcome.and(Err(CANNOT_READ.into())),
        }
    }
    outcome
}

struct Target<'s> {
    requests: BufWriter<&'s TcpStream>,
    replies: BufReader<&'s TcpStream>,
    has_replied: bool,
}

impl<'s> Target<'s> {
    fn on(socket: &'s TcpStream, timeout: Duration) -> io::Result<Self> {
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let (requests, replies) = (BufWriter::new(socket), BufReader::new(socket));
        Ok(Self { requests, replies, has_replied: false })
    }

    /// Tells whether any reply has come.
    fn end(self) -> bool {
        // Take the writer apart, since dropping it would try to flush to the socket once more.
        let _ = self.requests.into_parts();
        self.has_replied
    }

    fn call(&mut self, words: &[&[u8]]) -> Outcome {
        let sent = self.begin(words.len(), words).and_then(|()| self.requests.flush());
        sent.map_err(|_| CANNOT_WRITE)?;
        self.reply().ok_or(CANNOT_READ)?
    }

    /// Begins a request of `len` words, and sends `words` as its first ones.
    fn begin(&mut self, len: usize, words: &[&[u8]]) -> io::Result<()> {
        write!(self.requests, "*{len}\r\n")?;
        words.iter().try_for_each(|word| self.word(word))
    }

    fn word(&mut self, word: &[u8]) -> io::Result<()> {
        write!(self.requests, "${}\r\n", word.len())?;
        self.requests.write_all(word)?;
        self.requests.write_all(b"\r\n")
    }

    fn restore(
        &mut self,
        view: &mut View<'_>,
        entry: &Entry,
        replaces: bool,
    ) -> Result<(), TransferError> {
        let ttl = entry.deadline().map_or(0, |deadline| deadline.saturating_sub(view.now()).max(1));
        let Measured { held, len } = write_payload(view, entry, Measured::default())?;
        self.begin(
            4 + usize::from(replaces),
            &[b"RESTORE", entry.name(), ttl.to_string().as_bytes()],
        )?;
        if held.len() == len {
            self.word(&held)?;
        } else {
            write!(self.requests, "${len}\r\n")?;
            write_payload(view, entry, &mut self.requests)?.write_all(b"\r\n")?;
        }
        Ok(if replaces { self.word(b"REPLACE") } else { Ok(()) }?)
    }

    /// Reads a reply. Anything but `OK` or an error gives `None`, so that no key is deleted on a guess.
    fn reply(&mut self) -> Option<Outcome> {
        let mut line = Vec::new();
        (&mut self.replies).take(REPLY_LEN_MAX).read_until(b'\n', &mut line).ok()?;
        self.has_replied |= !line.is_empty();
        match line.strip_suffix(b"\r\n")? {
            b"+OK" => Some(Ok(())),
            [b'-', text @ ..] => {
                Some(Err(Error::quoting("ERR Target instance replied with error: ", text, "")))
            }
            _ => None,
        }
    }
}

/// A writer that counts a payload's bytes, and keeps them if they fit in [`HELD_LEN_MAX`].
#[derive(Default)]
struct Measured {
    held: Vec<u8>,
    len: usize,
}

impl Write for Measured {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.len += bytes.len();
        if self.len <= HELD_LEN_MAX {
            self.held.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
