//! Which descriptors are TCP sockets that sdpx follows.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::control::Control;
use super::{Direction, Kind, Socket};
use crate::sys::sync::lock;
use crate::sys::{FdTable, Pool};

pub static SOCKETS: FdTable<Socket> = FdTable::new();
pub(super) static POOL: Pool<Socket> = Pool::new();

/// Starts to follow a descriptor that the table does not hold.
pub fn add(fd: RawFd, kind: Kind, is_explicit: bool) -> Option<&'static Socket> {
    if crate::sys::per_process::is_vfork_child() {
        return None;
    }
    let socket = POOL.take(
        |socket| {
            socket
                .parked
                .0
                .iter()
                .all(|threads| threads.load(Relaxed) == 0)
        },
        |index| Socket {
            index,
            ..Socket::default()
        },
    );
    for direction in [Direction::Out, Direction::In] {
        socket.tcp_bytes[direction].store(0, Relaxed);
        socket.waits_seen[direction].store(false, Relaxed);
    }
    socket.tcp_calls.store(0, Relaxed);
    socket.activity.store(0, Relaxed);
    socket.empty_reads.store(0, Relaxed);
    socket.taken_error.store(0, Relaxed);
    socket.custody.reset();
    socket.ancillary.reset();
    socket.owes_eager_search.store(false, Relaxed);
    lock(&socket.control).begin(fd, kind, is_explicit);
    if SOCKETS.insert(fd, socket) {
        return Some(socket);
    }
    recycle(socket);
    None
}

pub(super) fn recycle(socket: &'static Socket) {
    socket.life.fetch_add(1, Release);
    lock(&socket.control).vacate();
    POOL.give_back(socket);
}

impl Control {
    /// Keeps the lists' memory, so that a short connection allocates nothing.
    fn vacate(&mut self) {
        self.fds.clear();
        self.registrations.clear();
        let (fds, registrations) = (
            std::mem::take(&mut self.fds),
            std::mem::take(&mut self.registrations),
        );
        *self = Self {
            fds,
            registrations,
            ..Self::default()
        };
    }

    fn begin(&mut self, fd: RawFd, kind: Kind, is_explicit: bool) {
        self.fds.push(fd);
        (self.kind, self.is_explicit) = (kind, is_explicit);
    }
}
