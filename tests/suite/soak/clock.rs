//! A wall clock for servers that the test can step both ways.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;
use thermocline_tests::Server;

use crate::support::build_preload;

/// Adds the number in the file `CLOCK_OFFSET` to the seconds of the real-time clock.
const SOURCE: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int (*real)(clockid_t, struct timespec *);
static volatile int64_t *offset;

__attribute__((constructor)) static void start(void) {
    int file = open(getenv("CLOCK_OFFSET"), O_RDONLY);
    offset = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    real = dlsym(RTLD_NEXT, "clock_gettime");
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!real) return syscall(SYS_clock_gettime, clock, time);
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += *offset;
    return result;
}
"#;

pub struct Clock {
    folder: TempDir,
    library: PathBuf,
    offset: File,
}

impl Clock {
    pub fn new() -> Result<Self> {
        let folder = TempDir::with_prefix("thermocline-clock-")?;
        let library = build_preload(folder.path(), SOURCE)?;
        let clock = Self { offset: File::create(folder.path().join("offset"))?, folder, library };
        clock.set_offset(0)?;
        Ok(clock)
    }

    /// Restarts `server` on this clock.
    pub fn attach(&self, server: &mut Server) -> Result<()> {
        server.set_variable("LD_PRELOAD", &self.library);
        server.set_variable("CLOCK_OFFSET", self.folder.path().join("offset"));
        server.restart()
    }

    /// Sets the clock this many seconds ahead of the true time.
    pub fn set_offset(&self, seconds: i64) -> Result<()> {
        Ok(self.offset.write_all_at(&seconds.to_ne_bytes(), 0)?)
    }
}
