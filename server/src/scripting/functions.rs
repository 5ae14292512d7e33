//! Function libraries.
//!
//! The store holds their sources, and is the truth. What is compiled here carries the version of
//! the store's libraries that it stands for, so after a start or a rollback it catches up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;
use thermocline_storage::Txn;

use super::Host;
use super::header::{self, ScriptFlags};
use super::lua::{Failure, Ref};
use super::run::{Callee, Invocation};
use super::sandbox::{Sandbox, show_globals};
use super::stall::Kind;
use crate::command::{Context, Error, Outcome};
use crate::output::Output;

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
    /// By name in lower case.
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

/// What becomes of the libraries that are there when others are added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collision {
    Refuse,
    Replace,
    /// All go, whatever their names.
    Flush,
}

#[derive(Default)]
pub struct Functions {
    pub(super) sandbox: Sandbox,
    libraries: BTreeMap<Vec<u8>, Library>,
    /// Of all libraries, by name in lower case.
    functions: HashMap<Vec<u8>, Arc<Function>>,
    size: usize,
    /// `None` while they match no version.
    version: Option<u64>,
}

impl Functions {
    pub(super) fn len(&self) -> usize {
        self.functions.len()
    }

    pub fn libraries(&self) -> impl ExactSizeIterator<Item = &Library> {
        self.libraries.values()
    }

    /// Comes before any other use but [`Functions::flush`].
    pub fn catch_up(&mut self, txn: &mut Txn<'_>) -> Outcome {
        if !txn.may_load() {
            txn.run_alone();
        }
        let version = Some(txn.libraries_version()?);
        if self.version == version {
            return Ok(());
        }
        self.version = None;
        let stored: BTreeMap<_, _> = txn.libraries()?.into_iter().collect();
        let is_current =
            |it: &Library| stored.get(&it.name).is_some_and(|source| **source == it.source);
        let stale = self.libraries().filter(|it| !is_current(it)).map(|it| it.name.clone());
        stale.collect::<Vec<_>>().iter().for_each(|name| self.unlink(name));
        for (name, source) in &stored {
            if !self.libraries.contains_key(name) {
                // It finished once, and sees nothing that could make it run differently.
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
        self.sandbox.run(context, callee, invocation, out)
    }

    /// Returns the library's name.
    pub fn load(
        &mut self,
        txn: &mut Txn<'_>,
        source: &[u8],
        collision: Collision,
    ) -> Outcome<Vec<u8>> {
        let (name, _) = header::of_library(source)?;
        if collision == Collision::Refuse && self.libraries.contains_key(&name) {
            return Err(Error::quoting("ERR Library '", &name, "' already exists"));
        }
        self.restore(txn, [Ok(source)].into_iter(), collision).map(|()| name)
    }

    /// Adds a library to functions that stand for no store, to see whether a store could have it
    /// beside the others. Returns its name.
    pub fn vet(&mut self, source: &[u8]) -> Outcome<Vec<u8>> {
        // Nobody waits for this, and a busy machine must not fail a whole load.
        let library = self.compile(source, 20 * LOAD_TIME_MAX)?;
        self.sandbox.expect_room_to_keep(self.size + library.size())?;
        let name = library.name.clone();
        let added = BTreeMap::from([(name.clone(), library)]);
        self.make_way(&added, Collision::Refuse)?;
        added.into_values().for_each(|library| self.link(library));
        Ok(name)
    }

    /// Adds all the libraries or none.
    pub fn restore(
        &mut self,
        txn: &mut Txn<'_>,
        sources: impl Iterator<Item = Outcome<impl AsRef<[u8]>>>,
        collision: Collision,
    ) -> Outcome {
        txn.run_alone();
        let mut added = BTreeMap::new();
        let checked = self.compile_all(sources, &mut added);
        let outgoing = match checked.and_then(|()| self.make_way(&added, collision)) {
            Ok(outgoing) => outgoing,
            Err(error) => {
                added.values().for_each(|library| self.release(&library.registered));
                return Err(error);
            }
        };
        outgoing.iter().try_for_each(|name| self.delete(txn, name))?;
        for library in added.into_values() {
            self.version = Some(txn.set_library(&library.name, Some(&library.source))?);
            self.link(library);
        }
        Ok(())
    }

    pub fn delete(&mut self, txn: &mut Txn<'_>, name: &[u8]) -> Outcome {
        if !self.libraries.contains_key(name) {
            return Err("ERR Library not found".into());
        }
        txn.run_alone();
        self.version = Some(txn.set_library(name, None)?);
        self.unlink(name);
        Ok(())
    }

    /// Works even if what is stored no longer fits the memory limit.
    pub fn flush(&mut self, txn: &mut Txn<'_>) -> Outcome {
        for (name, _) in txn.libraries()? {
            txn.set_library(&name, None)?;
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
            if let Some(twin) = added.insert(library.name.clone(), library) {
                self.release(&twin.registered);
                return Err(Error::quoting("ERR Library '", &twin.name, "' already exists"));
            }
            self.sandbox.expect_room_to_keep(size)?;
        }
        Ok(())
    }

    /// The names of the libraries that have to go for `added` to come.
    fn make_way(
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
        let (mut registered, started) = (Registrations::default(), Instant::now());
        let Sandbox { vm, parts, limit } = &mut self.sandbox;
        show_globals(vm.unprotected(), parts.library_globals);
        let pulse = &mut || started.elapsed() < time_max;
        let result = vm.run(*limit, Host::Library(&mut registered), pulse, |lua| {
            lua.try_compile(code, c"@user_function")?;
            lua.call(0, 0);
            Ok(())
        });
        show_globals(vm.unprotected(), parts.globals);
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
        library.registered.functions.keys().for_each(|key| drop(self.functions.remove(key)));
        self.size -= library.size();
        self.release(&library.registered);
    }

    fn release(&mut self, registered: &Registrations) {
        let lua = self.sandbox.vm.unprotected();
        registered.functions.values().for_each(|function| lua.release(function.callback));
    }
}
