//! Where the binaries are: the one under test, and the peers that it is compared with.

use std::io::{Write, stderr};
use std::path::PathBuf;
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use crate::Program;

const REDIS: &str = "redis-server-8.8.0";
const VALKEY: &str = "valkey-server-9.1.0";
const KVROCKS: &str = "kvrocks-2.14.0";
const SEAWEEDFS: &str = "seaweedfs-4.18";
const ETCD: &str = "etcd-3.4.16";

/// The path of a program's binary, or an error that says how to get it.
pub fn binary(program: Program) -> Result<PathBuf> {
    match program {
        Program::Thermocline => thermocline(),
        Program::Redis => redis_tool("redis-server"),
        Program::Valkey => installed(VALKEY, "valkey-server"),
        Program::Kvrocks => installed(KVROCKS, "kvrocks"),
    }
}

/// The path of a tool that comes with Redis, such as `redis-cli` or `redis-benchmark`.
pub fn redis_tool(name: &str) -> Result<PathBuf> {
    installed(REDIS, name)
}

/// The path of SeaweedFS, which serves S3.
pub fn seaweedfs() -> Result<PathBuf> {
    installed(SEAWEEDFS, "weed")
}

pub fn prometheus() -> Result<PathBuf> {
    installed("prometheus-2.34.0", "prometheus")
}

pub fn compose() -> Result<PathBuf> {
    installed("docker-compose-5.5.1", "docker-compose")
}

pub fn kubectl() -> Result<PathBuf> {
    installed("kubernetes-client-1.34.3", "kubectl")
}

pub fn kube_apiserver() -> Result<PathBuf> {
    installed("kubernetes-server-1.34.3", "kube-apiserver")
}

/// The etcd on the `PATH`, or else the one that the set-up installs.
pub fn etcd() -> Result<PathBuf> {
    on_path("etcd").or_else(|_| installed(ETCD, "etcd"))
}

pub fn on_path(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|folder| folder.join(name)).find(|it| it.is_file());
    found.with_context(|| format!("{name} is not on the PATH"))
}

/// Whether the calling test must be skipped for lack of `peer`. In CI that is an error instead.
pub fn skip_without(peer: Program) -> Result<bool> {
    skip_unless(binary(peer))
}

/// As `skip_without`, for any program that was looked for.
pub fn skip_unless(found: Result<PathBuf>) -> Result<bool> {
    let Err(missing) = found else { return Ok(false) };
    ensure!(variable("CI").is_none(), "{missing}, and no test is skipped in CI");
    // The line must show although the test passes, and the runner captures only the print macros.
    let line = format!("{}: SKIPPED: {missing}\n", thread::current().name().unwrap_or("test"));
    stderr().write_all(line.as_bytes())?;
    Ok(true)
}

fn thermocline() -> Result<PathBuf> {
    let path = match variable("THERMOCLINE_BIN") {
        Some(path) => path,
        None => {
            // Tests run from `target/PROFILE/deps`, and other binaries from `target/PROFILE`.
            let mut folder = env::current_exe()?;
            folder.pop();
            if folder.ends_with("deps") {
                folder.pop();
            }
            folder.join("thermocline")
        }
    };
    ensure!(
        path.is_file(),
        "{} is missing: run `make test` or `cargo build`, or set THERMOCLINE_BIN",
        path.display()
    );
    Ok(path)
}

fn installed(prefix: &str, name: &str) -> Result<PathBuf> {
    let cache = variable("THERMOCLINE_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("thermocline")))
        .or_else(|| Some(env::home_dir()?.join(".cache/thermocline")))
        .context("there is no home directory: set THERMOCLINE_CACHE")?;
    installed_at(cache.join(prefix).join("bin").join(name))
}

/// The path of a program that the set-up installs, or an error that says how to get it.
pub fn installed_at(path: PathBuf) -> Result<PathBuf> {
    ensure!(path.is_file(), "{} is missing (`make test` installs it)", path.display());
    Ok(path)
}

/// An empty variable counts as unset, as in the shell's `${NAME:-default}`.
fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
