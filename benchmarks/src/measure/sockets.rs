//! The project's own workloads, each end a process on its stack.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sdpx_workload::{Check, End, Endpoint, Job, Outcome, Work};

use super::limits::cpus;
use super::{Scale, rdma_part};
use crate::counters::Counters;
use crate::host::{Process, Words};
use crate::row::{Row, Sample, Target};
use crate::setup::{Setup, Stack};
use crate::words;

pub const SMALL: usize = 64;
pub const BULK: usize = 128 << 10;
const EXIT_TIME: Duration = Duration::from_secs(3);

/// A workload and where its ends run.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub setup: &'a Setup,
    pub job: Job,
    pub server: Stack,
    pub client: Stack,
    /// Confines both ends to this CPU.
    pub cpu: Option<usize>,
}

pub struct Running<'a> {
    run: Run<'a>,
    // Stopped in this order, so that the server sees its client leave.
    client: Process<'a>,
    server: Process<'a>,
}

impl<'a> Run<'a> {
    /// One blocking stream, with sdpx at both ends.
    pub fn new(setup: &'a Setup, work: Work, size: usize) -> Self {
        let job = Job {
            check: Check::Samples,
            upgrade_patience: setup.upgrade_patience,
            ..Job::new(work, size, setup.time)
        };
        Self {
            setup,
            job,
            server: Stack::Sdpx,
            client: Stack::Sdpx,
            cpu: None,
        }
    }

    pub fn with(self, job: Job) -> Self {
        Self { job, ..self }
    }

    pub fn on(self, stack: Stack) -> Self {
        Self {
            server: stack,
            client: stack,
            ..self
        }
    }

    pub fn on_one_core(self) -> Self {
        let cpu = cpus().ok().and_then(|cpus| cpus.last().copied());
        Self { cpu, ..self }
    }

    /// This run against the same on other stacks.
    pub fn row(
        self,
        name: impl Into<String>,
        scale: Scale,
        peers: &[(Stack, Option<Target>)],
    ) -> Row<'a> {
        let row = Row::new(name, scale.unit(), self.sampler(scale));
        peers.iter().fold(row, |row, &(stack, target)| {
            row.against(stack.name(), target, self.on(stack).sampler(scale))
        })
    }

    pub fn sampler(self, scale: Scale) -> impl FnMut() -> Result<Sample> + 'a {
        move || Ok(scale.show(self.start()?.finish()?.0))
    }

    pub fn start(self) -> Result<Running<'a>> {
        self.connect(self.listen()?)
    }

    /// Runs several pairs of ends at once. All servers listen before any client starts, so that
    /// the pairs' times overlap.
    pub fn together(self, pairs: usize) -> Result<Vec<(Sample, Outcome)>> {
        let servers: Vec<_> = (0..pairs).map(|_| self.listen()).collect::<Result<_>>()?;
        let running: Vec<_> = servers
            .into_iter()
            .map(|server| self.connect(server))
            .collect::<Result<_>>()?;
        running.into_iter().map(Running::finish).collect()
    }

    fn listen(&self) -> Result<(Process<'a>, Endpoint)> {
        let setup = self.setup;
        let endpoint = match self.server {
            Stack::Unix => Endpoint::Unix(format!("sdpx-benchmark/{}", setup.port())),
            _ => Endpoint::Tcp(SocketAddr::new(setup.address, setup.port())),
        };
        let mut server = setup
            .server
            .start(&self.command(self.server, &End::Server(endpoint, self.job))?)?;
        let endpoint = server.answer().context("server")?;
        Ok((server, endpoint))
    }

    fn connect(mut self, (server, endpoint): (Process<'a>, Endpoint)) -> Result<Running<'a>> {
        let setup = self.setup;
        if self.server != Stack::Sdpx {
            self.job.upgrade_patience = Duration::ZERO;
        }
        let counted = if setup.across_hosts() {
            setup.own("counted")
        } else {
            Vec::new()
        };
        let client = setup.client.start(
            &[
                counted,
                self.command(self.client, &End::Client(endpoint, self.job))?,
            ]
            .concat(),
        )?;
        Ok(Running {
            run: self,
            client,
            server,
        })
    }

    fn command(&self, stack: Stack, end: &End) -> Result<Words> {
        let pinned = self
            .cpu
            .map_or_else(Vec::new, |cpu| words!["taskset", "-c", cpu]);
        let program = [self.setup.own("end"), vec![serde_json::to_string(end)?]].concat();
        Ok([pinned, self.setup.on(stack, program)].concat())
    }
}

impl Running<'_> {
    /// Waits for the client's outcome. The sample's value is operations a second.
    fn outcome(&mut self) -> Result<(Sample, Outcome)> {
        let Run {
            setup, job, client, ..
        } = self.run;
        let outcome: Outcome = self.client.answer().context("client")?;
        let upgraded = outcome.upgraded.map(|upgraded| upgraded.total());
        // Bytes that were queued before the clock started look as if TCP had not carried them.
        let share = if upgraded == Some(0) {
            0.0
        } else {
            outcome.share_off_tcp()
        };
        let mut sample = Sample {
            value: outcome.per_second,
            share_off_tcp: (client.needs_proof() && job.work != Work::Connections).then_some(share),
            rdma_packets: None,
            upgraded_streams: upgraded.map(|count| (count, job.streams + job.idle_streams)),
        };
        if setup.across_hosts() {
            sample.rdma_packets = Some(self.client.answer::<Counters>()?.rdma_packets);
            let is_rdma_peer = matches!(client, Stack::Rsocket | Stack::Smc);
            ensure!(
                !is_rdma_peer || sample.rdma_packets > Some(0),
                "it did not use RDMA"
            );
            sample = rdma_part(sample)?;
        }
        Ok((sample, outcome))
    }

    pub fn finish(mut self) -> Result<(Sample, Outcome)> {
        let outcome = self.outcome();
        self.client.ends_within(EXIT_TIME);
        if self.server.ends_within(EXIT_TIME)
            && let Err(theirs) = self.server.success()
        {
            // Once the client has its figure, how the server takes its leaving does not matter.
            return outcome.with_context(|| format!("the server {theirs:#}"));
        }
        outcome
    }

    /// The microseconds of CPU a second that both ends use while the client lingers. They must be
    /// on this host.
    pub fn idle_cpu(mut self, settle: Duration) -> Result<Sample> {
        let (sample, _) = self.outcome()?;
        let used = || anyhow::Ok(cpu_time(self.client.pid)? + cpu_time(self.server.pid)?);
        std::thread::sleep(settle);
        let before = used()?;
        // Longer than the period of any timer that a few streams could keep running.
        let time = self.run.setup.time.max(Duration::from_secs(1));
        std::thread::sleep(time);
        Ok(Sample {
            value: (used()? - before).as_secs_f64() * 1e6 / time.as_secs_f64(),
            ..sample
        })
    }
}

fn cpu_time(pid: i32) -> Result<Duration> {
    let (mut clock, mut time) = (
        0,
        libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        },
    );
    // SAFETY: both calls only write to the locals that they are given.
    let known = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(known, "process {pid} has no CPU clock");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
