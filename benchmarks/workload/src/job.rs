//! What a run does, and what it found.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// The client sends a message and waits for one of the same size.
    RoundTrips,
    /// The server writes without a pause. The client counts what arrives, so that bytes which only
    /// reached a buffer do not count.
    Flow,
    /// One connection after another, each for [`Job::round_trips`].
    Connections,
}

/// The calls that move the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    ReadWrite,
    SendRecv,
    Vectored,
    Msg,
    Mmsg,
    Sendfile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// A thread serves its streams strictly in turn.
    Blocking,
    Poll,
    Select,
    EpollLevel,
    EpollEdge,
}

/// How much of what arrives is compared while the clock runs. The client's warm-up compares all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    EveryByte,
    /// Short reads whole; of long ones, the last word of every 4 KiB.
    Samples,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Job {
    pub work: Work,
    /// Bytes in a message.
    pub size: usize,
    /// In the life of each of [`Work::Connections`].
    pub round_trips: u64,
    pub call: Call,
    pub wait: Wait,
    pub check: Check,
    pub streams: usize,
    /// Threads at each end; they share out the streams.
    pub threads: usize,
    /// More streams, which sit in the epoll set and carry nothing.
    pub idle_streams: usize,
    /// Asks sdpx to upgrade the idle streams, as if they had been busy once.
    pub upgrade_idle: bool,
    /// Times each round trip, at the cost of one clock read.
    pub percentiles: bool,
    pub warm_up: Duration,
    /// How much longer the warm-up may go on while sdpx still has a stream on TCP.
    pub upgrade_patience: Duration,
    pub duration: Duration,
    /// How long the client keeps its streams open, unused, after it has answered.
    pub linger: Duration,
}

impl Job {
    const LARGEST_MESSAGE: usize = 16 << 20;
    const MOST_STREAMS: usize = 100_000;
    const LONGEST_PHASE: Duration = Duration::from_secs(3600);
    /// For connecting and closing on a slow, loaded machine.
    const GRACE: Duration = Duration::from_secs(30);

    /// One blocking stream.
    pub fn new(work: Work, size: usize, duration: Duration) -> Self {
        Self {
            work,
            size,
            round_trips: 1,
            call: Call::SendRecv,
            wait: Wait::Blocking,
            check: Check::EveryByte,
            streams: 1,
            threads: 1,
            idle_streams: 0,
            upgrade_idle: false,
            percentiles: false,
            warm_up: duration / 5,
            upgrade_patience: Duration::ZERO,
            duration,
            linger: Duration::ZERO,
        }
    }

    /// The time after which either end gives up.
    pub fn time_limit(&self) -> Duration {
        self.warm_up + self.upgrade_patience + self.duration + self.linger + Self::GRACE
    }

    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        let phases = [
            self.warm_up,
            self.upgrade_patience,
            self.duration,
            self.linger,
        ];
        let blocking = self.wait == Wait::Blocking;
        let epoll = matches!(self.wait, Wait::EpollLevel | Wait::EpollEdge);
        if !(1..=Self::LARGEST_MESSAGE).contains(&self.size) {
            Err("a message has 1 byte to 16 MiB")
        } else if self.streams.saturating_add(self.idle_streams) > Self::MOST_STREAMS {
            Err("a run has at most 100,000 streams")
        } else if !(1..=self.streams).contains(&self.threads) {
            Err("a run has at least one thread, and a stream for each")
        } else if phases.iter().any(|phase| *phase > Self::LONGEST_PHASE) {
            Err("each phase of a run lasts at most an hour")
        } else if self.idle_streams > 0 && !(epoll && self.threads == 1) {
            Err("idle streams need one thread that waits with epoll")
        } else if self.percentiles && !(blocking && self.work == Work::RoundTrips) {
            Err("percentiles need blocking round trips")
        } else if self.work == Work::Connections && !(blocking && self.streams == 1) {
            Err("short connections are made one at a time, blocking")
        } else if self.round_trips == 0 {
            Err("a connection has at least one round trip")
        } else {
            Ok(())
        }
    }
}

/// How many streams sdpx says are on each fast transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upgraded {
    pub shm: usize,
    pub rdma: usize,
}

impl Upgraded {
    pub fn total(self) -> usize {
        self.shm + self.rdma
    }
}

/// What the client saw while the clock ran.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Round trips, writes of the server, or connections.
    pub per_second: f64,
    /// Sent and received by the program.
    pub bytes: u64,
    /// Sent and received by TCP, by the kernel's counters for these sockets.
    pub tcp_bytes: u64,
    /// At the end of the run, idle streams included. `None` without sdpx.
    pub upgraded: Option<Upgraded>,
    pub p99_nanoseconds: Option<u64>,
}

impl Outcome {
    /// The share of the bytes, from 0 to 1, that the kernel's TCP did not carry.
    pub fn share_off_tcp(&self) -> f64 {
        self.bytes.saturating_sub(self.tcp_bytes) as f64 / self.bytes.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_that_cannot_run_are_refused() {
        let good = Job::new(Work::Flow, 64, Duration::from_secs(1));
        assert_eq!(good.validate(), Ok(()));
        for bad in [
            Job { size: 0, ..good },
            Job {
                size: usize::MAX,
                ..good
            },
            Job {
                streams: usize::MAX,
                ..good
            },
            Job { threads: 2, ..good },
            Job {
                duration: Duration::MAX,
                ..good
            },
            Job {
                idle_streams: 1,
                ..good
            },
            Job {
                percentiles: true,
                ..good
            },
        ] {
            assert!(bad.validate().is_err(), "{bad:?}");
        }
    }
}
