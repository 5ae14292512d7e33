//! The load generator. It shares the machine with the server, so it is one thread that allocates
//! nothing per request.
//!
//! As in `redis-benchmark`, each client sends a batch, waits for all its replies, and sends the
//! next. A stall therefore shows in the maximum latency more than in the percentiles.

mod connection;
mod request;
mod scanner;

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use mio::{Events, Interest, Poll, Token};
use rustls::ClientConfig;

use self::connection::Connection;
pub use self::request::{Argument, Command, Request};
pub use self::scanner::Nulls;
use crate::sample::{Metric, Sample};

/// How long a server may stay silent before it has failed.
pub const PATIENCE: Duration = Duration::from_secs(300);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// What a request is made from, or several that one client sends in a row.
pub struct Turn {
    /// Counts the load's turns from 0.
    pub number: u64,
    pub client: usize,
    pub random: fastrand::Rng,
}

impl Turn {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.random.u64(..bound)
    }
}

/// Clients and their pipeline depth. The load ends at the first of its limits.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    clients: usize,
    pub depth: u64,
    requests: u64,
    time: Duration,
    is_over: &'a dyn Fn() -> bool,
    nulls: Nulls,
    batch_time: Option<Duration>,
    greeting: &'a [Command],
    tls: Option<&'a Arc<ClientConfig>>,
}

impl<'a> Load<'a> {
    pub const SINGLE: Self = Self::new(1, 1);
    pub const UNPIPELINED: Self = Self::new(50, 1);
    pub const PIPELINED: Self = Self::new(50, 16);

    pub const fn new(clients: usize, depth: u64) -> Self {
        Self {
            clients,
            depth,
            requests: u64::MAX,
            time: Duration::MAX,
            is_over: &|| false,
            nulls: Nulls::Refused,
            batch_time: None,
            greeting: &[],
            tls: None,
        }
    }

    pub fn requests(self, requests: u64) -> Self {
        Self { requests, ..self }
    }

    pub fn lasting(self, time: Duration) -> Self {
        Self { time, ..self }
    }

    pub fn with_nulls(self, nulls: Nulls) -> Self {
        Self { nulls, ..self }
    }

    /// Has a client send fewer requests at once, if so many would take longer than `batch_time`.
    pub fn pacing(self, batch_time: Duration) -> Self {
        Self { batch_time: Some(batch_time), ..self }
    }

    /// Has each client send these commands first, untimed. They are sent without TLS.
    pub fn greeting(self, greeting: &'a [Command]) -> Self {
        Self { greeting, ..self }
    }

    pub fn over_tls(self, config: &'a Arc<ClientConfig>) -> Self {
        Self { tls: Some(config), ..self }
    }

    pub fn until(self, is_over: &'a dyn Fn() -> bool) -> Self {
        Self { is_over, ..self }
    }

    /// Sends what `make` builds to a loopback port, and measures the replies.
    pub fn send(
        self,
        port: u16,
        seed: u64,
        make: impl FnMut(&mut Request, &mut Turn),
    ) -> Result<Sample> {
        self.connect(port)?.send(seed, make)
    }

    pub fn connect(self, port: u16) -> Result<Clients<'a>> {
        let poll = Poll::new()?;
        let mut connections = Vec::new();
        for index in 0..self.clients {
            let mut connection = Connection::open(port, &self)?;
            poll.registry().register(&mut connection.stream, Token(index), Interest::READABLE)?;
            connections.push(connection);
        }
        Ok(Clients { load: self, poll, connections })
    }
}

/// The connections of a load, which can send it again and again.
pub struct Clients<'a> {
    load: Load<'a>,
    poll: Poll,
    connections: Vec<Connection>,
}

impl Clients<'_> {
    pub fn send(
        &mut self,
        seed: u64,
        mut make: impl FnMut(&mut Request, &mut Turn),
    ) -> Result<Sample> {
        let Self { load, poll, connections } = self;
        for (index, connection) in connections.iter_mut().enumerate() {
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry().reregister(&mut connection.stream, Token(index), interest)?;
        }
        let mut events = Events::with_capacity(load.clients);
        let mut buffer = vec![0; 64 << 10];
        let mut latencies = Histogram::new(3)?;
        let mut request = Request::default();
        let mut turn = Turn { number: 0, client: 0, random: fastrand::Rng::with_seed(seed) };

        let started = Instant::now();
        let mut progress_due = PROGRESS_INTERVAL;
        let mut limit = load.requests;
        let mut sent = 0;
        while turn.number < limit || latencies.len() < sent {
            // An idle socket is writable, and that event starts its first batch.
            match poll.poll(&mut events, Some(PATIENCE)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                polled => polled?,
            }
            ensure!(!events.is_empty(), "the server was silent for {PATIENCE:?}");
            for event in &events {
                let connection = &mut connections[event.token().0];
                if event.is_readable() {
                    connection.receive(&mut buffer, &mut latencies)?;
                }
                if connection.awaited == 0 {
                    let paced = load.batch_time.map(|time| connection.requests_within(time));
                    let depth = load.depth.min(paced.unwrap_or(u64::MAX));
                    turn.client = event.token().0;
                    while request.commands() < depth && turn.number < limit {
                        make(&mut request, &mut turn);
                        request.end_command();
                        turn.number += 1;
                    }
                    let batch = request.take(&mut connection.unsent);
                    connection.begin_batch(batch);
                    sent += batch;
                }
                connection.send()?;
            }
            let elapsed = started.elapsed();
            if elapsed >= load.time || (load.is_over)() {
                limit = turn.number;
            } else if elapsed >= progress_due && limit < u64::MAX {
                eprintln!("    {}% after {} s", 100 * turn.number / limit, elapsed.as_secs());
                progress_due += PROGRESS_INTERVAL;
            }
        }
        Ok(summarize(&latencies, started.elapsed()))
    }
}

fn summarize(latencies: &Histogram<u64>, elapsed: Duration) -> Sample {
    let seconds_at = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e9;
    Sample::default()
        .with(Metric::Requests, latencies.len() as f64)
        .with(Metric::Rate, latencies.len() as f64 / elapsed.as_secs_f64())
        .with(Metric::Mean, latencies.mean() / 1e9)
        .with(Metric::Median, seconds_at(0.5))
        .with(Metric::P99, seconds_at(0.99))
        .with(Metric::P999, seconds_at(0.999))
        .with(Metric::Slowest, seconds_at(1.0))
}
