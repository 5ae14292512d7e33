//! One key as a payload in Redis's RDB format, and digests of data.

use std::io::{self, Write};

use thermocline_proto::rdb::{self, Payload, PayloadWriter, Version};
use thermocline_storage::types::{Hash, value};
use thermocline_storage::{CommandBatch, Entry, TransferError};

use super::DANGEROUS_KEYSPACE;
use crate::commands::hash::expiry::propagate_deadline;
use crate::commands::prelude::*;
use crate::state::command::integer;

const RESTORE_SYNTAX: &str =
    "key ttl serialized-value [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("dump", 2, dump).varies()
        .doc("key", "Returns a value in the oldest version of Redis's format that holds it.", "O(n)"),
    Command::write("restore", -4, restore).emits("restore").grows().in_categories(DANGEROUS_KEYSPACE)
        .replica_needs(|request| request.get(3).and_then(version_of_stream).unwrap_or(Version::OLDEST))
        .doc(RESTORE_SYNTAX, "Creates a key from what DUMP returned, here or in Redis.", "O(n log n)"),
];

/// A primary in a cluster passes on the keys of a migrating slot as `RESTORE-ASKING`.
pub const PRIMARY_ONLY: &[Command] =
    &[Command::write("restore-asking", -4, restore).emits("restore").grows()];

#[rustfmt::skip]
pub const DEBUG_COMMANDS: &[Command] = &[
    Command::control("debug|digest", 2, digest).flags(Flags::ADMIN).served_when_stale()
        .doc("", "Returns a digest of all data, the same as Redis's.", "O(all data)"),
    Command { flags: Flags::ADMIN, ..Command::read("debug|digest-value", -2, digest_value) }.keys(&[]).served_when_stale()
        .doc("[key [key ...]]", "Returns a digest of each key's value, the same as Redis's.", "O(n)"),
];

/// The bytes of a payload that count as one unit of work. The number is small because compressed
/// bytes may expand 88 times.
const BYTES_PER_WORK: usize = 32;

const BAD_FORMAT: &str = "ERR Bad data format";

/// The RDB version of a `RESTORE` payload that holds a stream. Other types need no check: they are
/// sent in the oldest version, or as commands.
fn version_of_stream(payload: &[u8]) -> Option<Version> {
    let mut payload = Payload::open_unchecked(payload)?;
    let is_stream = payload.value().ok()?.kind() == rdb::Kind::Stream;
    is_stream.then(|| payload.version())
}

/// Writes the payload of a key that exists.
pub(super) fn write_payload<W: Write>(
    view: &mut View<'_>,
    entry: &Entry,
    sink: W,
) -> Result<W, TransferError> {
    let mut payload = PayloadWriter::new(sink, value::rdb_version(view, entry)?);
    value::save(view, entry, payload.value())?;
    Ok(payload.finish()?)
}

/// The bytes of a bulk reply, whose length is only known at the end.
struct Bulk<'o> {
    out: &'o mut Output,
    len: u64,
}

impl Write for Bulk<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.raw(bytes);
        self.len += bytes.len() as u64;
        self.out.check().map(|()| bytes.len()).map_err(|_| io::ErrorKind::Other.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn dump(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let entry = view.open(args.bytes()?)?;
    let mark = out.mark();
    if !entry.exists() {
        out.null();
        return Ok(());
    }
    match write_payload(view, &entry, Bulk { out, len: 0 }) {
        Ok(Bulk { out, len }) => {
            out.insert(mark, format!("${len}\r\n").as_bytes());
            out.end_bulk();
            Ok(())
        }
        Err(TransferError::Stop(stop)) => Err(stop.into()),
        Err(TransferError::Rdb(error)) => out.check().and(Err(format!("ERR {error}").into())),
    }
}

#[derive(Default)]
struct Restore {
    replaces: bool,
    is_absolute: bool,
}

impl Restore {
    /// Reads the options. `IDLETIME` and `FREQ` are only checked: a restored key counts as used once, now.
    fn parse(mut args: Args<'_>) -> Outcome<Self> {
        let mut options = Self::default();
        let mut has_idle_time = false;
        let mut has_frequency = false;
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"REPLACE" => options.replaces = true,
                b"ABSTTL" => options.is_absolute = true,
                b"IDLETIME" if !has_frequency => {
                    has_idle_time = true;
                    if args.integer()? < 0 {
                        return Err("ERR Invalid IDLETIME value, must be >= 0".into());
                    }
                }
                b"FREQ" if !has_idle_time => {
                    has_frequency = true;
                    if !(0..=255).contains(&args.integer()?) {
                        return Err("ERR Invalid FREQ value, must be >= 0 and <= 255".into());
                    }
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn refuse_payload(error: impl Into<TransferError>) -> Error {
    match error.into() {
        TransferError::Stop(stop) => stop.into(),
        TransferError::Rdb(error) => match error.unsupported() {
            Some(what) => format!("{BAD_FORMAT}: Thermocline cannot hold {what}").into(),
            None => BAD_FORMAT.into(),
        },
    }
}

fn restore(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, ttl, bytes) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let options = Restore::parse(args)?;
    let mut entry = txn.open(key)?;
    if entry.exists() && !options.replaces {
        return Err("BUSYKEY Target key name already exists.".into());
    }
    let deadline = match integer(ttl)? {
        ..0 => return Err("ERR Invalid TTL value, must be >= 0".into()),
        0 => None,
        at if options.is_absolute => Some(at as u64),
        ttl => Some((txn.now() as i64).saturating_add(ttl) as u64),
    };
    txn.spend((bytes.len() / BYTES_PER_WORK) as u64)?;
    let mut payload =
        Payload::open(bytes).ok_or("ERR DUMP payload version or checksum are wrong")?;
    let value = payload.value().map_err(refuse_payload)?;
    if deadline.is_some_and(|deadline| deadline <= txn.expiry_time()) {
        propagate_as!(txn, b"DEL", key);
        value
            .read(|_| -> Result<(), TransferError> { Ok(txn.spend(1)?) })
            .map_err(refuse_payload)?;
        entry.delete(txn)?;
    } else {
        value::load(txn, &mut entry, value, deadline).map_err(refuse_payload)?;
        if !entry.exists() {
            return Err(BAD_FORMAT.into());
        }
        if txn.is_propagating() {
            propagate_restored(txn, entry)?;
        }
    }
    out.ok();
    Ok(())
}

/// Sends a restored key to replicas. The key is dumped anew, since replicas may refuse the RDB
/// version of the client's payload. A hash whose fields have deadlines is sent as commands, since
/// Redis and Valkey share no RDB version that holds such deadlines.
fn propagate_restored(txn: &mut Txn<'_>, entry: Entry) -> Outcome {
    let key = entry.name().to_vec();
    let deadline = entry.deadline();
    if entry.element_deadline().is_none() {
        let payload = write_payload(txn, &entry, Vec::new()).map_err(refuse_payload)?;
        let deadline = digits(deadline.unwrap_or(0));
        propagate_as!(txn, b"RESTORE", key, deadline, payload, b"REPLACE", b"ABSTTL");
        return Ok(());
    }
    let hash = Hash::of(entry)?;
    let mut fields = Vec::new();
    hash.each_with_deadline(txn, hash.all(), |field, value, deadline| {
        fields.push((field.to_vec(), value.to_vec(), deadline));
        Ok::<_, Error>(())
    })?;
    let head = [b"HSET", &key[..]];
    let mut batch = CommandBatch::replacing(txn, &head);
    for (field, value, _) in &fields {
        batch.push(txn, &[field, value]);
    }
    batch.flush(txn);
    for (field, _, deadline) in fields.iter().filter(|(.., deadline)| deadline.is_some()) {
        propagate_deadline(txn, &key, *deadline, &[field]);
        txn.replication().send_draft();
    }
    if let Some(at) = deadline {
        propagate_as!(txn, b"PEXPIREAT", key, digits(at));
    }
    Ok(())
}

fn digest(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.status(value::digest_all(context.txn)?.to_string());
    Ok(())
}

fn digest_value(view: &mut View<'_>, keys: Args<'_>, out: &mut Output) -> Outcome {
    out.array(keys.len() as u64);
    for key in keys {
        let entry = view.open(key)?;
        out.status(value::digest(view, &entry)?.to_string());
    }
    Ok(())
}
