//! The calls to libc about this process that have no safe wrapper in `std` or `rustix`.

use std::ffi::CString;
use std::io::{self, PipeWriter, Read};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{WaitOptions, setsid, wait};

/// The processor time that all threads together have used.
pub struct CpuTime {
    pub user: Duration,
    pub system: Duration,
}

pub fn cpu_time() -> CpuTime {
    let usage = resource_usage(libc::RUSAGE_SELF);
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    CpuTime { user: duration(usage.ru_utime), system: duration(usage.ru_stime) }
}

/// The blocks that this thread has read from disks, as opposed to the page cache.
pub fn blocks_read() -> i64 {
    resource_usage(libc::RUSAGE_THREAD).ru_inblock
}

fn resource_usage(who: libc::c_int) -> libc::rusage {
    // SAFETY: all zeros are a valid `rusage`, and the call only writes to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(who, &raw mut usage);
        usage
    }
}

/// Looks up the `unixsocketgroup`.
pub fn group_id(name: &str) -> Result<u32> {
    let c_name = CString::new(name)?;
    // SAFETY: the name is a C string. The entry lasts until the next lookup, and this is the only one.
    let entry = unsafe { libc::getgrnam(c_name.as_ptr()).as_ref() };
    Ok(entry.with_context(|| format!("the unixsocketgroup {name:?} does not exist"))?.gr_gid)
}

/// Forks, and returns in the child. The parent exits with success once the child writes a byte to
/// the pipe, or with failure if the child ends first. No thread may have been started yet.
pub fn daemonize() -> Result<PipeWriter> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the only other threads are the allocator's, which prepares for a fork.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error().into()),
        0 => {
            setsid()?;
            // A fork turns the allocator's threads off.
            tikv_jemalloc_ctl::background_thread::write(true).map_err(anyhow::Error::msg)?;
            Ok(writer)
        }
        _ => {
            drop(writer);
            if reader.read_exact(&mut [0]).is_ok() {
                std::process::exit(0);
            }
            // The child has failed to start, and prints the reason itself.
            wait(WaitOptions::empty())?;
            std::process::exit(1)
        }
    }
}

/// Ends the process without running exit handlers, which would destroy RocksDB's globals under a
/// thread that still reads.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}
