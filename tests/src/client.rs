//! A blocking RESP2 and RESP3 client for loopback servers.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::Reply;
use crate::process::PATIENCE;

pub struct Client {
    stream: BufReader<TcpStream>,
    unsent: Vec<u8>,
}

impl Client {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        let client =
            Self { stream: BufReader::with_capacity(64 << 10, stream), unsent: Vec::new() };
        client.set_timeout(*PATIENCE)?;
        Ok(client)
    }

    /// Sets how long one read or write may block.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.stream.get_ref().set_read_timeout(Some(timeout))?;
        Ok(self.stream.get_ref().set_write_timeout(Some(timeout))?)
    }

    /// Queues a command. The next `flush` or `read` sends the whole queue as one pipeline.
    pub fn send(&mut self, args: &[impl AsRef<[u8]>]) {
        encode(args, &mut self.unsent);
    }

    /// Queues bytes as they are.
    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.unsent.extend_from_slice(bytes);
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = self.stream.get_mut().write_all(&self.unsent);
        self.unsent.clear();
        written.context("cannot send to the server")
    }

    /// Reads the next reply. An error reply is a reply; `Err` means that the connection failed.
    pub fn read(&mut self) -> Result<Reply> {
        self.flush()?;
        Reply::read(&mut self.stream).context("no reply from the server")
    }

    pub fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Result<Reply> {
        self.send(args);
        self.read()
    }

    /// Calls a command written as in `redis-cli`, such as `SET greeting "hello there"`.
    pub fn run(&mut self, line: &str) -> Result<Reply> {
        self.call(&split(line)?).with_context(|| line.to_owned())
    }

    /// Like `run`, for a command that must answer `+OK`.
    pub fn run_ok(&mut self, line: &str) -> Result<()> {
        let reply = self.run(line)?;
        ensure!(reply == Reply::ok(), "{line} => {reply}");
        Ok(())
    }

    /// Sends all the commands, then reads their replies.
    pub fn pipeline<C: AsRef<[A]>, A: AsRef<[u8]>>(
        &mut self,
        commands: impl IntoIterator<Item = C>,
    ) -> Result<Vec<Reply>> {
        let count = commands.into_iter().map(|args| self.send(args.as_ref())).count();
        (0..count).map(|_| self.read()).collect()
    }

    /// One field of one section of `INFO`.
    pub fn info(&mut self, section: &str, field: &str) -> Result<String> {
        let info = self.call(&["INFO", section])?;
        let value =
            info.text()?.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("INFO {section} lacks {field}"))?.to_owned())
    }

    /// Waits for the server's next move: true if it hangs up, false if it sends something.
    pub fn is_closed(&mut self) -> Result<bool> {
        match self.stream.fill_buf() {
            Ok(bytes) => Ok(bytes.is_empty()),
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(true),
            Err(error) => Err(error).context("the server neither answered nor hung up"),
        }
    }
}

/// Appends a command's RESP frame.
pub fn encode(args: &[impl AsRef<[u8]>], frame: &mut Vec<u8>) {
    frame.extend_from_slice(format!("*{}\r\n", args.len()).as_bytes());
    for arg in args.iter().map(AsRef::as_ref) {
        frame.extend_from_slice(format!("${}\r\n", arg.len()).as_bytes());
        frame.extend_from_slice(arg);
        frame.extend_from_slice(b"\r\n");
    }
}

/// Splits a line into arguments, quoted as in `redis-cli`.
pub fn split(line: &str) -> Result<Vec<Vec<u8>>> {
    let mut rest = line.as_bytes().trim_ascii_start();
    let mut args = Vec::new();
    while let Some(first) = rest.first() {
        args.push(if b"\"'".contains(first) {
            take_quoted(&mut rest).with_context(|| line.to_owned())?
        } else {
            let end = rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len());
            let word;
            (word, rest) = rest.split_at(end);
            word.to_vec()
        });
        rest = rest.trim_ascii_start();
    }
    Ok(args)
}

/// Takes a quoted string off the front of `input`, whose first byte is the quote.
pub fn take_quoted(input: &mut &[u8]) -> Result<Vec<u8>> {
    let (&quote, mut rest) = input.split_first().context("expected a quote")?;
    let mut bytes = Vec::new();
    loop {
        let byte;
        (byte, rest) = match (quote, rest) {
            (_, []) => bail!("unbalanced quotes"),
            (_, [first, rest @ ..]) if *first == quote => {
                *input = rest;
                return Ok(bytes);
            }
            (b'"', [b'\\', b'x', high, low, rest @ ..]) => {
                (u8::from_str_radix(str::from_utf8(&[*high, *low])?, 16)?, rest)
            }
            (b'"', [b'\\', b'n', rest @ ..]) => (b'\n', rest),
            (b'"', [b'\\', b'r', rest @ ..]) => (b'\r', rest),
            (b'"', [b'\\', b't', rest @ ..]) => (b'\t', rest),
            (b'"', [b'\\', b'a', rest @ ..]) => (7, rest),
            (b'"', [b'\\', b'b', rest @ ..]) => (8, rest),
            (b'"', [b'\\', byte, rest @ ..])
            | (_, [b'\\', byte @ b'\'', rest @ ..])
            | (_, [byte, rest @ ..]) => (*byte, rest),
        };
        bytes.push(byte);
    }
}
