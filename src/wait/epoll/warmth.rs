//! How long an entry without news stays hot. Time is counted in waits.

/// Looking at an entry in vain for this long costs about as much as a ring of the bell.
const BELLS_WORTH: u32 = 256;
/// An entry whose news usually takes this long would mostly stay in vain...
const RARE: u32 = 2 * BELLS_WORTH;
/// ...so it stays only for a quick sequel.
const SEQUEL: u32 = 4;
/// One long silence is forgotten after a few short ones.
const LONGEST_GAP: u32 = 3 * RARE;
/// Past this many hot entries a look costs cache misses, so they go cold sooner.
const CACHED_ENTRIES: usize = 512;

/// The longest that an entry stays among so many hot ones.
pub fn longest_stay(hot_entries: usize) -> u32 {
    BELLS_WORTH / hot_entries.div_ceil(CACHED_ENTRIES).clamp(1, 32) as u32
}

/// The times are those of a set's clock, which wraps.
pub struct Warmth {
    last_news: u32,
    usual_gap: u32,
}

impl Warmth {
    pub fn new(now: u32) -> Self {
        Self {
            last_news: now,
            usual_gap: 0,
        }
    }

    #[inline]
    pub fn note_news(&mut self, now: u32) {
        let gap = now.wrapping_sub(std::mem::replace(&mut self.last_news, now));
        if gap > 0 {
            self.usual_gap = (3 * self.usual_gap + gap.min(LONGEST_GAP)) / 4;
        }
    }

    #[inline]
    pub fn lasts(&self, now: u32, longest_stay: u32) -> bool {
        let stay = match self.usual_gap {
            ..RARE => longest_stay,
            _ => SEQUEL,
        };
        now.wrapping_sub(self.last_news) < stay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long an entry stays hot after news at these intervals.
    fn stay_after(gaps: &[u32]) -> usize {
        let mut now = u32::MAX - 1000;
        let mut warmth = Warmth::new(now);
        for &gap in gaps {
            now = now.wrapping_add(gap);
            warmth.note_news(now);
        }
        (0..)
            .take_while(|&later| warmth.lasts(now.wrapping_add(later), longest_stay(3)))
            .count()
    }

    #[test]
    fn an_entry_stays_hot_only_while_its_news_comes_often() {
        assert_eq!(stay_after(&[200; 20]), 256);
        assert_eq!(stay_after(&[1000; 20]), 4);
        assert_eq!(stay_after(&[1000, 1000, 1000, 1000, 1000, 10]), 4);
        assert_eq!(stay_after(&[u32::MAX, 1 << 30, 1, 1, 1]), 256);
    }
}
