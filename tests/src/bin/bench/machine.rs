//! What Linux knows about processes, files and the hardware.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise, statfs, statvfs};

pub fn cores() -> Result<usize> {
    Ok(thread::available_parallelism()?.get())
}

pub fn describe() -> Result<String> {
    let model = proc_field("/proc/cpuinfo", "model name").unwrap_or(env::consts::ARCH.to_owned());
    let gib = proc_bytes("/proc/meminfo", "MemTotal")? / f64::from(1 << 30);
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    Ok(format!("{} cores ({model}), {gib:.0} GiB of memory, Linux {kernel}", cores()?))
}

pub fn ensure_temp_dir_is_on_disk() -> Result<()> {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    let dir = env::temp_dir();
    let kind = statfs(&dir).with_context(|| format!("cannot use {}", dir.display()))?.f_type;
    ensure!(kind != TMPFS_MAGIC, "{} is in memory: set TMPDIR to a folder on disk", dir.display());
    Ok(())
}

pub fn free_disk_bytes() -> Result<u64> {
    let space = statvfs(env::temp_dir())?;
    Ok(space.f_bavail * space.f_frsize)
}

fn proc_field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let value = text.lines().find_map(|it| it.strip_prefix(name)?.trim_start().strip_prefix(':'));
    Ok(value.with_context(|| format!("{path} lacks {name}"))?.trim().to_owned())
}

fn proc_bytes(path: &str, name: &str) -> Result<f64> {
    Ok(proc_field(path, name)?.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}

pub fn peak_rss(pid: u32) -> Result<f64> {
    proc_bytes(&format!("/proc/{pid}/status"), "VmHWM").context("the server is not running")
}

/// Starts [`peak_rss`] again from the present size.
pub fn forget_peak_rss(pid: u32) -> Result<()> {
    Ok(fs::write(format!("/proc/{pid}/clear_refs"), "5")?)
}

/// The bytes of all the pages of files that a process has made dirty, even if it deleted them
/// before they reached the disk.
pub fn written_bytes(pid: u32) -> Result<f64> {
    Ok(proc_field(&format!("/proc/{pid}/io"), "write_bytes")?.parse()?)
}

/// User and system time of all threads, and of children that have ended. The children's moves in
/// 10 ms steps.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").context("a malformed stat file")?;
    let ticks = after_name.split(' ').skip(13).take(2).map(str::parse::<u64>);
    let children =
        ticks.sum::<Result<u64, _>>()? as f64 / rustix::param::clock_ticks_per_second() as f64;
    Ok(own_cpu_seconds(pid)? + children)
}

#[expect(unsafe_code, reason = "rustix cannot read another process's clock")]
fn own_cpu_seconds(pid: u32) -> Result<f64> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the variable that it is lent.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, "cannot read the CPU time of process {pid}");
    Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// Allocated bytes, so preallocated files count and holes do not.
pub fn disk_bytes(dir: &Path) -> Result<f64> {
    let mut blocks = 0;
    for_each_file(dir, &mut |file| file.metadata().map(|it| blocks += it.blocks()))?;
    Ok(blocks as f64 * 512.0)
}

#[derive(Clone, Copy)]
pub enum PageCache {
    Warm,
    Dropped,
}

impl PageCache {
    /// Reads the files under `dir` into the page cache, or drops them from it.
    pub fn apply(self, dir: &Path) -> Result<()> {
        Ok(for_each_file(dir, &mut |mut file| match self {
            Self::Warm => io::copy(&mut file, &mut io::sink()).map(drop),
            Self::Dropped => {
                // Dirty pages would stay.
                file.sync_data()?;
                Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
            }
        })?)
    }
}

fn for_each_file(dir: &Path, visit: &mut dyn FnMut(File) -> io::Result<()>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let visited = if path.is_dir() {
            for_each_file(&path, visit)
        } else {
            File::open(path).and_then(&mut *visit)
        };
        match visited {
            // A running server removes files at any moment.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            visited => visited?,
        }
    }
    Ok(())
}
