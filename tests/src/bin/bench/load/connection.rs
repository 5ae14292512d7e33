//! One non-blocking client with one batch of requests in flight.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{self, Ipv4Addr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use mio::net::TcpStream;
use rustls::{ClientConnection, Stream};
use thermocline_tests::Reply;
use thermocline_tests::client::encode;

use super::scanner::Scanner;
use super::{Load, PATIENCE};

pub struct Connection {
    pub stream: TcpStream,
    tls: Option<Box<ClientConnection>>,
    pub unsent: Vec<u8>,
    /// Replies still to come for the batch.
    pub awaited: u64,
    /// How many requests the latest batch had.
    batch: u64,
    sent_at: Instant,
    /// How long each of them took, once all are answered.
    pace: Option<Duration>,
    scanner: Scanner,
    unfinished_line: Vec<u8>,
}

impl Connection {
    pub fn open(port: u16, load: &Load) -> Result<Self> {
        let mut stream = net::TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut tls = None;
        if let Some(config) = load.tls {
            let mut session = ClientConnection::new(config.clone(), "localhost".try_into()?)?;
            session.complete_io(&mut stream)?;
            tls = Some(Box::new(session));
        }
        for command in load.greeting {
            let mut frame = Vec::new();
            encode(command, &mut frame);
            stream.write_all(&frame)?;
            let reply = Reply::read(&mut BufReader::new(&stream))?;
            ensure!(!reply.is_error(), "the server answered {reply}");
        }
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream: TcpStream::from_std(stream),
            tls,
            unsent: Vec::new(),
            awaited: 0,
            batch: 0,
            sent_at: Instant::now(),
            pace: None,
            scanner: Scanner::new(load.nulls),
            unfinished_line: Vec::new(),
        })
    }

    /// How many requests are likely to be answered within `time`, but at least one.
    pub fn requests_within(&self, time: Duration) -> u64 {
        self.pace.map_or(1, |pace| (time.div_duration_f64(pace) as u64).max(1))
    }

    /// Starts the clock for the `requests` in `unsent`.
    pub fn begin_batch(&mut self, requests: u64) {
        self.awaited = requests;
        self.batch = requests;
        self.sent_at = Instant::now();
    }

    /// Sends as much as the socket takes.
    pub fn send(&mut self) -> Result<()> {
        match self.write_unsent() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            written => written.context("cannot send to the server"),
        }
    }

    fn write_unsent(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let written = match &mut self.tls {
                Some(tls) => Stream::new(&mut **tls, &mut self.stream).write(&self.unsent)?,
                None => self.stream.write(&self.unsent)?,
            };
            self.unsent.drain(..written);
        }
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.stream)?;
        }
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => Stream::new(&mut **tls, &mut self.stream).read(buffer),
            None => self.stream.read(buffer),
        }
    }

    /// Reads all that has arrived, and records each reply's nanoseconds since its batch began.
    pub fn receive(&mut self, buffer: &mut [u8], latencies: &mut Histogram<u64>) -> Result<()> {
        loop {
            let kept = self.unfinished_line.len();
            buffer[..kept].copy_from_slice(&self.unfinished_line);
            let read = match self.read(&mut buffer[kept..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                read => read.context("cannot read from the server")?,
            };
            ensure!(read > 0, "the server closed the connection");
            let (replies, rest) = self.scanner.scan(&buffer[..kept + read])?;
            rest.clone_into(&mut self.unfinished_line);
            if replies > 0 {
                self.awaited = self.awaited.checked_sub(replies).context("a surplus reply")?;
                let elapsed = self.sent_at.elapsed();
                latencies.record_n(elapsed.as_nanos() as u64, replies)?;
                if self.awaited == 0 {
                    self.pace = Some(elapsed / self.batch as u32);
                }
            }
            // A short read has emptied the socket, which saves asking again.
            if kept + read < buffer.len() && self.tls.is_none() {
                return Ok(());
            }
        }
    }
}
