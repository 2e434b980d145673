//! Keeps a young stream on shared memory to the first pages of its ring.

use std::time::{Duration, Instant};

use super::Session;
use crate::transport::ring::Producer;

const FIRST_PAGES: u64 = 128 << 10;
/// A stream that has crossed them this many times has earned the rest.
const LAPS: u32 = 256;
/// Less than it would take to get as many pages again.
const PATIENCE: Duration = Duration::from_micros(100);

/// A fresh page costs several times what TCP takes to carry its bytes. So at the end of the first
/// pages the writer lets a reader that is close behind empty the ring, and begins again.
pub(super) struct Footprint {
    laps_left: u32,
}

impl Footprint {
    /// For a ring without pages. Across hosts, waiting for the reader would leave the link idle.
    pub fn of(session: &Session) -> Self {
        Self {
            laps_left: if session.is_on_rdma() { 0 } else { LAPS },
        }
    }

    #[inline(always)]
    pub fn before_write(&mut self, producer: &mut Producer) {
        if self.laps_left > 0 && producer.lap() >= FIRST_PAGES {
            let goes_on = producer.window() as u64 > FIRST_PAGES && begin_again(producer);
            self.laps_left = if goes_on { self.laps_left - 1 } else { 0 };
        }
    }
}

#[cold]
fn begin_again(producer: &mut Producer) -> bool {
    let began = Instant::now();
    while !producer.restart_if_empty() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        rustix::thread::sched_yield();
    }
    true
}
