//! One direction of a pipe: a byte ring that is queue, credit and replay buffer at once.
//!
//! Offsets count the bytes since the switch. The other end may write anything into the shared
//! words, so each end keeps its own offset privately and checks what it reads.

use std::cell::UnsafeCell;
use std::mem::offset_of;

use super::End;
use super::doorbell::Interest;
use crate::sys::sync::{AtomicU32, AtomicU64, Ordering::*};

/// The most bytes that a ring holds.
pub const CAPACITY: usize = 1 << 20;
/// Large copies are published in pieces of this size, so that both ends copy at once.
pub const PIECE: usize = 32 << 10;

/// A cache line takes about as long to come from another core as this many bytes of small writes.
const PREFETCH_DISTANCE: usize = 2048;
const MOST_PREFETCHED: usize = 2048;

const PAGE: usize = 4096;
/// Set in the tail once the consumer may take no more.
const FROZEN: u64 = 1 << 63;

/// The consumer's cache line.
#[repr(C, align(128))]
struct Consumed {
    tail: AtomicU64,
    /// The latest `ack` that the consumer has seen, for its own end's producer.
    heard_ack: AtomicU64,
}

/// What the producer changes seldom.
#[repr(C, align(128))]
struct Window(AtomicU32);

/// The head lies beside the start of the data, where an empty ring begins again: a small message
/// and its publication cross between cores together, and a quiet stream stays on one page.
#[repr(C, align(128))]
pub(super) struct Ring {
    consumed: Consumed,
    window: Window,
    head: AtomicU64,
    /// A packed [`Layout`]. It never moves bytes that are in the ring.
    layout: AtomicU64,
    /// The producer's end's tail in the other ring, which saves that ring's producer a cache miss.
    ack: AtomicU64,
    /// Rises with the writing thread's writes to any ring. Only a hint.
    stamp: AtomicU64,
    data: UnsafeCell<[u8; CAPACITY]>,
}

const _: () = assert!(offset_of!(Ring, data) - offset_of!(Ring, head) == 32);

/// Where offsets lie in the data.
#[derive(Clone, Copy)]
struct Layout {
    /// The offset at the start.
    base: u64,
    /// The length after which they wrap: a power of two, at most [`CAPACITY`]. A small window
    /// thus stays on few pages even if the ring is never empty.
    span: usize,
}

impl Layout {
    const FIRST: Self = Self {
        base: 0,
        span: PAGE,
    };

    #[inline]
    fn pack(self) -> u64 {
        self.base << 8 | u64::from(self.span.trailing_zeros())
    }

    /// Any word gives a valid layout. The base's lost high bits are multiples of the span.
    #[inline]
    fn unpack(word: u64) -> Self {
        Self {
            base: word >> 8,
            span: 1 << (word as u8).min(CAPACITY.ilog2() as u8),
        }
    }
}

/// The peer wrote an impossible offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The consumer's offset is final.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frozen;

/// As TCP does, call a stream writable only when a good part of its buffer is free.
#[inline]
fn is_roomy(queued: u64, window: u32) -> bool {
    u64::from(window).saturating_sub(queued) > u64::from(window / 3)
}

impl Ring {
    #[inline]
    pub fn head(&self) -> u64 {
        self.head.load(Acquire)
    }

    #[inline]
    pub fn tail(&self) -> u64 {
        self.consumed.tail.load(Acquire) & !FROZEN
    }

    #[inline]
    pub fn stamp(&self) -> u64 {
        self.stamp.load(Relaxed)
    }

    /// Whether a read would find bytes, or find that the ring is frozen.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.head.load(Acquire) != self.consumed.tail.load(Relaxed)
    }

    #[inline]
    pub fn is_frozen(&self) -> bool {
        self.consumed.tail.load(Acquire) & FROZEN != 0
    }

    /// `ack` is a tail that is known without a look at the consumer's cache line.
    #[inline]
    pub fn is_roomy(&self, ack: u64) -> bool {
        let (head, window) = (self.head(), self.window.0.load(Relaxed));
        is_roomy(head.wrapping_sub(ack), window) || is_roomy(head.wrapping_sub(self.tail()), window)
    }

    #[inline]
    pub fn window(&self) -> u32 {
        self.window.0.load(Relaxed)
    }

    #[inline]
    pub fn heard_ack(&self) -> u64 {
        self.consumed.heard_ack.load(Acquire)
    }

    /// Makes the consumer's offset final, and returns it.
    pub fn freeze(&self) -> u64 {
        self.consumed.tail.fetch_or(FROZEN, SeqCst) & !FROZEN
    }

    /// Fetches the line after the head's, which a small message reaches into.
    #[inline]
    pub fn prefetch_front(&self) {
        prefetch(self.data.get().cast::<u8>().wrapping_add(32));
    }

    /// The one or two stretches of memory that hold `length` bytes from `offset`.
    #[inline]
    fn stretches(
        &self,
        Layout { base, span }: Layout,
        offset: u64,
        length: usize,
    ) -> [(*mut u8, usize); 2] {
        assert!(length <= CAPACITY);
        let start = offset.wrapping_sub(base) as usize & (span - 1);
        let first = length.min(span - start);
        let data = self.data.get().cast::<u8>();
        [(data.wrapping_add(start), first), (data, length - first)]
    }

    /// # Safety
    /// `to` is valid for `length` bytes and outside the ring.
    #[inline(always)]
    unsafe fn copy_out(&self, layout: Layout, offset: u64, to: *mut u8, length: usize) {
        let [(first, first_length), (second, second_length)] =
            self.stretches(layout, offset, length);
        // SAFETY: both stretches lie in the data. A hostile peer can change the bytes under us,
        // but they are only copied, never interpreted.
        unsafe {
            first.copy_to_nonoverlapping(to, first_length);
            if second_length != 0 {
                second.copy_to_nonoverlapping(to.add(first_length), second_length);
            }
        }
    }
}

#[inline]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that the program can see, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    let _ = address;
}

/// Takes a cache line from the consumer ahead of time, so that no store waits for it.
#[inline]
fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as `prefetch`. Processors without the instruction treat it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// The writing side of an end. There is one at a time.
pub struct Producer {
    end: End,
    /// Includes bytes that are put but not yet published.
    head: u64,
    layout: Layout,
    /// The consumer has come at least this far.
    tail: u64,
    window: usize,
    /// More than `window` while bytes that have wrapped keep the span from growing.
    wanted_window: usize,
    /// The head at which to look at the consumer again, in the hope of an empty ring.
    next_look: u64,
    /// Whether pages past the first may hold memory.
    has_spread: bool,
}

impl Producer {
    pub fn new(end: End, window: usize) -> Self {
        let mut producer = Self {
            end,
            head: 0,
            layout: Layout::FIRST,
            tail: 0,
            window: 0,
            wanted_window: 0,
            next_look: 0,
            has_spread: false,
        };
        producer.set_window(window);
        producer
    }

    /// Limits the bytes that the ring holds at once.
    pub fn set_window(&mut self, window: usize) {
        self.wanted_window = window.min(CAPACITY);
        if self.lap() <= self.layout.span as u64 {
            self.layout.span = self.layout.span.max(self.wanted_window.next_power_of_two());
        }
        self.window = self.wanted_window.min(self.layout.span);
        self.restate_window();
    }

    pub fn restate_window(&self) {
        let shared = &self.end.outgoing().window.0;
        if shared.load(Relaxed) != self.window as u32 {
            shared.store(self.window as u32, SeqCst);
        }
    }

    /// The bytes put so far.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The bytes put since the ring last began again at its start.
    #[inline]
    pub fn lap(&self) -> u64 {
        self.head - self.layout.base
    }

    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    fn learn_tail(&mut self, tail: u64) {
        if (self.tail..=self.head).contains(&tail) {
            self.tail = tail;
        }
    }

    #[inline]
    fn known_room(&self) -> usize {
        self.window.saturating_sub((self.head - self.tail) as usize)
    }

    /// How many of `wanted` bytes fit.
    #[inline(always)]
    pub fn room(&mut self, wanted: usize) -> usize {
        self.learn_tail(self.end.incoming().heard_ack());
        if self.tail != self.head && (self.known_room() < wanted || self.head >= self.next_look) {
            self.learn_tail(self.end.outgoing().tail());
            self.next_look = self.head + self.lap().clamp(PAGE as u64 / 2, 16 * PAGE as u64);
        }
        if self.tail == self.head {
            self.restart();
        }
        self.known_room().min(wanted)
    }

    #[inline]
    fn restart(&mut self) {
        self.has_spread |= self.lap() > PAGE as u64 / 2;
        self.layout.base = self.head;
        self.next_look = self.head + PAGE as u64 / 2;
        if self.window != self.wanted_window {
            self.set_window(self.wanted_window);
        }
    }

    /// The next stretch of free memory, at most `length` long. [`Self::advance`] claims it.
    pub fn spare(&mut self, length: usize) -> (*mut u8, usize) {
        self.end
            .outgoing()
            .stretches(self.layout, self.head, length.min(self.known_room()))[0]
    }

    #[inline]
    pub fn advance(&mut self, length: usize) {
        assert!(length <= self.known_room());
        self.head += length as u64;
    }

    /// Appends bytes for which [`Self::room`] found room.
    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        let [(first, first_length), (second, second_length)] =
            self.end
                .outgoing()
                .stretches(self.layout, self.head, bytes.len());
        if self.head != self.layout.base {
            let ahead = (0..bytes.len().min(MOST_PREFETCHED)).step_by(64);
            ahead.for_each(|line| prefetch_to_write(first.wrapping_add(PREFETCH_DISTANCE + line)));
            // The consumer's own prefetcher runs past the head, and takes back the nearest lines.
            for distance in [128, 256, 512] {
                prefetch_to_write(first.wrapping_add(bytes.len() + distance));
            }
        }
        self.advance(bytes.len());
        // SAFETY: both stretches lie in the data, which no Rust reference covers.
        unsafe {
            bytes.as_ptr().copy_to_nonoverlapping(first, first_length);
            if second_length != 0 {
                bytes
                    .as_ptr()
                    .add(first_length)
                    .copy_to_nonoverlapping(second, second_length);
            }
        }
    }

    /// Lets a reader of several rings put their latest writes in order.
    #[inline]
    pub fn stamp(&self, stamp: u64) {
        self.end.outgoing().stamp.store(stamp, Relaxed);
    }

    /// Shows the consumer what was put, and wakes it.
    #[inline(always)]
    pub fn publish(&mut self) {
        let ring = self.end.outgoing();
        ring.layout.store(self.layout.pack(), Relaxed);
        ring.ack.store(self.end.incoming().tail(), Release);
        // Pairs with the doorbell's fence, so that a sleeper cannot miss these bytes.
        ring.head.store(self.head, SeqCst);
        self.end.far_doorbell().ring(Interest::DATA);
    }

    /// The first stretch of the retained bytes from `offset` on, for a replay.
    pub fn retained(&self, offset: u64) -> Result<(*const u8, usize), Corrupt> {
        if !(self.tail..=self.head).contains(&offset) {
            return Err(Corrupt);
        }
        let (start, length) =
            self.end
                .outgoing()
                .stretches(self.layout, offset, (self.head - offset) as usize)[0];
        Ok((start, length))
    }

    /// Says whether the ring was empty.
    pub fn restart_if_empty(&mut self) -> bool {
        self.learn_tail(self.end.outgoing().tail());
        let is_empty = self.tail == self.head;
        if is_empty {
            self.restart();
        }
        is_empty
    }

    /// Gives an empty ring's pages back to the kernel.
    pub fn trim(&mut self) {
        if self.restart_if_empty() && std::mem::take(&mut self.has_spread) {
            self.end
                .discard(self.end.outgoing().data.get().cast(), CAPACITY);
        }
    }
}

/// The reading side of an end. There is one at a time.
pub struct Consumer {
    end: End,
    tail: u64,
    /// The producer has come at least this far.
    head: u64,
    layout: Layout,
}

impl Consumer {
    pub fn new(end: End) -> Self {
        Self {
            end,
            tail: 0,
            head: 0,
            layout: Layout::FIRST,
        }
    }

    /// For a look at what a frozen ring still holds.
    pub fn at_tail(end: End) -> Self {
        let tail = end.consumed();
        Self {
            tail,
            head: tail,
            ..Self::new(end)
        }
    }

    /// The bytes consumed so far.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// The bytes known to be there, without a look at the producer's cache line.
    #[inline]
    pub fn known(&self) -> usize {
        (self.head - self.tail) as usize
    }

    /// How many of `wanted` bytes are there.
    #[inline(always)]
    pub fn available(&mut self, wanted: usize) -> Result<usize, Corrupt> {
        if self.known() < wanted {
            let ring = self.end.incoming();
            let head = ring.head();
            if head != self.head {
                if head < self.head || head - self.tail > CAPACITY as u64 {
                    return Err(Corrupt);
                }
                (self.head, self.layout) = (head, Layout::unpack(ring.layout.load(Relaxed)));
                ring.consumed
                    .heard_ack
                    .store(ring.ack.load(Acquire), Release);
            }
            // A waiter would see news for ever.
            if ring.tail() != self.tail {
                return Err(Corrupt);
            }
        }
        Ok(self.known().min(wanted))
    }

    /// Copies `length` available bytes, starting `skip` bytes past the tail.
    ///
    /// # Safety
    /// `to` is valid for `length` bytes.
    #[inline(always)]
    pub unsafe fn peek(&self, skip: usize, to: *mut u8, length: usize) {
        assert!(skip + length <= self.known());
        // SAFETY: the caller's promise.
        unsafe {
            self.end
                .incoming()
                .copy_out(self.layout, self.tail + skip as u64, to, length)
        }
    }

    /// Takes available bytes for good and wakes the producer. After `Frozen` they are still unread,
    /// and will come again on TCP.
    #[inline(always)]
    pub fn consume(&mut self, length: usize) -> Result<(), Frozen> {
        assert!(length <= self.known());
        let (ring, tail) = (self.end.incoming(), self.tail + length as u64);
        // Pairs with the doorbell's fence, and decides the race with `freeze`.
        ring.consumed
            .tail
            .compare_exchange(self.tail, tail, SeqCst, Relaxed)
            .map_err(|_| Frozen)?;
        self.tail = tail;
        let doorbell = self.end.far_doorbell();
        if doorbell.has_sleepers(Interest::ROOM) && ring.is_roomy(tail) {
            doorbell.ring(Interest::ROOM);
        }
        Ok(())
    }
}
