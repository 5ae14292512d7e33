//! Function libraries.
//!
//! The store holds the libraries' sources, and the compiled libraries here are only a cache. The
//! cache records which version of the sources it was compiled from, so that it can catch up after
//! start-up or a rollback.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use thermocline_storage::{LockedTxn, Stop, Txn, libraries};

use super::header::{self, ScriptFlags};
use super::lua::{Failure, Lua, Ref};
use super::run::{Callee, Invocation};
use super::sandbox::{Sandbox, show_globals};
use super::stall::Kind;
use super::{Host, locals};
use crate::state::clients::output::Output;
use crate::state::command::{Context, Error, Outcome, Scope};

const LOAD_TIME_MAX: Duration = Duration::from_millis(500);

/// So few values of a library's variables are saved before every call.
const FEW_VALUES_MAX: usize = 128;

/// A function that has kept the lock for this long has the rest saved too, from then on.
const ALONE_TIME_MAX: Duration = Duration::from_millis(2);

/// When the variables that a function can reach are saved, so that it can start again. If they are
/// not, it runs alone.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Saving {
    /// They never change, so any interpreter can run the function.
    Needless,
    IfFew,
    /// They are many, and the function has been quick so far.
    UntilSlow,
    Always,
    /// They have once been too many, or could not be copied.
    OnlyBesideLocks,
}

pub struct Function {
    pub name: Vec<u8>,
    pub description: Option<Vec<u8>>,
    pub flags: ScriptFlags,
    pub callback: Ref,
    saving: Mutex<Saving>,
}

impl Function {
    pub fn new(
        name: Vec<u8>,
        description: Option<Vec<u8>>,
        flags: ScriptFlags,
        callback: Ref,
    ) -> Self {
        Self { name, description, flags, callback, saving: Saving::IfFew.into() }
    }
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
    pub source: Arc<[u8]>,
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
    pub(super) version: Option<u64>,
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
            if stored.get(&library.name).is_none_or(|source| **source != *library.source) {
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

    /// The source of a function's library, unless the function needs this interpreter's variables.
    pub(super) fn portable_source(&self, function: &Function) -> Option<Arc<[u8]>> {
        if *function.saving.lock() != Saving::Needless {
            return None;
        }
        let key = function.name.to_ascii_lowercase();
        let library = self.libraries().find(|it| it.registered.functions.contains_key(&key));
        library.map(|library| library.source.clone())
    }

    /// Finds a function in a spare interpreter, which compiles its library's `source` if need be.
    pub(super) fn find_in_spare(
        &mut self,
        name: &[u8],
        source: &[u8],
        version: Option<u64>,
    ) -> Outcome<Arc<Function>> {
        if self.version != version {
            for name in Vec::from_iter(self.libraries.keys().cloned()) {
                self.unlink(&name);
            }
            self.version = version;
        }
        if self.find(name).is_err() {
            let library = self.compile(source, Duration::MAX)?;
            self.link(library);
        }
        self.find(name)
    }

    pub(super) fn run(
        &mut self,
        scope: &mut Scope<'_, '_>,
        function: &Function,
        invocation: Invocation<'_>,
        out: &mut Output,
    ) -> Outcome {
        let Function { name, flags, callback, .. } = function;
        let callee =
            Callee { kind: Kind::Function, name, function: *callback, flags: Some(*flags) };
        let token = self.prepare_for_restart(scope.txn, function)?;
        let alone_since = scope.txn.is_alone().then(Instant::now);
        let outcome = self.sandbox.run(scope, callee, invocation, out);
        if alone_since.is_some_and(|since| since.elapsed() > ALONE_TIME_MAX)
            && let saving @ Saving::UntilSlow = &mut *function.saving.lock()
        {
            *saving = Saving::Always;
        }
        if let Some(token) = token {
            if outcome.as_ref().is_err_and(Error::is_retry) {
                self.restore_locals(token);
            } else {
                // The transaction may still be rolled back and retried, so the local variables must
                // be restored in that case too.
                scope.on_rollback(|Context { server, .. }| {
                    server
                        .scripting
                        .with_functions(&server.settings(), |it| it.restore_locals(token));
                });
            }
        }
        self.release_saved_locals();
        outcome
    }

    /// Makes sure that a retry of the transaction cannot see this run's changes to the library's
    /// local variables. It saves them and returns a token for the copy. Or else the transaction does
    /// any waiting now, before the function runs, and goes on alone, so that it needs no retry.
    fn prepare_for_restart(
        &mut self,
        txn: &mut Txn<'_>,
        function: &Function,
    ) -> Outcome<Option<Arc<()>>> {
        let saving = &mut *function.saving.lock();
        let values_max = match *saving {
            Saving::Needless => return Ok(None),
            _ if txn.locked().is_none_or(LockedTxn::may_have_to_wait) => locals::VALUES_MAX,
            _ if txn.is_alone() => 0,
            Saving::IfFew => FEW_VALUES_MAX,
            Saving::Always => locals::VALUES_MAX,
            Saving::UntilSlow | Saving::OnlyBesideLocks => 0,
        };
        if values_max > 0 {
            let Sandbox { vm, limit, .. } = &mut self.sandbox;
            let save = |lua: &mut Lua<'_>| locals::save(lua, function.callback, values_max);
            if let Ok(Some(saved)) = vm.run(*limit, None, &mut |_| true, save) {
                let token = Arc::new(());
                self.saved_locals.push((Arc::downgrade(&token), saved));
                return Ok(Some(token));
            }
            let were_few_tried = values_max == FEW_VALUES_MAX;
            *saving = if were_few_tried { Saving::UntilSlow } else { Saving::OnlyBesideLocks };
        }
        let txn = txn.locked().ok_or(Stop::Detach)?;
        txn.rule_out_waits()?;
        txn.run_alone();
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
        let has_time_left = &mut |_| started.elapsed() < time_max;
        let result = vm.run(*limit, Some(Host::Library(&mut registered)), has_time_left, |lua| {
            lua.compile(code, c"@user_function")?;
            let may_assign = lua.may_assign_captured();
            lua.call(0, 0, None).map(|()| may_assign)
        });
        vm.maintain(|lua| show_globals(lua, globals.running));
        let failed = |text: &[u8]| Error::quoting("ERR Error registering functions: ", text, "");
        let error = match result {
            Ok(_) if registered.functions.is_empty() => "ERR No functions registered".into(),
            Ok(may_assign) => {
                for function in registered.functions.values() {
                    if vm.maintain(|lua| locals::are_constant(lua, function.callback, may_assign)) {
                        *function.saving.lock() = Saving::Needless;
                    }
                }
                return Ok(Library { name, source: source.into(), registered });
            }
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
