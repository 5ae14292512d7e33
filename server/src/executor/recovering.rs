//! What becomes of a request while the store is being recovered, and so has no lock to take.

use std::time::Instant;

use thermocline_proto::number::parse_i64;
use thermocline_proto::reply::ReplyWriter;

use super::Executor;
use crate::commands::admin::info;
use crate::state::command::{Args, Run};

impl Executor<'_> {
    /// Answers the next request, and tells whether it could. If not, that has to wait for the store.
    pub fn answer_without_store(&mut self) -> bool {
        let mark = self.output.begin_reply(true);
        let Some(command) = self.admit_next() else {
            self.pass_over(mark);
            return true;
        };
        let started = Instant::now();
        let Self { server, client, session, requests, output, .. } = self;
        let mut args = Args::new(command, requests.get(self.next));
        let outcome = match (command.run, command.name) {
            (Run::Local(handler) | Run::Unlocked(handler), _) => {
                handler(server, client, args, output)
            }
            (_, "info") => info::without_store(server, args, output),
            (_, "select") => {
                let db = args.next().and_then(parse_i64).and_then(|db| u32::try_from(db).ok());
                let Some(db) = db.filter(|db| *db < server.settings().databases) else {
                    return false;
                };
                session.db = db;
                output.ok();
                Ok(())
            }
            _ => return false,
        };
        self.started = Some(started);
        let _ = self.conclude(command, mark, outcome);
        self.started = None;
        self.publish();
        true
    }
}
