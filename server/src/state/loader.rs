//! Loads cold rows on threads of their own, so that no client waits for another's disk read.
//!
//! A read that the page cache answers costs less than waking a thread. So as long as reads stay off
//! the disk, a few threads work through a shared queue. Once they reach it, there is a thread for
//! each load, since an SSD needs many reads in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use thermocline_storage::{Misses, Store};
use tokio::sync::oneshot;

use crate::sys::memory;
use crate::sys::process::blocks_read;

/// After a read from the disk, this many loads are expected to need it too.
const DISK_STREAK: u32 = 16;

/// A thread takes loads of up to this many rows at once, so that their clients wake together.
const BATCH_ROWS: usize = 8;

/// An idle thread first gives up its cache of free memory, and later ends.
const CACHE_KEPT_FOR: Duration = Duration::from_millis(100);
const IDLE_MAX: Duration = Duration::from_secs(10);

pub struct Loader {
    store: Arc<Store>,
    cores: usize,
    queue: Mutex<Queue>,
    /// Each load holds a clone until its client has taken the rows, so that loads can be counted.
    under_way: Arc<()>,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<(Misses, oneshot::Sender<Misses>)>,
    /// The rows that the waiting jobs want, in all.
    rows: usize,
    /// Loader threads that are reading now.
    threads: usize,
    /// The condition variables on which idle threads sleep. The thread that went idle last is woken
    /// first, since its memory is still cached.
    idle: Vec<Arc<Condvar>>,
    /// How many more loads are expected to need the disk. See [`DISK_STREAK`].
    disk_streak: u32,
}

fn threads_max(cores: usize) -> usize {
    (4 * cores).clamp(16, 128)
}

impl Loader {
    pub fn new(store: Arc<Store>, cores: usize) -> Arc<Self> {
        Arc::new(Self { store, cores, queue: Mutex::default(), under_way: Arc::new(()) })
    }

    /// Has the rows read on a loader thread. Returns `None` if the server is shutting down.
    pub async fn load(self: &Arc<Self>, misses: Misses) -> Option<Misses> {
        let _counted = self.under_way.clone();
        let (sender, receiver) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            queue.rows += misses.row_count();
            queue.jobs.push_back((misses, sender));
        }
        // Connections that are ready add their misses first, so that one wake-up serves them all.
        tokio::task::yield_now().await;
        self.hire(&mut self.queue.lock());
        receiver.await.ok()
    }

    fn threads_wanted(&self, queue: &Queue) -> usize {
        if queue.disk_streak > 0 { threads_max(self.cores) } else { self.cores }
    }

    /// Adds a thread if the waiting jobs call for one.
    fn hire(self: &Arc<Self>, queue: &mut Queue) {
        let is_short = queue.disk_streak > 0 || queue.rows >= BATCH_ROWS * queue.threads;
        if is_short && !queue.jobs.is_empty() && queue.threads < self.threads_wanted(queue) {
            queue.threads += 1;
            if let Some(idle) = queue.idle.pop() {
                idle.notify_one();
                return;
            }
            let loader = self.clone();
            let thread = std::thread::Builder::new().name("loader".into());
            if let Err(error) = thread.spawn(move || loader.run()) {
                tracing::warn!("cannot start a thread for cold reads: {error}");
                queue.threads -= 1;
                if queue.threads == 0 {
                    // The jobs go back unread. After a few such loads, a command is detached and
                    // reads its own rows.
                    for (misses, sender) in queue.jobs.drain(..) {
                        let _ = sender.send(misses);
                    }
                    queue.rows = 0;
                }
            }
        }
    }

    fn run(self: &Arc<Self>) {
        let alarm = Arc::new(Condvar::new());
        let mut blocks = blocks_read();
        let mut queue = self.queue.lock();
        loop {
            self.work(&mut queue, &mut blocks);
            queue.threads -= 1;
            queue.idle.push(alarm.clone());
            let place = |queue: &Queue| queue.idle.iter().rposition(|it| Arc::ptr_eq(it, &alarm));
            alarm.wait_for(&mut queue, CACHE_KEPT_FOR);
            if place(&queue).is_some() {
                MutexGuard::unlocked(&mut queue, memory::empty_thread_cache);
                alarm.wait_while_for(&mut queue, |queue| place(queue).is_some(), IDLE_MAX);
            }
            if let Some(place) = place(&queue) {
                queue.idle.remove(place);
                return;
            }
        }
    }

    /// Loads jobs until none is left or there are too many threads. `blocks` is the thread's
    /// latest [`blocks_read`].
    fn work(self: &Arc<Self>, queue: &mut MutexGuard<'_, Queue>, blocks: &mut i64) {
        let mut batch = Vec::new();
        while queue.threads <= self.threads_wanted(queue) && !queue.jobs.is_empty() {
            let rows_max = if queue.disk_streak > 0 { 1 } else { BATCH_ROWS };
            let mut rows = 0;
            while rows < rows_max
                && let Some((misses, sender)) = queue.jobs.pop_front()
            {
                rows += misses.row_count();
                queue.rows -= misses.row_count();
                batch.push((misses, sender));
            }
            self.hire(queue);
            let used_disk = MutexGuard::unlocked(queue, || {
                for (misses, _) in &mut batch {
                    misses.load(&self.store, Arc::strong_count(&self.under_way) - 1);
                }
                for (misses, sender) in batch.drain(..) {
                    // The client may have gone.
                    let _ = sender.send(misses);
                }
                std::mem::replace(blocks, blocks_read()) != *blocks
            });
            queue.disk_streak =
                if used_disk { DISK_STREAK } else { queue.disk_streak.saturating_sub(1) };
        }
    }
}
