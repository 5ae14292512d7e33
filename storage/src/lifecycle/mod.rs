//! The life of a store: opening its directory, starting its background jobs, and closing.

pub(crate) mod archiving;
mod backup;
pub(crate) mod recovery;
#[cfg(test)]
mod replication_tests;
pub(crate) mod restore;

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use thermocline_proto::schema::Bypass;

use crate::base::directory::Directory;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::progress::Progress;
use crate::engine::store::Store;
use crate::engine::txn::detached::InterruptedRemoval;
use crate::jobs::backlog_writer::BacklogWriter;
use crate::jobs::checkpointer::Checkpointer;
use crate::jobs::compactor::Compactor;
use crate::jobs::disk_monitor::DiskMonitor;
use crate::jobs::evictor::Evictor;
use crate::jobs::merger;
use crate::jobs::preloader::Preloader;
use crate::jobs::sweeper::Sweeper;
use crate::types::value;

/// An open store with its background jobs.
pub struct Storage {
    store: Arc<Store>,
    pub(crate) sweeper: Arc<Sweeper>,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    /// These must end before the last checkpoint.
    saving: Vec<JoinHandle<()>>,
    /// These may be waiting for a compaction, and so end only once the cold tier has stopped.
    others: Vec<JoinHandle<()>>,
    preloader: Option<JoinHandle<Preloader>>,
}

impl Deref for Storage {
    type Target = Arc<Store>;

    #[inline]
    fn deref(&self) -> &Arc<Store> {
        &self.store
    }
}

impl Storage {
    /// Opens or creates the data directory at `path`, recovering from a crash if there was one.
    pub fn open(path: &Path, databases: u32, options: Options) -> Result<Self, Failure> {
        let recovered = recovery::recover(Directory::open(path)?, databases, options)?;
        let store = Arc::new(Store::new(recovered, databases, value::expiring_elements));
        store.measure_disk()?;
        if store.journal.is_archived() {
            store.lock().state.note_bypass(Bypass::Recovery);
        }

        let sweeper = Arc::new(Sweeper::new(store.clone()));
        let saving = vec![
            spawn("journal", store.journal.clone(), |journal| journal.run())?,
            spawn("checkpointer", Checkpointer::new(store.clone()), Checkpointer::run)?,
        ];
        let others = vec![
            spawn("sweeper", sweeper.clone(), |sweeper| sweeper.run())?,
            spawn("compactor", Compactor::new(store.clone()), Compactor::run)?,
            spawn("merger", store.clone(), merger::run)?,
            spawn("disk monitor", DiskMonitor::new(store.clone()), DiskMonitor::run)?,
            spawn("backlog", BacklogWriter::new(store.clone()), BacklogWriter::run)?,
        ];
        // These are not joined. If the store closes first, the next start takes them up again.
        for removal in InterruptedRemoval::resume_all(&store)? {
            spawn("removal", removal, |removal| removal.finish(value::resume_removal))?;
        }
        Ok(Self {
            store,
            sweeper,
            threads: Mutex::new(Threads { saving, others, preloader: None }),
        })
    }

    /// The evictor for this store, which the caller must keep running. From here on, writers at the
    /// limit of the disk wait for it.
    pub fn start_evicting(&self) -> Evictor {
        Evictor::new(self.store.clone(), self.sweeper.clone())
    }

    /// Starts to preload the working set, and then to keep its list. The server must have its role, and
    /// not yet serve clients or follow a primary.
    pub fn start_preloading(&self) -> Result<(), Failure> {
        let preloader = spawn("preloader", Preloader::new(self.store.clone()), Preloader::run)?;
        self.threads.lock().preloader = Some(preloader);
        Ok(())
    }

    /// Blocks until the space of all that was deleted is free.
    pub fn sweep_now(&self) -> Result<(), Failure> {
        let _progress = Progress::uncounted("freeing the space of discarded data");
        self.checkpoint_now();
        self.sweeper.sweep().map(drop)
    }

    /// Saves everything to the cold tier, so that the next start has nothing to replay, and ends
    /// the background threads. A transaction after this is never synced.
    pub fn close(&self) -> Result<(), Failure> {
        let Threads { saving, others, preloader } = std::mem::take(&mut *self.threads.lock());
        self.alarms.disk_monitor.close();
        self.replication.writer.close();
        self.alarms.compactor.close();
        self.alarms.merger.close();
        self.alarms.preloader.close();
        self.alarms.sweeper.close();
        self.alarms.checkpointer.close();
        self.journal.close();
        join(saving);
        self.checkpoint_now();
        // A damaged cold tier takes nothing more, and the journal has it all.
        self.cold.flush().or_else(|failure| self.damage().map(drop).ok_or(failure))?;
        if let Some(Ok(preloader)) = preloader.map(JoinHandle::join) {
            preloader.finish();
        }
        self.cold.stop();
        join(others);
        Ok(())
    }

    /// Lets another process take the directory. This one must exit next.
    pub fn release_directory(&self) -> Result<(), Failure> {
        self.directory.release()
    }
}

fn spawn<Job: Send + 'static, T: Send + 'static>(
    name: &str,
    job: Job,
    run: fn(Job) -> T,
) -> Result<JoinHandle<T>, Failure> {
    std::thread::Builder::new().name(name.into()).spawn(move || run(job)).map_err(Failure::new)
}

fn join(threads: Vec<JoinHandle<()>>) {
    for thread in threads {
        // A panic has ended the process already.
        let _ = thread.join();
    }
}
