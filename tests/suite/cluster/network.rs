//! Proxies in front of nodes and etcd, which can cut any process off from any other.
//!
//! A cut holds bytes back and delivers them when it heals, as TCP does. So a write to etcd can arrive
//! long after its sender has given up.

use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::{fs, thread};

use anyhow::Result;

/// One end of a link: a node, by its index, or any member of etcd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    Node(usize),
    Etcd,
}

#[derive(Default)]
struct State {
    cuts: HashSet<(End, End)>,
    pids: HashMap<usize, u32>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    healed: Condvar,
    is_over: AtomicBool,
}

#[derive(Default)]
pub struct Network {
    shared: Arc<Shared>,
    ports: Vec<u16>,
}

impl Network {
    pub fn listen(&mut self) -> Result<TcpListener> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        self.ports.push(listener.local_addr()?.port());
        Ok(listener)
    }

    /// Passes the listener's connections to `port`, which is `end`'s.
    pub fn proxy(&self, listener: TcpListener, end: End, port: u16) {
        let shared = self.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.is_over.load(Relaxed))
            {
                let shared = shared.clone();
                thread::spawn(move || shared.connect(&near, end, port));
            }
        });
    }

    /// Says which process a node is, after each of its starts.
    pub fn note_process(&self, node: usize, pid: u32) {
        self.shared.state().pids.insert(node, pid);
    }

    pub fn cut(&self, a: End, b: End) {
        self.shared.state().cuts.extend([(a, b), (b, a)]);
    }

    pub fn heal(&self) {
        self.shared.state().cuts.clear();
        self.shared.healed.notify_all();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.heal();
        self.shared.is_over.store(true, Relaxed);
        self.ports.iter().for_each(|port| drop(TcpStream::connect((Ipv4Addr::LOCALHOST, *port))));
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no proxy panics")
    }

    fn connect(&self, near: &TcpStream, end: End, port: u16) -> Result<()> {
        let link = self.node_at(near).map(|node| (End::Node(node), end));
        self.wait_out_cut(link);
        let far = &TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        thread::scope(|threads| {
            threads.spawn(|| self.pass(near, far, link));
            self.pass(far, near, link);
        });
        Ok(())
    }

    /// The node that has opened a connection, found by its socket's inode.
    fn node_at(&self, near: &TcpStream) -> Option<usize> {
        let ends = [near.peer_addr().ok()?, near.local_addr().ok()?];
        let [from, to] = ends.map(|address| format!("0100007F:{:04X}", address.port()));
        let sockets = fs::read_to_string("/proc/net/tcp").ok()?;
        let line = sockets.lines().find(|line| line.contains(&format!("{from} {to} 01")))?;
        let socket = format!("socket:[{}]", line.split_whitespace().nth(9)?);
        let has_it = |pid: &u32| {
            let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            files
                .filter_map(|it| fs::read_link(it.path()).ok())
                .any(|it| it.as_os_str() == &*socket)
        };
        let pids = self.state().pids.clone();
        pids.into_iter().find(|(_, pid)| has_it(pid)).map(|(node, _)| node)
    }

    fn wait_out_cut(&self, link: Option<(End, End)>) {
        let is_cut = |state: &mut State| link.is_some_and(|link| state.cuts.contains(&link));
        drop(self.healed.wait_while(self.state(), is_cut));
    }

    fn pass(&self, mut from: &TcpStream, mut to: &TcpStream, link: Option<(End, End)>) {
        let mut buffer = vec![0; 64 << 10];
        let _ = to.set_nodelay(true);
        loop {
            let len = from.read(&mut buffer).unwrap_or(0);
            self.wait_out_cut(link);
            if len == 0 || to.write_all(&buffer[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }
}
