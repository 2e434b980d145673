//! A TCP connection as Linux ends it, with bounded queues and any delay.

use sdpx_core::stream::{FRAME_SIZE, TcpState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    /// A program's byte, named by its place in the stream.
    Byte(u8),
    Frame([u8; FRAME_SIZE]),
}

impl Item {
    pub fn size(self) -> u64 {
        match self {
            Self::Byte(_) => 1,
            Self::Frame(_) => FRAME_SIZE as u64,
        }
    }
}

/// How far a FIN or a reset has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Signal {
    #[default]
    Unsent,
    Sent,
    Arrived,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Socket {
    /// The send queue and the wire.
    pub outgoing: Vec<Item>,
    pub incoming: Vec<Item>,
    pub written: u64,
    pub consumed: u64,
    pub fin: Signal,
    reset: Signal,
    is_closed: bool,
    /// An edge that the service thread has yet to see.
    pub has_event: bool,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Tcp(pub [Socket; 2]);

impl Tcp {
    pub fn is_broken(&self, side: usize) -> bool {
        self.0[side].reset != Signal::Unsent || self.0[1 - side].reset == Signal::Arrived
    }

    pub fn state(&self, side: usize) -> TcpState {
        match self.0[1 - side].fin {
            _ if self.is_broken(side) => TcpState::Reset,
            Signal::Arrived => TcpState::Finished,
            _ => TcpState::Open,
        }
    }

    /// A read at the end of the queue gives 0 after a FIN, even if the peer's reset followed it.
    pub fn ends_cleanly(&self, side: usize) -> bool {
        self.0[1 - side].fin == Signal::Arrived && self.0[side].reset == Signal::Unsent
    }

    pub fn send(&mut self, side: usize, item: Item) {
        self.0[side].written += item.size();
        self.0[side].outgoing.push(item);
    }

    pub fn receive(&mut self, side: usize) -> Option<Item> {
        let socket = &mut self.0[side];
        let item = *socket.incoming.first()?;
        socket.incoming.remove(0);
        socket.consumed += item.size();
        Some(item)
    }

    pub fn shut_down(&mut self, side: usize) {
        self.0[side].fin = self.0[side].fin.max(Signal::Sent);
    }

    pub fn reset(&mut self, side: usize) {
        let socket = &mut self.0[side];
        socket.reset = socket.reset.max(Signal::Sent);
        socket.outgoing.clear();
        socket.incoming.clear();
    }

    pub fn close(&mut self, side: usize, lingers_zero: bool) {
        self.0[side].is_closed = true;
        if lingers_zero || !self.0[side].incoming.is_empty() {
            self.reset(side);
        } else {
            self.shut_down(side);
        }
    }

    /// Whether the network has something to carry away from `side`, to a queue of `room` items.
    pub fn can_deliver(&self, side: usize, room: usize) -> bool {
        let from = &self.0[side];
        match from.reset {
            Signal::Sent => true,
            _ if self.is_broken(side) => false,
            _ if from.outgoing.is_empty() => from.fin == Signal::Sent,
            _ => self.0[1 - side].incoming.len() < room,
        }
    }

    pub fn deliver(&mut self, side: usize) {
        let far = 1 - side;
        if self.0[side].reset == Signal::Sent {
            self.0[side].reset = Signal::Arrived;
            self.0[far].outgoing.clear();
        } else if self.0[side].outgoing.is_empty() {
            self.0[side].fin = Signal::Arrived;
        } else {
            let item = self.0[side].outgoing.remove(0);
            if self.0[far].is_closed || self.is_broken(far) {
                self.reset(far);
            } else {
                self.0[far].incoming.push(item);
            }
        }
        self.0[far].has_event = true;
    }
}
