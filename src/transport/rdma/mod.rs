//! The RDMA transport: links that mirror the far sides of private segments.
//!
//! Waiting threads call the functions here, inside a critical stretch. State lives in
//! [`crate::sys::PerProcess`] values and descriptors are [`crate::sys::PrivateFd`]s, so a forked
//! child starts with nothing.

use std::os::fd::RawFd;

/// Whether this process has a link. A load or two.
#[inline]
pub fn is_in_use() -> bool {
    false
}

/// Posts held writes and applies what has arrived, on every link. Spinning waiters call it.
pub fn poll() {}

/// The duty of sleeping on the links' completion channels, which one thread has at a time.
///
/// The holder adds [`Self::fd`] to its `ppoll`. Other sleepers rely on their doorbells, which the
/// holder or else the service thread rings.
pub struct Watch(RawFd);

impl Watch {
    /// Posts held writes. Then, if nobody has the duty, takes it, arms the queues and polls them
    /// once more. The caller checks its streams again before it sleeps.
    pub fn before_sleep() -> Option<Self> {
        None
    }

    pub fn fd(&self) -> RawFd {
        self.0
    }

    /// Applies what has arrived and gives up the duty. Dropping only gives it up.
    pub fn after_sleep(self, _readable: bool) {}
}
