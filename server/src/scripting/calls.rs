//! The commands that a script runs.

use thermocline_proto::reply::Protocol;
use thermocline_proto::request::OwnedRequest;

use crate::io::output::Output;
use crate::state::acl::{
    Occasion, {self},
};
use crate::state::command::{
    Command, Context, Error, Flags, Outcome, propagation, {self},
};
use crate::state::limits::disk;
use crate::state::replication::Refusals;

pub struct Calls<'c, 't> {
    context: Context<'c, 't>,
    is_read_only: bool,
    /// The script has a header or has begun to write, so a full disk does not stop it halfway.
    pub is_past_limit_check: bool,
    /// Replication's refusals as of the script's start, so that none stops it halfway.
    refusals: Refusals,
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
        Context { server, client, txn }: &'c mut Context<'_, 't>,
        is_read_only: bool,
    ) -> Self {
        Self {
            refusals: server.replication.refusals(),
            context: Context { server, client, txn },
            is_read_only,
            is_past_limit_check: false,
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

    /// Runs the request, and returns its reply of at most `len_max` bytes. `None` aborts the script.
    pub fn execute(&mut self, len_max: usize) -> Option<&[u8]> {
        self.reply.restart(len_max);
        let (name, outcome) = match self.admit() {
            Ok(command)
                if self.context.txn.is_applying()
                    && command.flags.contains(Flags::UNORDERED_REPLY) =>
            {
                // Old versions of Redis propagate a script rather than its writes, and those may follow this order.
                self.stop =
                    Some(Error::unrepeatable("the order of a reply that a script has read"));
                return None;
            }
            Ok(command) => (
                command.name,
                self.context.call(command, self.request.as_request(), &mut self.reply),
            ),
            Err(error) => ("", Err(error)),
        };
        match outcome {
            Ok(()) => {}
            Err(error) if error.stops_transaction() => self.stop = Some(error),
            Err(error) => error.reply(name, &mut self.reply),
        }
        self.reply.unsent().ok().filter(|_| self.stop.is_none())
    }

    fn admit(&mut self) -> Outcome<&'static Command> {
        let command = self.resolve(
            "ERR Unknown Redis command called from script",
            "ERR Wrong number of args calling Redis command from script",
        )?;
        if !command.is_scriptable() {
            return Err("ERR This Redis command is not allowed from script".into());
        }
        let Context { server, client, txn } = &mut self.context;
        acl::check(server, client, (command, self.request.as_request()), Occasion::Script)?;
        let writes = Flags::WRITE | Flags::CACHES | Flags::PUBLISHES;
        if self.is_read_only && command.flags.intersects(writes) {
            return Err("ERR Write commands are not allowed from read-only scripts.".into());
        }
        self.refusals.check_in_script(command)?;
        if command.is_write() && txn.is_read_only() {
            return Err(propagation::READ_ONLY);
        }
        match (command.grows_data(), self.is_past_limit_check) {
            (true, true) => disk::expect_reserve(server)?,
            (true, false) => disk::expect_room(server)?,
            (false, _) => {}
        }
        self.is_past_limit_check |= command.flags.contains(Flags::WRITE);
        Ok(command)
    }

    /// Whether the client's user may run the request.
    pub fn is_permitted(&self) -> Result<bool, &'static str> {
        let command = self.resolve(
            "ERR Invalid command passed to redis.acl_check_cmd()",
            "ERR Wrong number of args for redis.acl_check_cmd()",
        );
        let Context { server, client, .. } = &self.context;
        command.map(|command| acl::permits(server, client, command, self.request.as_request()))
    }

    /// The command that the request names, or else one of the two given errors.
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
