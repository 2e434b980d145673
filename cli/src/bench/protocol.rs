//! The control connection: plain TCP, one for each run, a line of JSON at a time.
//!
//! The server sends a [`Greeting`], the client a [`Request`], and the server the port of an end
//! that it started for the run. When the client has shut down its side, the server says how that
//! end fared.

use std::io::{self, BufReader, Read};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sdpx_workload::{Job, LONGEST_RUN, Work};
use serde::{Deserialize, Serialize};

const LARGEST_MESSAGE: usize = 1 << 20;
/// Enough for a first RDMA link on a slow host.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub sdpx_bench: u32,
}

pub const GREETING: Greeting = Greeting { sdpx_bench: 1 };

/// All that a client can choose. The rest of a [`Job`] is fixed: one stream, one thread.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Request {
    pub work: Work,
    pub size: usize,
    pub milliseconds: u64,
    /// Whether the ends run with the library.
    pub preload: bool,
}

impl Request {
    pub fn job(&self) -> Result<Job> {
        let duration = Duration::from_millis(self.milliseconds);
        ensure!(
            self.work != Work::Connections,
            "short connections are not served"
        );
        ensure!(
            (1..=LARGEST_MESSAGE).contains(&self.size),
            "a message has 1 to {LARGEST_MESSAGE} bytes"
        );
        ensure!(
            duration <= LONGEST_RUN,
            "a run lasts at most {} seconds",
            LONGEST_RUN.as_secs()
        );
        Ok(Job {
            percentiles: self.work == Work::RoundTrips,
            upgrade_patience: if self.preload {
                UPGRADE_PATIENCE
            } else {
                Duration::ZERO
            },
            ..Job::new(self.work, self.size, duration)
        })
    }
}

/// Reads from `stream` for `limit` in all, however slowly its bytes trickle in. The two sides
/// speak in turn, so the buffer never takes bytes that belong to a later reader.
pub fn within(stream: &TcpStream, limit: Duration) -> BufReader<impl Read> {
    struct Timed<'a>(&'a TcpStream, Instant);

    impl Read for Timed<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let left = self.1.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.0.set_read_timeout(Some(left))?;
            self.0.read(buffer).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
                _ => error,
            })
        }
    }

    BufReader::new(Timed(stream, Instant::now() + limit))
}
