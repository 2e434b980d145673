//! The three measurements, and how they are shown.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use sdpx_core::report::Transport;
use sdpx_workload::{Outcome, Work, three_digits};
use serde::Serialize;

use super::client::{Peer, transport_of};
use super::protocol::Request;

const SMALL: usize = 64;
const LARGE: usize = 128 << 10;

#[derive(Serialize)]
pub struct Results {
    server: SocketAddr,
    /// What a busy stream to the server gets.
    transport: Transport,
    reason: Option<String>,
    latency: Comparison,
    latency_p99: Comparison,
    message_rate: Comparison,
    bandwidth: Comparison,
}

#[derive(Serialize)]
struct Comparison {
    unit: &'static str,
    message_bytes: usize,
    tcp: f64,
    sdpx: f64,
    /// How many times better sdpx is.
    gain: f64,
    transport: Transport,
    /// Of the sdpx run's bytes, by the kernel's counters.
    share_off_tcp: f64,
}

/// One workload, without the library and with it.
struct Pair {
    size: usize,
    tcp: Outcome,
    sdpx: Outcome,
}

impl Pair {
    fn rate(&self, unit: &'static str, figure: impl Fn(&Outcome) -> f64) -> Comparison {
        let (tcp, sdpx) = (figure(&self.tcp), figure(&self.sdpx));
        let transport = transport_of(&self.sdpx);
        // Bytes that were queued before the clock started look as if TCP had not carried them.
        let share_off_tcp = if transport == Transport::Tcp {
            0.0
        } else {
            self.sdpx.share_off_tcp()
        };
        Comparison {
            unit,
            message_bytes: self.size,
            tcp,
            sdpx,
            gain: sdpx / tcp,
            transport,
            share_off_tcp,
        }
    }

    fn time(&self, microseconds: impl Fn(&Outcome) -> f64) -> Comparison {
        let comparison = self.rate("µs", microseconds);
        Comparison {
            gain: comparison.gain.recip(),
            ..comparison
        }
    }
}

pub fn measure(peer: &Peer, time: Duration) -> Result<Results> {
    let probe = peer
        .probe()
        .context("the first run with the library failed")?;
    let pair = |work, size| -> Result<Pair> {
        let plain = Request {
            work,
            size,
            milliseconds: time.as_millis() as u64,
            preload: false,
        };
        let tcp = peer
            .run(plain, false)
            .context("a run on plain TCP failed")?;
        let sdpx = peer.run(
            Request {
                preload: true,
                ..plain
            },
            probe.transport != Transport::Tcp,
        );
        Ok(Pair {
            size,
            tcp,
            sdpx: sdpx.context("a run with the library failed")?,
        })
    };
    let round_trips = pair(Work::RoundTrips, SMALL)?;
    Ok(Results {
        server: peer.address,
        latency: round_trips.time(|run| 1e6 / run.per_second),
        latency_p99: round_trips.time(|run| run.p99_nanoseconds.unwrap_or(0) as f64 / 1e3),
        message_rate: pair(Work::Flow, SMALL)?.rate("M/s", |run| run.per_second / 1e6),
        bandwidth: pair(Work::Flow, LARGE)?
            .rate("Gbit/s", |run| run.per_second * LARGE as f64 * 8.0 / 1e9),
        transport: probe.transport,
        reason: probe.reason,
    })
}

impl Results {
    pub fn print(&self, mut output: impl Write) -> io::Result<()> {
        writeln!(
            output,
            "{:26}{:>15}{:>15}{:>9}  carried by",
            "", "TCP", "sdpx", "gain"
        )?;
        for (name, row) in [
            ("latency (64 B round trip)", &self.latency),
            ("  99th percentile", &self.latency_p99),
            ("message rate (64 B)", &self.message_rate),
            ("bandwidth (128 KiB)", &self.bandwidth),
        ] {
            let [tcp, sdpx] =
                [row.tcp, row.sdpx].map(|value| format!("{} {}", three_digits(value), row.unit));
            let carrier = match row.transport {
                Transport::Tcp => "tcp".into(),
                Transport::Shm => format!("shm ({:.0}% of bytes)", row.share_off_tcp * 100.0),
                Transport::Rdma => format!("rdma ({:.0}% of bytes)", row.share_off_tcp * 100.0),
            };
            writeln!(
                output,
                "{name:26}{tcp:>15}{sdpx:>15}{:>8}x  {carrier}",
                three_digits(row.gain)
            )?;
        }
        if let Some(reason) = &self.reason {
            writeln!(output, "\nThe streams stayed on TCP: {reason}.")?;
        }
        Ok(())
    }
}
