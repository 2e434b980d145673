//! When a reader on shared memory looks at the ring's head.

use std::time::{Duration, Instant};

use crate::transport::ring::PIECE;

/// The time between looks in a flood, and so the most that pacing delays a byte.
const INTERVAL: Duration = Duration::from_micros(6);
/// Looks in quick succession, all with news, that make a flood.
const FLOOD: u32 = 8;

/// Each look takes the head's cache line from the writer, which then stalls for far longer than a
/// write takes. So while small messages pour in unanswered, the reader looks less often.
#[derive(Default)]
pub(super) struct Pacing {
    last_look: Option<Instant>,
    streak: u32,
}

impl Pacing {
    /// Makes the `look`, which tells how many bytes were new. A reader that `has_answered` since
    /// the last one is in a dialogue, and never waits.
    #[inline(always)]
    pub fn pace<E>(
        &mut self,
        has_answered: bool,
        look: impl FnOnce() -> Result<usize, E>,
    ) -> Result<(), E> {
        if has_answered {
            (self.streak, self.last_look) = (0, None);
            return look().map(drop);
        }
        if let (FLOOD.., Some(last)) = (self.streak, self.last_look) {
            while last.elapsed() < INTERVAL {
                std::hint::spin_loop();
            }
        }
        match look()? {
            // One empty look is how an event loop ends its reads.
            0 if self.streak < FLOOD => {}
            1..PIECE => {
                let now = Instant::now();
                let is_quick = self
                    .last_look
                    .replace(now)
                    .is_some_and(|last| now - last < 2 * INTERVAL);
                self.streak = if is_quick {
                    FLOOD.min(self.streak + 1)
                } else {
                    0
                };
            }
            _ => self.streak = 0,
        }
        Ok(())
    }
}

/// Waits a moment for an answer without leaving the read, while that keeps paying. A peer on
/// another core often answers in less time than setting up a proper wait takes.
#[derive(Default)]
pub(super) struct QuickWait {
    failures: u32,
    reads_to_skip: u32,
}

impl QuickWait {
    const EAGER_LOOKS: u32 = 256;
    const PAUSED_LOOKS: u32 = 32;
    const MOST_FAILURES: u32 = 8;

    #[inline(always)]
    pub fn wait(&mut self, has_news: impl Fn() -> bool) {
        if self.reads_to_skip > 0 {
            self.reads_to_skip -= 1;
            return;
        }
        let after_pause = |_| {
            std::hint::spin_loop();
            has_news()
        };
        let is_found =
            (0..Self::EAGER_LOOKS).any(|_| has_news()) || (0..Self::PAUSED_LOOKS).any(after_pause);
        self.failures = if is_found {
            0
        } else {
            Self::MOST_FAILURES.min(self.failures + 1)
        };
        self.reads_to_skip = (1 << self.failures) / 2;
    }
}
