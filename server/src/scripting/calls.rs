//! The commands that a script runs.

use std::cell::Cell;
use std::time::{Duration, Instant};

use thermocline_proto::reply::Protocol;
use thermocline_proto::request::OwnedRequest;

use crate::state::acl;
use crate::state::admission::{self, Caller, ScriptTerms};
use crate::state::clients::output::Output;
use crate::state::cluster::routing::Slots;
use crate::state::command::{self, Command, Error, Flags, Outcome, Scope};

/// The buffer of a longer reply is freed rather than used again.
const KEPT_REPLY_LEN_MAX: u64 = 1 << 20;

pub struct Calls<'c, 't> {
    scope: Scope<'c, 't>,
    /// The time that a detached script has spent in data commands.
    data_time: &'c Cell<Duration>,
    terms: ScriptTerms,
    /// The command to run next.
    pub request: OwnedRequest,
    reply: Output,
    /// Why the script was aborted, if a command was the cause.
    pub stop: Option<Error>,
    /// The script has called `collectgarbage`, whose settings must be reset afterwards.
    pub has_tuned_collector: bool,
}

impl<'c, 't> Calls<'c, 't> {
    pub fn new(
        Scope { server, client, txn }: &'c mut Scope<'_, 't>,
        terms: ScriptTerms,
        data_time: &'c Cell<Duration>,
    ) -> Self {
        Self {
            scope: Scope { server, client, txn },
            data_time,
            terms,
            request: OwnedRequest::default(),
            reply: Output::in_memory(),
            stop: None,
            has_tuned_collector: false,
        }
    }

    /// The protocol of the replies that the script gets.
    pub fn protocol(&mut self) -> &mut Protocol {
        &mut self.reply.protocol
    }

    /// Runs the request, and returns its reply of at most `len_max` bytes. Returns `None` if the
    /// script must be aborted.
    pub fn execute(&mut self, len_max: usize) -> Option<&[u8]> {
        if self.reply.unsent_len() > KEPT_REPLY_LEN_MAX {
            let protocol = self.reply.protocol;
            self.reply = Output::in_memory();
            self.reply.protocol = protocol;
        }
        self.reply.restart(len_max);
        let (name, outcome) = match self.admit() {
            Ok(command)
                if self.scope.txn.is_applying()
                    && command.flags.contains(Flags::UNORDERED_REPLY) =>
            {
                // Old versions of Redis propagate a script rather than its writes. The writes may
                // depend on the order of this reply, which can differ from Redis's.
                self.stop =
                    Some(Error::unrepeatable("the order of a reply that a script has read"));
                return None;
            }
            Ok(command) => (command.name, self.call(command)),
            Err(error) => ("", Err(error)),
        };
        match outcome {
            Ok(()) => {}
            Err(error) if error.stops_transaction() => self.stop = Some(error),
            Err(error) => error.reply(name, &mut self.reply),
        }
        self.reply.unsent().ok().filter(|_| self.stop.is_none())
    }

    fn call(&mut self, command: &'static Command) -> Outcome {
        let started = (self.scope.txn.is_detached() && command.is_data()).then(Instant::now);
        let outcome = self.scope.call(command, self.request.as_request(), &mut self.reply);
        if let Some(started) = started {
            self.data_time.set(self.data_time.get() + started.elapsed());
        }
        outcome
    }

    fn admit(&mut self) -> Outcome<&'static Command> {
        let command = self.resolve(
            "ERR Unknown Redis command called from script",
            "ERR Wrong number of args calling Redis command from script",
        )?;
        let Scope { server, client, .. } = &mut self.scope;
        let caller = Caller::Script(self.terms);
        admission::check(server, client, (command, self.request.as_request()), caller)?;
        self.terms.is_past_limit_check |= command.is_write();
        if self.terms.slots == Slots::None && server.cluster().is_some() {
            self.terms.slots = Slots::of(command, self.request.as_request());
        }
        Ok(command)
    }

    /// Whether the client's user may run the request.
    pub fn is_permitted(&self) -> Result<bool, &'static str> {
        let command = self.resolve(
            "ERR Invalid command passed to redis.acl_check_cmd()",
            "ERR Wrong number of args for redis.acl_check_cmd()",
        );
        let Scope { server, client, .. } = &self.scope;
        command.map(|command| acl::permits(server, client, command, self.request.as_request()))
    }

    /// The command that the request names. If there is none, or its arity is wrong, returns the
    /// matching one of the two given errors.
    fn resolve(
        &self,
        unknown: &'static str,
        arity: &'static str,
    ) -> Result<&'static Command, &'static str> {
        let request = self.request.as_request();
        let lacks_subcommand =
            || request.len() == 1 && request.get(0).and_then(command::entry).is_some();
        match command::find(request) {
            Ok(command) if command.takes(request.len()) => Ok(command),
            Ok(_) => Err(arity),
            Err(_) if lacks_subcommand() => Err(arity),
            Err(_) => Err(unknown),
        }
    }
}
