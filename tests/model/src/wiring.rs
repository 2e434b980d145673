//! What each call of the state machine does: the model of `src/socket/wiring.rs`.

use crate::pipe::Pipe;
use crate::tape::{Answer, Call};
use crate::tcp::{Item, Signal};
use crate::world::{Violation, World};

impl<P: Pipe> World<P> {
    pub(crate) fn perform(&mut self, side: usize, call: Call) -> Answer {
        let scenario = self.scenario;
        let end = &mut self.ends[side];
        let socket = &self.tcp.0[side];
        match call {
            Call::PeerStatus => return Answer::Status(self.pipe.far_status(side)),
            Call::Publish(status) => self.pipe.publish(side, status),
            Call::HasHungUp => return self.pipe.has_hung_up(side).into(),
            Call::SwitchWrites => {
                if end.is_parked || socket.fin != Signal::Unsent || self.tcp.is_broken(side) {
                    return Answer::No;
                }
                end.window = Some(scenario.window.saturating_sub(socket.outgoing.len() as u8));
                end.ring_start = self.programs[side].written;
                return Answer::Number(socket.written);
            }
            Call::WidenWindow => end.window = Some(scenario.window),
            Call::Release if scenario.has_impostor() => self.violate(Violation::ImpostorTookPart),
            Call::Release => self.pipe.release(side),
            Call::StopWrites => {
                end.window = None;
                end.is_guarded |= self.pipe.outgoing(side).unread() > 0;
                return self.pipe.outgoing(side).head.into();
            }
            Call::FreezeOutgoing => return self.pipe.freeze_outgoing(side).into(),
            Call::SendFrame(_) if self.tcp.is_broken(side) => return Answer::No,
            Call::SendFrame(frame) => {
                self.send(side, Item::Frame(frame));
                return Answer::Yes;
            }
            Call::Replay(from) => return self.replay(side, from).map_or(Answer::No, Answer::from),
            Call::EndReplay => end.is_guarded = false,
            Call::CanWatchReads => return (!end.is_parked && !self.tcp.is_broken(side)).into(),
            Call::TcpConsumed => return Answer::Number(socket.consumed),
            Call::PeekTcp { only_if_noticed } => {
                if !only_if_noticed || std::mem::take(&mut end.has_tcp_news) {
                    let front = socket.incoming.first().copied();
                    return front.map_or(Answer::No, Answer::Front);
                }
            }
            Call::DiscardTcp(count) => {
                end.has_tcp_news = true;
                return Answer::Number(self.discard(side, count));
            }
            Call::Unread => return self.pipe.incoming(side).unread().into(),
            Call::IsIncomingFrozen => return self.pipe.incoming(side).is_frozen.into(),
            Call::FreezeIncoming => return self.pipe.freeze_incoming(side).into(),
        }
        Answer::No
    }

    fn send(&mut self, side: usize, item: Item) {
        if self.tcp.0[side].fin != Signal::Unsent {
            self.violate(Violation::SentAfterFin);
        }
        self.tcp.send(side, item);
    }

    fn replay(&mut self, side: usize, from: u64) -> Option<u8> {
        let ring = self.pipe.outgoing(side);
        let retained = |from: &u8| (ring.tail..=ring.head).contains(from);
        let Some(mut at) = u8::try_from(from).ok().filter(retained) else {
            self.tcp.reset(side);
            return None;
        };
        while at < ring.head && self.tcp.0[side].outgoing.len() < self.scenario.replay_room() {
            if self.tcp.is_broken(side) {
                return None;
            }
            match self.pipe.retained(side, at) {
                Some(name) => self.send(side, Item::Byte(self.ends[side].ring_start + name)),
                None => self.violate(Violation::WrongByte),
            }
            at += 1;
        }
        Some(at)
    }

    fn discard(&mut self, side: usize, count: u64) -> u64 {
        let mut dropped = 0;
        while dropped < count
            && let Some(item) = self.tcp.receive(side)
        {
            dropped += item.size();
        }
        if dropped > count {
            self.violate(Violation::FrameReachedProgram);
        }
        dropped.min(count)
    }
}
