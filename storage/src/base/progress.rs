//! Logs the progress of long jobs every few seconds.
//!
//! A separate thread does the logging, so a job that is stuck in one slow call still shows, and
//! advancing costs the job one addition. A job that ends within a second logs nothing.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::alarm::Alarm;

const FIRST_REPORT_AFTER: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_secs(3);

static RUNNING: Mutex<Vec<Arc<Job>>> = Mutex::new(Vec::new());

/// A job, which ends when this is dropped.
pub struct Progress(Arc<Job>);

struct Job {
    task: &'static str,
    unit: &'static str,
    total: Option<u64>,
    done: AtomicU64,
    end: Alarm,
}

impl Progress {
    /// `task` is like "replaying the journal", and `unit` like "bytes".
    pub fn start(task: &'static str, unit: &'static str, total: Option<u64>) -> Self {
        let job = Arc::new(Job { task, unit, total, done: 0.into(), end: Alarm::default() });
        RUNNING.lock().push(job.clone());
        let (reported, thread) = (job.clone(), std::thread::Builder::new().name("progress".into()));
        if let Err(error) = thread.spawn(move || reported.report()) {
            tracing::warn!("cannot show the progress of {task}: {error}");
        }
        Self(job)
    }

    /// A job that has nothing to count.
    pub fn uncounted(task: &'static str) -> Self {
        Self::start(task, "", None)
    }

    #[inline]
    pub fn advance(&self, amount: u64) {
        self.0.done.fetch_add(amount, Relaxed);
    }

    /// A few words on each job of this process, oldest first.
    pub fn running() -> Vec<String> {
        RUNNING.lock().iter().map(ToString::to_string).collect()
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.end.close();
        RUNNING.lock().retain(|job| !Arc::ptr_eq(job, &self.0));
    }
}

impl Job {
    fn report(&self) {
        let (started, mut pause) = (Instant::now(), FIRST_REPORT_AFTER);
        while self.end.wait(pause) {
            tracing::info!(seconds = started.elapsed().as_secs(), "{self}");
            pause = REPORT_INTERVAL;
        }
    }
}

impl Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { task, unit, .. }, done) = (self, self.done.load(Relaxed));
        match self.total {
            Some(total @ 1..) => {
                // A total may be an estimate.
                let percent = (u128::from(done) * 100 / u128::from(total)).min(100);
                write!(f, "{task}: {percent}%, {done} of {total} {unit}")
            }
            _ if unit.is_empty() => f.write_str(task),
            _ => write!(f, "{task}: {done} {unit}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_listed_until_it_ends() {
        let listed = |text: &str| Progress::running().contains(&text.to_owned());
        let known = Progress::start("sorting", "keys", Some(8));
        let unknown = Progress::start("reading", "bytes", None);
        known.advance(2);
        unknown.advance(5);
        assert!(listed("sorting: 25%, 2 of 8 keys") && listed("reading: 5 bytes"));
        drop(known);
        assert!(!listed("sorting: 25%, 2 of 8 keys") && listed("reading: 5 bytes"));
    }
}
