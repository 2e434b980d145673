//! Both kinds of pipe: one shared segment, or two private ones that a link mirrors.

use sdpx_core::stream::Status;

#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Ring {
    pub head: u8,
    pub tail: u8,
    pub is_frozen: bool,
}

impl Ring {
    pub fn freeze(&mut self) -> u8 {
        self.is_frozen = true;
        self.tail
    }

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

#[derive(Clone, Debug, Default, Hash)]
pub struct Half {
    pub outgoing: Ring,
    /// The copy of the far side's ring, across hosts.
    mirror: Ring,
    pub far_status: Status,
    pub has_hung_up: bool,
    pub is_released: bool,
    has_echoed: bool,
    /// Sent on the link, and not yet applied at the far side.
    pub in_flight: Vec<Message>,
    /// Only a request that fails shows that a link is dead.
    pub has_lost_message: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct Pipe {
    pub halves: [Half; 2],
    pub is_mirrored: bool,
    pub is_cut: bool,
}

impl Pipe {
    pub fn new(is_mirrored: bool) -> Self {
        Self {
            halves: Default::default(),
            is_mirrored,
            is_cut: false,
        }
    }

    pub fn incoming(&self, side: usize) -> Ring {
        if self.is_mirrored {
            self.halves[side].mirror
        } else {
            self.halves[1 - side].outgoing
        }
    }

    pub fn incoming_mut(&mut self, side: usize) -> &mut Ring {
        if self.is_mirrored {
            &mut self.halves[side].mirror
        } else {
            &mut self.halves[1 - side].outgoing
        }
    }

    pub fn post(&mut self, side: usize, message: Message) {
        if self.is_cut {
            self.halves[side].has_lost_message = true;
        } else if self.is_mirrored {
            self.halves[side].in_flight.push(message);
        }
    }

    pub fn write(&mut self, side: usize) {
        self.halves[side].outgoing.head += 1;
        if self.halves[side].is_released {
            self.post(side, Message::Byte);
        }
    }

    pub fn release(&mut self, side: usize) {
        if !std::mem::replace(&mut self.halves[side].is_released, true) {
            (0..self.halves[side].outgoing.head).for_each(|_| self.post(side, Message::Byte));
        }
    }

    /// Returns the byte's offset in the ring.
    pub fn consume(&mut self, side: usize) -> u8 {
        self.post(side, Message::Consumed);
        let ring = self.incoming_mut(side);
        ring.tail += 1;
        ring.tail - 1
    }

    pub fn publish(&mut self, side: usize, status: Status) {
        self.halves[side].has_echoed = status.echo.is_some();
        if self.is_mirrored {
            self.post(side, Message::Status(status));
        } else {
            self.halves[1 - side].far_status = status;
        }
    }

    /// A wary end does not hear that its peer is ready until it has had the peer's TOKEN.
    pub fn far_status(&self, side: usize, is_wary: bool) -> Status {
        let half = &self.halves[side];
        Status {
            ready: half.far_status.ready && (half.has_echoed || !is_wary),
            ..half.far_status
        }
    }

    pub fn is_status_delivered(&self, side: usize) -> bool {
        let half = &self.halves[side];
        let is_status = |message: &Message| matches!(message, Message::Status(_));
        !half.has_lost_message && !half.in_flight.iter().any(is_status)
    }

    pub fn deliver(&mut self, side: usize) {
        let message = self.halves[side].in_flight.remove(0);
        self.apply(1 - side, message);
    }

    pub fn apply(&mut self, side: usize, message: Message) {
        let half = &mut self.halves[side];
        match message {
            _ if half.has_hung_up => {}
            Message::Byte => half.mirror.head += 1,
            Message::Consumed => half.outgoing.tail += u8::from(!half.outgoing.is_frozen),
            Message::Status(status) => half.far_status = status,
            Message::Close => half.has_hung_up = true,
        }
    }

    pub fn cut(&mut self) {
        self.is_cut = true;
        for half in &mut self.halves {
            half.has_lost_message = !std::mem::take(&mut half.in_flight).is_empty();
        }
    }
}
