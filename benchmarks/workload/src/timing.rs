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
