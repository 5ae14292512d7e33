//! Checks that a Redis or Valkey replica can run each command before it is sent.
//!
//! Such a replica logs a command that it lacks, and goes on without it. So its link is ended before
//! a command that it is not known to have, and it gets a full copy instead. Redis does not report
//! its version. But loading that copy proves that it is new enough, so the same command does not
//! end its link again.
//!
//! Its modules cannot be proved that way, since a copy with a type that it lacks ends its process.
//! So only the setting `replica-modules` vouches for them.

use anyhow::{Result, bail, ensure};
use thermocline_proto::rdb::{self, Version};
use thermocline_proto::request::{Request, RequestQueue};
use thermocline_storage::{Kind, Slice};
use tokio::task::block_in_place;

use crate::scripting::Scripting;
use crate::settings::Settings;
use crate::state::cluster::{ATTACH, DISCARD};
use crate::state::command::{self, Categories, Command, Keyword};
use crate::state::replication::{Record, Records, ReplconfOptions, Replica};

/// The first Valkey with deadlines of hash fields.
const VALKEY_WITH_FIELD_DEADLINES: u64 = 9;

/// So many arguments of a long command, and bytes at each end of those, tell what it needs.
const SKIMMED: usize = 32;

const NEEDS_VALKEY: &str = "a function library uses the name `server`, which only Valkey has";

/// The newest RDB version that the replica's handshake proves it to support.
fn announced(replconf: &ReplconfOptions) -> Version {
    match replconf.valkey_release {
        Some(VALKEY_WITH_FIELD_DEADLINES..) => Version::Valkey9,
        Some(_) => Version::Redis72,
        None if replconf.is_redis_8 => Version::Redis74,
        None => Version::OLDEST,
    }
}

/// Fails if the replica is sure to refuse a full copy. Sending one would do harm, since the replica
/// discards its own data before it loads the copy.
pub fn check_copy(
    replconf: &ReplconfOptions,
    version: Version,
    libraries: &[(Vec<u8>, Slice)],
    settings: &Settings,
) -> Result<()> {
    if replconf.is_valkey() {
        let is_held = version == announced(replconf) || announced(replconf).holds(version);
        let need = match version {
            Version::Redis88 => {
                "a stream's idempotent producers or released entries need Redis 8.8"
            }
            _ => "the deadlines of hash fields need Valkey 9",
        };
        ensure!(is_held, need);
    } else if replconf.is_redis_8 {
        ensure!(!libraries.iter().any(|(_, source)| needs_valkey(source, settings)), NEEDS_VALKEY);
    }
    Ok(())
}

/// Fails if the replica may lack the module that holds values of this kind.
pub fn check_kind(kind: Kind, replconf: &ReplconfOptions, settings: &Settings) -> Result<()> {
    let (module, data) = match kind {
        _ if !replconf.may_skip_commands() => return Ok(()),
        Kind::Json => ("json", "JSON documents"),
        Kind::Bloom if replconf.is_valkey() => bail!("Valkey cannot load RedisBloom's filters"),
        Kind::Bloom => ("bloom", "Bloom filters"),
        _ => return Ok(()),
    };
    ensure!(
        settings.replica_modules.contains(&module),
        "{data} need a module: if every replica has it, add `{module}` to replica-modules"
    );
    Ok(())
}

/// The kind of value that a request writes, if that is a module's.
fn module_kind(command: &Command, request: Request<'_>) -> Option<Kind> {
    if command.name.starts_with("restore") {
        return match rdb::Payload::open_unchecked(request.get(3)?)?.value().ok()?.kind() {
            rdb::Kind::Json => Some(Kind::Json),
            rdb::Kind::Bloom => Some(Kind::Bloom),
            _ => None,
        };
    }
    let kinds = [(Categories::JSON, Kind::Json), (Categories::BLOOM, Kind::Bloom)];
    let subjects = command.subjects?;
    kinds.into_iter().find(|(category, _)| subjects.contains(*category)).map(|(_, kind)| kind)
}

/// Whether a library uses Valkey's global `server` while it loads. To find out, the library is
/// loaded with `server` misspelt everywhere. That only renames a variable that the library
/// declares, but breaks a use of the global.
fn needs_valkey(source: &[u8], settings: &Settings) -> bool {
    let mut respelled = source.to_vec();
    for at in memchr::memmem::find_iter(source, b"server") {
        respelled[at] = b'z';
    }
    respelled != source
        && Scripting::default().with_functions(settings, |it| it.vet(&respelled)).is_err()
}

/// Reads the stream on its way to one replica.
pub struct Vetter<'a> {
    replica: &'a Replica,
    records: &'a Records,
    known: [Version; 2],
    requests: RequestQueue,
}

impl<'a> Vetter<'a> {
    /// Returns `None` for a replica that never skips a command.
    pub fn new(replica: &'a Replica, records: &'a Records) -> Option<Self> {
        let replconf = &replica.replconf;
        if !replconf.may_skip_commands() {
            return None;
        }
        let mut requests = RequestQueue::default();
        requests.set_limits(usize::MAX / 4, usize::MAX / 4);
        let known = [announced(replconf), records.loaded(replica)];
        Some(Self { replica, records, known, requests })
    }

    /// Fails if the stream's next `bytes` complete a command that the replica might skip.
    pub fn check(&mut self, bytes: &[u8], settings: &Settings) -> Result<()> {
        self.requests.input().extend_from_slice(bytes);
        if let Err(error) = self.requests.parse() {
            self.records.put(self.replica, Record::Stopped(Version::OLDEST));
            bail!("its offset is within a command: {}", error.to_string().escape_debug());
        }
        for index in 0..self.requests.len() {
            self.check_request(self.requests.get(index), settings)?;
        }
        self.requests.clear();
        // Each replica would otherwise hold a huge command once more. Only libraries are read whole.
        if self.requests.partial_name().is_some_and(|name| !name.eq_ignore_ascii_case(b"FUNCTION"))
        {
            self.requests.abridge(SKIMMED);
        }
        Ok(())
    }

    fn check_request(&self, request: Request<'_>, settings: &Settings) -> Result<()> {
        let name = Keyword::of(request.get(0).unwrap_or_default());
        let is_valkey = self.replica.replconf.is_valkey();
        let command = command::find_in_stream(request);
        if let Some(kind) = command.and_then(|it| module_kind(it, request)) {
            check_kind(kind, &self.replica.replconf, settings).inspect_err(|_| {
                self.records.put(self.replica, Record::Stopped(Version::OLDEST));
            })?;
        }
        let needed_version = command.and_then(|it| it.needed_version);
        let needed = needed_version.map_or(Version::OLDEST, |version_for| version_for(request));
        if !self.known.iter().any(|known| known.holds(needed)) {
            // A Redis replica must prove its version by loading a copy in the `needed` RDB version.
            // Valkey reports its version in the handshake, so it has nothing to prove.
            let to_show = if is_valkey { Version::OLDEST } else { needed };
            self.records.put(self.replica, Record::Stopped(to_show));
            bail!("it may be too old for this {}, so it needs a full copy", name.escape_ascii());
        }
        if [ATTACH, DISCARD].iter().any(|own| name.eq_ignore_ascii_case(own.as_bytes())) {
            self.records.put(self.replica, Record::Stopped(Version::OLDEST));
            bail!("slots have moved, so it needs a full copy");
        }
        if *name == *b"FUNCTION"
            && !is_valkey
            && block_in_place(|| libraries(request).iter().any(|it| needs_valkey(it, settings)))
        {
            self.records.put(self.replica, Record::Stopped(Version::OLDEST));
            bail!("{NEEDS_VALKEY}, so it needs a full copy");
        }
        Ok(())
    }
}

/// The sources that a `FUNCTION` command adds.
fn libraries(request: Request<'_>) -> Vec<Vec<u8>> {
    match &*Keyword::of(request.get(1).unwrap_or_default()) {
        b"LOAD" => request.iter().last().map(<[u8]>::to_vec).into_iter().collect(),
        b"RESTORE" => match rdb::read_libraries(request.get(2).unwrap_or_default()) {
            Ok(sources) => sources.map_while(Result::ok).collect(),
            Err(_) => Vec::new(),
        },
        _ => Vec::new(),
    }
}
