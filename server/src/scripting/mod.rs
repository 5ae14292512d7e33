//! Lua scripts and function libraries. `docs/scripting.md` gives the behaviour and the limits.
//!
//! A script is one transaction, which starts again after a miss and is detached if it is long, like any
//! command. In exclusive holds of the lock, `EVAL` and functions each have an interpreter, as in Redis.
//! A script that is detached or shares the lock runs in a *spare* one, so that others go on meanwhile.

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
mod watchdog;

use parking_lot::Mutex;
use thermocline_storage::{Intent, LockedTxn, Session, libraries};

pub use self::cache::{Cache, Digest};
use self::calls::Calls;
use self::functions::Registrations;
pub use self::functions::{Collision, Functions};
pub use self::run::Invocation;
use self::sandbox::Sandbox;
pub use self::stall::{Kind, Stall, rejoin_workers};
use self::watchdog::OWN_MEMORY_SHARE;
use crate::settings::{LUA_MEMORY_LIMIT_MAX, Settings};
use crate::state::clients::output::Output;
use crate::state::command::{Error, Outcome, Scope};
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
    /// A script that runs in a spare interpreter locks this only to find its source.
    cache: Mutex<Cache>,
    /// Whoever locks this must have passed [`libraries::lock_interpreter`], so nobody waits for it.
    functions: Mutex<Functions>,
    spare_caches: Mutex<Vec<Cache>>,
    spare_functions: Mutex<Vec<Functions>>,
    /// Held by the one detached script whose heap may be large.
    memory_turn: Mutex<()>,
    /// A copy of the interpreters' figures, which `INFO` can read while a script runs.
    figures: Mutex<Figures>,
    pub stall: Stall,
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
        with_libraries(server, txn, |_, _| Ok(()))
    });
    match loaded {
        Ok(()) => {}
        Err(Error::Reply(text)) => tracing::warn!("cannot load functions: {}", text.escape_ascii()),
        Err(error) => tracing::warn!("cannot load functions: {error:?}"),
    }
}

/// Lends `work` the libraries, compiled as they are stored.
pub fn with_libraries<'t, T>(
    server: &Server,
    txn: &mut LockedTxn<'t>,
    work: impl FnOnce(&mut LockedTxn<'t>, &mut Functions) -> Outcome<T>,
) -> Outcome<T> {
    libraries::lock_interpreter(txn)?;
    server.scripting.with_functions(&server.settings(), |functions| {
        functions.catch_up(txn)?;
        work(txn, functions)
    })
}

/// Runs the cached script that `find` returns.
pub fn run_script(
    scope: &mut Scope<'_, '_>,
    find: impl FnOnce(&mut Cache) -> Outcome<Digest>,
    invocation: Invocation<'_>,
    out: &mut Output,
) -> Outcome {
    let server = scope.server;
    let (scripting, settings) = (&server.scripting, server.settings());
    if scope.txn.locked().is_some() {
        return scripting.with_cache(&settings, |cache| {
            let digest = find(cache)?;
            invocation.preload(scope.txn)?;
            cache.run(scope, digest, invocation, out)
        });
    }
    let (digest, source) = scripting.with_cache(&settings, |cache| {
        let digest = find(cache)?;
        cache.source(digest).map(|source| (digest, source))
    })?;
    scripting.with_spare(
        &settings,
        &scripting.spare_caches,
        |it| &mut it.sandbox,
        |cache| {
            if !cache.contains(&digest) {
                cache.remember(&source)?;
            }
            cache.run(scope, digest, invocation, out)
        },
    )
}

/// Runs the function called `name`. An error in `invocation` counts only if there is one.
pub fn run_function(
    scope: &mut Scope<'_, '_>,
    name: &[u8],
    invocation: Outcome<Invocation<'_>>,
    out: &mut Output,
) -> Outcome {
    let Scope { server, client, txn } = scope;
    if let Some(txn) = txn.locked() {
        return with_libraries(server, txn, |txn, functions| {
            let (function, invocation) = (functions.find(name)?, invocation?);
            invocation.preload(txn)?;
            functions.run(&mut Scope { server, client, txn }, &function, invocation, out)
        });
    }
    libraries::keep_sources(txn)?;
    let version = Some(libraries::version(txn)?);
    let find = |functions: &mut Functions| {
        // A read view may show older libraries, and a reader cannot compile newer ones.
        if functions.version != version {
            return Ok(None);
        }
        let function = functions.find(name)?;
        let source = functions.portable_source(&function);
        Ok(Some((function, source)))
    };
    let found = if txn.is_shared() {
        // No long command has the interpreter, or `keep_sources` would have stopped this one.
        find(&mut server.scripting.functions.lock())?.filter(|(_, source)| source.is_some())
    } else {
        txn.under_lock(|txn| with_libraries(server, txn, |_, functions| find(functions)))?
    };
    let (function, source) = found.ok_or_else(|| txn.start_again())?;
    let (server, invocation) = (*server, invocation?);
    let (scripting, settings) = (&server.scripting, server.settings());
    let Some(source) = source else {
        libraries::lock_interpreter(scope.txn)?;
        return scripting.with_functions(&settings, |it| it.run(scope, &function, invocation, out));
    };
    scripting.with_spare(
        &settings,
        &scripting.spare_functions,
        |it| &mut it.sandbox,
        |functions| {
            let function = functions.find_in_spare(name, &source, version)?;
            functions.run(scope, &function, invocation, out)
        },
    )
}

/// What all of Lua's heaps may take. The hot tier makes way for them.
fn memory_limit(settings: &Settings) -> usize {
    match settings.lua_memory_limit {
        0 => (settings.maxmemory as usize / 2).min(LUA_MEMORY_LIMIT_MAX),
        chosen => chosen,
    }
}

impl Scripting {
    /// Lends `work` the script cache, with its memory limit up to date. The caller must not be a
    /// script.
    pub fn with_cache<T>(&self, settings: &Settings, work: impl FnOnce(&mut Cache) -> T) -> T {
        let cache = &mut *self.cache.lock();
        cache.sandbox.limit =
            memory_limit(settings).saturating_sub(self.figures().function_heap_bytes);
        let result = work(cache);
        let figures = &mut *self.figures.lock();
        figures.scripts = cache.len();
        figures.evicted_scripts = cache.evicted;
        figures.script_heap_bytes = cache.sandbox.vm.used();
        result
    }

    /// Like [`Scripting::with_cache`], for the compiled libraries. They may be out of date.
    pub fn with_functions<T>(
        &self,
        settings: &Settings,
        work: impl FnOnce(&mut Functions) -> T,
    ) -> T {
        let functions = &mut *self.functions.lock();
        functions.sandbox.limit =
            memory_limit(settings).saturating_sub(self.figures().script_heap_bytes);
        let result = work(functions);
        let figures = &mut *self.figures.lock();
        figures.libraries = functions.libraries().len();
        figures.functions = functions.len();
        figures.function_heap_bytes = functions.sandbox.vm.used();
        result
    }

    /// Lends `work` one of `spares`, or a new one. It is kept for the next time unless it is large.
    fn with_spare<Spare: Default>(
        &self,
        settings: &Settings,
        spares: &Mutex<Vec<Spare>>,
        sandbox: fn(&mut Spare) -> &mut Sandbox,
        work: impl FnOnce(&mut Spare) -> Outcome,
    ) -> Outcome {
        let spare = spares.lock().pop();
        let mut spare = spare.unwrap_or_default();
        let Figures { script_heap_bytes, function_heap_bytes, .. } = self.figures();
        let limit = memory_limit(settings).saturating_sub(script_heap_bytes + function_heap_bytes);
        sandbox(&mut spare).limit = limit;
        let outcome = work(&mut spare);
        if sandbox(&mut spare).vm.used() <= limit / OWN_MEMORY_SHARE / 2 {
            spares.lock().push(spare);
        }
        outcome
    }

    /// Resets the counters. The caller must hold the execution lock, and must not be a script.
    pub fn reset_totals(&self) {
        self.cache.lock().evicted = 0;
        self.figures.lock().evicted_scripts = 0;
    }

    pub fn figures(&self) -> Figures {
        *self.figures.lock()
    }
}
