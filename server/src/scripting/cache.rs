//! The compiled scripts of `EVAL` and `SCRIPT LOAD`.

use std::sync::Arc;

use foldhash::HashMap;
use lru::LruCache;
use sha1::{Digest as _, Sha1};

use super::header::{self, ScriptFlags};
use super::lua::{Failure, Ref};
use super::run::{Callee, Invocation};
use super::sandbox::Sandbox;
use super::stall::Kind;
use crate::state::clients::output::Output;
use crate::state::command::{Error, Outcome, Scope};

/// The most scripts that `EVAL` keeps, as in Redis. Their sources may also take no more than an
/// eighth of the memory limit.
const EVALUATED_MAX: usize = 500;

/// A SHA-1 in lower-case hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 40]);

impl Digest {
    pub fn of(source: &[u8]) -> Self {
        let hash = Sha1::digest(source);
        let nibble = |at: usize| usize::from(hash[at / 2] >> (4 - at % 2 * 4) & 15);
        Self(std::array::from_fn(|at| b"0123456789abcdef"[nibble(at)]))
    }

    /// A digest as a client gives it, in any letter case.
    pub fn parse(text: &[u8]) -> Option<Self> {
        Some(Self(<[u8; 40]>::try_from(text).ok()?.map(|byte| byte.to_ascii_lowercase())))
    }
}

struct Script {
    function: Ref,
    flags: Option<ScriptFlags>,
    /// A spare interpreter compiles this again. Its size also serves as an estimate of the code's.
    source: Arc<[u8]>,
}

pub struct Cache {
    pub(super) sandbox: Sandbox,
    /// The scripts from `SCRIPT LOAD`, which are never evicted.
    loaded: HashMap<Digest, Script>,
    loaded_size: usize,
    /// The scripts from `EVAL`.
    evaluated: LruCache<Digest, Script>,
    evaluated_size: usize,
    pub(super) evicted: u64,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            sandbox: Sandbox::default(),
            loaded: HashMap::default(),
            loaded_size: 0,
            evaluated: LruCache::unbounded(),
            evaluated_size: 0,
            evicted: 0,
        }
    }
}

impl Cache {
    pub(super) fn len(&self) -> usize {
        self.loaded.len() + self.evaluated.len()
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.loaded.contains_key(digest) || self.evaluated.contains(digest)
    }

    /// Empties the cache, and returns the old one.
    pub fn flush(&mut self) -> Self {
        std::mem::replace(self, Self { evicted: self.evicted, ..Self::default() })
    }

    /// Keeps a script until `SCRIPT FLUSH`.
    pub fn load(&mut self, source: &[u8]) -> Outcome<Digest> {
        let digest = Digest::of(source);
        if !self.loaded.contains_key(&digest) {
            self.sandbox.expect_room_to_keep(self.loaded_size + source.len())?;
            let script = match self.evaluated.pop(&digest) {
                Some(script) => {
                    self.evaluated_size -= script.source.len();
                    script
                }
                None => self.compile(source)?,
            };
            self.loaded_size += source.len();
            self.loaded.insert(digest, script);
        }
        Ok(digest)
    }

    /// Keeps a script for as long as it is among the most recently used.
    pub fn remember(&mut self, source: &[u8]) -> Outcome<Digest> {
        let digest = Digest::of(source);
        if self.contains(&digest) {
            return Ok(digest);
        }
        let script = self.compile(source)?;
        self.evaluated_size += script.source.len();
        while (self.evaluated.len() >= EVALUATED_MAX
            || self.evaluated_size > self.sandbox.limit / 8)
            && let Some((_, oldest)) = self.evaluated.pop_lru()
        {
            self.sandbox.vm.maintain(|lua| lua.release(oldest.function));
            self.evaluated_size -= oldest.source.len();
            self.evicted += 1;
        }
        self.evaluated.put(digest, script);
        Ok(digest)
    }

    fn compile(&mut self, source: &[u8]) -> Outcome<Script> {
        let (flags, code) = header::of_script(source)?;
        let compiled = self.sandbox.vm.run(self.sandbox.limit, None, &mut |_| true, |lua| {
            lua.compile(code, c"@user_script")?;
            lua.retain()
        });
        match compiled {
            Ok(function) => Ok(Script { function, flags, source: source.into() }),
            Err(Failure::Syntax(text) | Failure::Raised(text, _)) => {
                Err(Error::quoting("ERR Error compiling script (new function): ", &text, ""))
            }
            Err(_) => Err(Sandbox::OUT_OF_MEMORY.into()),
        }
    }

    pub const NO_SCRIPT: &str = "NOSCRIPT No matching script. Please use EVAL.";

    fn find(&mut self, digest: Digest) -> Outcome<&Script> {
        let script = self.loaded.get(&digest).or_else(|| self.evaluated.get(&digest));
        Ok(script.ok_or(Self::NO_SCRIPT)?)
    }

    pub(super) fn source(&mut self, digest: Digest) -> Outcome<Arc<[u8]>> {
        Ok(self.find(digest)?.source.clone())
    }

    pub(super) fn run(
        &mut self,
        scope: &mut Scope<'_, '_>,
        digest: Digest,
        invocation: Invocation<'_>,
        out: &mut Output,
    ) -> Outcome {
        let Script { function, flags, .. } = *self.find(digest)?;
        let callee = Callee { kind: Kind::Script, name: &digest.0, function, flags };
        self.sandbox.run(scope, callee, invocation, out)
    }
}
