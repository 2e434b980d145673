//! Mistakes that the search and the simulation must catch, planted around the state machine's calls.

use crate::pipe::Pipe;
use crate::tape::{Answer, Call};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The replay starts one byte late.
    ReplaySkipsAByte,
    /// The tail is read without freezing it, so the reader can take a byte that is replayed too.
    TailNotFrozen,
    /// Replayed bytes that the program has already had are not dropped.
    RepeatsNotSkipped,
    /// A frame is recognised, and left in the stream.
    FrameNotStripped,
    /// The death of the process in mid-replay closes the connection cleanly.
    NoGuard,
    /// The ring's bytes leave before the peer has proved itself.
    ReleaseBeforeProof,
    /// The sender never says that it is done.
    DoneNotPublished,
    /// A frozen ring is left before the replay of its bytes has begun to arrive.
    ReplayNotAwaited,
    /// A write does not call its link. Only the real transport can have this one.
    WriteNotAnnounced,
}

impl Bug {
    pub(crate) fn perform(self, world: &mut World<impl Pipe>, side: usize, call: Call) -> Answer {
        let ring = world.pipe.outgoing(side);
        match (self, call) {
            (Self::ReplaySkipsAByte, Call::Replay(from)) if from < ring.head.into() => {
                world.perform(side, Call::Replay(from + 1))
            }
            (Self::TailNotFrozen, Call::FreezeOutgoing) => ring.tail.into(),
            (Self::RepeatsNotSkipped, Call::DiscardTcp(count @ ..40))
            | (Self::FrameNotStripped, Call::DiscardTcp(count @ 40)) => Answer::Number(count),
            (Self::NoGuard, Call::StopWrites) => {
                let head = world.perform(side, call);
                world.ends[side].is_guarded = false;
                head
            }
            (Self::ReleaseBeforeProof, Call::WidenWindow) => {
                world.perform(side, Call::Release);
                world.perform(side, call)
            }
            (Self::DoneNotPublished, Call::Publish(mut status)) => {
                status.done = false;
                world.perform(side, Call::Publish(status))
            }
            (Self::ReplayNotAwaited, Call::Unread) if world.pipe.incoming(side).is_frozen => {
                Answer::Number(0)
            }
            _ => world.perform(side, call),
        }
    }
}
