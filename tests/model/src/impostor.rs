//! A far end of the pipe that does not hold the connection, and says whatever it likes.

use sdpx_core::stream::Status;

use crate::pipe::{Message, Pipe};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lie {
    Ready,
    Switched,
    Drained,
    /// It cannot read the TOKEN, so it guesses.
    Echo,
    Stop,
    StoppedAt(u8),
    Done {
        wrote_token: bool,
    },
    Byte,
    Close,
}

impl Lie {
    pub const ALL: [Self; 11] = [
        Self::Ready,
        Self::Switched,
        Self::Drained,
        Self::Echo,
        Self::Stop,
        Self::StoppedAt(0),
        Self::StoppedAt(1),
        Self::Done { wrote_token: false },
        Self::Done { wrote_token: true },
        Self::Byte,
        Self::Close,
    ];
}

impl<P: Pipe> World<P> {
    /// What the lie would bring to side 0, if that is anything new.
    pub(crate) fn forge(&self, lie: Lie) -> Option<Message> {
        let old = self.pipe.claimed();
        let mut new: Status = old;
        match lie {
            _ if self.pipe.has_hung_up(0) => return None,
            Lie::Ready => new.ready = true,
            Lie::Switched => _ = new.switched_at.get_or_insert(self.tcp.0[0].consumed),
            Lie::Drained => new.drained = true,
            Lie::Echo => new.echo = Some([0xee; 16]),
            Lie::Stop => new.stop = true,
            Lie::StoppedAt(offset) => _ = new.stopped_at.get_or_insert(offset.into()),
            Lie::Done { wrote_token } => {
                (new.done, new.wrote_token) = (true, old.wrote_token || wrote_token);
            }
            Lie::Byte => return (self.pipe.incoming(0).head == 0).then_some(Message::Byte),
            Lie::Close => return Some(Message::Close),
        }
        (new != old).then_some(Message::Status(new))
    }
}
