//! One non-blocking client with one batch of requests in flight.

use std::io::{ErrorKind, Read, Write};
use std::net::{self, Ipv4Addr};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use mio::net::TcpStream;

use super::scanner::Scanner;

pub struct Connection {
    pub stream: TcpStream,
    pub unsent: Vec<u8>,
    /// Replies still to come for the batch.
    pub awaited: u64,
    sent_at: Instant,
    scanner: Scanner,
    unfinished_line: Vec<u8>,
}

impl Connection {
    pub fn open(port: u16, scanner: Scanner) -> Result<Self> {
        let stream = net::TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream: TcpStream::from_std(stream),
            unsent: Vec::new(),
            awaited: 0,
            sent_at: Instant::now(),
            scanner,
            unfinished_line: Vec::new(),
        })
    }

    /// Starts the clock for the `requests` in `unsent`.
    pub fn begin_batch(&mut self, requests: u64) {
        (self.awaited, self.sent_at) = (requests, Instant::now());
    }

    /// Sends as much as the socket takes.
    pub fn send(&mut self) -> Result<()> {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                written => self.unsent.drain(..written.context("cannot send to the server")?),
            };
        }
        Ok(())
    }

    /// Reads all that has arrived, and records each reply's nanoseconds since its batch began.
    pub fn receive(&mut self, buffer: &mut [u8], latencies: &mut Histogram<u64>) -> Result<()> {
        loop {
            let kept = self.unfinished_line.len();
            buffer[..kept].copy_from_slice(&self.unfinished_line);
            let read = match self.stream.read(&mut buffer[kept..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                read => read.context("cannot read from the server")?,
            };
            ensure!(read > 0, "the server closed the connection");
            let (replies, rest) = self.scanner.scan(&buffer[..kept + read])?;
            rest.clone_into(&mut self.unfinished_line);
            if replies > 0 {
                self.awaited = self.awaited.checked_sub(replies).context("a surplus reply")?;
                latencies.record_n(self.sent_at.elapsed().as_nanos() as u64, replies)?;
            }
            // A short read has emptied the socket, which saves asking again.
            if kept + read < buffer.len() {
                return Ok(());
            }
        }
    }
}
