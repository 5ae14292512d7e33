//! How fast a cache may be written while it is over its limit.
//!
//! Space comes back only as each of the evictor's compactions ends. Stopping writers until then
//! would pause them for seconds, and after a cap has been lowered for minutes. So they get some
//! *room* in the reserve, and slow down as they use it up. Half of all that is freed renews it, so
//! the data sinks to its limit however far above that it was.

use std::time::Instant;

use crate::base::disk::Disk;
use crate::base::units::MB;

/// With all their room left, writers may go at a rate that takes it in this many seconds. The rate
/// falls with the square of what is left, so the room lasts much longer.
const FILLING_SECONDS: f64 = 0.2;

/// The bytes a second that writers get in any case while a lowered cap is exceeded.
const TRICKLE: f64 = 4.0 * MB as f64;

pub(super) struct Ration {
    room: i64,
    /// The latest grant, with its time and the size of the data then.
    granted: i64,
    granted_at: Instant,
    data: u64,
}

fn room_max(disk: Disk) -> i64 {
    (disk.reserve() / 4).max(1) as i64
}

/// How much the data may grow until it has used all the room above its limit.
fn room_on(disk: Disk) -> i64 {
    disk.data_max() as i64 + room_max(disk) - disk.data as i64
}

impl Ration {
    pub fn new(disk: Disk, now: Instant) -> Self {
        Self { room: room_max(disk), granted: 0, granted_at: now, data: disk.data }
    }

    /// The bytes that may be written from now on, given that `unused` are left of the last grant.
    /// Either is negative while writers have taken more than they were granted.
    pub fn grant(&mut self, disk: Disk, unused: i64, now: Instant) -> i64 {
        let freed = self.data.saturating_sub(disk.data) as i64;
        let earned = self.room - (self.granted - unused) + freed / 2;
        // A cap may be exceeded for a while, but a volume may not.
        let on_volume = room_on(Disk { cap: None, ..disk });
        self.room = earned.max(room_on(disk)).min(on_volume).clamp(0, room_max(disk));

        let mut rate = (self.room as f64).powi(2) / room_max(disk) as f64 / FILLING_SECONDS;
        if disk.cap.is_some_and(|cap| disk.data > cap) && on_volume > 0 {
            rate = rate.max(TRICKLE);
        }
        let more = rate * (now - self.granted_at).as_secs_f64();
        self.granted = (unused + more as i64).min((rate * FILLING_SECONDS / 2.0) as i64);
        self.granted_at = now;
        self.data = disk.data;
        self.granted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MB: u64 = 1 << 20;

    /// Writers take every grant, ten times a second. The evictor frees 40 MB every `period` ticks.
    fn simulate(mut disk: Disk, period: u64, ticks: u64) -> Vec<(i64, u64)> {
        let start = Instant::now();
        let mut ration = Ration::new(disk, start);
        let step = |tick: u64| {
            if tick.is_multiple_of(period) {
                disk.data -= 40 * MB;
            }
            let granted = ration.grant(disk, 0, start + Duration::from_millis(100 * tick));
            disk.data += granted as u64;
            (granted, disk.data)
        };
        (1..=ticks).map(step).collect()
    }

    #[test]
    fn writes_go_on_while_the_data_sinks_to_a_lowered_cap() {
        let disk =
            Disk { data: 1000 * MB, volume: 9000 * MB, cap: Some(500 * MB), ..Disk::default() };
        let ticks = simulate(disk, 30, 1500);
        assert!(ticks.iter().all(|(granted, data)| *granted > 30_000 && *data <= 1040 * MB));
        assert!(ticks[1499].1 <= 425 * MB, "{} MB", ticks[1499].1 / MB);
    }

    #[test]
    fn most_of_a_volumes_reserve_stays_free() {
        let full = |data: u64| Disk { data: data * MB, volume: 500 * MB, ..Disk::default() };
        assert!(simulate(full(401), 1000, 900).iter().all(|(_, data)| *data <= 425 * MB));
        assert!(simulate(full(450), 1000, 9).iter().all(|(granted, _)| *granted == 0));
    }
}
