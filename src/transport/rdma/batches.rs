//! Ordered batches of bytes over a queue pair, with the link's flow control.
//!
//! A batch is one RDMA write into the peer's landing ring. Its immediate holds its length and the
//! number of the peer's batches that it credits. A credit returns both the ring space and the
//! receive that the batch took, so no write ever meets an empty receive queue.

use std::collections::VecDeque;
use std::ops::Range;

use super::verbs::{Completion, POLL_BATCH, QueuePair, Shape, Write};
use super::{BULK_PIECE, Failure};

/// No batch starts closer than this to the end of the ring, and each is offered at least this much.
pub const LEAST_ROOM: u32 = 256;

/// Batches start on cache lines, which adapters write without reading them first.
const ALIGNMENT: u32 = 64;
const LENGTH_BITS: u32 = 20;

/// A point in the sequence of work requests: how many came before it, and where they end.
/// Like every counter here, both wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Mark {
    requests: u32,
    position: u32,
}

impl Mark {
    fn pack(self) -> u64 {
        u64::from(self.requests) << 32 | u64::from(self.position)
    }

    fn unpack(id: u64) -> Self {
        Self {
            requests: (id >> 32) as u32,
            position: id as u32,
        }
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests.wrapping_sub(earlier.requests),
            position: self.position.wrapping_sub(earlier.position),
        }
    }
}

pub struct Batches<Q> {
    pub queue: Q,
    shape: Shape,

    posted: Mark,
    signalled: Mark,
    completed: Mark,
    /// Where each batch ends that the peer has not credited.
    uncredited: VecDeque<u32>,
    credited_position: u32,

    /// The peer's batches: those taken, those whose receives are posted again, those credited.
    taken: Mark,
    released: Mark,
    reported: Mark,

    polled: [Completion; POLL_BATCH],
    unread: Range<usize>,
    completions: u64,
    is_halted: bool,
}

impl<Q: QueuePair> Batches<Q> {
    /// `queue` must have `shape.depth` receives posted.
    pub fn new(queue: Q, shape: Shape) -> Self {
        Self {
            queue,
            shape,
            posted: Mark::default(),
            signalled: Mark::default(),
            completed: Mark::default(),
            uncredited: VecDeque::with_capacity(shape.depth as usize),
            credited_position: 0,
            taken: Mark::default(),
            released: Mark::default(),
            reported: Mark::default(),
            polled: [Completion::Sent(0); POLL_BATCH],
            unread: 0..0,
            completions: 0,
            is_halted: false,
        }
    }

    pub fn longest_batch(&self) -> u32 {
        // A piece fits with its headers.
        (BULK_PIECE as u32).min(self.shape.ring / 4) + LEAST_ROOM
    }

    /// Where to build the next batch, if one may be sent now.
    #[inline]
    pub fn room(&mut self) -> Option<&mut [u8]> {
        // The peer's last receive is kept for a credit, or two full ends would wait for each other.
        if self.send_queue_full() || self.uncredited.len() as u32 + 1 >= self.shape.depth {
            return None;
        }
        let head = self.posted.position;
        let in_use = head
            .wrapping_sub(self.credited_position)
            .max(self.posted.since(self.completed).position);
        let offset = self.offset(head);
        // Leaves space for the gap that may follow the batch at the end of the ring.
        let free = self.shape.ring.saturating_sub(in_use + LEAST_ROOM);
        let len = free.min(self.shape.ring - offset).min(self.longest_batch());
        (len >= LEAST_ROOM).then(|| self.queue.staging(offset..offset + len))
    }

    /// Sends the first `len` bytes of [`Self::room`], with every credit that is owed.
    #[inline]
    pub fn send(&mut self, len: u32, want_completion: bool) -> Result<(), Failure> {
        let credits = self.released.since(self.reported).requests;
        self.reported = self.released;
        self.post(len, Some(credits << LENGTH_BITS | len), want_completion)?;
        self.uncredited.push_back(self.posted.position);
        Ok(())
    }

    /// Whether the peer may be short of credit that no batch has carried.
    #[inline]
    pub fn owes_credit(&self) -> bool {
        let owed = self.released.since(self.reported);
        owed.requests >= self.shape.depth / 2 || owed.position >= self.shape.ring / 2
    }

    /// Sends an empty batch if credit is owed and it can.
    #[inline]
    pub fn send_credit(&mut self) -> Result<(), Failure> {
        let has_receive = (self.uncredited.len() as u32) < self.shape.depth;
        if self.owes_credit() && has_receive && !self.send_queue_full() {
            self.send(0, false)?;
        }
        Ok(())
    }

    /// Makes sure that a completion will tell when everything posted so far has arrived.
    /// An empty write without an immediate needs nothing of the peer's process.
    pub fn probe(&mut self) -> Result<(), Failure> {
        if self.posted != self.signalled && !self.awaits_completion() {
            self.post(0, None, true)?;
        }
        Ok(())
    }

    /// Probes again. If a last packet or its acknowledgement was lost, this repairs it at once,
    /// where some adapters would wait half a second whatever time-out they were given.
    pub fn nudge(&mut self) -> Result<(), Failure> {
        if !self.send_queue_full() {
            self.post(0, None, true)?;
        }
        Ok(())
    }

    /// Lets no more arrive. What has arrived can still be received.
    pub fn halt(&mut self) {
        self.is_halted = true;
        self.queue.halt();
    }

    /// Whether a signalled request is outstanding.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.signalled != self.completed
    }

    /// Names the next request, for [`Self::has_arrived`].
    pub fn next_request(&self) -> u32 {
        self.posted.requests
    }

    pub fn has_arrived(&self, request: u32) -> bool {
        self.completed.requests.wrapping_sub(request).cast_signed() > 0
    }

    /// Whether every request is known to have arrived.
    pub fn settled(&self) -> bool {
        self.posted == self.completed
    }

    /// Counts every completion, so it moves as long as the path works.
    #[inline]
    pub fn completions(&self) -> u64 {
        self.completions
    }

    /// The peer's next batch, which stays intact until the next call of this method.
    #[inline]
    pub fn receive(&mut self) -> Result<Option<&[u8]>, Failure> {
        loop {
            self.release()?;
            let Some(index) = self.unread.next() else {
                // A short poll emptied the queue, so a second one would most likely be wasted.
                let emptied = (1..POLL_BATCH).contains(&self.unread.end);
                self.unread = 0..if emptied {
                    0
                } else {
                    self.queue.poll(&mut self.polled)?
                };
                if self.unread.is_empty() {
                    return Ok(None);
                }
                continue;
            };
            self.completions += 1;
            match self.polled[index] {
                Completion::Sent(id) => self.completed = Mark::unpack(id),
                Completion::Received(immediate) => {
                    let range = self.take(immediate)?;
                    if !range.is_empty() {
                        return Ok(Some(self.queue.landing(range)));
                    }
                }
            }
        }
    }

    fn take(&mut self, immediate: u32) -> Result<Range<u32>, Failure> {
        let len = immediate & ((1 << LENGTH_BITS) - 1);
        let offset = self.offset(self.taken.position);
        if len > self.longest_batch().min(self.shape.ring - offset) {
            return Err(Failure::Violation("a batch that is too long"));
        }
        for _ in 0..immediate >> LENGTH_BITS {
            self.credited_position = (self.uncredited.pop_front())
                .ok_or(Failure::Violation("credit for a batch that was not sent"))?;
        }
        self.taken = self.advance(self.taken, len);
        // No credit is given while batches are taken, so this also bounds the work of one poll.
        let uncredited = self.taken.since(self.reported);
        if uncredited.requests > self.shape.depth || uncredited.position > self.shape.ring {
            return Err(Failure::Violation("a batch for which it had no credit"));
        }
        Ok(offset..offset + len)
    }

    /// Posts receives again several at a time, which keeps that off the path of most messages.
    #[inline]
    fn release(&mut self) -> Result<(), Failure> {
        let used = self.taken.since(self.released);
        let is_due = used.requests >= self.shape.depth / 4 || used.position >= self.shape.ring / 8;
        if is_due && !self.is_halted {
            self.queue.post_receives(used.requests)?;
            self.released = self.taken;
        }
        Ok(())
    }

    #[inline]
    fn post(&mut self, len: u32, immediate: Option<u32>, signal: bool) -> Result<(), Failure> {
        let offset = self.offset(self.posted.position);
        self.posted = self.advance(self.posted, len);
        // Only a completion frees send-queue entries and staging space, so one must be on its way
        // before either runs out.
        let silent = self.posted.since(self.signalled);
        let signal = signal
            || silent.requests >= self.shape.depth / 2
            || silent.position >= self.shape.ring / 4;
        if signal {
            self.signalled = self.posted;
        }
        Ok(self.queue.post_write(Write {
            offset,
            len,
            immediate,
            signal: signal.then(|| self.posted.pack()),
            inline: len > 0 && len <= self.queue.inline_limit(),
        })?)
    }

    fn send_queue_full(&self) -> bool {
        self.posted.since(self.completed).requests >= self.shape.depth
    }

    fn offset(&self, position: u32) -> u32 {
        position & (self.shape.ring - 1)
    }

    /// The mark after one more batch. Both ends compute it, so offsets never travel.
    fn advance(&self, mark: Mark, len: u32) -> Mark {
        let end = mark.position.wrapping_add(len.next_multiple_of(ALIGNMENT));
        let left = self.shape.ring - self.offset(end);
        Mark {
            requests: mark.requests.wrapping_add(1),
            position: end.wrapping_add(if left < LEAST_ROOM { left } else { 0 }),
        }
    }
}
