//! What the server remembers about one connection.

use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use thermocline_proto::slot::SlotSet;
use thermocline_storage::{Locked, Position};

use crate::state::acl::Account;
use crate::state::clients::mailbox::{Letter, Mailbox, Push};
use crate::state::clients::profile::Label;
use crate::state::cluster::Publication;
use crate::state::cluster::gate::Arrival;
use crate::state::cluster::map::Id;
use crate::state::command::{Context, Queue, Undo};
use crate::state::events::channels::Subscriptions;
use crate::state::events::notifications;
use crate::state::events::tracking::Caching;
use crate::state::events::watches::Watched;
use crate::state::replication::{AcceptedPsync, ReplconfOptions};
use crate::state::server::Server;
use crate::state::shutdown::Ticket;
use crate::state::stats::{Meter, Trace};
use crate::sys::endpoints::Endpoints;

/// Which replies a client is sent. Pushes always are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replies {
    On,
    Off,
    /// The replies to this request and the next are skipped.
    SkipTwo,
    SkipOne,
}

/// What another node of the cluster has turned its connection to.
pub enum Takeover {
    Probes { primary: Id },
    Load { id: Id, slots: SlotSet },
}

pub type Effect = Box<dyn FnOnce(&Server, &mut Client) + Send>;

pub struct Client {
    pub mailbox: Arc<Mailbox>,
    /// The client's account. The mailbox has it too, but this copy can be read without a lock.
    pub account: Arc<Account>,
    /// No further request is run, and the connection closes once its replies are sent.
    pub is_closing: bool,
    /// Present from `MULTI` to `EXEC`.
    pub queue: Option<Queue>,
    pub watched: Option<Watched>,
    pub subscriptions: Subscriptions,
    pub caching: Caching,
    /// The messages that the current command has published, which are posted when it commits. Each
    /// comes with the number of changes made before it, which orders it among the notifications.
    pub outbox: Vec<(Arc<Mailbox>, Push, usize)>,
    /// The bytes of the messages with receivers that a detached transaction has listed instead.
    pub deferred_bytes: usize,
    /// The steps that undo changes outside the data. Present while commands run inside another.
    pub undo: Option<Vec<Undo>>,
    /// Those steps of a detached transaction that has run to its end, until it commits.
    pub uncommitted: Vec<Undo>,
    /// What the current command does to other clients once it commits.
    pub effects: Vec<Effect>,
    /// The next replies wait for an fsync, whatever the policy.
    pub awaits_sync: bool,
    /// The replication offset just after the client's last write. It may be an overestimate.
    pub written_offset: u64,
    pub replconf: Option<Box<ReplconfOptions>>,
    /// Present once the client's `PSYNC` or `SYNC` is accepted. It then serves only as a replica.
    pub accepted_psync: Option<Box<AcceptedPsync>>,
    pub takeover: Option<Box<Takeover>>,
    /// On a node of a cluster, what the output that has yet to leave depends on.
    pub arrival: Option<Arrival>,
    /// The messages that it has published, which go to other nodes as its replies leave.
    pub publications: Vec<Publication>,
    /// Present from `SHUTDOWN` until its outcome is known.
    pub shutdown: Option<Ticket>,
    pub replies: Replies,
    pub no_evict: bool,
    pub no_touch: bool,
    /// A replica sends it to the primary with `REDIRECT`, as `CLIENT CAPA redirect` asks.
    pub follows_redirects: bool,
    /// It has said `READONLY`, so only its writes are redirected.
    pub reads_from_replica: bool,
    pub is_monitor: bool,
    pub last_command: Option<&'static str>,
    pub active_at: Option<Instant>,
    pub meter: Meter,
    pub trace: Trace,
}

impl Client {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        Self {
            account: mailbox.account(),
            mailbox,
            is_closing: false,
            queue: None,
            watched: None,
            subscriptions: Subscriptions::default(),
            caching: Caching::default(),
            outbox: Vec::new(),
            deferred_bytes: 0,
            undo: None,
            uncommitted: Vec::new(),
            effects: Vec::new(),
            awaits_sync: false,
            written_offset: 0,
            replconf: None,
            accepted_psync: None,
            takeover: None,
            arrival: None,
            publications: Vec::new(),
            shutdown: None,
            replies: Replies::On,
            no_evict: false,
            no_touch: false,
            follows_redirects: false,
            reads_from_replica: false,
            is_monitor: false,
            last_command: None,
            active_at: None,
            meter: Meter::default(),
            trace: Trace::default(),
        }
    }

    /// A client without a connection, for commands that the server runs on its own behalf.
    pub fn internal(server: &Server) -> Self {
        let endpoints = Endpoints::Unix { path: Path::new("").into(), descriptor: -1 };
        let (account, waker) = (server.acl.first_account(), Waker::noop().clone());
        Self::new(Arc::new(Mailbox::new(0, endpoints, account, waker)))
    }

    pub fn id(&self) -> u64 {
        self.mailbox.id
    }

    /// Has the connection run no further command.
    pub fn give_over_to(&mut self, takeover: Takeover) {
        self.takeover = Some(takeover.into());
        self.is_closing = true;
    }

    /// Returns the account that the client had.
    pub fn log_in(&mut self, account: Arc<Account>) -> Arc<Account> {
        self.mailbox.set_account(account.clone());
        std::mem::replace(&mut self.account, account)
    }

    /// Whether the current command runs inside another, such as `EXEC`.
    pub fn is_nested(&self) -> bool {
        self.undo.is_some()
    }

    /// See [`Context::on_rollback`].
    pub fn on_rollback(&mut self, undo: impl FnOnce(&mut Context<'_, '_>) + Send + 'static) {
        if let Some(steps) = &mut self.undo {
            steps.push(Box::new(undo));
        }
    }

    /// Ends the effect of `CLIENT CACHING`, which lasts for one request other than `CLIENT`, or for
    /// one transaction.
    #[inline]
    pub fn end_request(&mut self, command: &str) {
        if self.caching.is_excepted && self.queue.is_none() && !command.starts_with("client|") {
            self.caching.is_excepted = false;
        }
    }

    /// Defers `effect`, which cannot be undone, until the transaction commits. The command must not
    /// fail after this call.
    pub fn on_commit(&mut self, effect: impl FnOnce(&Server, &mut Client) + Send + 'static) {
        self.effects.push(Box::new(effect));
        self.on_rollback(|context| drop(context.client.effects.pop()));
    }

    /// Posts what the committed command has published, in order among its keyspace notifications.
    /// Receivers wait for the journal to hold `observed`. Returns how many changes were notified.
    pub fn post_outbox(
        &mut self,
        server: &Server,
        locked: &mut Locked<'_>,
        observed: Position,
    ) -> usize {
        let mut notified = 0;
        for (mailbox, push, place) in std::mem::take(&mut self.outbox) {
            locked.queue_log();
            notifications::publish(server, locked, notified..place);
            notified = place;
            mailbox.post(Letter::Push(push), observed);
        }
        notified
    }

    /// Disconnects `victims` once the command commits. This client, if among them, gets its reply first.
    pub fn disconnect_on_commit(&mut self, victims: Vec<Arc<Mailbox>>) {
        self.on_commit(move |server, caller| {
            for victim in victims {
                if victim.id == caller.id() {
                    caller.is_closing = true;
                } else {
                    server.disconnect(&victim);
                }
            }
        });
    }

    pub fn set_label(&mut self, label: Label, text: &str) {
        let old = self.mailbox.profile.replace_label(label, text.into());
        self.on_rollback(move |context| {
            drop(context.client.mailbox.profile.replace_label(label, old))
        });
    }

    #[inline]
    pub fn note_activity(&mut self, command: &'static str, now: Instant) {
        self.last_command = Some(command);
        self.active_at = Some(now);
    }

    /// Whether the client is waiting for what others do, however long it stays silent.
    #[inline]
    pub fn is_listening(&self) -> bool {
        self.is_monitor || !self.subscriptions.is_empty()
    }

    pub fn end_transaction(&mut self, server: &Server) {
        self.queue = None;
        server.watches.unwatch(self);
    }

    /// Ends all that the server keeps on the client's behalf.
    pub fn reset(&mut self, server: &Server) {
        self.set_label(Label::Name, "");
        self.replies = Replies::On;
        self.no_evict = false;
        self.no_touch = false;
        self.reads_from_replica = false;
        server.stats.monitors.set(self, false);
        self.end_transaction(server);
        server.channels.unsubscribe_all(self);
        server.tracking.set(self, None);
    }
}
