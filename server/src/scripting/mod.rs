//! Lua scripts and function libraries. `docs/scripting.md` gives the behaviour and the limits.
//!
//! A script runs under the execution lock, as one transaction. `EVAL` and functions each have an
//! interpreter, as in Redis, and the two share one memory limit.

mod cache;
mod calls;
mod functions;
mod header;
mod locals;
#[expect(unsafe_code, reason = "wraps Lua's C API")]
mod lua;
mod replies;
mod run;
mod sandbox;
mod stall;
mod stdlib;

use parking_lot::Mutex;
use thermocline_storage::{Intent, Session};

pub use self::cache::{Cache, Digest};
use self::calls::Calls;
use self::functions::Registrations;
pub use self::functions::{Collision, Functions};
pub use self::run::Invocation;
pub use self::stall::{Kind, Stall, rejoin_workers};
use crate::settings::{LUA_MEMORY_LIMIT_MAX, Settings};
use crate::state::command::Error;
use crate::state::server::Server;

/// The part of the server that native functions can reach during a run.
pub enum Host<'h, 'c, 't> {
    /// A script or a function that is running.
    Script(&'h mut Calls<'c, 't>),
    /// A library that is being loaded.
    Library(&'h mut Registrations),
}

#[derive(Default)]
pub struct Scripting {
    /// This is locked only under the execution lock, so nobody ever waits for it.
    engines: Mutex<Engines>,
    /// A copy of the engines' figures, which `INFO` can read while a script runs.
    figures: Mutex<Figures>,
    pub stall: Stall,
}

#[derive(Default)]
pub struct Engines {
    pub cache: Cache,
    pub functions: Functions,
}

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub scripts: usize,
    pub evicted_scripts: u64,
    pub script_heap_bytes: usize,
    pub libraries: usize,
    pub functions: usize,
    pub function_heap_bytes: usize,
}

/// Compiles the stored libraries at start-up. If that fails, each use of them tries again.
pub fn load_libraries(server: &Server) {
    let loaded = server.store.lock().run(&mut Session::default(), Intent::Read, |txn| {
        txn.run_alone();
        server.scripting.with_engines(&server.settings(), |engines| engines.functions.catch_up(txn))
    });
    match loaded {
        Ok(()) => {}
        Err(Error::Reply(text)) => tracing::warn!("cannot load functions: {}", text.escape_ascii()),
        Err(error) => tracing::warn!("cannot load functions: {error:?}"),
    }
}

impl Scripting {
    /// Lends `work` both interpreters, with their memory limits up to date. The caller must hold the
    /// execution lock, and must not be a script.
    pub fn with_engines<T>(&self, settings: &Settings, work: impl FnOnce(&mut Engines) -> T) -> T {
        let engines = &mut *self.engines.lock();
        let limit = match settings.lua_memory_limit {
            0 => (settings.maxmemory as usize / 4).min(LUA_MEMORY_LIMIT_MAX),
            chosen => chosen,
        };
        engines.cache.sandbox.limit = limit.saturating_sub(engines.functions.sandbox.vm.used());
        engines.functions.sandbox.limit = limit.saturating_sub(engines.cache.sandbox.vm.used());
        let result = work(engines);
        let Engines { cache, functions } = engines;
        *self.figures.lock() = Figures {
            scripts: cache.len(),
            evicted_scripts: cache.evicted,
            script_heap_bytes: cache.sandbox.vm.used(),
            libraries: functions.libraries().len(),
            functions: functions.len(),
            function_heap_bytes: functions.sandbox.vm.used(),
        };
        result
    }

    /// Resets the counters. The caller must hold the execution lock, and must not be a script.
    pub fn reset_totals(&self) {
        self.engines.lock().cache.evicted = 0;
        self.figures.lock().evicted_scripts = 0;
    }

    pub fn figures(&self) -> Figures {
        *self.figures.lock()
    }
}
