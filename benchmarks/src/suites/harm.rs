//! Where sdpx cannot help, it must cost next to nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use sdpx_workload::{Job, Wait, Work};

use super::{times, within};
use crate::measure::Scale;
use crate::measure::limits::cpus;
use crate::measure::overhead::{ForeignCall, start_up};
use crate::measure::sockets::{BULK, Run, SMALL};
use crate::row::{Row, Sample, Target, Unit};
use crate::setup::Stack::{Sdpx, Tcp};
use crate::setup::{Setup, Stack};

const IDLE_STREAMS: usize = 10_000;
/// A stream counts as idle, and gives its pages back, within a second of its last write.
const SETTLE: Duration = Duration::from_millis(1500);
/// Microseconds a second; no clock resolves "none" better.
const NO_CPU: f64 = 100.0;

pub fn rows(setup: &Setup) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for &call in ForeignCall::value_variants() {
        let name = format!("foreign-{}", call.name());
        let row = beside_tcp(
            name,
            Unit::cost("ns added"),
            Target::Adds(5.0),
            move |stack| call.sample(setup, stack),
        );
        rows.push(row.on_any_transport());
    }
    rows.push(
        beside_tcp("start-up", Unit::cost("µs"), Target::Adds(300.0), |stack| {
            start_up(setup, stack)
        })
        .on_any_transport(),
    );
    rows.extend(plain_peers(setup));
    rows.extend(brief_connections(setup));
    rows.extend(idle(setup));
    rows.extend(crowded(setup));
    rows
}

fn beside_tcp<'a>(
    name: impl Into<String>,
    unit: Unit,
    target: Target,
    sample: impl Fn(Stack) -> Result<Sample> + Copy + 'a,
) -> Row<'a> {
    Row::new(name, unit, move || sample(Sdpx))
        .against(Tcp.name(), Some(target), move || sample(Tcp))
}

fn plain_peers(setup: &Setup) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for (name, work, size, scale) in [
        (
            "round-trip",
            Work::RoundTrips,
            SMALL,
            Scale::MicrosecondsEach,
        ),
        ("small-writes", Work::Flow, SMALL, Scale::Millions),
        ("bulk", Work::Flow, BULK, Scale::Gigabits(BULK)),
    ] {
        let run = Run::new(setup, work, size);
        for (side, run) in [
            ("server", Run { server: Tcp, ..run }),
            ("client", Run { client: Tcp, ..run }),
        ] {
            rows.push(
                run.row(format!("plain-{side}-{name}"), scale, &[(Tcp, times(0.98))])
                    .on_any_transport(),
            );
        }
    }
    rows
}

/// Busy enough to upgrade, and soon over. On one core no upgrade can hide beside the work.
fn brief_connections(setup: &Setup) -> [Row<'_>; 3] {
    [
        ("brief-24-round-trips", 24, SMALL),
        ("brief-100-round-trips", 100, SMALL),
        ("brief-transfers", 1, 1 << 20),
    ]
    .map(|(name, round_trips, size)| {
        let run = Run::new(setup, Work::Connections, size);
        let job = Job {
            round_trips,
            ..run.job
        };
        run.with(job)
            .on_one_core()
            .row(name, Scale::Thousands, &[(Tcp, times(0.95))])
            .on_any_transport()
    })
}

fn idle(setup: &Setup) -> [Row<'_>; 3] {
    let alone = Run::new(setup, Work::RoundTrips, SMALL);
    let alone = alone.with(Job {
        wait: Wait::EpollLevel,
        ..alone.job
    });
    let resting = alone.with(Job {
        streams: 20,
        duration: setup.time / 4,
        linger: setup.time_limit(),
        ..alone.job
    });
    let among = |name, upgrade_idle| {
        let each = Scale::MicrosecondsEach;
        let job = Job {
            idle_streams: IDLE_STREAMS,
            upgrade_idle,
            upgrade_patience: 20 * setup.upgrade_patience,
            ..alone.job
        };
        alone
            .with(job)
            .row(name, each, &[])
            .against("sdpx-alone", within(1.2), alone.sampler(each))
    };
    [
        beside_tcp(
            "idle-cpu",
            Unit::cost("µs/s"),
            Target::Adds(NO_CPU),
            move |stack| resting.on(stack).start()?.idle_cpu(SETTLE),
        ),
        among("epoll-10000-idle", false),
        among("epoll-10000-idle-upgraded", true),
    ]
}

#[derive(Clone, Copy)]
enum Crowd {
    /// Twice as many busy pairs of processes as there are CPUs.
    Pairs,
    /// One pair, and on every CPU a thread that never sleeps.
    Hogs,
}

fn crowded(setup: &Setup) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for (name, crowd) in [("crowded", Crowd::Pairs), ("beside-hogs", Crowd::Hogs)] {
        let (rate, even) = (Scale::Thousands, Target::Times(1.0));
        let total = move |stack| Ok(rate.show(crowd.sample(setup, stack)?.0));
        let p99 = move |stack| {
            crowd
                .sample(setup, stack)
                .map(|(sample, value)| Sample { value, ..sample })
        };
        rows.push(beside_tcp(name, rate.unit(), even, total).on_any_transport());
        rows.push(
            beside_tcp(format!("{name}-p99"), Unit::cost("µs"), even, p99).on_any_transport(),
        );
    }
    rows
}

impl Crowd {
    /// The round trips a second of all pairs, and the worst pair's 99th percentile in microseconds.
    fn sample(self, setup: &Setup, stack: Stack) -> Result<(Sample, f64)> {
        let cpus = cpus()?.len();
        let (pairs, hogs) = match self {
            Self::Pairs => (2 * cpus, 0),
            Self::Hogs => (1, cpus),
        };
        let run = Run::new(setup, Work::RoundTrips, SMALL).on(stack);
        let run = run.with(Job {
            percentiles: true,
            ..run.job
        });
        let stop = AtomicBool::new(false);
        let results = std::thread::scope(|scope| {
            for _ in 0..hogs {
                scope.spawn(|| {
                    while !stop.load(Relaxed) {
                        std::hint::spin_loop()
                    }
                });
            }
            let results = run.together(pairs);
            stop.store(true, Relaxed);
            results
        })?;
        let sample = Sample {
            share_off_tcp: results
                .iter()
                .filter_map(|(sample, _)| sample.share_off_tcp)
                .reduce(f64::min),
            ..results
                .iter()
                .map(|(sample, _)| sample.value)
                .sum::<f64>()
                .into()
        };
        let worst = results
            .iter()
            .filter_map(|(_, outcome)| outcome.p99_nanoseconds)
            .max();
        Ok((sample, worst.unwrap_or(0) as f64 / 1e3))
    }
}
