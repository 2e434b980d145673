//! What waiters see of an engaged socket, without a lock.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::*};
use std::time::Duration;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM,
};

use super::{Both, Direction};
use crate::stream::{ReadFrom, WriteTo};
use crate::sys::tcp;
use crate::transport::bell::Ticket;
use crate::transport::doorbell::{Interest, Slot};
use crate::transport::{End, Pipe};

const READABLE: i16 = POLLIN | POLLRDNORM;
const WRITABLE: i16 = POLLOUT | POLLWRNORM;
const ALWAYS_REPORTED: i16 = POLLERR | POLLHUP | POLLNVAL;

/// Where each direction goes, packed into a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct View(u8);

impl View {
    const READS_RING: u8 = 1;
    const READS_TCP: u8 = 2;
    const WRITES_RING: u8 = 4;
    const WRITES_TCP: u8 = 8;
    const TCP_ENDED: u8 = 16;
    const IS_OVER: u8 = 32;
    const HAS_LEFTOVERS: u8 = 64;
    const OVER: Self = Self(Self::IS_OVER | Self::READS_TCP | Self::WRITES_TCP);

    pub fn new(read_from: ReadFrom, write_to: WriteTo, has_tcp_ended: bool) -> Self {
        let reads = match read_from {
            ReadFrom::Ring => Self::READS_RING,
            ReadFrom::Tcp => Self::READS_TCP,
            ReadFrom::Nowhere => 0,
        };
        let writes = match write_to {
            WriteTo::Ring => Self::WRITES_RING,
            WriteTo::Tcp => Self::WRITES_TCP,
            WriteTo::Nowhere => 0,
        };
        Self(reads | writes | if has_tcp_ended { Self::TCP_ENDED } else { 0 })
    }

    /// A frozen ring has bytes for the program's next read.
    pub fn with_leftovers(self, has_some: bool) -> Self {
        Self(self.0 | if has_some { Self::HAS_LEFTOVERS } else { 0 })
    }

    #[inline]
    fn has(self, flag: u8) -> bool {
        self.0 & flag != 0
    }
}

/// Counters that move whenever kernel TCP would wake an edge-triggered waiter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edges {
    pub input: u64,
    pub output: u32,
}

/// What a waiter remembers between looks, so that spinning makes no system call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    /// The session's changes when the kernel was last asked, and its answer.
    kernel: Option<(u32, i16)>,
}

#[derive(Default)]
pub struct Timeout(AtomicU64);

impl Timeout {
    pub fn get(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.0.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }
}

/// A socket's time with one pipe. While it looks for a peer, an unconnected segment stands in.
pub struct Session {
    pub(super) pipe: Pipe,
    view: AtomicU8,
    /// The far side's version that the state machine has acted on.
    pub(super) seen_version: AtomicU64,
    /// Moves with the view and with each event on the TCP socket.
    changes: AtomicU32,
    pub(super) tcp_input_edges: AtomicU32,
    /// Moves when a write finds no room, and when TCP says that it has some again.
    pub(super) output_edges: AtomicU32,
    taken_slots: AtomicU8,
    /// The doorbell's tickets, out of the peer's reach. Zero in a slot that has none.
    tickets: [AtomicU64; Slot::FOR_TICKETS as usize],
    nonblocking: AtomicBool,
    /// This end has written since its reader last asked.
    has_answered: AtomicBool,
    pub timeouts: Both<Timeout>,
}

impl Session {
    pub(super) fn new(pipe: Pipe, socket: BorrowedFd) -> Self {
        let session = Self {
            pipe,
            view: AtomicU8::new(View::new(ReadFrom::Tcp, WriteTo::Tcp, false).0),
            seen_version: AtomicU64::new(0),
            changes: AtomicU32::new(0),
            tcp_input_edges: AtomicU32::new(0),
            output_edges: AtomicU32::new(0),
            taken_slots: AtomicU8::new(0),
            tickets: Default::default(),
            nonblocking: AtomicBool::new(false),
            has_answered: AtomicBool::new(false),
            timeouts: Both::default(),
        };
        session.read_options(socket);
        session
    }

    pub(super) fn read_options(&self, socket: BorrowedFd) {
        self.nonblocking.store(tcp::is_nonblocking(socket), Relaxed);

        for direction in Direction::BOTH {
            let micros = direction.timeout(socket).map_or(0, |timeout| {
                timeout.as_micros().try_into().unwrap_or(u64::MAX)
            });
            self.timeouts[direction].0.store(micros, Relaxed);
        }
    }

    #[inline]
    pub fn end(&self) -> &End {
        self.pipe.end()
    }

    #[inline]
    pub fn is_on_rdma(&self) -> bool {
        matches!(self.pipe, Pipe::Mirrored { .. })
    }

    #[inline]
    pub fn is_nonblocking(&self) -> bool {
        self.nonblocking.load(Relaxed)
    }

    #[inline]
    fn view(&self) -> View {
        View(self.view.load(Acquire))
    }

    /// The socket is plain again, or has another session.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.view() == View::OVER
    }

    /// Whether the far side has said something that the state machine has not seen.
    #[inline]
    pub(super) fn is_stale(&self) -> bool {
        self.end().far_version() != self.seen_version.load(Relaxed)
    }

    pub(super) fn is_reading_ring(&self) -> bool {
        self.view().has(View::READS_RING)
    }

    pub(super) fn is_writing_ring(&self) -> bool {
        self.view().has(View::WRITES_RING)
    }

    pub fn has_input(&self) -> bool {
        (self.is_reading_ring() && self.end().has_news()) || self.view().has(View::HAS_LEFTOVERS)
    }

    /// Whether an empty ring means no more than that the peer has not written yet.
    #[inline]
    pub(super) fn is_reading_steadily(&self) -> bool {
        !self.view().has(View::TCP_ENDED) && !self.is_stale() && !self.end().is_incoming_frozen()
    }

    #[inline]
    pub fn changes(&self) -> u32 {
        self.changes.load(Acquire)
    }

    pub(super) fn show(&self, view: View, may_have_written: bool) {
        let changed = self.view.swap(view.0, SeqCst) ^ view.0;
        // A write that found the old destination full may find room in the new one.
        if may_have_written && changed & (View::WRITES_RING | View::WRITES_TCP) != 0 {
            self.output_edges.fetch_add(1, SeqCst);
        }
        if changed & (View::TCP_ENDED | View::IS_OVER) != 0 {
            // A peer that overwrites the doorbell must not hide the end from those who sleep on it.
            self.changes.fetch_add(1, SeqCst);
            let tickets = self
                .tickets
                .iter()
                .map(|ticket| Ticket(ticket.load(SeqCst)));
            (self.end().doorbell()).ring_regardless(tickets.filter(|ticket| ticket.0 != 0));
        } else if changed != 0 {
            self.announce();
        }
    }

    /// TCP's next bytes may be a frame, which is no input of the program's.
    pub(super) fn hide_tcp_input(&self) {
        self.show(View(self.view().0 & !View::READS_TCP), false);
    }

    pub(super) fn finish(&self) {
        self.show(View::OVER, false);
    }

    /// Makes every waiter look again.
    pub(super) fn announce(&self) {
        self.changes.fetch_add(1, SeqCst);
        self.end().doorbell().ring(Interest::ALL);
    }

    #[inline]
    pub(super) fn note_write(&self) {
        if !self.has_answered.load(Relaxed) {
            self.has_answered.store(true, Relaxed);
        }
    }

    #[inline]
    pub(super) fn take_answer(&self) -> bool {
        let has_answered = self.has_answered.load(Relaxed);
        if has_answered {
            self.has_answered.store(false, Relaxed);
        }
        has_answered
    }

    /// A write found no room. Epoll sets that had no cause to wait for room now have one.
    #[cold]
    pub(super) fn note_full(&self) {
        self.output_edges.fetch_add(1, SeqCst);
        self.end().doorbell().ring(Interest::FULL);
    }

    /// Tells waiters for `poll` events from what the doorbell should ring for.
    #[inline]
    pub fn interest(events: i16) -> Interest {
        Interest::NONE
            .with(Interest::DATA, events & READABLE != 0)
            .with(Interest::ROOM, events & WRITABLE != 0)
    }

    /// The `poll` events among `wanted` that kernel TCP would report.
    #[inline]
    pub fn events(&self, socket: BorrowedFd, wanted: i16, look: &mut Look) -> i16 {
        let changes = self.changes();
        let (view, end) = (self.view(), self.end());
        let mut events = 0;
        let mut from_kernel = if view.has(View::TCP_ENDED) {
            POLLRDHUP | ALWAYS_REPORTED
        } else {
            0
        };
        if view.has(View::READS_RING) && view.has(View::TCP_ENDED) {
            // The ring's last bytes, or else TCP's end.
            events |= READABLE;
        } else if view.has(View::READS_TCP) {
            from_kernel |= READABLE | POLLPRI | POLLRDHUP;
        } else if view.has(View::READS_RING)
            && wanted & (READABLE | POLLRDHUP) != 0
            && end.has_news()
        {
            let is_frozen = end.is_incoming_frozen();
            if !is_frozen || end.unread() != 0 {
                events |= READABLE;
            }
            // What follows a frozen ring's bytes comes on TCP.
            if is_frozen && !self.is_on_rdma() {
                from_kernel |= READABLE | POLLRDHUP;
            }
        } else if view.has(View::HAS_LEFTOVERS) {
            events |= READABLE;
        }
        if view.has(View::WRITES_TCP) {
            from_kernel |= WRITABLE;
        } else if view.has(View::WRITES_RING) && wanted & WRITABLE != 0 && end.has_room() {
            events |= WRITABLE;
        }
        if from_kernel & (wanted | ALWAYS_REPORTED) != 0 {
            if look.kernel.is_none_or(|(seen, _)| seen != changes) {
                look.kernel = Some((changes, tcp::events(socket)));
                // The answer may be about a frame that the view of a moment ago did not expect.
                if self.view() != view {
                    *look = Look::default();
                    return self.events(socket, wanted, look);
                }
            }
            events |= look.kernel.map_or(0, |(_, answer)| answer) & (from_kernel | ALWAYS_REPORTED);
        }
        events & (wanted | ALWAYS_REPORTED)
    }

    #[inline]
    pub fn edges(&self) -> Edges {
        let (view, end) = (self.view(), self.end());
        // Bytes count once they can be read. Reads move to TCP at the same moment as an edge that
        // the service thread may not have seen yet, so the move counts as one.
        let in_ring = view.has(View::READS_RING) && !end.is_incoming_frozen();
        let ring = if in_ring {
            end.arrived()
        } else {
            u64::from(view.0 & View::READS_TCP) << 62
        };
        Edges {
            input: ring.wrapping_add(self.tcp_input_edges.load(Acquire).into()),
            output: self.output_edges.load(Acquire),
        }
    }

    /// A place in the doorbell for a waiter's ticket, unless too many wait at once.
    pub fn take_slot(&self) -> Option<Slot> {
        let free =
            |taken: u8| Some(taken.trailing_ones() as u8).filter(|&slot| slot < Slot::FOR_TICKETS);
        let taken = self
            .taken_slots
            .fetch_update(AcqRel, Relaxed, |taken| Some(taken | 1 << free(taken)?))
            .ok()?;
        free(taken).map(Slot)
    }

    /// As [`Doorbell::arm`](crate::transport::doorbell::Doorbell::arm).
    pub fn arm(&self, slot: Slot, interest: Interest, ticket: Ticket) {
        self.tickets[usize::from(slot.0)].store(ticket.0, Relaxed);
        self.end().doorbell().arm(slot, interest, ticket);
    }

    pub fn give_back(&self, slot: Slot) {
        self.tickets[usize::from(slot.0)].store(0, Relaxed);
        self.end().doorbell().disarm(slot);
        self.taken_slots.fetch_and(!(1 << slot.0), AcqRel);
    }
}
