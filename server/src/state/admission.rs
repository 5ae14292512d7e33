//! Whether a command may run now. Every request of a client, and every call of a script, passes
//! [`check`].
//!
//! To add a rule, write a method of `Candidate` and give it a line in [`check`]. It sees the whole
//! request, and so the command's keys. Every request pays for every rule, so a rule starts with a
//! test that is cheap and nearly always false. During recovery there is no store, and using it
//! blocks: a rule may do so only for commands that `check_loading` refuses.
//!
//! A transaction's commands are checked when they are queued. A rule whose answer may change before
//! `EXEC` must also look at `queue_to_run`. Only ACLs are rechecked by `EXEC` itself, since a
//! denial there fails one command and not the transaction.

use thermocline_proto::request::Request;

use crate::state::acl::{self, Occasion};
use crate::state::clients::Client;
use crate::state::cluster::routing::{self, Slots};
use crate::state::cluster::{Cluster, Standing};
use crate::state::command::{Args, Command, Flags, Outcome, Queue, Run, propagation};
use crate::state::limits::disk;
use crate::state::replication::Refusals;
use crate::state::server::Server;

/// Who wants to run the command.
#[derive(Clone, Copy)]
pub enum Caller {
    Client {
        is_resp3: bool,
        /// The `BUSY` error, while a script is past `busy-reply-threshold`.
        busy_error: Option<&'static str>,
    },
    Script(ScriptTerms),
}

/// The conditions under which all of a script's commands are admitted. They are kept for the whole
/// script, so that no change in the server stops it halfway.
#[derive(Clone, Copy)]
pub struct ScriptTerms {
    /// The script may not write, because of its header or because an `_RO` command runs it.
    pub is_read_only: bool,
    /// A client runs the script on a replica. This is false for the primary's scripts, which may
    /// write there.
    pub is_on_replica: bool,
    /// The script has a header or has begun to write, so it may go on beyond the disk limit.
    pub is_past_limit_check: bool,
    /// What the state of replication refused when the script started.
    pub refusals: Refusals,
    /// On a node of a cluster, the slot of the script's keys: those that it declares, or else the
    /// first that it has used.
    pub slots: Slots,
    pub may_cross_slots: bool,
}

impl ScriptTerms {
    fn check_slots(
        &self,
        cluster: &Cluster,
        command: &Command,
        slots: Slots,
        may_use_replica: bool,
    ) -> Outcome {
        match slots {
            Slots::None => Ok(()),
            // If the script's own slot leaves meanwhile, storage has the script start again.
            Slots::One(_) if slots == self.slots => Ok(()),
            Slots::Several => {
                let name = command.name;
                let text = "in script attempted to access keys that don't hash to the same slot";
                Err(format!("ERR Command '{name}' {text}").into())
            }
            Slots::One(slot) if !cluster.serves(slot, may_use_replica) => {
                Err("ERR Script attempted to access a non local key in a cluster node".into())
            }
            Slots::One(_) if self.slots == Slots::None || self.may_cross_slots => Ok(()),
            Slots::One(_) => {
                Err("ERR Script attempted to access keys that do not hash to the same slot".into())
            }
        }
    }
}

/// Fails with the reply to a command that may not run, or not be queued after `MULTI`.
///
/// Where several rules refuse a command, the first here decides the reply.
#[inline]
pub fn check(
    server: &Server,
    client: &mut Client,
    (command, request): (&Command, Request<'_>),
    caller: Caller,
) -> Outcome {
    let mut candidate = Candidate { server, client, command, request, caller };
    candidate.check_busy()?;
    // Loading is checked before ACLs, since many probes have no password and would take `NOAUTH` to
    // mean that the server is ready.
    candidate.check_loading()?;
    candidate.check_scriptable()?;
    candidate.check_access()?;
    candidate.check_script_terms()?;
    candidate.check_redirection()?;
    candidate.check_slots()?;
    candidate.check_role()?;
    candidate.check_disk_space()?;
    candidate.check_replication()?;
    candidate.check_subscriptions()
}

struct Candidate<'a> {
    server: &'a Server,
    client: &'a mut Client,
    command: &'a Command,
    request: Request<'a>,
    caller: Caller,
}

impl Candidate<'_> {
    /// A busy script holds the execution lock, so only commands that need none are served.
    #[inline]
    fn check_busy(&mut self) -> Outcome {
        match self.caller {
            Caller::Client { busy_error: Some(error), .. } if !self.is_served_while_busy() => {
                self.check_access()?;
                Err(error.into())
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn is_served_while_busy(&self) -> bool {
        let Self { client, command, request, .. } = self;
        match command.run {
            _ if command.flags.contains(Flags::NOT_WHILE_BUSY) => false,
            Run::Local(_) => client.queue.is_none() || command.flags.contains(Flags::UNQUEUED),
            _ => command.overrides_busy_script.is_some_and(|test| test(*request)),
        }
    }

    /// Refuses most commands while the server loads. A script's calls are exempt, since the scripts
    /// in a file that is being loaded must run.
    #[inline]
    fn check_loading(&self) -> Outcome {
        match self.caller {
            Caller::Client { .. } => self.server.loading.admit(self.command),
            Caller::Script(_) => Ok(()),
        }
    }

    #[inline]
    fn check_scriptable(&self) -> Outcome {
        if matches!(self.caller, Caller::Script(_)) && !self.command.is_scriptable() {
            return Err("ERR This Redis command is not allowed from script".into());
        }
        Ok(())
    }

    #[inline]
    fn check_access(&mut self) -> Outcome {
        let occasion = match self.caller {
            Caller::Script(_) => Occasion::Script,
            Caller::Client { .. } if self.client.queue.is_some() => Occasion::Queueing,
            Caller::Client { .. } => Occasion::Request,
        };
        acl::check(self.server, self.client, (self.command, self.request), occasion)
    }

    #[inline]
    fn check_script_terms(&self) -> Outcome {
        let Caller::Script(terms) = self.caller else { return Ok(()) };
        let writes = Flags::WRITE | Flags::CACHES | Flags::PUBLISHES;
        if terms.is_read_only && self.command.flags.intersects(writes) {
            return Err("ERR Write commands are not allowed from read-only scripts.".into());
        }
        terms.refusals.check_in_script(self.command)
    }

    /// A replica sends a client that follows redirects to its primary.
    #[inline]
    fn check_redirection(&self) -> Outcome {
        if !self.client.follows_redirects || matches!(self.caller, Caller::Script(_)) {
            return Ok(());
        }
        let needs_primary = |command: &Command| {
            let is_read = command.flags.contains(Flags::READONLY);
            command.is_write() || (is_read && !self.client.reads_from_replica)
        };
        match self.runs_any(needs_primary).then(|| self.server.replication.upstream()).flatten() {
            Some(upstream) => {
                Err(format!("REDIRECT {}:{}", upstream.primary.host, upstream.primary.port).into())
            }
            None => Ok(()),
        }
    }

    /// A node of a cluster sends a client to the owner of its keys.
    #[inline]
    fn check_slots(&mut self) -> Outcome {
        let Some(cluster) = self.server.cluster() else { return Ok(()) };
        let Self { command, request, .. } = *self;
        let slots = self.queue_to_run().map_or_else(|| Slots::of(command, request), |it| it.slots);
        // A replica takes shard channels without `READONLY`.
        let may_use_replica = command.routing.is_some()
            || (self.client.reads_from_replica && !self.runs_any(Command::is_write));
        if let Caller::Script(terms) = self.caller {
            terms.check_slots(cluster, command, slots, may_use_replica)?;
        } else {
            cluster.route(slots, may_use_replica, &self.client.mailbox.endpoints)?;
            if let Some(queue) = self.client.queue.as_mut().filter(|_| !command.runs_queue()) {
                queue.slots = queue.slots.and(slots);
            } else if command.uses_data() {
                if slots == Slots::None && cluster.view().standing == Standing::Unknown {
                    return Err(routing::DOWN);
                }
                cluster.gate.note_request(&mut self.client.arrival, &self.server.store);
            }
        }
        command.refuse_in_cluster.map_or(Ok(()), |refuse| refuse(Args::new(command, request)))
    }

    /// A replica refuses writes.
    #[inline]
    fn check_role(&self) -> Outcome {
        let is_on_replica = || match self.caller {
            Caller::Client { .. } => self.server.store.replication().is_replica(),
            Caller::Script(terms) => terms.is_on_replica,
        };
        if self.runs_any(Command::is_write) && is_on_replica() {
            return Err(propagation::READ_ONLY);
        }
        if self.server.pause.is_read_only()
            && self.runs_any(|it| it.flags.intersects(Flags::WRITE | Flags::CACHES))
        {
            return Err(
                "READONLY This cluster takes no writes until 'thermocline cluster switch'.".into(),
            );
        }
        Ok(())
    }

    #[inline]
    fn check_disk_space(&self) -> Outcome {
        if !self.runs_any(Command::grows_data) {
            return Ok(());
        }
        match self.caller {
            Caller::Script(terms) if terms.is_past_limit_check => disk::expect_reserve(self.server),
            _ => disk::expect_space(self.server),
        }
    }

    /// Refuses what the state of replication forbids. A script's calls are exempt here, since they
    /// are checked against [`ScriptTerms::refusals`].
    #[inline]
    fn check_replication(&self) -> Outcome {
        let refusals = self.server.replication.refusals();
        if refusals.is_empty() || matches!(self.caller, Caller::Script(_)) {
            return Ok(());
        }
        match self.queue_to_run() {
            Some(queue) => queue.commands().try_for_each(|command| refusals.check(command)),
            None => refusals.check(self.command),
        }
    }

    /// Refuses most commands of a RESP2 subscriber, which could not tell a reply from a message.
    #[inline]
    fn check_subscriptions(&self) -> Outcome {
        if matches!(self.caller, Caller::Client { is_resp3: false, .. })
            && !self.client.subscriptions.is_empty()
            && !self.command.flags.contains(Flags::WHILE_SUBSCRIBED)
        {
            let allowed = "(P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET";
            let name = self.command.name;
            let text =
                format!("ERR Can't execute '{name}': only {allowed} are allowed in this context");
            return Err(text.into());
        }
        Ok(())
    }

    /// Whether `test` holds for the command, or for any that it runs as an `EXEC`.
    #[inline]
    fn runs_any(&self, test: impl Fn(&Command) -> bool) -> bool {
        match self.queue_to_run() {
            Some(queue) => queue.commands().any(test),
            None => test(self.command),
        }
    }

    /// The client's queue, if the command is `EXEC`. If any queued command is refused, so is
    /// `EXEC`.
    #[inline]
    fn queue_to_run(&self) -> Option<&Queue> {
        self.client.queue.as_ref().filter(|_| self.command.runs_queue())
    }
}
