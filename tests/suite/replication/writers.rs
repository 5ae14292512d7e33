//! Clients that write throughout a change of primaries, to whichever server lets them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Reply};

static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

pub fn log_in(port: u16, password: Option<&str>) -> Result<Client> {
    let mut client = Client::connect(port)?;
    if let Some(password) = password {
        anyhow::ensure!(
            client.call(&["AUTH", password])? == Reply::ok(),
            "the password is refused"
        );
    }
    Ok(client)
}

#[derive(Default)]
struct Shared {
    is_done: AtomicBool,
    acknowledged: AtomicU64,
}

pub struct Writers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<Vec<u64>>>,
}

/// The members of the set `written` that a server has acknowledged.
pub struct Written(Vec<u64>);

impl Writers {
    /// Each port has a writer of its own, so a server that should refuse writes is tried as well.
    pub fn start(ports: &[u16], password: Option<&'static str>) -> Result<Self> {
        let mut writers = Self { shared: Arc::default(), threads: Vec::new() };
        for &port in ports {
            let shared = writers.shared.clone();
            writers.threads.push(thread::spawn(move || write(port, password, &shared)));
        }
        writers.wait_for_more()?;
        Ok(writers)
    }

    fn wait_for_more(&self) -> Result<()> {
        let count = || self.shared.acknowledged.load(Relaxed);
        let wanted = count() + 50;
        wait_for("acknowledged writes", || Ok((count() >= wanted).then_some(())))
    }

    /// Lets them write some more first.
    pub fn stop(mut self) -> Result<Written> {
        self.wait_for_more()?;
        self.shared.is_done.store(true, Relaxed);
        Ok(Written(
            self.threads.drain(..).flat_map(|it| it.join().expect("a writer panicked")).collect(),
        ))
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.is_done.store(true, Relaxed);
    }
}

fn write(port: u16, password: Option<&str>, shared: &Shared) -> Vec<u64> {
    let (mut connection, mut acknowledged) = (None, Vec::new());
    while !shared.is_done.load(Relaxed) {
        // Paced, so that unoptimised replicas keep up.
        thread::sleep(Duration::from_millis(2));
        let Some(mut client) = connection.take().or_else(|| log_in(port, password).ok()) else {
            continue;
        };
        let number = LAST_NUMBER.fetch_add(1, Relaxed);
        let Ok(reply) = client.run(&format!("SADD written {number}")) else { continue };
        if !reply.is_error() {
            acknowledged.push(number);
            shared.acknowledged.fetch_add(1, Relaxed);
        }
        connection = Some(client);
    }
    acknowledged
}

impl Written {
    pub fn assert_kept(&self, client: &mut Client) -> Result<()> {
        let members = client.run("SMEMBERS written")?;
        let kept = members.items()?.iter().map(Reply::text).collect::<Result<HashSet<_>>>()?;
        let lost = self.0.iter().filter(|number| !kept.contains(&*number.to_string())).count();
        assert_eq!(lost, 0, "of {} acknowledged writes", self.0.len());
        Ok(())
    }
}
