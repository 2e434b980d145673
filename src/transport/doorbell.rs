//! Where one end's sleepers leave word for the other end, in shared memory.
//!
//! A sleeper arms and then checks the rings; the other end changes a ring and then checks here.
//! All four steps are sequentially consistent, so at least one side sees the other.

use std::cell::Cell;

use rustix::thread::futex;

use super::bell::Ticket;
use crate::sys::sync::{AtomicU32, AtomicU64, Ordering::*, fence};

/// What a sleeper waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest(u32);

impl Interest {
    pub const NONE: Self = Self(0);
    pub const DATA: Self = Self(0x00_00ff);
    pub const ROOM: Self = Self(0x00_ff00);
    /// A change of state, which every sleeper hears of.
    const CHANGE: Self = Self(0xff_0000);
    /// A write of this end's own finding no room.
    pub const FULL: Self = Self(0xff00_0000);
    pub const ALL: Self = Self(u32::MAX);

    #[must_use]
    pub fn with(self, other: Self, wanted: bool) -> Self {
        if wanted { Self(self.0 | other.0) } else { self }
    }
}

/// One of the places for a ticket. Sleepers on the futex all share the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u8);

impl Slot {
    pub const FOR_TICKETS: u8 = 7;
    const FUTEX: Self = Self(7);

    fn bits(self) -> u32 {
        0x0101_0101 << self.0
    }
}

/// Set in the note of a ticket whose owner checks all of its streams on waking, so that one ring
/// serves them all. The rest of such a note differs for each sleep.
pub const ONCE_PER_SLEEP: u32 = 1 << 31;

thread_local! {
    static LAST_RUNG: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
#[repr(C, align(64))]
pub struct Doorbell {
    /// A bit for each slot and interest. Ringing clears the slot.
    armed: AtomicU32,
    sequence: AtomicU32,
    tickets: [AtomicU64; Slot::FOR_TICKETS as usize],
}

impl Doorbell {
    /// Call [`Self::fence_after_arming`] before checking the rings again.
    pub fn arm(&self, slot: Slot, interest: Interest, ticket: Ticket) {
        self.tickets[usize::from(slot.0)].store(ticket.0, Relaxed);
        self.armed
            .fetch_or(slot.bits() & (interest.0 | Interest::CHANGE.0), SeqCst);
    }

    /// Pairs with the sequentially consistent store that publishes a ring's head or tail. Without
    /// it a sleeper could read an old offset while the other end reads an unarmed doorbell.
    pub fn fence_after_arming() {
        fence(SeqCst);
    }

    pub fn disarm(&self, slot: Slot) {
        if self.is_armed(slot) {
            self.armed.fetch_and(!slot.bits(), Relaxed);
        }
    }

    pub fn is_armed(&self, slot: Slot) -> bool {
        self.armed.load(Acquire) & slot.bits() != 0
    }

    /// Returns the futex and the value to sleep on.
    pub fn arm_futex(&self, interest: Interest) -> (&AtomicU32, u32) {
        let sequence = self.sequence.load(SeqCst);
        self.armed.fetch_or(
            Slot::FUTEX.bits() & (interest.0 | Interest::CHANGE.0),
            SeqCst,
        );
        Self::fence_after_arming();
        (&self.sequence, sequence)
    }

    #[inline]
    pub fn has_sleepers(&self, interest: Interest) -> bool {
        self.armed.load(SeqCst) & interest.0 != 0
    }

    #[inline]
    pub fn ring(&self, interest: Interest) {
        if self.has_sleepers(interest) {
            self.wake(interest);
        }
    }

    #[cold]
    fn wake(&self, interest: Interest) {
        for slot in (0..=Slot::FUTEX.0).map(Slot) {
            let wanted = slot.bits() & interest.0;
            if self.armed.load(Relaxed) & wanted == 0
                || self.armed.fetch_and(!slot.bits(), SeqCst) & slot.bits() == 0
            {
                continue;
            }
            match self
                .tickets
                .get(usize::from(slot.0))
                .map(|ticket| Ticket(ticket.load(Relaxed)))
            {
                Some(ticket)
                    if ticket.note() & ONCE_PER_SLEEP != 0
                        && LAST_RUNG.replace(ticket.0) == ticket.0 => {}
                Some(ticket) => _ = ticket.ring(),
                None => self.wake_futex(),
            }
        }
    }

    /// Wakes every sleeper, whatever the other end has written here. `tickets` are private copies.
    pub fn ring_regardless(&self, tickets: impl Iterator<Item = Ticket>) {
        self.armed.swap(0, SeqCst);
        tickets.for_each(|ticket| _ = ticket.ring());
        self.wake_futex();
    }

    fn wake_futex(&self) {
        self.sequence.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.sequence, futex::Flags::empty(), i32::MAX as u32);
    }
}
