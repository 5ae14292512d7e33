//! Keeps connections to other servers open between their uses, for a while.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

const SOCKETS_MAX: usize = 8;
const IDLE_MAX: Duration = Duration::from_secs(10);

/// All that sets a connection apart, such as its address, its login and its database.
pub type Purpose = Vec<Vec<u8>>;

/// The oldest comes first.
static SOCKETS: Mutex<VecDeque<Idle>> = Mutex::new(VecDeque::new());

struct Idle {
    purpose: Purpose,
    socket: TcpStream,
    since: Instant,
}

/// A connection that its peer has neither closed nor written to since it was kept.
pub fn take(purpose: &Purpose) -> Option<TcpStream> {
    let mut sockets = SOCKETS.lock();
    let place = sockets.iter().rposition(|idle| idle.purpose == *purpose)?;
    let socket = sockets.remove(place)?.socket;
    let peeked = recv(&socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    (peeked.err() == Some(Errno::AGAIN)).then_some(socket)
}

/// No reply may be outstanding on `socket`.
pub fn keep(purpose: Purpose, socket: TcpStream) {
    let mut sockets = SOCKETS.lock();
    if sockets.len() == SOCKETS_MAX {
        sockets.pop_front();
    }
    sockets.push_back(Idle { purpose, socket, since: Instant::now() });
}

pub fn close_unused() {
    SOCKETS.lock().retain(|idle| idle.since.elapsed() < IDLE_MAX);
}
