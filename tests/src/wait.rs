//! Waiting on conditions, never on the clock.

use std::time::{Duration, Instant};

/// The default deadline: far more than anything needs in an emulated guest on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `condition` holds, and panics with `what` after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(2);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
