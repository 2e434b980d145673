//! The end that connects, and holds the clock.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::socket::tcp_bytes;
use crate::worker::{Mover, Side, Worker, in_threads};
use crate::{Endpoint, Job, Outcome, Work, answer, repeat_until, upgraded};

/// How often the warm-up asks whether the streams have left TCP.
const UPGRADE_LOOK: Duration = Duration::from_millis(10);

pub fn run(endpoint: &Endpoint, job: &Job) -> io::Result<()> {
    let calls = Mover::calls_for(job)?;
    if job.work == Work::Connections {
        return answer(&connections(
            endpoint,
            job,
            Mover::new(&calls, job, Side::Client),
        )?);
    }
    let mut team = Worker::team(&calls, job, Side::Client, || {
        let mut socket = endpoint.connect(job)?;
        socket.read_exact(&mut [0])?;
        Ok(socket)
    })?;
    let progress = Progress::default();
    let parts = in_threads(&mut team, |worker| {
        measure(worker, job, &progress).inspect_err(|_| progress.failed.store(true, Relaxed))
    })?;
    if job.work == Work::RoundTrips && !job.linger.is_zero() {
        team.iter_mut().try_for_each(Worker::finish_round_trips)?;
    }
    answer(&Outcome {
        per_second: parts.iter().map(|part| part.per_second).sum(),
        bytes: parts.iter().map(|part| part.bytes).sum(),
        tcp_bytes: parts.iter().map(|part| part.tcp_bytes).sum(),
        upgraded: upgraded(team.iter().flat_map(Worker::descriptors)),
        p99_nanoseconds: parts.iter().filter_map(|part| part.p99_nanoseconds).max(),
    })?;
    std::thread::sleep(job.linger);
    Ok(())
}

fn connections(endpoint: &Endpoint, job: &Job, mut mover: Mover) -> io::Result<Outcome> {
    let mut step = || mover.converse(endpoint.connect(job)?, job.round_trips);
    repeat_until(|spent| spent >= job.warm_up, &mut step)?;
    let (count, spent) = repeat_until(|spent| spent >= job.duration, &mut step)?;
    // A connection that says nothing ends the server.
    endpoint.connect(job)?;
    // Reading the kernel's counters would add to each connection's cost, so no byte is claimed
    // to have left TCP.
    let bytes = count * job.round_trips * 2 * job.size as u64;
    let per_second = count as f64 / spent.as_secs_f64();
    Ok(Outcome {
        per_second,
        bytes,
        tcp_bytes: bytes,
        ..Outcome::default()
    })
}

/// How many threads have finished each phase.
#[derive(Default)]
struct Progress {
    warm: AtomicUsize,
    measured: AtomicUsize,
    failed: AtomicBool,
}

fn measure(worker: &mut Worker, job: &Job, progress: &Progress) -> io::Result<Outcome> {
    // A thread goes on working until all have finished a phase, so that each is timed under the
    // full load.
    let finish_phase = |worker: &mut Worker, finished: &AtomicUsize| {
        finished.fetch_add(1, Relaxed);
        let all_finished =
            |_| finished.load(Relaxed) == job.threads || progress.failed.load(Relaxed);
        repeat_until(all_finished, || worker.step())
    };
    warm_up(worker, job)?;
    finish_phase(worker, &progress.warm)?;

    worker.mover.check = job.check;
    if job.percentiles {
        let histogram = Histogram::new_with_max(job.time_limit().as_nanos() as u64, 3);
        worker.latencies = Some((histogram.map_err(io::Error::other)?, Instant::now()));
    }
    let on_tcp = |worker: &Worker| worker.busy_sockets().map(tcp_bytes).sum::<u64>();
    let (tcp_before, bytes_before) = (on_tcp(worker), worker.mover.bytes);
    let spent = work_for(worker, job.duration)?;
    let bytes = worker.mover.bytes - bytes_before;
    let bytes_each = if job.work == Work::Flow {
        job.size
    } else {
        2 * job.size
    };
    let outcome = Outcome {
        per_second: bytes as f64 / bytes_each as f64 / spent.as_secs_f64(),
        bytes,
        tcp_bytes: on_tcp(worker).saturating_sub(tcp_before),
        upgraded: None,
        p99_nanoseconds: worker
            .latencies
            .take()
            .map(|(histogram, _)| histogram.value_at_quantile(0.99)),
    };
    finish_phase(worker, &progress.measured)?;
    Ok(outcome)
}

fn warm_up(worker: &mut Worker, job: &Job) -> io::Result<()> {
    work_for(worker, job.warm_up)?;
    let expected = if job.upgrade_idle {
        worker.descriptors().count()
    } else {
        worker.busy_sockets().count()
    };
    let deadline = Instant::now() + job.upgrade_patience;
    while Instant::now() < deadline
        && upgraded(worker.descriptors()).is_some_and(|now| now.total() < expected)
    {
        work_for(worker, UPGRADE_LOOK)?;
    }
    Ok(())
}

fn work_for(worker: &mut Worker, duration: Duration) -> io::Result<Duration> {
    Ok(repeat_until(|spent| spent >= duration, || worker.step())?.1)
}
