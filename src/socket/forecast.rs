//! Whether this process's busy streams last long enough to repay their upgrades.
//!
//! An upgrade costs as much as many calls on TCP. A stream cannot tell how long it will last, but a
//! program's streams tend to be alike. So after a run of them that ended too soon, new ones stay on
//! TCP until it has cost them as much as an upgrade would.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// The calls on TCP that cost as much as an upgrade and its return...
const REPAYING_CALLS: u64 = 160;
/// ...where this many bytes count as one more. Most of a bulk stream's cost is its ring's pages.
const BYTES_PER_CALL: u64 = 48 << 10;

const DOUBTFUL: u8 = 16;
const MOST_DOUBT: u8 = 24;
/// Waiting costs a long stream about twice what an upgrade costs one that ends too soon.
const DOUBT_LIFTED: u8 = 2;

/// A forked child runs the same program, and keeps it.
pub(super) static FORECAST: Forecast = Forecast::new();

/// What a stream has carried, in both directions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Traffic {
    pub calls: u64,
    pub bytes: u64,
}

impl Traffic {
    /// Calls on a ring are not counted, so they are taken to be as long as these.
    pub fn followed_by(self, ring_bytes: u64) -> Self {
        let length = (self.bytes / self.calls.max(1)).max(1);
        Self {
            calls: self.calls.saturating_add(ring_bytes / length),
            bytes: self.bytes.saturating_add(ring_bytes),
        }
    }

    pub fn weight(self, bytes_per_call: u64) -> u64 {
        self.calls.saturating_add(self.bytes / bytes_per_call)
    }

    fn repays_upgrade(self) -> bool {
        self.weight(BYTES_PER_CALL) >= REPAYING_CALLS
    }
}

pub(super) struct Forecast {
    doubt: AtomicU8,
}

impl Forecast {
    const fn new() -> Self {
        Self {
            doubt: AtomicU8::new(0),
        }
    }

    /// Whether a busy stream that has come this far should look for its peer.
    pub fn favours_search(&self, so_far: Traffic) -> bool {
        self.doubt.load(Relaxed) < DOUBTFUL || so_far.repays_upgrade()
    }

    /// A busy stream has ended, upgraded or not.
    pub fn learn(&self, whole: Traffic) {
        self.doubt
            .update(Relaxed, Relaxed, |doubt| match whole.repays_upgrade() {
                true => doubt.saturating_sub(DOUBT_LIFTED),
                false => MOST_DOUBT.min(doubt + 1),
            });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(calls: u64, length: u64) -> Traffic {
        Traffic {
            calls,
            bytes: calls * length,
        }
    }

    fn after(streams: impl IntoIterator<Item = Traffic>) -> Forecast {
        let forecast = Forecast::new();
        streams.into_iter().for_each(|whole| forecast.learn(whole));
        forecast
    }

    #[test]
    fn a_run_of_brief_streams_makes_the_next_one_wait_until_it_has_paid() {
        for (brief, paid) in [
            (calls(60, 64), calls(160, 64)),
            (calls(4, 1 << 20), calls(8, 1 << 20)),
        ] {
            assert!(after([brief; 15]).favours_search(brief));
            assert!(!after([brief; 16]).favours_search(brief));
            assert!(after([brief; 1000]).favours_search(paid));
        }
    }

    #[test]
    fn long_streams_end_the_wait_even_among_brief_ones() {
        let (brief, long) = (calls(60, 64), calls(32, 64).followed_by(128 * 64));
        assert!(after([brief; 1000].into_iter().chain([long; 5])).favours_search(brief));
        assert!(after([[brief, long, brief]; 1000].concat()).favours_search(brief));
    }

    #[test]
    fn any_counts_can_be_extended() {
        assert!(calls(0, 0).followed_by(u64::MAX).repays_upgrade());
        assert!(calls(9, 1).followed_by(u64::MAX).repays_upgrade());
    }
}
