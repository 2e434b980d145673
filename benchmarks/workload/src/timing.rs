//! Repeating a step for a while, with few looks at the clock.

use std::time::{Duration, Instant};

const SHORTEST_BATCH: Duration = Duration::from_micros(200);
/// Bounds the overrun when steps suddenly get slow, as when a buffer has filled.
const LARGEST_BATCH: u64 = 1024;

/// Repeats `step` until `finished` accepts the time spent. Returns the steps made and that time.
#[inline]
pub fn repeat_until<E>(
    mut finished: impl FnMut(Duration) -> bool,
    mut step: impl FnMut() -> Result<(), E>,
) -> Result<(u64, Duration), E> {
    let start = Instant::now();
    let (mut steps, mut batch, mut before) = (0, 1, Duration::ZERO);
    loop {
        for _ in 0..batch {
            step()?;
        }
        steps += batch;
        let spent = start.elapsed();
        if finished(spent) {
            return Ok((steps, spent));
        }
        batch = if spent - before < SHORTEST_BATCH {
            LARGEST_BATCH.min(batch * 2)
        } else {
            batch.div_ceil(2)
        };
        before = spent;
    }
}

/// The longest measurement that a command line can ask for.
pub const LONGEST_RUN: Duration = Duration::from_secs(60);

/// Reads the length of a measurement from a command line.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let duration = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| (Duration::from_millis(1)..=LONGEST_RUN).contains(duration))
        .ok_or_else(|| {
            format!(
                "give a number of seconds from 0.001 to {}",
                LONGEST_RUN.as_secs()
            )
        })
}
