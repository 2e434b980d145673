//! Both ends on one host.

use sdpx_workload::Work;

use super::{times, within};
use crate::measure::Scale;
use crate::measure::limits::{cache_line, two_copy_ring};
use crate::measure::programs::Program;
use crate::measure::sockets::{BULK, Run, SMALL};
use crate::row::Row;
use crate::setup::Setup;
use crate::setup::Stack::{Tcp, Unix};

pub fn rows(setup: &Setup) -> Vec<Row<'_>> {
    let (each, bulk) = (Scale::MicrosecondsEach, Scale::Gigabits(BULK));
    let tcp = |factor| [(Tcp, times(factor))];
    let tcp_and_unix = |factor| [(Tcp, times(factor)), (Unix, None)];
    let round_trip = Run::new(setup, Work::RoundTrips, SMALL);
    vec![
        round_trip
            .row("round-trip", each, &[(Tcp, None), (Unix, None)])
            .against("cache-line", within(2.0), move || {
                Ok(each.show(cache_line(setup.time)?.into()))
            }),
        round_trip
            .on_one_core()
            .row("round-trip-one-core", each, &tcp_and_unix(2.0)),
        Run::new(setup, Work::Flow, SMALL).row(
            "small-writes",
            Scale::Millions,
            &tcp_and_unix(25.0),
        ),
        Run::new(setup, Work::Flow, BULK)
            .row("bulk", bulk, &tcp_and_unix(5.0))
            .against("two-copy-ring", times(0.7), move || {
                Ok(bulk.show(two_copy_ring(setup.time)?.into()))
            }),
        Program::Redis { clients: 1 }.row(setup, "redis-1", &tcp_and_unix(10.0)),
        Program::Redis { clients: 50 }.row(setup, "redis-50", &tcp_and_unix(5.0)),
        Program::Nginx {
            keep_alive_requests: 1_000_000_000,
        }
        .row(setup, "nginx", &tcp(2.0)),
        Program::Nginx {
            keep_alive_requests: 1000,
        }
        .row(setup, "nginx-reconnecting", &tcp(2.0)),
        Program::Memcached.row(setup, "memcached", &tcp(2.0)),
        Program::Postgres { clients: 1 }.row(setup, "pgbench-1", &tcp(2.0)),
        Program::Postgres { clients: 8 }.row(setup, "pgbench-8", &tcp(2.0)),
        Run::new(setup, Work::Connections, SMALL)
            .row("short-connections", Scale::Thousands, &tcp_and_unix(0.95))
            .on_any_transport(),
    ]
}
