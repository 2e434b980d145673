//! Lets the world move on between any two of a step's calls.
//!
//! A step that is cut short leaves a tape of the answers that it got. To go on, the state machine
//! starts again from its old state and gets the same answers, with no effect on the world.

use sdpx_core::stream::{FRAME_SIZE, Io, Status, TcpBroken, TcpState};

use crate::tcp::Item;

/// A method of [`Io`], with its arguments.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    PeerStatus,
    Publish(Status),
    HasHungUp,
    SwitchWrites,
    WidenWindow,
    Release,
    StopWrites,
    FreezeOutgoing,
    SendFrame([u8; FRAME_SIZE]),
    Replay(u64),
    EndReplay,
    CanWatchReads,
    TcpConsumed,
    PeekTcp { only_if_noticed: bool },
    DiscardTcp(u64),
    Unread,
    IsIncomingFrozen,
    FreezeIncoming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    /// Also no value, and an error.
    No,
    Yes,
    Number(u64),
    Status(Status),
    Front(Item),
}

impl From<bool> for Answer {
    fn from(is_so: bool) -> Self {
        if is_so { Self::Yes } else { Self::No }
    }
}

impl From<u8> for Answer {
    fn from(number: u8) -> Self {
        Self::Number(number.into())
    }
}

pub struct Tape<F> {
    pub answers: Vec<Answer>,
    pub played: usize,
    /// How many calls in all are answered before the step is cut short.
    pub length: usize,
    /// It cannot change during a step.
    pub tcp: TcpState,
    pub perform: F,
}

impl<F: FnMut(Call) -> Answer> Tape<F> {
    pub fn was_cut_short(&self) -> bool {
        self.played > self.length
    }

    fn ask(&mut self, call: Call) -> Answer {
        self.played += 1;
        if self.was_cut_short() {
            return Answer::No;
        }
        if self.played > self.answers.len() {
            self.answers.push((self.perform)(call));
        }
        self.answers[self.played - 1]
    }

    fn is(&mut self, call: Call) -> bool {
        self.ask(call) == Answer::Yes
    }

    fn number(&mut self, call: Call) -> Option<u64> {
        match self.ask(call) {
            Answer::Number(number) => Some(number),
            _ => None,
        }
    }
}

impl<F: FnMut(Call) -> Answer> Io for Tape<F> {
    fn peer_status(&mut self) -> Status {
        match self.ask(Call::PeerStatus) {
            Answer::Status(status) => status,
            _ => Status::default(),
        }
    }

    fn publish(&mut self, status: Status) {
        self.ask(Call::Publish(status));
    }

    fn has_hung_up(&mut self) -> bool {
        self.is(Call::HasHungUp)
    }

    fn tcp_state(&mut self) -> TcpState {
        self.tcp
    }

    fn switch_writes(&mut self) -> Option<u64> {
        self.number(Call::SwitchWrites)
    }

    fn widen_window(&mut self) {
        self.ask(Call::WidenWindow);
    }

    fn release(&mut self) {
        self.ask(Call::Release);
    }

    fn stop_writes(&mut self) -> u64 {
        self.number(Call::StopWrites).unwrap_or(0)
    }

    fn freeze_outgoing(&mut self) -> u64 {
        self.number(Call::FreezeOutgoing).unwrap_or(0)
    }

    fn send_frame(&mut self, frame: [u8; FRAME_SIZE]) -> Result<(), TcpBroken> {
        let is_sent = self.is(Call::SendFrame(frame));
        is_sent.then_some(()).ok_or(TcpBroken)
    }

    fn replay(&mut self, from: u64) -> Result<u64, TcpBroken> {
        self.number(Call::Replay(from)).ok_or(TcpBroken)
    }

    fn end_replay(&mut self, _from: u64) {
        self.ask(Call::EndReplay);
    }

    fn can_watch_reads(&mut self) -> bool {
        self.is(Call::CanWatchReads)
    }

    fn tcp_consumed(&mut self) -> u64 {
        self.number(Call::TcpConsumed).unwrap_or(0)
    }

    fn peek_tcp(&mut self, front: &mut [u8; FRAME_SIZE], only_if_noticed: bool) -> usize {
        match self.ask(Call::PeekTcp { only_if_noticed }) {
            Answer::Front(Item::Frame(frame)) => {
                *front = frame;
                FRAME_SIZE
            }
            Answer::Front(Item::Byte(byte)) => {
                front[0] = byte;
                1
            }
            _ => 0,
        }
    }

    fn discard_tcp(&mut self, count: u64) -> u64 {
        self.number(Call::DiscardTcp(count)).unwrap_or(0)
    }

    fn unread(&mut self) -> u64 {
        self.number(Call::Unread).unwrap_or(0)
    }

    fn is_incoming_frozen(&mut self) -> bool {
        self.is(Call::IsIncomingFrozen)
    }

    fn freeze_incoming(&mut self) -> u64 {
        self.number(Call::FreezeIncoming).unwrap_or(0)
    }
}
