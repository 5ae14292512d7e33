//! Importing Redis's append-only files.
//!
//! A first pass finds where each file's last whole transaction ends. So damage shows before any
//! command has run, and the second pass need not hold a transaction in memory.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use thermocline_proto::aof::{self, Fault, Item};
use thermocline_storage::Store;

use super::input::{BUFFER_LEN, watched};
use super::{Expired, Loaded, load_rdb};
use crate::applier::{Applier, Halt};
use crate::settings::Settings;
use crate::state::acl::Account;
use crate::state::clients::Client;
use crate::state::server::Server;

const OTHER_WAY: &str = "Have Redis load the file and SAVE, and import that RDB instead";

/// The part of one append-only file that holds complete commands to replay.
pub struct Run {
    path: PathBuf,
    file: File,
    start: u64,
    len: u64,
}

/// Returns the data that the commands start from, and the commands.
pub fn prepare(
    store: &Arc<Store>,
    settings: &Settings,
    paths: &[PathBuf],
) -> Result<(Loaded, Vec<Run>)> {
    let (mut base, mut runs) = (None, Vec::new());
    for (index, path) in paths.iter().enumerate() {
        let mut prepare = || {
            let mut run = Run::whole(path)?;
            let mut start = [0; 5];
            if index == 0
                && run.file.read_exact_at(&mut start, 0).is_ok()
                && aof::has_preamble(&start)
            {
                let mut input = run.open("reading the RDB")?;
                base = Some(load_rdb(store, settings, &mut input, Expired::Keep)?);
                run.start = run.len - input.limit();
                run.len = input.limit();
            }
            run.drop_tail(settings, index + 1 == paths.len()).map(|()| run)
        };
        runs.push(prepare().with_context(|| path.display().to_string())?);
    }
    Ok((base.map_or_else(|| Loaded::nothing(store), Ok)?, runs))
}

impl Run {
    fn whole(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        Ok(Self { path: path.to_owned(), len: file.metadata()?.len(), file, start: 0 })
    }

    fn open(&self, task: &'static str) -> io::Result<io::Take<impl BufRead + use<>>> {
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(self.start))?;
        Ok(watched(file, task, Some(self.len)).take(self.len))
    }

    /// Ends the run with its last whole transaction, if the settings allow losing the rest.
    fn drop_tail(&mut self, settings: &Settings, is_last: bool) -> Result<()> {
        let mut reader = aof::Reader::new(self.open("checking an append-only file")?);
        let (mut whole, mut is_in_transaction) = (0, false);
        let fault = loop {
            match reader.next_item(&mut io::sink()) {
                Ok(None) if is_in_transaction => break Fault::CutOff,
                Ok(None) => return Ok(()),
                Ok(Some(Item::Multi)) if is_in_transaction => break Fault::Malformed,
                Ok(Some(Item::Multi)) => is_in_transaction = true,
                Ok(Some(Item::Exec)) => is_in_transaction = false,
                Ok(Some(Item::Command | Item::Annotation)) => {}
                Err(fault) => break fault,
            }
            if !is_in_transaction {
                whole = reader.offset();
            }
        };
        let (at, lost_bytes) = (self.start + whole, self.len - whole);
        let (is_allowed, setting) = match fault {
            Fault::Io(error) => return Err(error.into()),
            _ if !is_last => bail!("{fault} after byte {at}, and it is not the last"),
            Fault::CutOff => (settings.aof_load_truncated, "aof-load-truncated yes".to_owned()),
            Fault::Malformed => (
                lost_bytes <= settings.aof_load_corrupt_tail_max_size,
                format!("aof-load-corrupt-tail-max-size {lost_bytes}"),
            ),
        };
        if !is_allowed {
            bail!(
                "{fault} after byte {at}. '{setting}' would leave out the {lost_bytes} bytes that follow"
            );
        }
        tracing::warn!(
            path = &*self.path.to_string_lossy(),
            lost_bytes,
            "{fault} after byte {at}: the rest is left out"
        );
        self.len = whole;
        Ok(())
    }

    pub fn replay(&self, server: &Server) -> Result<()> {
        let mut client = Client::internal(server);
        // Replay without ACL checks, since permissions were checked when the commands first ran.
        client.log_in(Account::unrestricted());
        let replay = || {
            let mut reader = aof::Reader::new(self.open("replaying an append-only file")?);
            let (mut applier, mut applied) = (Applier::for_file(server, client), 0);
            loop {
                let input = applier.input();
                let held = input.len();
                let item = reader.next_item(input)?;
                // `MULTI` and `EXEC` can be left out, since nobody sees the data before the import ends.
                if item != Some(Item::Command) {
                    input.truncate(held);
                }
                if item.is_none() || reader.offset() - applied >= BUFFER_LEN as u64 {
                    if let Err(halt) = applier.apply() {
                        ensure!(!matches!(halt, Halt::Refused { .. }), "{halt}. {OTHER_WAY}");
                        bail!(halt);
                    }
                    applied = reader.offset();
                }
                if item.is_none() {
                    return Ok(());
                }
            }
        };
        replay().with_context(|| self.path.display().to_string())
    }
}
