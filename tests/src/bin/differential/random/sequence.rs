//! One thread makes random calls on both ends, and knows at each step what TCP would answer.

use std::time::Duration;

use fastrand::Rng;
use libc::EAGAIN;

use super::Sent;
use super::calls::{Received, Waiter, length, receive_some, send_some};
use crate::fast::{ask_for_upgrade, force_return, upgrade, written_to_tcp};
use crate::kit::*;
use crate::sys::*;

const STEPS: usize = 300;
/// From here on, steps may be of the kinds after which a stream cannot upgrade again.
const LAST_STEPS: usize = 260;

/// One direction of the stream.
struct Flow {
    from: Fd,
    to: Fd,
    sent: usize,
    consumed: usize,
    ended: bool,
    /// Bytes came into an empty socket, and nothing has waited for them or read them since.
    edge_owed: bool,
    readable: Waiter,
}

impl Flow {
    fn new(from: Fd, to: Fd) -> Self {
        set_nonblocking(from);
        Self {
            from,
            to,
            sent: 0,
            consumed: 0,
            ended: false,
            edge_owed: false,
            readable: Waiter::new(to, IN),
        }
    }

    fn pending(&self) -> usize {
        self.sent - self.consumed
    }

    fn send(&mut self, rng: &mut Rng) {
        let len = length(rng);
        if self.pending() == 0 {
            await_events(self.from, OUT);
        }
        match send_some(rng, self.from, self.sent, len) {
            result if self.ended => assert_eq!(result, Err(Errno(libc::EPIPE))),
            Err(Errno(EAGAIN)) => assert!(self.pending() > 0, "an empty socket is full"),
            result => {
                let sent = result.unwrap();
                self.edge_owed |= self.pending() == 0 && sent > 0;
                self.sent += sent;
            }
        }
    }

    fn receive(&mut self, rng: &mut Rng) {
        if self.pending() == 0 && !self.ended {
            let (ready, how) = self.readable.is_ready(rng, 0);
            assert!(!ready, "{how} finds an empty socket readable");
            return assert_eq!(
                receive_some(rng, self.to, self.consumed),
                Err(Errno(EAGAIN))
            );
        }
        self.readable.wait(rng, std::mem::take(&mut self.edge_owed));
        match receive_some(rng, self.to, self.consumed).expect("a read of a readable socket") {
            Received::End => assert_eq!(self.pending(), 0, "an early end of file"),
            Received::Peeked => assert!(self.pending() > 0, "bytes that were never sent"),
            Received::Consumed(len) => {
                assert!(len <= self.pending(), "bytes that were never sent");
                self.consumed += len;
            }
        }
    }

    fn count_waiting_bytes(&self) {
        // More than a few may be held back by flow control.
        await_bytes(self.to, self.pending().min(1));
        assert!(ioctl(self.to, libc::FIONREAD, 0).unwrap() as usize <= self.pending());
    }

    fn drain(&mut self, rng: &mut Rng) {
        while self.pending() > 0 {
            self.receive(rng);
        }
    }

    fn send_on_a_duplicate(&mut self, rng: &mut Rng) {
        let original = self.from;
        self.from = dup(original).unwrap();
        self.send(rng);
        close(std::mem::replace(&mut self.from, original)).unwrap();
    }

    fn receive_in_a_child(&mut self, rng: &mut Rng) {
        let len = length(rng).min(self.pending());
        fork(|| assert!(recv_exactly(self.to, len).0 == pattern_at(self.consumed, len))).join();
        self.consumed += len;
        self.edge_owed = false;
    }

    fn send_in_a_child(&mut self, rng: &mut Rng) {
        if !self.ended && self.pending() < 100_000 {
            let len = rng.usize(1..2000);
            fork(|| send_all(self.from, &pattern_at(self.sent, len))).join();
            self.sent += len;
        }
    }

    fn end(&mut self) {
        if !std::mem::replace(&mut self.ended, true) {
            shutdown(self.from, libc::SHUT_WR).unwrap();
        }
    }
}

pub fn run(mut seeds: Rng) -> Sent {
    let ends @ [a, b] = fast_pair();
    let over_tcp = || ends.map(written_to_tcp).iter().sum::<u64>();
    let (mut flows, before) = ([Flow::new(a, b), Flow::new(b, a)], over_tcp());
    for step in 0..STEPS {
        // Its own generator, so that what timing changes in one step does not change the next.
        let rng = &mut seeds.fork();
        let flow = &mut flows[rng.usize(..2)];
        match rng.u8(..100) {
            0..3 => force_return(flow.from),
            3..5 => ask_for_upgrade(flow.from),
            5..10 => ends.into_iter().for_each(ask_for_upgrade),
            10..13 => std::thread::sleep(Duration::from_micros(rng.u64(..2000))),
            13..16 => flow.count_waiting_bytes(),
            16..18 => flow.send_on_a_duplicate(rng),
            18..21 => flow.drain(rng),
            21 => fork(|| {}).join(),
            22..24 if step < LAST_STEPS => {
                flows.iter_mut().for_each(|flow| flow.drain(rng));
                upgrade(&ends);
            }
            24..27 if step >= LAST_STEPS => flow.end(),
            27 if step >= LAST_STEPS => flow.receive_in_a_child(rng),
            28 if step >= LAST_STEPS => flow.send_in_a_child(rng),
            _ if rng.bool() => flow.send(rng),
            _ => flow.receive(rng),
        }
    }
    let sent = Sent {
        total: flows.iter().map(|flow| flow.sent as u64).sum(),
        over_tcp: over_tcp() - before,
    };

    // One end reads all that it was sent, and closes with its own last bytes still under way.
    seeds.shuffle(&mut flows);
    let [mut incoming, outgoing] = flows;
    incoming.drain(&mut seeds);
    close(outgoing.from).unwrap();
    let (Bytes(tail), end) = recv_to_end(outgoing.to);
    assert_eq!((tail.len(), end), (outgoing.pending(), Ok(())));
    assert!(
        tail == pattern_at(outgoing.consumed, tail.len()),
        "a wrong tail"
    );
    close(outgoing.to).unwrap();
    sent
}
