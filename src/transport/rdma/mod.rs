//! The RDMA transport: links that mirror the far sides of private segments. See `docs/rdma.md`.
//!
//! Waiting threads call the functions here, inside a critical stretch. State lives in
//! [`crate::sys::PerProcess`] values and descriptors are [`crate::sys::PrivateFd`]s, so a forked
//! child starts with nothing.

mod adapters;
mod batches;
mod budget;
mod channel;
pub mod cm;
pub mod frame;
mod keeper;
mod link;
mod multiplexer;
mod port;
mod roster;
mod signals;
mod table;
#[cfg(test)]
mod tests;
pub mod verbs;

use rustix::io::Errno;

pub use self::adapters::{Adapters, check_host};
pub use self::budget::next_shape;
pub use self::channel::Trust;
pub use self::frame::ChannelId;
pub use self::keeper::{Keeper, News};
pub use self::link::Link;
pub use self::port::Opening;
pub use self::roster::Roster;
use self::roster::Sleep;
pub use self::signals::LinkId;
use self::verbs::{Broken, Queue};
pub use self::verbs::{after_fork_in_child, after_fork_in_parent, before_fork};
use crate::report::Reason;
use crate::sys::PerProcess;

/// A stream with this much unconsumed publishes pieces of this size. The link is busy anyway, so
/// smaller ones would overlap nothing and only take more work requests.
pub const BULK_PIECE: usize = 128 << 10;

static ROSTER: PerProcess<Roster<Queue>> = PerProcess::new();

/// Why a link ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Broken(#[from] Broken),
    #[error("the peer sent {0}")]
    Violation(&'static str),
    #[error("the peer's adapter stopped answering")]
    Stalled,
    #[error("the peer disconnected")]
    Disconnected,
    #[error("the device was removed")]
    DeviceRemoved,
    #[error("no stream needs it")]
    Idle,
    #[error("an internal error")]
    Panic,
}

/// What an error of the connection manager or of verbs means to a user.
pub fn reason_for(errno: Errno) -> Reason {
    match errno {
        Errno::ACCESS | Errno::PERM => Reason::RdmaDenied,
        Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::ADDRNOTAVAIL => Reason::NoRdmaDevice,
        Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NETDOWN | Errno::TIMEDOUT => {
            Reason::Unreachable
        }
        _ => Reason::Resources,
    }
}

/// The keeper of this process's links. There is one at a time.
pub fn keeper() -> Result<Keeper<Queue>, Errno> {
    Keeper::new(ROSTER.get())
}

/// Whether this process has a link. A load or two.
#[inline]
pub fn is_in_use() -> bool {
    ROSTER.peek().is_some_and(Roster::has_links)
}

#[inline]
fn with_links<R>(work: impl FnOnce(&'static Roster<Queue>) -> R) -> Option<R> {
    let roster = ROSTER.peek().filter(|roster| roster.has_links())?;
    Some(work(roster))
}

/// Posts held writes and applies what has arrived, on every link. Spinning waiters call it.
#[inline]
pub fn poll() {
    with_links(Roster::poll);
}

/// A sleep in a wait, in a process that has links.
///
/// One sleeper at a time watches the links' completion channels. The others rely on their
/// doorbells, which that one or else the service thread rings.
pub struct Watch(Sleep<Queue>);

impl Watch {
    /// Posts held writes, arms the queues and polls them once more. The caller checks its streams
    /// again before it sleeps, and keeps the result until it wakes.
    pub fn before_sleep() -> Option<Self> {
        with_links(Roster::before_sleep)?.map(Self)
    }

    /// What to add to the `ppoll`: negative, and so ignored, if another thread is watching.
    pub fn fd(&self) -> std::os::fd::RawFd {
        self.0.fd()
    }

    /// Applies what has arrived and ends the sleep. Dropping only ends it.
    pub fn after_sleep(self, readable: bool) {
        self.0.after_sleep(readable);
    }
}
