//! Watches the outgoing ring of a stream that is being written to.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::Session;
use super::service::engaged_count;

const TICK: Duration = Duration::from_millis(250);
/// Ticks slow down with each so many streams, so that watching them all takes a bounded share of
/// the processor.
const STREAMS_PER_TICK: usize = 500;
/// Ticks without progress after which unread bytes return to TCP, whose buffers are larger and
/// whose time-outs then apply. A full ring waits for one tick, or two across hosts.
const UNREAD_TICKS: u32 = 8;
/// Ticks without a write after which a stream gives back its pages and stops ticking.
const IDLE_TICKS: u32 = 2;

/// Ticks fall on multiples of this, so that one waking of the service thread serves many streams.
const BEAT: Duration = Duration::from_millis(50);

/// The last beat before `tick` from now.
fn due_after(tick: Duration) -> Instant {
    let since_beat = clock_gettime(ClockId::Monotonic).tv_nsec as u64 % BEAT.as_nanos() as u64;
    Instant::now() + (tick - Duration::from_nanos(since_beat))
}

fn usual_tick() -> Duration {
    TICK * (1 + engaged_count() / STREAMS_PER_TICK) as u32
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Busy,
    Idle,
    ReaderStalled,
}

pub(super) struct Watchdog {
    pub due: Instant,
    /// The bytes acknowledged and published at the last tick.
    offsets: (u64, u64),
    still_ticks: u32,
}

impl Watchdog {
    pub fn new() -> Self {
        Self {
            due: due_after(usual_tick()),
            offsets: (u64::MAX, 0),
            still_ticks: 0,
        }
    }

    pub fn tick(&mut self, session: &Session, now: Instant) -> Verdict {
        if now < self.due {
            return Verdict::Busy;
        }
        let end = session.end();
        let offsets @ (acknowledged, published) = (end.acknowledged(), end.published());
        let is_empty = acknowledged == published;
        let is_still = if is_empty {
            offsets == self.offsets
        } else {
            acknowledged == self.offsets.0 && self.offsets.0 != self.offsets.1
        };
        self.still_ticks = if is_still { self.still_ticks + 1 } else { 0 };
        // A writer may be waiting behind a full ring.
        let tick = if end.has_room() { usual_tick() } else { TICK };
        (self.offsets, self.due) = (offsets, due_after(tick));
        let (patience, verdict) = match (is_empty, end.has_room()) {
            (true, _) => (IDLE_TICKS, Verdict::Idle),
            (false, true) => (UNREAD_TICKS, Verdict::ReaderStalled),
            (false, false) => (1 + u32::from(session.is_on_rdma()), Verdict::ReaderStalled),
        };
        if self.still_ticks >= patience {
            verdict
        } else {
            Verdict::Busy
        }
    }
}
