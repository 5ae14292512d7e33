//! How much memory the machine, or the container, allows this process.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

pub const MAXMEMORY_MIN: u64 = 64 << 20;

pub(super) fn default_maxmemory() -> u64 {
    budget(installed(), own_cgroup_limit())
}

fn installed() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// The longest request that the machine, or the container, can hold on top of `maxmemory`.
pub(super) fn request_bytes_max(maxmemory: u64) -> usize {
    static USABLE: LazyLock<u64> = LazyLock::new(|| maxmemory_max().min(usable(installed())));
    room_for_request(*USABLE, maxmemory) as usize
}

/// Half is left for a command that holds its element twice. A sixteenth of `maxmemory` is within
/// what clients may hold anyway.
fn room_for_request(usable: u64, maxmemory: u64) -> u64 {
    (usable.saturating_sub(maxmemory) / 2).max(maxmemory / 16)
}

/// The largest `maxmemory` that fits in the process's cgroup.
pub(super) fn maxmemory_max() -> u64 {
    own_cgroup_limit().map_or(u64::MAX, usable)
}

/// The part of a cgroup's limit that `maxmemory` may take. It leaves a margin, because the kernel
/// also charges socket buffers and the page cache to the cgroup.
fn usable(limit: u64) -> u64 {
    (limit - limit / 10).max(MAXMEMORY_MIN)
}

fn own_cgroup_limit() -> Option<u64> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&membership, Path::new("/sys/fs/cgroup"))
}

fn budget(installed: u64, limit: Option<u64>) -> u64 {
    (installed.min(limit.unwrap_or(u64::MAX)) / 4).max(MAXMEMORY_MIN)
}

/// The tightest memory limit on the process's cgroup and its ancestors. `memory.high` counts, since
/// a process that stays above it is slowed almost to a halt.
///
/// In a container, `membership` may give the cgroup's path on the host, although that cgroup is
/// mounted at the root of `mount`. The walk up through the ancestors skips the missing folders, and
/// so still finds it.
fn cgroup_limit(membership: &str, mount: &Path) -> Option<u64> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, files): (_, &[&str]) = if controllers.is_empty() {
            (mount.to_owned(), &["memory.max", "memory.high"])
        } else if controllers.split(',').any(|controller| controller == "memory") {
            (mount.join("memory"), &["memory.limit_in_bytes"])
        } else {
            return None;
        };
        // No limit reads as "max" in v2, and as a huge number in v1.
        let folders = Path::new(group).ancestors().map(|group| root.join(group));
        let paths = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
        paths.filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_with(membership: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        cgroup_limit(membership, mount.path())
    }

    #[test]
    fn v2_takes_the_tightest_ancestor() {
        let files =
            [("a/memory.max", "500\n"), ("a/b/memory.max", "max\n"), ("a/b/c/memory.max", "900\n")];
        assert_eq!(limit_with("0::/a/b/c\n", &files), Some(500));
        assert_eq!(limit_with("0::/\n", &[("memory.max", "700\n")]), Some(700));
        assert_eq!(limit_with("0::/\n", &[("memory.max", "max\n")]), None);
    }

    #[test]
    fn v2_takes_the_lower_of_the_hard_and_the_soft_limit() {
        for (max, high, expected) in [("900", "600", 600), ("max", "600", 600), ("500", "max", 500)]
        {
            let files = [("a/memory.max", max), ("a/memory.high", high)];
            assert_eq!(limit_with("0::/a\n", &files), Some(expected));
        }
    }

    #[test]
    fn a_tenth_of_the_limit_is_left_to_the_kernel() {
        assert_eq!(usable(1000 << 20), 900 << 20);
        assert_eq!(usable(50 << 20), MAXMEMORY_MIN);
    }

    #[test]
    fn a_request_gets_half_of_what_maxmemory_leaves() {
        let room = |maxmemory: u64| room_for_request(usable(1000 << 20), maxmemory << 20) >> 20;
        assert_eq!([250, 700, 900].map(room), [325, 100, 56]);
    }

    #[test]
    fn v1_finds_a_container_at_the_root_of_the_mount() {
        let membership = "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n";
        let files = [
            ("memory/memory.limit_in_bytes", "800\n"),
            ("memory/other/memory.limit_in_bytes", "1\n"),
        ];
        assert_eq!(limit_with(membership, &files), Some(800));
    }

    #[test]
    fn the_default_is_a_quarter_but_never_below_the_minimum() {
        assert_eq!(budget(8 << 30, None), 2 << 30);
        assert_eq!(budget(8 << 30, Some(1 << 30)), 256 << 20);
        assert_eq!(budget(8 << 30, Some(1 << 62)), 2 << 30);
        assert_eq!(budget(8 << 30, Some(100 << 20)), MAXMEMORY_MIN);
    }
}
