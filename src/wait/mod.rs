//! Waiting for engaged sockets: spin while that pays, then arm, look again, and sleep.

pub mod epoll;
mod one;
mod poll;
mod select;
mod sleeper;
mod spin;

use std::time::{Duration, Instant};

pub use one::{Woken, for_session};
pub use poll::poll;
pub use select::{FdSets, select};

/// A wait's time-out. The clock is read only if the wait turns out to need it.
#[derive(Clone, Copy, Debug)]
pub enum Patience {
    None,
    For(Duration),
    Until(Instant),
    Endless,
}

impl Patience {
    pub fn new(timeout: Option<Duration>) -> Self {
        match timeout {
            None => Self::Endless,
            Some(Duration::ZERO) => Self::None,
            Some(timeout) => Self::For(timeout),
        }
    }

    /// Starts the clock.
    pub fn deadline(&mut self) -> Option<Instant> {
        if let Self::For(timeout) = *self {
            *self = Instant::now()
                .checked_add(timeout)
                .map_or(Self::Endless, Self::Until);
        }
        match *self {
            Self::None => Some(Instant::now()),
            Self::Until(deadline) => Some(deadline),
            Self::For(_) | Self::Endless => None,
        }
    }

    #[inline]
    pub fn has_run_out(&self) -> bool {
        match *self {
            Self::None => true,
            Self::Until(deadline) => Instant::now() >= deadline,
            Self::For(_) | Self::Endless => false,
        }
    }

    pub fn left(&mut self) -> Option<Duration> {
        self.deadline()
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}
