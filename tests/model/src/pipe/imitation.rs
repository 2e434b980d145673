//! Both kinds of pipe in a few bytes: one shared segment, or two private ones that a link mirrors.

use sdpx_core::stream::Status;

use super::{Chore, Message, Pipe, Ring};
use crate::world::Scenario;

#[derive(Clone, Debug, Default, Hash)]
struct Half {
    outgoing: Ring,
    /// The copy of the far side's ring, across hosts.
    mirror: Ring,
    far_status: Status,
    has_hung_up: bool,
    is_released: bool,
    /// It does not hear that its peer is ready until it has had the peer's TOKEN.
    is_wary: bool,
    /// Sent on the link, and not yet applied at the far side.
    in_flight: Vec<Message>,
    /// Only a request that fails shows that a link is dead.
    has_lost_message: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct Imitation {
    halves: [Half; 2],
    is_mirrored: bool,
    is_cut: bool,
}

fn freeze(ring: &mut Ring) -> u8 {
    ring.is_frozen = true;
    ring.tail
}

impl Imitation {
    fn incoming_mut(&mut self, side: usize) -> &mut Ring {
        if self.is_mirrored {
            &mut self.halves[side].mirror
        } else {
            &mut self.halves[1 - side].outgoing
        }
    }

    fn post(&mut self, side: usize, message: Message) {
        if self.is_cut {
            self.halves[side].has_lost_message = true;
        } else if self.is_mirrored {
            self.halves[side].in_flight.push(message);
        }
    }

    fn apply(&mut self, side: usize, message: Message) {
        let half = &mut self.halves[side];
        match message {
            _ if half.has_hung_up => {}
            Message::Byte => half.mirror.head += 1,
            Message::Consumed => half.outgoing.tail += u8::from(!half.outgoing.is_frozen),
            Message::Status(status) => half.far_status = status,
            Message::Close => half.has_hung_up = true,
        }
    }
}

impl Pipe for Imitation {
    const CAN_BE_SHARED_MEMORY: bool = true;
    const LONGEST_HISTORY: usize = 400;

    fn new(scenario: Scenario) -> Self {
        Self {
            halves: [0, 1].map(|side| Half {
                is_wary: scenario.is_wary(side),
                ..Half::default()
            }),
            is_mirrored: scenario.is_mirrored(),
            is_cut: false,
        }
    }

    fn outgoing(&self, side: usize) -> Ring {
        self.halves[side].outgoing
    }

    fn incoming(&self, side: usize) -> Ring {
        if self.is_mirrored {
            self.halves[side].mirror
        } else {
            self.halves[1 - side].outgoing
        }
    }

    fn freeze_outgoing(&mut self, side: usize) -> u8 {
        freeze(&mut self.halves[side].outgoing)
    }

    fn freeze_incoming(&mut self, side: usize) -> u8 {
        freeze(self.incoming_mut(side))
    }

    fn write(&mut self, side: usize) {
        self.halves[side].outgoing.head += 1;
        if self.halves[side].is_released {
            self.post(side, Message::Byte);
        }
    }

    fn consume(&mut self, side: usize) -> Option<u8> {
        self.post(side, Message::Consumed);
        let ring = self.incoming_mut(side);
        ring.tail += 1;
        Some(ring.tail - 1)
    }

    fn leftover(&self, side: usize, skip: u8) -> Option<u8> {
        Some(self.incoming(side).tail + skip)
    }

    fn retained(&self, _side: usize, offset: u8) -> Option<u8> {
        Some(offset)
    }

    fn release(&mut self, side: usize) {
        if !std::mem::replace(&mut self.halves[side].is_released, true) {
            (0..self.halves[side].outgoing.head).for_each(|_| self.post(side, Message::Byte));
        }
    }

    fn publish(&mut self, side: usize, status: Status) {
        self.halves[side].is_wary &= status.echo.is_none();
        if self.is_mirrored {
            self.post(side, Message::Status(status));
        } else {
            self.halves[1 - side].far_status = status;
        }
    }

    fn far_status(&self, side: usize) -> Status {
        let half = &self.halves[side];
        Status {
            ready: half.far_status.ready && !half.is_wary,
            ..half.far_status
        }
    }

    fn is_status_delivered(&mut self, side: usize) -> bool {
        let half = &self.halves[side];
        let is_status = |message: &Message| matches!(message, Message::Status(_));
        !half.has_lost_message && !half.in_flight.iter().any(is_status)
    }

    fn has_hung_up(&self, side: usize) -> bool {
        self.halves[side].has_hung_up
    }

    fn close(&mut self, side: usize) {
        self.post(side, Message::Close);
        self.apply(side, Message::Close);
    }

    fn is_possible(&self, side: usize, chore: Chore) -> bool {
        chore == Chore::Deliver && !self.halves[side].in_flight.is_empty()
    }

    fn is_due(&self, _side: usize, _chore: Chore) -> bool {
        true
    }

    fn perform(&mut self, side: usize, _chore: Chore) {
        let message = self.halves[side].in_flight.remove(0);
        self.apply(1 - side, message);
    }

    fn cut(&mut self) {
        self.is_cut = true;
        for half in &mut self.halves {
            half.has_lost_message = !std::mem::take(&mut half.in_flight).is_empty();
        }
    }

    fn is_cut(&self) -> bool {
        self.is_cut
    }

    fn has_lost_message(&self, side: usize) -> bool {
        self.halves[side].has_lost_message
    }

    fn notice_cut(&mut self, side: usize) {
        self.apply(side, Message::Close);
    }

    fn impersonate(&mut self, message: Message) {
        self.apply(0, message);
    }

    fn claimed(&self) -> Status {
        self.halves[0].far_status
    }

    fn forget(&mut self, side: usize) {
        self.halves[side].far_status = Status::default();
        self.halves[1 - side].in_flight.clear();
    }
}
