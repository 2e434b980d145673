//! What the state machine asks of the TCP socket and the pipe.

use super::{FRAME_SIZE, Status};

/// What has been noticed of the peer's side of the TCP connection. It may lag, but never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TcpState {
    #[default]
    Open,
    Finished,
    Reset,
}

/// The connection takes no more bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpBroken;

/// No call blocks. The program's own TCP calls never overlap a step, but its ring calls may.
pub trait Io {
    fn peer_status(&mut self) -> Status;
    fn publish(&mut self, status: Status);
    /// Whether the pipe is dead. The peer's status is final once this is true.
    fn has_hung_up(&mut self) -> bool;
    fn tcp_state(&mut self) -> TcpState;

    /// Sends the program's writes to the ring from now on, if that is safe yet, and returns the
    /// bytes written to TCP.
    fn switch_writes(&mut self) -> Option<u64>;
    /// TCP's send queue is empty, so the ring may hold all that a replay can take.
    fn widen_window(&mut self);
    /// Lets the ring's bytes go to the peer.
    fn release(&mut self);
    /// Takes the ring from the program's writes and returns its head. Until [`Self::end_replay`],
    /// the death of this process resets the connection if any byte is unconsumed.
    fn stop_writes(&mut self) -> u64;
    /// Makes the outgoing ring's tail final, and returns it.
    fn freeze_outgoing(&mut self) -> u64;
    fn send_frame(&mut self, frame: [u8; FRAME_SIZE]) -> Result<(), TcpBroken>;
    /// Writes ring bytes to TCP, as many as fit, and returns the offset reached.
    fn replay(&mut self, from: u64) -> Result<u64, TcpBroken>;
    /// The ring's bytes before `from` were delivered by the pipe, and the rest by TCP.
    fn end_replay(&mut self, from: u64);

    /// Whether every read and wait of the program's passes through sdpx from now on.
    fn can_watch_reads(&mut self) -> bool;
    /// The bytes taken from TCP so far.
    fn tcp_consumed(&mut self) -> u64;
    /// Copies the front of TCP's receive queue. With `only_if_noticed`, may find nothing unless
    /// bytes are known to have come.
    fn peek_tcp(&mut self, front: &mut [u8; FRAME_SIZE], only_if_noticed: bool) -> usize;
    /// Drops up to `count` bytes from TCP's receive queue, and returns how many.
    fn discard_tcp(&mut self, count: u64) -> u64;
    /// How many bytes the incoming ring holds past its tail.
    fn unread(&mut self) -> u64;
    fn is_incoming_frozen(&mut self) -> bool;
    /// Makes the incoming ring's tail final, and returns it.
    fn freeze_incoming(&mut self) -> u64;
}
