//! Reads the files in `tests/transcripts`, and works out how each case may be disturbed.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use thermocline_tests::client::split;

use super::pattern::Pattern;

/// Commands that reach beyond the selected database.
const GLOBAL: &str = "SELECT SWAPDB MOVE FLUSHALL INFO DEBUG PUBSUB";

/// Commands that leave or need something, in the server or the connection, that a restart loses.
const VOLATILE: &str = "CONFIG CLIENT HELLO AUTH RESET ACL SCRIPT FUNCTION EVALSHA EVALSHA_RO \
                        SUBSCRIBE PSUBSCRIBE SSUBSCRIBE SLOWLOG";

pub struct Case {
    pub name: String,
    pub rows: Vec<Row>,
    pub scope: Scope,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// It needs one empty database, whichever.
    Database,
    /// It needs every database.
    Server,
    /// It needs a process of its own, which is never restarted.
    Process,
}

pub struct Row {
    /// `file:line`.
    pub place: String,
    pub text: String,
    pub args: Vec<Vec<u8>>,
    pub expected: Pattern,
    /// What is expected when no collection is packed.
    pub expected_sub_keyed: Pattern,
    /// The database that the row selects.
    pub selects: Option<usize>,
    /// Whether a MULTI or a WATCH is open after the row.
    pub in_transaction: bool,
    pub sleep_after: Duration,
}

pub fn load_all() -> Result<Vec<Case>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("transcripts");
    let mut paths: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "txt"));
    paths.sort();
    let mut readers: Vec<CaseReader> = Vec::new();
    for path in paths {
        let first = readers.len();
        for (line, number) in fs::read_to_string(&path)?.lines().map(str::trim).zip(1..) {
            let place = format!("{}:{number}", path.display());
            if let Some(name) = line.strip_prefix('#') {
                readers.push(CaseReader::new(name.trim()));
            } else if !line.is_empty() {
                let reader = readers[first..].last_mut().context("a row comes before `# name`");
                reader.and_then(|reader| reader.read(line, &place)).context(place)?;
            }
        }
    }
    ensure!(!readers.is_empty(), "there are no transcripts");
    Ok(readers.into_iter().map(|reader| reader.case).collect())
}

struct CaseReader {
    case: Case,
    /// The commands of the open MULTI.
    queued: Option<Vec<Vec<Vec<u8>>>>,
    watching: bool,
}

impl CaseReader {
    fn new(name: &str) -> Self {
        let case = Case { name: name.into(), rows: Vec::new(), scope: Scope::Database };
        Self { case, queued: None, watching: false }
    }

    fn read(&mut self, line: &str, place: &str) -> Result<()> {
        if let Some(seconds) = line.strip_prefix("@sleep") {
            let row = self.case.rows.last_mut().context("a case cannot begin with a sleep")?;
            row.sleep_after += Duration::try_from_secs_f64(seconds.trim().parse()?)?;
            return Ok(());
        }
        // An arrow inside an argument leaves the quotes before it unbalanced.
        let (args, reply) = (line.match_indices(" => "))
            .find_map(|(at, arrow)| Some((split(&line[..at]).ok()?, &line[at + arrow.len()..])))
            .context("expected `COMMAND => reply`")?;
        let words: Vec<_> =
            args.iter().map(|arg| String::from_utf8_lossy(arg).to_uppercase()).collect();
        let reply = reply.trim_start();
        let expected = Pattern::parse(reply)?;
        let mut expected_sub_keyed = expected.clone();
        expected_sub_keyed.forget_packed_order(&args);
        if let (Some(queued), Pattern::InOrder(replies)) = (&self.queued, &mut expected_sub_keyed) {
            replies.iter_mut().zip(queued).for_each(|(it, args)| it.forget_packed_order(args));
        }

        self.widen_scope(&words);
        let mut selects = None;
        match (words[0].as_str(), reply, &mut self.queued) {
            ("SELECT", "+OK", _) => selects = Some(words[1].parse()?),
            // Whether it takes effect is not known here, so a restart could not restore it.
            ("SELECT", "+QUEUED", _) => self.case.scope = Scope::Process,
            (_, "+QUEUED", Some(queued)) => queued.push(args.clone()),
            ("MULTI", "+OK", _) => self.queued = Some(Vec::new()),
            ("WATCH", "+OK", _) => self.watching = true,
            ("UNWATCH", "+OK", _) => self.watching = false,
            ("EXEC", _, Some(_)) | ("DISCARD", "+OK", _) => {
                (self.queued, self.watching) = (None, false);
            }
            _ => {}
        }
        self.case.rows.push(Row {
            place: place.into(),
            text: line.into(),
            args,
            expected,
            expected_sub_keyed,
            selects,
            in_transaction: self.queued.is_some() || self.watching,
            sleep_after: Duration::ZERO,
        });
        Ok(())
    }

    fn widen_scope(&mut self, words: &[String]) {
        let mut commands = vec![words[0].as_str()];
        if let [name, script, ..] = words
            && name.starts_with("EVAL")
        {
            let calls = script.split("CALL(").skip(1);
            commands.extend(calls.filter_map(|call| call.split(['\'', '"']).nth(1)));
        }
        let uses = |list: &str| list.split_whitespace().any(|name| commands.contains(&name));
        if uses(VOLATILE) {
            self.case.scope = Scope::Process;
        } else if uses(GLOBAL) || (uses("COPY") && words.iter().any(|word| word == "DB")) {
            self.case.scope = self.case.scope.max(Scope::Server);
        }
    }
}
