//! The ends on two hosts.

use sdpx_workload::Work;

use super::{times, within};
use crate::measure::Scale;
use crate::measure::perftest::Perftest;
use crate::measure::programs::Program;
use crate::measure::sockets::{BULK, Run, SMALL};
use crate::row::Row;
use crate::setup::Setup;
use crate::setup::Stack::{Rsocket, Smc, Tcp};

pub fn rows(setup: &Setup) -> Vec<Row<'_>> {
    let (each, bulk) = (Scale::MicrosecondsEach, Scale::Gigabits(BULK));
    let peers = |tcp, rsocket, smc| [(Tcp, tcp), (Rsocket, rsocket), (Smc, smc)];
    vec![
        Run::new(setup, Work::Flow, SMALL).row(
            "small-writes",
            Scale::Thousands,
            &peers(None, times(10.0), times(2.0)),
        ),
        Run::new(setup, Work::Flow, BULK)
            .row("bulk", bulk, &peers(None, times(1.0), None))
            .against("verbs", times(0.9), Perftest::Bulk.sampler(setup, bulk)),
        Run::new(setup, Work::RoundTrips, SMALL)
            .row("round-trip", each, &peers(None, times(1.0), None))
            .against(
                "verbs",
                within(1.1),
                Perftest::RoundTripPolling.sampler(setup, each),
            )
            .against(
                "verbs-sleeping",
                within(1.1),
                Perftest::RoundTripSleeping.sampler(setup, each),
            ),
        Program::Redis { clients: 50 }.row(setup, "redis-50", &peers(None, times(2.0), times(2.8))),
        Run::new(setup, Work::Connections, SMALL)
            .row(
                "short-connections",
                Scale::Thousands,
                &peers(times(0.9), None, None),
            )
            .on_any_transport(),
    ]
}
