//! Finding the process at the other end of a connection, out of band, and making a pipe to it.
//!
//! The client listens under its own end's address, and the server calls back.

pub mod local;
pub mod remote;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use crate::report::Reason;
use crate::stream::Role;
use crate::sys::tcp::Endpoints;
use crate::transport::Pipe;

/// Names one search. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SearchId(pub u64);

/// The first bytes of one direction of a stream, as far as this end has seen them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    bytes: [u8; Self::MOST],
    length: u8,
}

impl Sample {
    pub const MOST: usize = 32;

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    pub fn extend(&mut self, more: &[u8]) {
        let start = usize::from(self.length);
        let taken = more.len().min(Self::MOST - start);
        self.bytes[start..start + taken].copy_from_slice(&more[..taken]);
        self.length += taken as u8;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Search {
    pub id: SearchId,
    pub role: Role,
    pub endpoints: Endpoints,
    /// Either may be empty, as for a socket inherited in mid-stream.
    pub sent: Sample,
    pub received: Sample,
    /// A client listens, and a server keeps calling, until this time. A search that has seen its
    /// peer may run on, within the finder's own deadlines.
    pub deadline: Instant,
}

pub enum Finding {
    /// An sdpx process answers for the connection, and a pipe is on its way.
    PeerSeen,
    /// Ends the search.
    Found(Pipe),
    /// Ends the search.
    Failed(Reason),
}

/// One way to find peers. It lives on the service thread, which makes it on first need; no method
/// blocks for long. Dropping it, which happens only when no stream has a pipe, releases every
/// descriptor and device.
pub trait Finder {
    /// `socket` is the connection's own, for the length of the call.
    fn start(&mut self, search: Search, socket: BorrowedFd, now: Instant) -> Result<(), Reason>;
    /// Forgets a search, if it is still on.
    fn cancel(&mut self, id: SearchId);
    /// Readable when [`Self::advance`] has work; the same descriptor for the finder's whole life.
    fn fd(&self) -> BorrowedFd<'_>;
    /// Does what is due, and returns when it next has work even if its descriptor stays quiet.
    /// Also called after `start` and `cancel`.
    fn advance(&mut self, now: Instant, findings: &mut Vec<(SearchId, Finding)>)
    -> Option<Instant>;
}
