//! What a primary knows of its replicas.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use thermocline_proto::slot::SlotSet;
use tokio::sync::Semaphore;

use super::Records;
use crate::settings::Settings;
use crate::state::clients::mailbox::Mailbox;
use crate::state::cluster::map::Id;
use crate::sys::endpoints::Endpoints;

/// Each copy holds a snapshot and a thread, so further replicas wait their turn.
const COPIES_MAX: usize = 2;

/// What a client has said with `REPLCONF`.
#[derive(Clone, Default)]
pub struct ReplconfOptions {
    pub host: Option<String>,
    pub port: i64,
    /// The replica can read a full copy that ends with a mark, instead of starting with its length.
    pub takes_mark: bool,
    pub takes_new_id: bool,
    /// The major version that the replica announces. Only Valkey 8 and later announce one.
    pub valkey_release: Option<u64>,
    /// It offers a capability that came with Redis 8.0.
    pub is_redis_8: bool,
    pub is_thermocline: bool,
    pub wants_no_stream: bool,
    pub wants_no_keys: bool,
    pub wants_no_functions: bool,
    /// It wants the list of the working set in place of a copy, unless that has this stamp.
    pub known_working_set: Option<i64>,
    /// Its id, if it is a replica in this node's shard.
    pub node: Option<Id>,
    /// It stores data in the same format as this server.
    pub shares_format: bool,
    /// It is another shard's primary, which imports these slots. It does not count as a replica.
    pub slots: Option<SlotSet>,
}

impl ReplconfOptions {
    /// Whether the replica is Valkey, which has its own RDB format for what Redis added after 7.2.
    /// Thermocline is excluded, since it too announces a version, in case its primary is Valkey.
    pub fn is_valkey(&self) -> bool {
        self.valkey_release.is_some() && !self.is_thermocline
    }

    /// Whether this is a Redis or Valkey server, which skips a command that it lacks. Thermocline
    /// skips nothing, and tools do not offer `psync2`.
    pub fn may_skip_commands(&self) -> bool {
        self.takes_new_id && !self.is_thermocline
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    Copying,
    Online,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "wait_bgsave",
            Self::Copying => "send_bulk",
            Self::Online => "online",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Progress {
    pub stage: Stage,
    /// The offset that it has applied. Until it says so, it may not even have loaded its copy.
    pub applied: Option<u64>,
    pub synced: Option<u64>,
    pub heard_at: Instant,
    /// When the replica last advanced or was caught up. `heard_at` cannot tell this, because a
    /// replica that is stuck still sends acknowledgements.
    pub kept_up_at: Instant,
    /// The offset from which the backlog is kept for it.
    pub needs: Option<u64>,
    pub copied_bytes: u64,
    pub sending_since: Option<Instant>,
    over_soft_limit_since: Option<Instant>,
}

impl Progress {
    pub fn lag_seconds(&self) -> u64 {
        if self.stage == Stage::Online { self.heard_at.elapsed().as_secs() } else { 0 }
    }
}

pub struct Replica {
    pub mailbox: Arc<Mailbox>,
    pub replconf: ReplconfOptions,
    /// It asked with `PSYNC`. One that asked with `SYNC` sends no acknowledgements.
    pub is_modern: bool,
    pub progress: Mutex<Progress>,
}

impl Replica {
    pub fn new(mailbox: Arc<Mailbox>, replconf: ReplconfOptions, is_modern: bool) -> Self {
        let progress = Progress {
            stage: Stage::Waiting,
            applied: None,
            synced: None,
            heard_at: Instant::now(),
            kept_up_at: Instant::now(),
            needs: None,
            copied_bytes: 0,
            sending_since: None,
            over_soft_limit_since: None,
        };
        Self { mailbox, replconf, is_modern, progress: progress.into() }
    }

    pub fn progress(&self) -> Progress {
        *self.progress.lock()
    }

    pub fn host(&self) -> String {
        match (&self.replconf.host, &self.mailbox.endpoints) {
            (Some(host), _) => host.clone(),
            (None, Endpoints::Tcp { peer, .. }) => peer.ip().to_string(),
            (None, Endpoints::Unix { .. }) => "/unixsocket".into(),
        }
    }

    pub fn name(&self) -> String {
        format!("{}:{}", self.host(), self.replconf.port)
    }

    /// Fails if the replica has been silent, or has read nothing, for `timeout`.
    pub fn check_liveness(&self, timeout: Duration) -> Result<()> {
        let progress = self.progress();
        let is_heard = progress.heard_at.elapsed() <= timeout;
        if self.is_modern && progress.stage == Stage::Online {
            ensure!(is_heard, "it was silent for repl-timeout");
        } else if let Some(since) = progress.sending_since {
            // A replica that sorts a huge collection may stop reading, but still sends heartbeats.
            let is_busy = progress.stage == Stage::Copying && is_heard;
            ensure!(is_busy || since.elapsed() <= timeout, "it read nothing for repl-timeout");
        }
        Ok(())
    }

    /// Fails if the replica is further behind `offset` than `client-output-buffer-limit` allows.
    ///
    /// A replica may fall behind by the size of its copy as well as by the limit. Otherwise a copy
    /// that takes hours could never end on a busy primary.
    pub fn check_lag(&self, offset: u64, settings: &Settings) -> Result<()> {
        let (progress, limit) = (&mut *self.progress.lock(), settings.output_limits.replica);
        let lag = progress.needs.map_or(0, |needs| offset.saturating_sub(needs));
        let exceeds = |bytes: u64| {
            let allowed = bytes.max(settings.repl_backlog_size);
            bytes > 0 && lag.saturating_sub(progress.copied_bytes) > allowed
        };
        let (is_over_hard, is_over_soft) = (exceeds(limit.hard), exceeds(limit.soft));
        let since = &mut progress.over_soft_limit_since;
        *since = is_over_soft.then(|| since.unwrap_or_else(Instant::now));
        let has_lasted = since.is_some_and(|since| since.elapsed().as_secs() > limit.soft_seconds);
        ensure!(
            !is_over_hard && !has_lasted,
            "it is {lag} bytes behind, past client-output-buffer-limit"
        );
        Ok(())
    }
}

pub struct Replicas {
    /// Every replica, by its client's id.
    pub all: Mutex<BTreeMap<u64, Arc<Replica>>>,
    pub copy_slots: Arc<Semaphore>,
    pub pinged_at: Mutex<Instant>,
    /// The stream's offset before its latest request for acknowledgements.
    pub asked_at: AtomicU64,
    pub records: Records,
}

impl Default for Replicas {
    fn default() -> Self {
        Self {
            all: Mutex::default(),
            copy_slots: Semaphore::new(COPIES_MAX).into(),
            pinged_at: Instant::now().into(),
            asked_at: AtomicU64::new(0),
            records: Records::default(),
        }
    }
}

impl Replicas {
    pub fn list(&self) -> Vec<Arc<Replica>> {
        self.all.lock().values().filter(|it| it.replconf.slots.is_none()).cloned().collect()
    }

    pub fn online(&self) -> impl Iterator<Item = Arc<Replica>> + use<> {
        self.list().into_iter().filter(|replica| replica.progress().stage == Stage::Online)
    }

    pub fn count(&self, counts: impl Fn(&Progress) -> bool) -> usize {
        let all = self.all.lock();
        all.values().filter(|it| it.replconf.slots.is_none() && counts(&it.progress())).count()
    }

    /// The number of replicas that count towards `min-replicas-to-write`, or `None` if that is off.
    pub fn good_count(&self, settings: &Settings) -> Option<usize> {
        let lag_max = settings.min_replicas_max_lag;
        let is_good = |it: &Progress| {
            it.stage == Stage::Online && it.kept_up_at.elapsed().as_secs() <= lag_max
        };
        (settings.min_replicas_to_write > 0 && lag_max > 0).then(|| self.count(is_good))
    }
}
