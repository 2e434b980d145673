//! One TCP socket of the program's, from `socket` or `accept` to its last `close`.
//!
//! A socket is *plain* while the kernel serves every call and sdpx only counts, and *engaged*
//! while it has a [`Session`]. Locks are taken in this order: an epoll set, the control, then one
//! of the session, the writer and the reader.

mod ancillary;
mod closing;
mod control;
mod courtship;
mod custody;
mod engagement;
mod footprint;
mod forecast;
mod fork;
mod pacing;
mod plain;
mod reading;
mod replay;
mod returning;
pub mod service;
mod session;
pub mod table;
#[cfg(test)]
mod tests;
mod watchdog;
mod wiring;
mod writing;

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

pub use closing::part_from_all;
pub use control::{Kind, Registration, Watcher};
pub use custody::release_sandboxed_custody;
pub use fork::ForkLocks;
pub use plain::Parked;
pub use reading::ReadStep;
pub use returning::{return_all, settle};
pub use session::{Edges, Look, Session, Timeout};
pub use writing::{Source, WriteStep};

use crate::sys::biased_lock::BiasedLock;
use crate::sys::sync::lock;
use control::Control;
use reading::Reader;
use writing::Writer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

impl Direction {
    const BOTH: [Self; 2] = [Self::Out, Self::In];

    /// `SO_SNDTIMEO` or `SO_RCVTIMEO`.
    pub fn timeout(self, socket: std::os::fd::BorrowedFd) -> Option<std::time::Duration> {
        use rustix::net::sockopt::{Timeout, socket_timeout};
        socket_timeout(socket, Both([Timeout::Send, Timeout::Recv])[self])
            .ok()
            .flatten()
    }
}

/// One value for each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Both<T>([T; 2]);

impl<T> std::ops::Index<Direction> for Both<T> {
    type Output = T;

    #[inline]
    fn index(&self, direction: Direction) -> &T {
        &self.0[direction as usize]
    }
}

impl<T> std::ops::IndexMut<Direction> for Both<T> {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        &mut self.0[direction as usize]
    }
}

/// Keeps a reading and a writing thread off each other's cache lines.
#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

/// Sockets are reused but never freed, so a hook needs no reference count.
#[derive(Default)]
pub struct Socket {
    index: u32,
    /// Changes when the socket is reused.
    life: AtomicU32,
    engaged: AtomicBool,
    custody: custody::Custody,
    ancillary: ancillary::Ancillary,
    /// The socket came from another process before its first byte, and is to be eager here.
    owes_eager_search: AtomicBool,
    /// The program has waited for the socket in `poll`, `select` or `epoll`.
    waits_seen: Both<AtomicBool>,
    /// Threads inside a kernel call on the socket, which would miss a switch.
    parked: Both<AtomicU32>,
    /// The program's bytes that went straight to or from TCP.
    tcp_bytes: Both<AtomicU64>,
    /// The calls that moved those bytes. Threads that race may lose a count.
    tcp_calls: AtomicU64,
    /// Counts towards the next thought of an upgrade.
    activity: AtomicU32,
    /// Reads in a row that found nothing: the mark of a program that polls without waiting.
    empty_reads: AtomicU32,
    /// A socket error that one of sdpx's own calls took from the kernel.
    taken_error: AtomicI32,
    control: Mutex<Control>,
    session: Mutex<Option<Arc<Session>>>,
    /// Present while writes go to the ring.
    writer: OwnLine<BiasedLock<Option<Writer>>>,
    /// Present while reads come from the ring.
    reader: OwnLine<BiasedLock<Option<Reader>>>,
}

impl Socket {
    #[inline]
    pub fn is_engaged(&self) -> bool {
        self.engaged.load(Ordering::SeqCst)
    }

    #[inline]
    pub fn session(&self) -> Option<Arc<Session>> {
        if self.is_engaged() {
            lock(&self.session).clone()
        } else {
            None
        }
    }

    pub fn is_reading_or_writing_ring(&self) -> bool {
        self.reader.0.lock().is_some() || self.writer.0.lock().is_some()
    }

    /// Tells a waiter whether the socket has been closed and reused meanwhile.
    pub fn life(&self) -> u32 {
        self.life.load(Ordering::Acquire)
    }

    /// Says whether this is the first.
    #[inline]
    pub fn note_wait(&self) -> bool {
        let seen = &self.waits_seen[Direction::In];
        !seen.load(Ordering::Relaxed) && !seen.swap(true, Ordering::Relaxed)
    }

    /// A wait before the first write is for `connect`, often in other code than the later ones.
    #[inline]
    pub fn note_wait_for_room(&self) {
        let seen = &self.waits_seen[Direction::Out];
        if !seen.load(Ordering::Relaxed)
            && self.tcp_bytes[Direction::Out].load(Ordering::Relaxed) > 0
        {
            seen.store(true, Ordering::Relaxed);
        }
    }
}
