//! Switching a stream between TCP and a pipe. Makes no system call and reads no clock.
//!
//! Each direction switches by itself, at most once per pipe; `docs/protocol.md` has the steps.

mod frame;
mod io;
mod receiver;
mod sender;
mod status;

use std::time::{Duration, Instant};

pub use frame::{FRAME_SIZE, Frame, Marks};
pub use io::{Io, TcpBroken, TcpState};
pub use receiver::ReadFrom;
pub use sender::WriteTo;
pub use status::{Secret, Status};

/// The end that connected, or the end that accepted.
pub use crate::config::Role;
use crate::report::Reason;
use receiver::Receiver;
use sender::Sender;

/// Raised whenever anything that two ends exchange changes. Ends that differ stay on TCP.
pub const WIRE_VERSION: u16 = 1;

/// How long a switch may take.
pub const SWITCH_PATIENCE: Duration = Duration::from_secs(3);
/// How long a sender waits to hear where the receiver stopped, before it says BACK on TCP.
pub const STOP_PATIENCE: Duration = Duration::from_millis(500);

/// Bytes were lost, or the peer broke the protocol: the connection must be reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fatal(pub Reason);

/// What one step knows, and what it decides for both directions.
struct Step<'a, I> {
    io: &'a mut I,
    now: Instant,
    marks: Option<&'a Marks>,
    tcp: TcpState,
    hung_up: bool,
    peer: Status,
    own: &'a mut Status,
    plan: &'a mut Plan,
}

impl<I> Step<'_, I> {
    fn is_answer_hopeless(&self) -> bool {
        self.hung_up
            || self.tcp == TcpState::Reset
            || self.plan.peer_died
            || self.plan.link_is_suspect
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Plan {
    leave_sending: bool,
    leave_receiving: bool,
    /// The peer's process is gone, so nobody would strip a BACK.
    peer_died: bool,
    /// The peer said BACK, so an answer on the pipe is not worth waiting for.
    link_is_suspect: bool,
    /// The program is closing the stream, which the peer need not report as a return.
    closing: bool,
    /// How far past its frozen tail the program has read the incoming ring.
    leftovers_read: u64,
    reason: Option<Reason>,
}

impl Plan {
    fn leave(&mut self, reason: Reason) {
        self.reason.get_or_insert(reason);
        self.leave_sending = true;
        self.leave_receiving = true;
    }
}

/// One end of a stream, for the life of one pipe.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    /// `None` on shared memory, where the peer is proved and nothing ever goes in band.
    marks: Option<Marks>,
    sender: Sender,
    receiver: Receiver,
    own: Status,
    plan: Plan,
    /// Until when the pipe may stay wholly unused.
    unused_until: Option<Instant>,
}

impl Stream {
    pub fn new(marks: Option<Marks>, now: Instant) -> Self {
        Self {
            marks,
            sender: Sender::Waiting,
            receiver: Receiver::Unready,
            own: Status::default(),
            plan: Plan::default(),
            unused_until: Some(now + SWITCH_PATIENCE),
        }
    }

    /// Asks for both directions to return to TCP; `None` for an ordinary close.
    pub fn leave(&mut self, reason: Option<Reason>) {
        self.plan.reason = self.plan.reason.or(reason);
        self.plan.closing = self.plan.reason.is_none();
        self.leave_sending();
        self.leave_receiving();
    }

    pub fn leave_sending(&mut self) {
        self.plan.leave_sending = true;
    }

    pub fn leave_receiving(&mut self) {
        self.plan.leave_receiving = true;
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, io: &mut impl Io, now: Instant) -> Result<(), Fatal> {
        loop {
            let before = (self.sender, self.receiver, self.own, self.plan);
            // TCP first: whatever the peer published before its FIN is then in the status.
            let (tcp, hung_up) = (io.tcp_state(), io.has_hung_up());
            let peer = io.peer_status();
            if self.own.switched_at.or(peer.switched_at).is_some() {
                self.unused_until = None;
            } else if self.unused_until.take_if(|until| now >= *until).is_some() {
                self.plan.leave(Reason::NoPeer);
            }
            let (marks, own, plan) = (self.marks.as_ref(), &mut self.own, &mut self.plan);
            let mut step = Step {
                io,
                now,
                marks,
                tcp,
                hung_up,
                peer,
                own,
                plan,
            };
            self.receiver = self.receiver.step(&mut step)?;
            self.sender = self.sender.step(&mut step)?;
            if self.own != before.2 {
                io.publish(self.own);
            }
            if (self.sender, self.receiver, self.own, self.plan) == before {
                return Ok(());
            }
        }
    }

    pub fn read_from(&self) -> ReadFrom {
        self.receiver.read_from()
    }

    /// Whether the incoming ring's bytes past [`Self::leftovers_read`] are the program's next, though
    /// the ring is frozen. A wait may have reported them, so they stay readable until TCP has them.
    pub fn offers_leftovers(&self) -> bool {
        matches!(
            self.receiver,
            Receiver::Stopped { .. } | Receiver::Skipping(_)
        ) && self.counts_incoming_ring()
    }

    pub fn leftovers_read(&self) -> u64 {
        self.plan.leftovers_read
    }

    /// The program has taken leftovers, whose replay must now be dropped.
    pub fn take_leftovers(&mut self, count: u64) {
        self.plan.leftovers_read += count;
        if let Receiver::Stopped { at: ahead, .. } | Receiver::Skipping(ahead) = &mut self.receiver
        {
            *ahead += count;
        }
    }

    pub fn write_to(&self) -> WriteTo {
        self.sender.write_to()
    }

    /// Whether the sending direction is on TCP for good, with every byte in the kernel.
    pub fn has_sender_returned(&self) -> bool {
        self.sender == Sender::Returned
    }

    /// Whether the receiving direction is on TCP for good, with no frame left to strip.
    pub fn has_receiver_returned(&self) -> bool {
        self.receiver == Receiver::Returned
    }

    /// Whether bytes in the incoming ring are bytes that the program has yet to read. Otherwise
    /// they are an unproved peer's, or have come again on TCP.
    pub fn counts_incoming_ring(&self) -> bool {
        !self.has_receiver_returned() && self.own.has_proof(self.marks.as_ref())
    }

    /// Whether the peer has died and left bytes in the ring, which only reading them can end.
    pub fn is_orphaned(&self) -> bool {
        self.receiver == Receiver::Orphaned
    }

    /// Whether the sender waits only for room in the kernel.
    pub fn is_replaying(&self) -> bool {
        matches!(self.sender, Sender::Replaying { .. })
    }

    /// Whether any process could take the socket over.
    pub fn has_returned(&self) -> bool {
        self.has_sender_returned() && self.has_receiver_returned()
    }

    /// Whether the pipe's bytes flow, as opposed to being held for the peer's proof.
    pub fn is_sending(&self) -> bool {
        self.sender == Sender::Live
    }

    /// Whether the peer's process ended with the stream still on the pipe.
    pub fn has_peer_died(&self) -> bool {
        self.plan.peer_died
    }

    /// When [`Self::advance`] has work even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        [self.sender.deadline(), self.unused_until]
            .into_iter()
            .flatten()
            .min()
    }

    /// Where both directions stand, for a person to read.
    pub fn phases(&self) -> String {
        format!("sender {:?}, receiver {:?}", self.sender, self.receiver)
    }

    pub fn reason(&self) -> Option<Reason> {
        self.plan.reason
    }
}
