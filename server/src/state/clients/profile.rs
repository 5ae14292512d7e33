//! What others can learn about a client, and its line in `CLIENT LIST`.

use std::fmt::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use thermocline_proto::reply::Protocol;
use thermocline_proto::request::RequestQueue;

use crate::state::clients::Client;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::output::Output;
use crate::state::events::channels::Topic;
use crate::state::events::tracking::{Mode, Tracker};
use crate::state::replication::Peer;
use crate::state::server::Server;
use crate::sys::endpoints::Endpoints;

/// What a client says of itself. Each is printable ASCII without spaces.
#[derive(Clone, Copy)]
pub enum Label {
    Name,
    LibraryName,
    LibraryVersion,
}

/// A client's state as of its latest batch of commands.
#[derive(Clone, Copy, Default)]
pub struct ClientState {
    pub db: u32,
    protocol: Protocol,
    command: Option<&'static str>,
    active_at: Option<Instant>,
    /// The number of subscriptions, indexed by [`Topic`].
    subscriptions: [usize; 3],
    /// The commands since `MULTI`, and their bytes.
    queued: Option<(usize, usize)>,
    watched: usize,
    is_monitor: bool,
    pub no_evict: bool,
    no_touch: bool,
    follows_redirects: bool,
    reads_from_replica: bool,
}

impl ClientState {
    #[inline]
    pub fn of(client: &Client, db: u32, protocol: Protocol) -> Self {
        Self {
            db,
            protocol,
            command: client.last_command,
            active_at: client.active_at,
            subscriptions: Topic::ALL.map(|topic| client.subscriptions.len_of(topic)),
            queued: client.queue.as_ref().map(|queue| (queue.len(), queue.bytes())),
            watched: client.watched.as_ref().map_or(0, |watched| watched.key_count()),
            is_monitor: client.is_monitor,
            no_evict: client.no_evict,
            no_touch: client.no_touch,
            follows_redirects: client.follows_redirects,
            reads_from_replica: client.reads_from_replica,
        }
    }

    /// Brings the state up to date in the middle of a batch. The database and protocol are kept.
    pub fn renewed(self, client: &Client) -> Self {
        Self::of(client, self.db, self.protocol)
    }

    #[inline]
    pub fn is_subscriber(&self) -> bool {
        self.subscriptions != [0; 3]
    }

    /// A letter for each capability that the client has declared.
    pub fn capabilities(&self) -> &'static str {
        if self.follows_redirects { "r" } else { "" }
    }
}

/// How many clients are in each state.
#[derive(Default)]
pub struct Census {
    pub subscribers: AtomicUsize,
    pub watchers: AtomicUsize,
}

pub struct Profile {
    pub connected_at: Instant,
    labels: Mutex<[String; 3]>,
    state: Mutex<ClientState>,
    buffers: Buffers,
    peer: OnceLock<Peer>,
}

/// The sizes of a client's buffers in bytes, as of its latest wait for its socket.
#[derive(Default)]
struct Buffers {
    input: AtomicUsize,
    input_capacity: AtomicUsize,
    argument_table: AtomicUsize,
    output: AtomicUsize,
    output_capacity: AtomicUsize,
    spooled_pieces: AtomicUsize,
    spooled: AtomicUsize,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            connected_at: Instant::now(),
            labels: Mutex::default(),
            state: Mutex::default(),
            buffers: Buffers::default(),
            peer: OnceLock::new(),
        }
    }
}

impl Profile {
    /// Empty if it is not set.
    pub fn label(&self, label: Label) -> String {
        self.labels.lock()[label as usize].clone()
    }

    pub fn replace_label(&self, label: Label, text: String) -> String {
        std::mem::replace(&mut self.labels.lock()[label as usize], text)
    }

    pub fn peer(&self) -> Option<Peer> {
        self.peer.get().copied()
    }

    pub fn set_peer(&self, peer: Peer) {
        self.peer.get_or_init(|| peer);
    }

    /// Records activity on a replication link, whose requests do not pass through an executor.
    pub fn note_activity(&self, command: &'static str) {
        let mut state = self.state.lock();
        state.command = Some(command);
        state.active_at = Some(Instant::now());
    }

    pub fn state(&self) -> ClientState {
        *self.state.lock()
    }

    #[inline]
    pub fn publish(&self, new: ClientState, census: &Census) {
        let old = std::mem::replace(&mut *self.state.lock(), new);
        let recount = |count: &AtomicUsize, was: bool, is: bool| match (was, is) {
            (false, true) => drop(count.fetch_add(1, Relaxed)),
            (true, false) => drop(count.fetch_sub(1, Relaxed)),
            _ => {}
        };
        recount(&census.subscribers, old.is_subscriber(), new.is_subscriber());
        recount(&census.watchers, old.watched > 0, new.watched > 0);
    }

    #[inline]
    pub fn note_buffers(&self, requests: &RequestQueue, output: &Output) {
        let (buffers, usage) = (&self.buffers, output.usage());
        let (input_capacity, argument_table) = requests.capacities();
        buffers.input.store(requests.buffered_bytes(), Relaxed);
        buffers.input_capacity.store(input_capacity, Relaxed);
        buffers.argument_table.store(argument_table, Relaxed);
        buffers.output.store(usage.buffered, Relaxed);
        buffers.output_capacity.store(usage.capacity, Relaxed);
        buffers.spooled_pieces.store(usage.spooled_pieces, Relaxed);
        buffers.spooled.store(usage.spooled, Relaxed);
    }

    /// The memory for the client's input, and for its output.
    pub fn buffer_sizes(&self) -> (usize, usize) {
        (self.buffers.input_capacity.load(Relaxed), self.buffers.output_capacity.load(Relaxed))
    }

    /// The memory of the client's buffers and queued commands.
    pub fn memory(&self) -> usize {
        let Buffers { input_capacity, argument_table, output_capacity, .. } = &self.buffers;
        let buffers = [input_capacity, argument_table, output_capacity].map(|it| it.load(Relaxed));
        buffers.iter().sum::<usize>() + self.state().queued.map_or(0, |(_, bytes)| bytes)
    }
}

impl Mailbox {
    /// The client's line in `CLIENT LIST`, without the newline.
    pub fn describe(&self, server: &Server, state: ClientState, is_blocked: bool) -> String {
        let Profile { connected_at, labels, buffers, .. } = &self.profile;
        let [name, library, version] = labels.lock().clone();
        let [channels, patterns, shards] = state.subscriptions;
        let [input, input_capacity, output, spooled] =
            [&buffers.input, &buffers.input_capacity, &buffers.output, &buffers.spooled]
                .map(|figure| figure.load(Relaxed));
        let tracker = server.tracking.tracker(self.id);
        let mut line = format!("id={}", self.id);
        // Writing to a string cannot fail.
        let mut field =
            |name: &str, value: &dyn std::fmt::Display| _ = write!(line, " {name}={value}");
        field("addr", &self.endpoints.peer());
        field("laddr", &self.endpoints.local());
        field("fd", &self.endpoints.descriptor());
        field("name", &name);
        field("age", &connected_at.elapsed().as_secs());
        field("idle", &self.idle_seconds(state));
        field("flags", &self.flags(state, is_blocked, tracker.as_ref()));
        if !state.capabilities().is_empty() {
            field("capa", &state.capabilities());
        }
        field("db", &state.db);
        field("sub", &channels);
        field("psub", &patterns);
        field("ssub", &shards);
        field("multi", &state.queued.map_or(-1, |(commands, _)| commands as i64));
        field("watch", &state.watched);
        field("qbuf", &input);
        field("qbuf-free", &input_capacity.saturating_sub(input));
        field("argv-mem", &buffers.argument_table.load(Relaxed));
        field("multi-mem", &state.queued.map_or(0, |(_, bytes)| bytes));
        field("rbs", &buffers.output_capacity.load(Relaxed));
        field("obl", &output);
        field("oll", &buffers.spooled_pieces.load(Relaxed));
        field("omem", &spooled);
        field("tot-mem", &self.profile.memory());
        field("events", &if output + spooled > 0 { "rw" } else { "r" });
        field("cmd", &state.command.unwrap_or("NULL"));
        field("user", &self.account().name.escape_ascii());
        field("redir", &Tracker::redirect_of(tracker.as_ref()));
        field("resp", &if state.protocol == Protocol::Resp3 { 3 } else { 2 });
        field("lib-name", &library);
        field("lib-ver", &version);
        line
    }

    pub fn idle_seconds(&self, state: ClientState) -> u64 {
        state.active_at.unwrap_or(self.profile.connected_at).elapsed().as_secs()
    }

    /// The client's flags in `CLIENT LIST`.
    pub fn flags(&self, state: ClientState, is_blocked: bool, tracker: Option<&Tracker>) -> String {
        let flags = [
            ('O', state.is_monitor),
            ('S', self.profile.peer() == Some(Peer::Replica)),
            ('M', self.profile.peer() == Some(Peer::Primary)),
            ('P', state.is_subscriber()),
            ('x', state.queued.is_some()),
            ('b', is_blocked),
            ('t', tracker.is_some()),
            ('R', tracker.is_some_and(|tracker| tracker.is_redirect_broken)),
            ('B', tracker.is_some_and(|tracker| tracker.mode == Mode::Broadcast)),
            ('U', matches!(self.endpoints, Endpoints::Unix { .. })),
            ('r', state.reads_from_replica),
            ('e', state.no_evict),
            ('T', state.no_touch),
        ];
        let set: String =
            flags.iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).collect();
        if set.is_empty() { "N".into() } else { set }
    }
}
