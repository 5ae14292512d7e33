//! Makes a disk quota look like a volume that is that much smaller.
//!
//! Project and dataset quotas show in `statvfs`. Those of users and groups have to be asked for,
//! and one on a network file system shows only when a write fails.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

const USER_QUOTA: c_int = 0;
const GROUP_QUOTA: c_int = 1;

/// The unit of a quota's limits, in bytes.
const QUOTA_BLOCK: u64 = 1024;

/// The bytes that the owner of `file` may still write to its volume.
pub(crate) fn free_bytes(file: &File) -> io::Result<u64> {
    let volume = rustix::fs::fstatvfs(file)?;
    let metadata = file.metadata()?;
    let quotas = [(USER_QUOTA, metadata.uid()), (GROUP_QUOTA, metadata.gid())];
    let left = quotas.into_iter().filter_map(|(kind, id)| quota_left(file, kind, id));
    Ok(left.fold(volume.f_bavail * volume.f_frsize, u64::min))
}

/// The bytes left in a user's or group's quota, or `None` if there is no such quota. A soft limit
/// counts, since it turns hard after a grace period.
fn quota_left(file: &File, kind: c_int, id: u32) -> Option<u64> {
    let mut quota = MaybeUninit::<libc::dqblk>::zeroed();
    let command = libc::QCMD(libc::Q_GETQUOTA, kind);
    // SAFETY: the call fills in the struct, for which zeros are valid too.
    let quota = unsafe {
        let descriptor = file.as_raw_fd();
        if libc::syscall(libc::SYS_quotactl_fd, descriptor, command, id, quota.as_mut_ptr()) != 0 {
            return None;
        }
        quota.assume_init()
    };
    let limits = [quota.dqb_bsoftlimit, quota.dqb_bhardlimit];
    let limit = limits.into_iter().filter(|blocks| *blocks > 0).min()?;
    Some(limit.saturating_mul(QUOTA_BLOCK).saturating_sub(quota.dqb_curspace))
}

/// Defines functions of libc that call libc's own, and report `EDQUOT` as `ENOSPC`.
///
/// RocksDB resumes by itself after `ENOSPC`, but takes `EDQUOT` for a fault that only reopening
/// clears. Its C interface has no hook for either, so the error is changed before it sees it.
macro_rules! report_quota_as_no_space {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Original = unsafe extern "C" fn($($type),*) -> $result;
            static ORIGINAL: OnceLock<Original> = OnceLock::new();
            let original = ORIGINAL.get_or_init(|| {
                let name = concat!(stringify!($name), "\0").as_bytes();
                let name = CStr::from_bytes_with_nul(name).expect("the name ends in a zero");
                // SAFETY: libc has a function of this name and signature.
                unsafe {
                    let function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
                    std::mem::transmute::<*mut c_void, Original>(function)
                }
            });
            // SAFETY: the caller keeps the contract of libc's function, and `errno` is this thread's.
            unsafe {
                let result = original($($argument),*);
                if result < 0 && *libc::__errno_location() == libc::EDQUOT {
                    *libc::__errno_location() = libc::ENOSPC;
                }
                result
            }
        }
    )*};
}

// RocksDB takes disk space through these calls. `open` is variadic, but can be declared with a
// fixed `mode`, since Linux passes both kinds of argument in the same way.
report_quota_as_no_space! {
    fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int;
    fn write(descriptor: c_int, bytes: *const c_void, len: usize) -> isize;
    fn sync_file_range(descriptor: c_int, offset: i64, len: i64, flags: c_uint) -> c_int;
    fn fdatasync(descriptor: c_int) -> c_int;
    fn fsync(descriptor: c_int) -> c_int;
}
