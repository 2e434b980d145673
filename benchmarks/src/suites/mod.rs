//! The rows of each suite, and their targets.

mod across;
mod harm;
mod host;
mod wide;

use std::time::Duration;

use clap::ValueEnum;

use crate::row::{Row, Target};
use crate::setup::Setup;

pub const WIDE_SAMPLE: usize = 70;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// One host: against TCP, Unix sockets and the limits of memory
    Host,
    /// What sdpx costs where it cannot help
    Harm,
    /// Every interface, size and number of streams, against TCP
    Wide,
    /// Two Soft-RoCE guests: against rsocket, SMC-R and raw verbs
    Lab,
    /// The lab's comparison on two hosts of your own
    Ssh,
}

pub struct Pace {
    pub rounds: usize,
    pub time: Duration,
    pub upgrade_patience: Duration,
}

impl Suite {
    pub fn rows(self, setup: &Setup) -> Vec<Row<'_>> {
        match self {
            Self::Host => host::rows(setup),
            Self::Harm => harm::rows(setup),
            Self::Wide => wide::rows(setup),
            Self::Lab | Self::Ssh => across::rows(setup),
        }
    }

    pub fn pace(self) -> Pace {
        let (rounds, time, upgrade_patience) = match self {
            Self::Host => (5, 300, 1000),
            Self::Harm => (5, 150, 1000),
            Self::Wide => (3, 80, 250),
            Self::Lab => (3, 1200, 10_000),
            Self::Ssh => (5, 2000, 5000),
        };
        Pace {
            rounds,
            time: Duration::from_millis(time),
            upgrade_patience: Duration::from_millis(upgrade_patience),
        }
    }
}

impl std::fmt::Display for Suite {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(
            self.to_possible_value()
                .expect("none is skipped")
                .get_name(),
        )
    }
}

fn times(factor: f64) -> Option<Target> {
    Some(Target::Times(factor))
}

/// Takes at most this many times as long.
fn within(factor: f64) -> Option<Target> {
    times(factor.recip())
}
