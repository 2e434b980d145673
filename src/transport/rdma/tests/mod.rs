//! The transport over simulated verbs, which panic at any breach of an adapter's rules.

mod frames;
mod links;
mod rules;
mod schedules;

use std::sync::Arc;

use super::channel::{Slack, Trust};
use super::frame::ChannelId;
use super::multiplexer::{Merge, Multiplexer};
use super::verbs::Shape;
use super::verbs::simulated::{Fabric, Simulated};
use crate::transport::ring::{Consumer, Producer};
use crate::transport::{End, Segment, Side};

/// A stream's side of a segment. It writes a pattern of its own, and checks the peer's.
struct Program {
    end: End,
    producer: Producer,
    consumer: Consumer,
    salts: [u64; 2],
}

fn pattern(salt: u64, from: u64, len: usize) -> Vec<u8> {
    let byte =
        |offset: u64| ((offset + (salt << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (from..).take(len).map(byte).collect()
}

impl Program {
    /// `salts` are those of the bytes that it writes and of those that it expects.
    fn new(end: End, window: usize, salts: [u64; 2]) -> Self {
        Self {
            producer: Producer::new(end.clone(), window),
            consumer: Consumer::new(end.clone()),
            end,
            salts,
        }
    }

    fn write(&mut self, wanted: usize) -> usize {
        let len = self.producer.room(wanted);
        self.producer
            .put(&pattern(self.salts[0], self.producer.head(), len));
        self.producer.publish();
        len
    }

    fn read(&mut self, wanted: usize) -> usize {
        let mut bytes = vec![0; self.consumer.available(wanted).unwrap()];
        // SAFETY: the vector is valid for its length.
        unsafe { self.consumer.peek(0, bytes.as_mut_ptr(), bytes.len()) };
        let expected = pattern(self.salts[1], self.consumer.tail(), bytes.len());
        assert!(bytes == expected, "wrong bytes at {}", self.consumer.tail());
        self.consumer.consume(bytes.len()).unwrap();
        bytes.len()
    }
}

/// Both ends of a link, driven by one thread.
struct Rig {
    fabric: Fabric,
    ends: [Multiplexer<Simulated>; 2],
    opened: u64,
}

/// Both ends of a stream on a [`Rig`].
struct Stream {
    programs: [Program; 2],
    ids: [ChannelId; 2],
    slack: [Arc<Slack>; 2],
    /// The flags of the status that each end has published.
    flags: [u64; 2],
}

impl Rig {
    fn new(ring: u32) -> Self {
        let shape = Shape::with_ring(ring).unwrap();
        let (fabric, queues) = Fabric::connect(shape);
        Self {
            fabric,
            ends: queues.map(|queue| Multiplexer::new(queue, shape)),
            opened: 0,
        }
    }

    fn open_with(&mut self, window: usize, trust: [Trust; 2]) -> Stream {
        self.opened += 2;
        let segments = [(); 2].map(|()| Segment::private().unwrap());
        let [(first, first_slack), (second, second_slack)] = [0, 1].map(|end| {
            self.ends[end]
                .open(segments[end].end(Side::Second), trust[end])
                .unwrap()
        });
        let ids = [first, second];
        let programs = [0, 1].map(|end| {
            self.ends[end].pair(ids[end], ids[1 - end]);
            let salts = [end, 1 - end].map(|writer| self.opened + writer as u64);
            Program::new(segments[end].end(Side::First), window, salts)
        });
        Stream {
            programs,
            ids,
            slack: [first_slack, second_slack],
            flags: [0; 2],
        }
    }

    fn open(&mut self, window: usize) -> Stream {
        let stream = self.open_with(window, [Trust::Convinced; 2]);
        (0..2).for_each(|end| self.ends[end].release(stream.ids[end]).unwrap());
        stream
    }

    fn write(&mut self, stream: &mut Stream, end: usize, len: usize) -> usize {
        let len = stream.programs[end].write(len);
        if !stream.slack[end].covers_writes(&stream.programs[end].end) {
            self.ends[end]
                .wrote(stream.ids[end], Merge::Allowed)
                .unwrap();
        }
        len
    }

    fn read(&mut self, stream: &mut Stream, end: usize, len: usize) -> usize {
        let len = stream.programs[end].read(len);
        if !stream.slack[end].covers_reads(&stream.programs[end].end) {
            self.ends[end].consumed(stream.ids[end]).unwrap();
        }
        len
    }

    /// Runs both ends as sleepers would: each acts only on an event.
    fn settle(&mut self) {
        for end in &mut self.ends {
            end.poll_for_waiter().unwrap();
        }
        loop {
            let mut moved = false;
            for end in 0..2 {
                self.ends[end].listen().unwrap();
                while self.fabric.carry(end) {
                    moved = true;
                }
                while self.fabric.has_event(end) {
                    self.ends[end].take_event().unwrap();
                    moved = true;
                }
            }
            if !moved {
                return;
            }
        }
    }
}
