//! What the world asks of a pipe: a small imitation that can be searched, or the real transport.

mod imitation;
mod real;

use std::hash::Hash;

use sdpx_core::stream::Status;

pub use imitation::Imitation;
pub use real::{Cut, LinkPlan, Real};

use crate::world::Scenario;

/// Offsets count the model's bytes, whatever a pipe carries for each.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Ring {
    pub head: u8,
    pub tail: u8,
    pub is_frozen: bool,
}

impl Ring {
    pub fn unread(self) -> u8 {
        self.head - self.tail
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub enum Message {
    Byte,
    Consumed,
    Status(Status),
    Close,
}

/// What moves a link along at one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// The network carries the oldest request away from this side.
    Deliver,
    /// This side's adapter hears that a request has arrived.
    Acknowledge,
    /// The service thread wakes.
    Serve,
    /// A waiting thread polls.
    Spin,
    /// A waiting thread falls asleep, or wakes.
    Doze,
    /// Time passes until the service thread's next timer.
    Tick,
}

/// The hash covers at least all that the state machine can see or change.
pub trait Pipe: Hash {
    const CAN_BE_SHARED_MEMORY: bool;
    /// The most random moves in a simulation.
    const LONGEST_HISTORY: usize;

    fn new(scenario: Scenario) -> Self;

    fn outgoing(&self, side: usize) -> Ring;
    fn incoming(&self, side: usize) -> Ring;
    fn freeze_outgoing(&mut self, side: usize) -> u8;
    fn freeze_incoming(&mut self, side: usize) -> u8;
    /// Appends a byte that is named by its offset.
    fn write(&mut self, side: usize);
    /// Returns the next byte's name, unless it is garbled.
    fn consume(&mut self, side: usize) -> Option<u8>;
    /// The name of a byte that lies `skip` past the tail of a frozen incoming ring.
    fn leftover(&self, side: usize, skip: u8) -> Option<u8>;
    /// The name of a byte that is kept for a replay, unless it is garbled.
    fn retained(&self, side: usize, offset: u8) -> Option<u8>;
    fn release(&mut self, side: usize);

    fn publish(&mut self, side: usize, status: Status);
    fn far_status(&self, side: usize) -> Status;
    fn is_status_delivered(&mut self, side: usize) -> bool;
    fn has_hung_up(&self, side: usize) -> bool;
    fn close(&mut self, side: usize);

    fn is_possible(&self, side: usize, chore: Chore) -> bool;
    /// Whether a chore that is possible is bound to be done.
    fn is_due(&self, side: usize, chore: Chore) -> bool;
    fn perform(&mut self, side: usize, chore: Chore);
    /// Applies what has reached this side's host.
    fn poll(&mut self, _side: usize) {}

    fn cut(&mut self);
    fn is_cut(&self) -> bool;
    /// Whether the side is bound to learn of a cut, without any chore.
    fn has_lost_message(&self, side: usize) -> bool;
    fn notice_cut(&mut self, side: usize);
    /// The side's process has died.
    fn kill(&mut self, _side: usize) {}
    /// Whether the link has ended for a mistake of its own.
    fn has_erred(&self) -> bool {
        false
    }

    /// An impostor in side 1's place says this.
    fn impersonate(&mut self, message: Message);
    /// The last status that side 1 has claimed.
    fn claimed(&self) -> Status;

    /// Nobody will look at what comes to this side again.
    fn forget(&mut self, _side: usize) {}
}
