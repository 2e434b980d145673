//! The ways to take one sample.

pub mod limits;
pub mod overhead;
pub mod perftest;
pub mod programs;
pub mod sockets;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use crate::row::{Sample, Unit};

/// How a rate of operations is shown.
#[derive(Clone, Copy)]
pub enum Scale {
    MicrosecondsEach,
    Thousands,
    Millions,
    /// For operations of this many bytes.
    Gigabits(usize),
}

impl Scale {
    pub fn unit(self) -> Unit {
        match self {
            Self::MicrosecondsEach => Unit::cost("µs"),
            Self::Thousands => Unit::rate("k/s"),
            Self::Millions => Unit::rate("M/s"),
            Self::Gigabits(_) => Unit::rate("Gbit/s"),
        }
    }

    /// Converts a sample whose value is operations a second.
    pub fn show(self, sample: Sample) -> Sample {
        let value = match self {
            Self::MicrosecondsEach => 1e6 / sample.value,
            Self::Thousands => sample.value / 1e3,
            Self::Millions => sample.value / 1e6,
            Self::Gigabits(size) => sample.value * size as f64 * 8.0 / 1e9,
        };
        Sample { value, ..sample }
    }
}

/// Keeps of a rate only the part that went by RDMA. Emulated RDMA is slower than TCP, so falling
/// back would otherwise win.
fn rdma_part(sample: Sample) -> Result<Sample> {
    let Some(share) = sample.share_off_tcp else {
        return Ok(sample);
    };
    ensure!(
        sample.rdma_packets > Some(0) && share > 0.05,
        "its bytes went by TCP, not by RDMA"
    );
    Ok(Sample {
        value: sample.value * share,
        ..sample
    })
}

/// The number that the first group of `pattern` finds in a program's output.
fn number_in(output: &str, pattern: &str) -> Result<f64> {
    let found = Regex::new(pattern)?
        .captures(output)
        .and_then(|groups| groups[1].parse().ok());
    found
        .filter(|number| *number > 0.0)
        .with_context(|| format!("no result in: {}", output.trim()))
}

/// Makes a program that takes a count of operations run for about a given time.
#[derive(Default)]
pub struct Calibration {
    per_second: Option<f64>,
}

impl Calibration {
    /// `run` gives operations a second. A sample has at least `least` operations, and the first
    /// follows a trial with a quarter of that.
    fn sample(
        &mut self,
        time: Duration,
        least: u64,
        mut run: impl FnMut(u64) -> Result<Sample>,
    ) -> Result<Sample> {
        let per_second = match self.per_second {
            Some(known) => known,
            None => run(least / 4)?.value,
        };
        let sample = run(((per_second * time.as_secs_f64()) as u64).max(least))?;
        self.per_second = Some(sample.value);
        Ok(sample)
    }
}
