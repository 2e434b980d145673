//! The limit across hosts: verbs with nothing on top.

use std::time::Duration;

use anyhow::{Context, Result};

use super::sockets::{BULK, SMALL};
use super::{Calibration, Scale, number_in};
use crate::counters::Counters;
use crate::host::{limited, split};
use crate::row::Sample;
use crate::setup::Setup;

#[derive(Clone, Copy)]
pub enum Perftest {
    RoundTripPolling,
    RoundTripSleeping,
    Bulk,
}

impl Perftest {
    pub fn sampler(self, setup: &Setup, scale: Scale) -> impl FnMut() -> Result<Sample> {
        let mut calibration = Calibration::default();
        move || Ok(scale.show(calibration.sample(setup.time, 400, |count| self.run(setup, count))?))
    }

    /// Operations a second.
    fn run(self, setup: &Setup, count: u64) -> Result<Sample> {
        let program = match self {
            Self::RoundTripPolling => format!("ib_send_lat -s {SMALL}"),
            Self::RoundTripSleeping => format!("ib_send_lat -s {SMALL} -e"),
            // Finding the peak takes time that grows with the square of the count.
            Self::Bulk => format!("ib_write_bw -s {BULK} --noPeak"),
        };
        let command = format!("{program} -R -F -n {count} -p {}", setup.port());
        let mut server = setup.server.start(&limited(
            setup.time_limit(),
            split(&format!("stdbuf -oL {command}")),
        ))?;
        server
            .line_where(|line| line.contains("Waiting for client").then_some(()))
            .context("server")?;
        // It says so just before it listens.
        std::thread::sleep(Duration::from_millis(300));
        let command = limited(
            setup.time_limit(),
            split(&format!("{command} {}", setup.address)),
        );
        let mut client = setup
            .client
            .start(&[setup.own("counted"), command].concat())?;
        let counters: Counters = client.answer().context("client")?;
        server.ends_within(Duration::from_secs(3));
        let column = |skipped: usize| {
            number_in(
                &client.text,
                &format!(r"(?m)^ *\d+\s+{count}(?:\s+\S+){{{skipped}}}\s+(\S+)"),
            )
        };
        let value = match self {
            // The mean MiB a second follows the peak.
            Self::Bulk => column(1)? * f64::from(1 << 20) / BULK as f64,
            // The mean microseconds one way follow the least, the most and the typical.
            _ => 1e6 / (2.0 * column(3)?),
        };
        Ok(Sample {
            rdma_packets: Some(counters.rdma_packets),
            ..value.into()
        })
    }
}
