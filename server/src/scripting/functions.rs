//! Function libraries.
//!
//! The store holds the libraries' sources, and the compiled libraries here are only a cache. The
//! cache records which version of the sources it was compiled from, so that it can catch up after
//! start-up or a rollback.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;
use thermocline_storage::{LockedTxn, libraries};

use super::header::{self, ScriptFlags};
use super::lua::{Failure, Ref};
use super::run::{Callee, Invocation};
use super::sandbox::{Sandbox, show_globals};
use super::stall::Kind;
use super::{Engines, Host, locals};
use crate::state::clients::output::Output;
use crate::state::command::{Context, Error, Outcome};

const LOAD_TIME_MAX: Duration = Duration::from_millis(500);

pub struct Function {
    pub name: Vec<u8>,
    pub description: Option<Vec<u8>>,
    pub flags: ScriptFlags,
    pub callback: Ref,
}

/// What a library's code has registered.
#[derive(Default)]
pub struct Registrations {
    /// The functions, by name in lower case.
    pub functions: BTreeMap<Vec<u8>, Arc<Function>>,
    /// The bytes of their names and descriptions, which lie outside Lua's heap.
    pub size: usize,
}

pub struct Library {
    pub name: Vec<u8>,
    pub source: Vec<u8>,
    pub registered: Registrations,
}

impl Library {
    fn size(&self) -> usize {
        self.source.len() + self.registered.size
    }
}

/// What happens to existing libraries when others are added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collision {
    Refuse,
    Replace,
    /// All existing libraries are deleted, whatever their names.
    Flush,
}

#[derive(Default)]
pub struct Functions {
    pub(super) sandbox: Sandbox,
    libraries: BTreeMap<Vec<u8>, Library>,
    /// The functions of all libraries, by name in lower case.
    functions: HashMap<Vec<u8>, Arc<Function>>,
    size: usize,
    /// The version of the stored sources that the compiled libraries match, if any.
    version: Option<u64>,
    /// Saved copies of libraries' local variables. Each is kept for as long as a rollback step
    /// holds its token, and so may still restore it.
    saved_locals: Vec<(Weak<()>, Ref)>,
}

impl Functions {
    pub(super) fn len(&self) -> usize {
        self.functions.len()
    }

    pub fn libraries(&self) -> impl ExactSizeIterator<Item = &Library> {
        self.libraries.values()
    }

    /// Recompiles the libraries that differ from their stored sources. Call this before any other
    /// use of the libraries except [`Functions::flush`].
    pub fn catch_up(&mut self, txn: &mut LockedTxn<'_>) -> Outcome {
        if !txn.may_load() {
            txn.run_alone();
        }
        let version = Some(libraries::version(txn)?);
        if self.version == version {
            return Ok(());
        }
        self.version = None;
        let stored: BTreeMap<_, _> = libraries::all(txn)?.into_iter().collect();
        let mut stale = Vec::new();
        for library in self.libraries() {
            if stored.get(&library.name).is_none_or(|source| **source != library.source) {
                stale.push(library.name.clone());
            }
        }
        for name in &stale {
            self.unlink(name);
        }
        for (name, source) in &stored {
            if !self.libraries.contains_key(name) {
                // A stored library needs no time limit: its code finished when it was first loaded,
                // and it always runs the same way.
                let library = self.compile(source, Duration::MAX)?;
                self.link(library);
            }
        }
        self.version = version;
        Ok(())
    }

    pub fn find(&self, name: &[u8]) -> Outcome<Arc<Function>> {
        let key: SmallVec<[u8; 64]> = name.iter().map(u8::to_ascii_lowercase).collect();
        Ok(self.functions.get(&*key).ok_or("ERR Function not found")?.clone())
    }

    pub fn run(
        &mut self,
        context: &mut Context<'_, '_>,
        Function { name, flags, callback, .. }: &Function,
        invocation: Invocation<'_>,
        out: &mut Output,
    ) -> Outcome {
        let callee =
            Callee { kind: Kind::Function, name, function: *callback, flags: Some(*flags) };
        let token = self.prepare_for_restart(context.txn, *callback)?;
        let outcome = self.sandbox.run(context, callee, invocation, out);
        if let Some(token) = token {
            if outcome.as_ref().is_err_and(Error::is_retry) {
                self.restore_locals(token);
            } else {
                // An enclosing `EXEC` may still be rolled back and retried, so the local variables
                // must be restored in that case too.
                context.on_rollback(|Context { server, .. }| {
                    let restore = |engines: &mut Engines| engines.functions.restore_locals(token);
                    server.scripting.with_engines(&server.settings(), restore);
                });
            }
        }
        self.release_saved_locals();
        outcome
    }

    /// Makes sure that a retry of the transaction cannot see this run's changes to the library's
    /// local variables. If a retry is possible, saves the variables and returns a token for the
    /// copy. If they cannot be saved, the transaction does any waiting now, before the function
    /// runs, so that it needs no retry later.
    fn prepare_for_restart(
        &mut self,
        txn: &mut LockedTxn<'_>,
        callback: Ref,
    ) -> Outcome<Option<Arc<()>>> {
        if txn.may_have_to_wait() {
            let Sandbox { vm, limit, .. } = &mut self.sandbox;
            let saved = vm.run(*limit, None, &mut || true, |lua| locals::save(lua, callback));
            if let Ok(Some(saved)) = saved {
                let token = Arc::new(());
                self.saved_locals.push((Arc::downgrade(&token), saved));
                return Ok(Some(token));
            }
        }
        txn.rule_out_waits()?;
        Ok(None)
    }

    /// Restores the local variables that were saved under `token`. Does nothing if the interpreter
    /// has been replaced since then.
    fn restore_locals(&mut self, token: Arc<()>) {
        let token = Arc::downgrade(&token);
        if let Some((_, saved)) = self.saved_locals.iter().find(|(owner, _)| owner.ptr_eq(&token)) {
            self.sandbox.vm.maintain(|lua| locals::restore(lua, *saved));
        }
    }

    /// Frees the copies that no rollback can need any more.
    fn release_saved_locals(&mut self) {
        for (_, saved) in self.saved_locals.extract_if(.., |(token, _)| token.strong_count() == 0) {
            self.sandbox.vm.maintain(|lua| lua.release(saved));
        }
    }

    /// Compiles and stores a library, and returns its name.
    pub fn load(
        &mut self,
        txn: &mut LockedTxn<'_>,
        source: &[u8],
        collision: Collision,
    ) -> Outcome<Vec<u8>> {
        let (name, _) = header::of_library(source)?;
        if collision == Collision::Refuse && self.libraries.contains_key(&name) {
            return Err(Error::quoting("ERR Library '", &name, "' already exists"));
        }
        self.restore(txn, [Ok(source)].into_iter(), collision).map(|()| name)
    }

    /// Checks that a library could be stored beside those checked before, and returns its name. This
    /// is for a scratch `Functions`, since it adds the library without storing it.
    pub fn vet(&mut self, source: &[u8]) -> Outcome<Vec<u8>> {
        // No client waits for this, and a busy machine must not fail a whole import.
        let library = self.compile(source, 20 * LOAD_TIME_MAX)?;
        self.sandbox.expect_room_to_keep(self.size + library.size())?;
        let name = library.name.clone();
        let added = BTreeMap::from([(name.clone(), library)]);
        self.displaced_by(&added, Collision::Refuse)?;
        for library in added.into_values() {
            self.link(library);
        }
        Ok(name)
    }

    /// Adds all the libraries or none.
    pub fn restore(
        &mut self,
        txn: &mut LockedTxn<'_>,
        sources: impl Iterator<Item = Outcome<impl AsRef<[u8]>>>,
        collision: Collision,
    ) -> Outcome {
        txn.run_alone();
        let mut added = BTreeMap::new();
        let checked = self.compile_all(sources, &mut added);
        let outgoing = match checked.and_then(|()| self.displaced_by(&added, collision)) {
            Ok(outgoing) => outgoing,
            Err(error) => {
                for library in added.values() {
                    self.release(&library.registered);
                }
                return Err(error);
            }
        };
        for name in &outgoing {
            self.delete(txn, name)?;
        }
        for library in added.into_values() {
            self.version = Some(libraries::set(txn, &library.name, Some(&library.source))?);
            self.link(library);
        }
        Ok(())
    }

    pub fn delete(&mut self, txn: &mut LockedTxn<'_>, name: &[u8]) -> Outcome {
        if !self.libraries.contains_key(name) {
            return Err("ERR Library not found".into());
        }
        txn.run_alone();
        self.version = Some(libraries::set(txn, name, None)?);
        self.unlink(name);
        Ok(())
    }

    /// Deletes all libraries. This works even if what is stored no longer fits the memory limit.
    pub fn flush(&mut self, txn: &mut LockedTxn<'_>) -> Outcome {
        for (name, _) in libraries::all(txn)? {
            libraries::set(txn, &name, None)?;
        }
        *self = Self::default();
        Ok(())
    }

    fn compile_all(
        &mut self,
        sources: impl Iterator<Item = Outcome<impl AsRef<[u8]>>>,
        added: &mut BTreeMap<Vec<u8>, Library>,
    ) -> Outcome {
        let mut size = self.size;
        for source in sources {
            let library = self.compile(source?.as_ref(), LOAD_TIME_MAX)?;
            size += library.size();
            if let Some(duplicate) = added.insert(library.name.clone(), library) {
                self.release(&duplicate.registered);
                return Err(Error::quoting("ERR Library '", &duplicate.name, "' already exists"));
            }
            self.sandbox.expect_room_to_keep(size)?;
        }
        Ok(())
    }

    /// The names of the libraries that `added` replaces. Fails if a name clashes.
    fn displaced_by(
        &self,
        added: &BTreeMap<Vec<u8>, Library>,
        collision: Collision,
    ) -> Outcome<Vec<Vec<u8>>> {
        let outgoing: Vec<_> = match collision {
            Collision::Flush => self.libraries().collect(),
            _ => added.keys().filter_map(|name| self.libraries.get(name)).collect(),
        };
        if let (Collision::Refuse, [library, ..]) = (collision, &*outgoing) {
            return Err(Error::quoting("ERR Library ", &library.name, " already exists"));
        }
        let freed = outgoing.iter().flat_map(|library| library.registered.functions.keys());
        let mut is_taken: HashMap<_, _> = freed.map(|key| (key, false)).collect();
        for (key, function) in added.values().flat_map(|library| &library.registered.functions) {
            if is_taken.insert(key, true).unwrap_or_else(|| self.functions.contains_key(key)) {
                return Err(Error::quoting("ERR Function ", &function.name, " already exists"));
            }
        }
        Ok(outgoing.iter().map(|library| library.name.clone()).collect())
    }

    fn compile(&mut self, source: &[u8], time_max: Duration) -> Outcome<Library> {
        let (name, code) = header::of_library(source)?;
        let mut registered = Registrations::default();
        let started = Instant::now();
        let Sandbox { vm, globals, limit } = &mut self.sandbox;
        vm.maintain(|lua| show_globals(lua, globals.loading));
        let has_time_left = &mut || started.elapsed() < time_max;
        let result = vm.run(*limit, Some(Host::Library(&mut registered)), has_time_left, |lua| {
            lua.compile(code, c"@user_function")?;
            lua.call(0, 0, None)
        });
        vm.maintain(|lua| show_globals(lua, globals.running));
        let failed = |text: &[u8]| Error::quoting("ERR Error registering functions: ", text, "");
        let error = match result {
            Ok(()) if registered.functions.is_empty() => "ERR No functions registered".into(),
            Ok(()) => return Ok(Library { name, source: source.to_vec(), registered }),
            Err(Failure::Syntax(text)) => {
                Error::quoting("ERR Error compiling function: ", &text, "")
            }
            Err(Failure::Raised(text, _)) => failed(&text),
            Err(Failure::Aborted(_)) => failed(b"ERR FUNCTION LOAD timeout"),
            Err(Failure::OutOfMemory) => Sandbox::OUT_OF_MEMORY.into(),
        };
        self.release(&registered);
        Err(error)
    }

    fn link(&mut self, library: Library) {
        self.functions.extend(library.registered.functions.clone());
        self.size += library.size();
        self.libraries.insert(library.name.clone(), library);
    }

    fn unlink(&mut self, name: &[u8]) {
        let Some(library) = self.libraries.remove(name) else { return };
        for key in library.registered.functions.keys() {
            self.functions.remove(key);
        }
        self.size -= library.size();
        self.release(&library.registered);
    }

    fn release(&mut self, registered: &Registrations) {
        for function in registered.functions.values() {
            self.sandbox.vm.maintain(|lua| lua.release(function.callback));
        }
    }
}
