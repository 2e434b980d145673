//! Keeps a young stream on shared memory to the first pages of its ring.

use std::time::{Duration, Instant};

use super::Session;
use crate::transport::ring::Producer;

const FIRST_PAGES: u64 = 128 << 10;
/// A stream that has crossed them this many times has earned the rest.
const LAPS: u32 = 256;
/// Less than it would take to get as many pages again.
const PATIENCE: Duration = Duration::from_micros(100);
/// A wait that took this long gave a time slice to some other thread, and the next would too.
const LOST_TURN: Duration = Duration::from_micros(700);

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
    began.elapsed() < LOST_TURN
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::tests::{read, ring, write};

    const LAP: usize = FIRST_PAGES as usize;

    #[test]
    fn a_reader_that_keeps_up_holds_a_young_stream_to_its_first_pages() {
        let (mut producer, mut consumer) = ring(4 * LAP);
        let mut footprint = Footprint { laps_left: 3 };
        let laps = [(); 4].map(|()| {
            write(&mut producer, LAP);
            read(&mut consumer, LAP);
            footprint.before_write(&mut producer);
            producer.lap()
        });
        assert_eq!(laps, [0, 0, 0, FIRST_PAGES]);
    }

    #[test]
    fn a_reader_that_lags_is_waited_for_once_and_loses_nothing() {
        let (mut producer, mut consumer) = ring(4 * LAP);
        let mut footprint = Footprint { laps_left: LAPS };
        write(&mut producer, LAP);
        footprint.before_write(&mut producer);
        assert_eq!(footprint.laps_left, 0);
        write(&mut producer, 4 * LAP);
        read(&mut consumer, 4 * LAP);
        assert_eq!(consumer.tail(), 4 * FIRST_PAGES);
    }
}
