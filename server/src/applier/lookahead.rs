//! Keeping up on cold data. A primary's clients wait for the disk side by side, while its stream is
//! one pipeline. So after a miss the coming commands are rehearsed, and their rows read side by side.

use thermocline_storage::{Locked, Misses, Session, Store};

use super::names::{
    Meaning, {self},
};
use super::unit::Run;
use crate::state::command::{Context, integer};

const COMMANDS_MAX: usize = 512;

/// A command finds its rows one level at a time; beyond this depth rehearsing stops paying.
const REHEARSALS_MAX: u32 = 4;

/// Enough reads to be worth a thread.
const ROWS_PER_LOAD: usize = 48;

#[derive(Default)]
pub(super) struct Lookahead {
    /// Where the rehearsed stretch of requests ends, and how often it was rehearsed.
    end: usize,
    rehearsals: u32,
    loads: Vec<Misses>,
}

impl Lookahead {
    /// Collects the rows that the requests from `next` on would miss, starting in `db`.
    pub fn rehearse(&mut self, locked: &mut Locked<'_>, run: &mut Run<'_>, next: usize, db: u32) {
        let Run { server, client, requests, output, current, .. } = run;
        if *current >= self.end {
            (self.end, self.rehearsals) = (requests.len().min(*current + COMMANDS_MAX), 0);
        }
        self.rehearsals += 1;
        if self.rehearsals > REHEARSALS_MAX {
            return;
        }
        let (mut session, databases) = (fresh_session(db), server.settings().databases);
        for index in next..self.end {
            let request = requests.get(index);
            let Ok(Meaning::Run(command)) = names::meaning(request) else { continue };
            if command.name == "select" {
                let number = integer(request.get(1).unwrap_or_default()).unwrap_or(-1);
                let Some(db) = u32::try_from(number).ok().filter(|db| *db < databases) else {
                    break;
                };
                session.db = db;
            } else if index > *current {
                locked.dry_run(&mut session, |txn| {
                    Context { server, client, txn }.rehearse(command, request, output);
                });
            }
            if session.miss_count() >= ROWS_PER_LOAD {
                self.loads.push(session.take_misses());
                session = fresh_session(session.db);
            }
            if locked.is_overdue() {
                self.end = index + 1;
                break;
            }
        }
        self.loads.extend((session.miss_count() > 0).then(|| session.take_misses()));
    }

    /// Reads what `session` has missed, and all that was collected.
    pub fn load(&mut self, store: &Store, session: &mut Session) -> Vec<Misses> {
        let (mut own, mut loads) = (session.take_misses(), std::mem::take(&mut self.loads));
        std::thread::scope(|scope| {
            let mut loads = loads.iter_mut();
            let last = loads.next_back();
            for misses in loads {
                // Without a thread the rows stay cold, until their commands miss them.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || misses.load(store));
            }
            if !own.load_from_memory(store) {
                own.load(store);
            }
            last.into_iter().for_each(|misses| misses.load(store));
        });
        loads.push(own);
        loads
    }
}

fn fresh_session(db: u32) -> Session {
    let mut session = Session::default();
    (session.db, session.is_applying) = (db, true);
    session
}
