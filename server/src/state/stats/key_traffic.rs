//! Charges the cost of commands to their keys, while `HOTKEYS` or `USAGE TRAFFIC` is watching. At other
//! times a command pays for one test of a flag.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;
use thermocline_proto::request::Request;
use thermocline_proto::slot::{SlotSet, key_slot};
use thermocline_storage::{Millis, clock};

use super::TopKeys;
use crate::state::command::Command;
use crate::sys::process::{CpuTime, cpu_time};

/// A longer name is cut to this length.
const NAME_LEN_MAX: usize = 1024;

const SAMPLE_LEN_MAX: usize = 2048;

/// Sampling stops by itself if nobody collects the sample for this long.
const SAMPLING_LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub nanos: u64,
    /// The request and its reply together.
    pub bytes: u64,
}

impl Cost {
    pub fn new(nanos: u64, request: Request<'_>, reply_len: u64) -> Self {
        Self { nanos, bytes: request.encoded_len() as u64 + reply_len }
    }

    fn add(&mut self, more: Self) {
        self.nanos += more.nanos;
        self.bytes += more.bytes;
    }

    fn shared_among(self, keys: usize) -> Self {
        let keys = keys.max(1) as u64;
        Self { nanos: self.nanos / keys, bytes: self.bytes / keys }
    }
}

/// A command's cost, and the keys that share it.
pub struct Charge<Name> {
    names: SmallVec<[Name; 4]>,
    /// That of the first key.
    slot: Option<u16>,
    cost: Cost,
}

impl<'a, Name: From<&'a [u8]>> Charge<Name> {
    pub fn new((command, request): (&'a Command, Request<'a>), cost: Cost) -> Self {
        let names = || command.keys.iter().flat_map(move |keys| keys.of(request));
        Self {
            names: names().map(|name| name[..name.len().min(NAME_LEN_MAX)].into()).collect(),
            slot: names().next().map(key_slot),
            cost,
        }
    }
}

/// What `HOTKEYS START` has asked for.
pub struct TrackingOptions {
    pub by_time: bool,
    pub by_bytes: bool,
    pub count: usize,
    pub duration: Option<Duration>,
    /// One command in this many is charged to its keys.
    pub sample_ratio: u32,
    /// Only the commands of these slots are charged.
    pub slots: Option<SlotSet>,
}

/// A session of `HOTKEYS`.
pub struct Tracking {
    pub options: TrackingOptions,
    pub started_at: Millis,
    start: (Instant, CpuTime),
    /// The same as `start`, once it has stopped.
    pub end: Option<(Instant, CpuTime)>,
    pub all_commands: Cost,
    pub selected_commands: Cost,
    pub sampled_commands: Cost,
    pub by_time: TopKeys,
    pub by_bytes: TopKeys,
}

impl Tracking {
    pub fn start(options: TrackingOptions) -> Self {
        Self {
            options,
            started_at: clock(),
            start: (Instant::now(), cpu_time()),
            end: None,
            all_commands: Cost::default(),
            selected_commands: Cost::default(),
            sampled_commands: Cost::default(),
            by_time: TopKeys::default(),
            by_bytes: TopKeys::default(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.end.is_none()
    }

    pub fn stop(&mut self) {
        self.end = Some((Instant::now(), cpu_time()));
    }

    /// How long it has run, and the processor time that the server took meanwhile.
    pub fn spent(&self) -> (Duration, CpuTime) {
        let (started, before) = &self.start;
        let now = (Instant::now(), cpu_time());
        let (ended, after) = self.end.as_ref().unwrap_or(&now);
        let user = after.user.saturating_sub(before.user);
        (*ended - *started, CpuTime { user, system: after.system.saturating_sub(before.system) })
    }

    fn stop_if_due(&mut self) {
        if let Some(duration) = self.options.duration
            && self.is_active()
            && self.start.0.elapsed() >= duration
        {
            self.end = Some((self.start.0 + duration, cpu_time()));
        }
    }

    fn charge(&mut self, &Charge { ref names, slot, cost }: &Charge<impl AsRef<[u8]>>) {
        self.all_commands.add(cost);
        if let Some(selected) = &self.options.slots
            && !slot.is_some_and(|slot| selected.contains(slot))
        {
            return;
        }
        self.selected_commands.add(cost);
        if fastrand::u32(..self.options.sample_ratio) != 0 {
            return;
        }
        self.sampled_commands.add(cost);
        let share = cost.shared_among(names.len());
        for name in names {
            if self.options.by_time {
                self.by_time.add(name.as_ref(), share.nanos);
            }
            if self.options.by_bytes {
                self.by_bytes.add(name.as_ref(), share.bytes);
            }
        }
    }
}

/// A uniform sample of the uses of keys in a stretch of time.
pub struct TrafficSample {
    pub since: Instant,
    /// All uses, sampled or not. A command counts once for each of its keys.
    pub use_count: u64,
    pub uses: Vec<(Box<[u8]>, Cost)>,
}

impl TrafficSample {
    fn new() -> Self {
        Self { since: Instant::now(), use_count: 0, uses: Vec::new() }
    }

    fn charge(&mut self, Charge { names, cost, .. }: &Charge<impl AsRef<[u8]>>) {
        let share = cost.shared_among(names.len());
        for name in names {
            self.use_count += 1;
            if self.uses.len() < SAMPLE_LEN_MAX {
                self.uses.push((name.as_ref().into(), share));
            } else if let Some(slot) = self.uses.get_mut(fastrand::u64(..self.use_count) as usize) {
                *slot = (name.as_ref().into(), share);
            }
        }
    }
}

#[derive(Default)]
struct Watchers {
    tracking: Option<Tracking>,
    sample: Option<TrafficSample>,
}

impl Watchers {
    /// Ends what has run its time, and tells whether anything is still watching.
    fn review(&mut self) -> bool {
        self.sample.take_if(|sample| sample.since.elapsed() > SAMPLING_LEASE);
        if let Some(tracking) = &mut self.tracking {
            tracking.stop_if_due();
        }
        self.sample.is_some() || self.tracking.as_ref().is_some_and(Tracking::is_active)
    }
}

#[derive(Default)]
pub struct KeyTraffic {
    /// It may stay set after the last watcher has ended, until the next command finds that out.
    is_watched: AtomicBool,
    watchers: Mutex<Watchers>,
}

impl KeyTraffic {
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    pub fn charge(&self, charge: &Charge<impl AsRef<[u8]>>) {
        let mut watchers = self.watchers.lock();
        if !watchers.review() {
            self.is_watched.store(false, Relaxed);
        }
        if let Some(tracking) = watchers.tracking.as_mut().filter(|it| it.is_active()) {
            tracking.charge(charge);
        }
        if let Some(sample) = &mut watchers.sample {
            sample.charge(charge);
        }
    }

    /// The latest session of `HOTKEYS`, which the caller may change or replace.
    pub fn tracking(&self) -> MappedMutexGuard<'_, Option<Tracking>> {
        MutexGuard::map(self.watchers(), |watchers| &mut watchers.tracking)
    }

    /// Returns the sample since the last call, or an empty one, and starts the next.
    pub fn take_sample(&self) -> TrafficSample {
        self.watchers().sample.replace(TrafficSample::new()).unwrap_or_else(TrafficSample::new)
    }

    fn watchers(&self) -> MutexGuard<'_, Watchers> {
        let mut watchers = self.watchers.lock();
        watchers.review();
        self.is_watched.store(true, Relaxed);
        watchers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_selected_slots_are_charged() {
        let mut tracking = Tracking::start(TrackingOptions {
            by_time: false,
            by_bytes: true,
            count: 10,
            duration: None,
            sample_ratio: 1,
            slots: Some([key_slot(b"in")].into_iter().collect()),
        });
        for names in [&["in"][..], &["out"], &[]] {
            let slot = names.first().map(|name| key_slot(name.as_bytes()));
            tracking.charge(&Charge {
                names: names.into(),
                slot,
                cost: Cost { nanos: 1, bytes: 7 },
            });
        }
        assert_eq!(tracking.by_bytes.highest(10), [(&b"in"[..], 7)]);
        assert_eq!((tracking.selected_commands.bytes, tracking.all_commands.bytes), (7, 21));
    }
}
