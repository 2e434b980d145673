//! The few verbs that a link needs, behind one trait: real ones, and strict simulated ones.

mod bindings;
mod device;
mod fork;
mod gate;
mod owned;
mod queue;
pub mod simulated;

use std::ops::Range;
use std::os::fd::RawFd;

pub use device::{Device, is_library_loaded, load_library};
pub use fork::{after_fork_in_child, after_fork_in_parent, before_fork, queue_mappings};
pub use queue::{Queue, RemoteRing};

/// The sizes of a link. Both are powers of two, and both ends use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Bytes in the landing ring, and in the staging ring that mirrors the peer's.
    pub ring: u32,
    /// Entries in the send queue, and in the receive queue.
    pub depth: u32,
}

impl Shape {
    pub const SMALLEST_RING: u32 = 4 << 10;
    pub const LARGEST_RING: u32 = 1 << 20;

    /// The shape that goes with a ring of this size, if the protocol allows the size.
    pub fn with_ring(ring: u32) -> Option<Self> {
        let allowed = (Self::SMALLEST_RING..=Self::LARGEST_RING).contains(&ring);
        (allowed && ring.is_power_of_two()).then(|| Self {
            ring,
            depth: (ring / 1024).clamp(16, 128),
        })
    }
}

/// An RDMA write from the staging ring to the same place in the peer's landing ring.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub offset: u32,
    pub len: u32,
    /// With an immediate the write takes one of the peer's receives, and solicits an event there.
    pub immediate: Option<u32>,
    /// Asks for a completion that carries this value.
    pub signal: Option<u64>,
    pub inline: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// A signalled write is done, and so is every write before it.
    Sent(u64),
    /// A write has landed; this is its immediate.
    Received(u32),
}

/// Which completion raises the next event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    Received,
    Any,
}

/// The queue pair is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    #[error("{0} failed: {1}")]
    Call(&'static str, rustix::io::Errno),
    #[error("a work request ended with status {0}")]
    Status(u32),
    #[error("the peer sent something other than a write with immediate")]
    Opcode,
}

/// The most completions that one poll returns.
pub const POLL_BATCH: usize = 16;

/// A connected reliable queue pair with its completion queue, event channel and two rings.
pub trait QueuePair: Send + 'static {
    fn inline_limit(&self) -> u32;

    /// Part of the staging ring. No write that is not known to be complete may cover it.
    fn staging(&mut self, range: Range<u32>) -> &mut [u8];

    /// Part of the landing ring, which holds a write only once its completion has been polled.
    /// A hostile peer can change it at any time, so copy what is to be checked.
    fn landing(&self, range: Range<u32>) -> &[u8];

    fn post_write(&mut self, write: Write) -> Result<(), Broken>;

    fn post_receives(&mut self, count: u32) -> Result<(), Broken>;

    /// Returns how many entries it filled. A failure is reported after what came before it.
    fn poll(&mut self, completions: &mut [Completion; POLL_BATCH]) -> Result<usize, Broken>;

    /// Asks for one event. Completions that are already queued raise none: poll afterwards.
    fn arm(&mut self, notify: Notify) -> Result<(), Broken>;

    /// Takes and acknowledges one event without blocking. Returns whether there was one.
    fn take_event(&mut self) -> Result<bool, Broken>;

    /// Enters the error state, after which the adapter acknowledges no more of the peer's writes.
    fn halt(&mut self);

    /// Readable while an event waits.
    fn event_fd(&self) -> RawFd;
}
