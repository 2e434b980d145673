//! A peer that publishes any status, and writes any frame, at any step of the state machine.

use std::time::{Duration, Instant};

use sdpx_core::stream::{
    FRAME_SIZE, Frame, Io, Marks, Role, Secret, Status, Stream, TcpBroken, TcpState,
};

use crate::Words;

const SECRET: Secret = [1; 16];
/// The bytes in the outgoing ring.
const HEAD: u64 = 2;

struct Hostile<'a> {
    words: Words<'a>,
    /// The peer's.
    marks: Marks,
    tcp: TcpState,
    published: Status,
    has_echoed: bool,
    frames: u8,
}

impl Hostile<'_> {
    fn flag(&mut self) -> bool {
        self.words.byte() & 1 == 1
    }
}

impl Io for Hostile<'_> {
    fn peer_status(&mut self) -> Status {
        let flags = u16::from_le_bytes(self.words.next()).into();
        let [switched_at, stopped_at] = [(); 2].map(|()| self.words.offset());
        let echo = u64::from_le_bytes([self.words.byte() & 1; 8]);
        let status = Status::from_words([flags, switched_at, stopped_at, echo, echo]);
        assert_eq!(Status::from_words(status.to_words()), status);
        self.has_echoed |= status.echo == Some(SECRET);
        status
    }

    fn publish(&mut self, status: Status) {
        let [old, new] = [self.published, status].map(|status| status.to_words()[0]);
        assert_eq!(old & !new, 0, "a status took something back");
        self.published = status;
    }

    fn has_hung_up(&mut self) -> bool {
        self.words.byte() == 0xff
    }

    fn tcp_state(&mut self) -> TcpState {
        self.tcp
    }

    fn switch_writes(&mut self) -> Option<u64> {
        Some(0)
    }

    fn widen_window(&mut self) {}

    fn release(&mut self) {
        assert!(self.has_echoed, "bytes left for an unproved peer");
    }

    fn stop_writes(&mut self) -> u64 {
        HEAD
    }

    fn freeze_outgoing(&mut self) -> u64 {
        self.words.offset()
    }

    fn send_frame(&mut self, frame: [u8; FRAME_SIZE]) -> Result<(), TcpBroken> {
        self.frames += 1;
        assert!(self.frames <= 2 && self.marks.decode(&frame).is_some());
        Ok(())
    }

    fn replay(&mut self, from: u64) -> Result<u64, TcpBroken> {
        (from <= HEAD).then_some(HEAD).ok_or(TcpBroken)
    }

    fn end_replay(&mut self, _from: u64) {}

    fn can_watch_reads(&mut self) -> bool {
        true
    }

    fn tcp_consumed(&mut self) -> u64 {
        0
    }

    fn peek_tcp(&mut self, front: &mut [u8; FRAME_SIZE], _only_if_noticed: bool) -> usize {
        let from = self.words.offset();
        *front = match self.words.byte() % 8 {
            1 | 2 => self.marks.encode(Frame::Token([2; 16])),
            3 => self.marks.encode(Frame::Back { from }),
            4 => self.words.next(),
            5 => return from as usize % FRAME_SIZE,
            _ => return 0,
        };
        FRAME_SIZE
    }

    fn discard_tcp(&mut self, count: u64) -> u64 {
        count.min(self.words.offset())
    }

    fn unread(&mut self) -> u64 {
        self.words.offset()
    }

    fn is_incoming_frozen(&mut self) -> bool {
        self.flag()
    }

    fn freeze_incoming(&mut self) -> u64 {
        self.words.offset()
    }
}

/// Every step ends without a panic, writes at most a TOKEN and a BACK, and takes nothing back.
pub fn switch(input: &[u8]) {
    let marks = |role| Marks::new(&[0; 32], role, SECRET);
    let mut io = Hostile {
        words: Words(input),
        marks: marks(Role::Server),
        tcp: TcpState::Open,
        published: Status::default(),
        has_echoed: false,
        frames: 0,
    };
    let mut now = Instant::now();
    let mut stream = Stream::new(io.flag().then(|| marks(Role::Client)), now);
    while !io.words.0.is_empty() && stream.advance(&mut io, now).is_ok() {
        match io.words.byte() % 16 {
            1 => now += Duration::from_secs(4),
            2 => io.tcp = io.tcp.max(TcpState::Finished),
            3 => io.tcp = TcpState::Reset,
            4 => stream.leave(None),
            5 => stream.leave_sending(),
            6 if stream.offers_leftovers() => stream.take_leftovers(1),
            _ => {}
        }
    }
}
