//! Runs against a bench server. `sdpx doctor` builds on this too.

use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sdpx_core::report::{StreamRecord, Transport};
use sdpx_workload::{End, Endpoint, Outcome, Work, read_answer, read_line, write_line};

use super::end::RunningEnd;
use super::protocol::{GREETING, Greeting, Request, within};

const CONNECT_TIME: Duration = Duration::from_secs(10);
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// A host that runs `sdpx bench -s`.
pub struct Peer {
    pub address: SocketAddr,
}

/// What became of a busy stream to a [`Peer`].
pub struct Probe {
    pub transport: Transport,
    /// Why it is on TCP, in the library's words.
    pub reason: Option<String>,
}

impl Peer {
    /// Checks over plain TCP that a server answers. `host` is a name or an address, which may
    /// carry a port of its own.
    pub fn connect(host: &str, port: u16) -> Result<Self> {
        let addresses = host
            .to_socket_addrs()
            .or_else(|_| (host.trim_matches(['[', ']']), port).to_socket_addrs())
            .with_context(|| format!("cannot resolve {host:?}"))?;
        let mut failure = anyhow!("{host:?} has no address");
        for address in addresses {
            let peer = Self { address };
            match peer.greeted() {
                Ok(_) => return Ok(peer),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Moves checked bytes both ways with the library at both ends, for long enough to upgrade.
    pub fn probe(&self) -> Result<Probe> {
        let report = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
        let request = Request {
            work: Work::RoundTrips,
            size: 4096,
            milliseconds: 100,
            preload: true,
        };
        let outcome = self.run_with(request, true, Some(report.path()))?;
        let transport = transport_of(&outcome);
        let reason = match (transport, outcome.upgraded) {
            (Transport::Tcp, upgraded) => std::fs::read_to_string(report.path())?
                .lines()
                .find_map(|line| serde_json::from_str::<StreamRecord>(line).ok()?.reason)
                .or_else(|| {
                    upgraded
                        .is_none()
                        .then(|| "the library did not take the stream".into())
                }),
            _ => None,
        };
        Ok(Probe { transport, reason })
    }

    /// With `await_upgrade`, the warm-up goes on until the stream has left TCP, within a bound.
    pub(super) fn run(&self, request: Request, await_upgrade: bool) -> Result<Outcome> {
        self.run_with(request, await_upgrade, None)
    }

    fn run_with(
        &self,
        request: Request,
        await_upgrade: bool,
        report: Option<&Path>,
    ) -> Result<Outcome> {
        let mut job = request.job()?;
        if !await_upgrade {
            job.upgrade_patience = Duration::ZERO;
        }
        let control = self.greeted()?;
        write_line(&control, &request)?;
        let mut answers = within(&control, ANSWER_TIME + job.time_limit());
        // The server chooses the port, never the host.
        let mut address = self.address;
        address.set_port(read_answer(&mut answers).map_err(server_failure)?);

        let mut end = RunningEnd::start(
            &End::Client(Endpoint::Tcp(address), job),
            request.preload,
            report,
        )?;
        let outcome = end
            .answer()
            .and_then(|outcome| end.finish(ANSWER_TIME).map(|()| outcome));
        let theirs = control
            .shutdown(Shutdown::Write)
            .and_then(|()| read_answer::<()>(answers));
        match (outcome, theirs.map_err(server_failure)) {
            (Err(ours), Err(theirs)) => Err(anyhow!("{ours:#}; {theirs:#}")),
            (outcome, theirs) => theirs.and(outcome),
        }
    }

    fn greeted(&self) -> Result<TcpStream> {
        let address = self.address;
        let control = TcpStream::connect_timeout(&address, CONNECT_TIME)
            .with_context(|| format!("cannot reach `sdpx bench -s` at {address}"))?;
        let greeting: Greeting = read_line(within(&control, ANSWER_TIME))
            .with_context(|| format!("{address} does not answer as `sdpx bench -s` does"))?;
        ensure!(
            greeting == GREETING,
            "{address} runs a version of sdpx whose bench protocol differs"
        );
        Ok(control)
    }
}

fn server_failure(error: std::io::Error) -> anyhow::Error {
    anyhow!("the server failed: {error}")
}

/// Names a fast transport only if the kernel's counters agree that it carried most of the bytes.
pub fn transport_of(outcome: &Outcome) -> Transport {
    match outcome.upgraded.filter(|_| outcome.share_off_tcp() > 0.5) {
        Some(upgraded) if upgraded.shm > 0 => Transport::Shm,
        Some(upgraded) if upgraded.rdma > 0 => Transport::Rdma,
        _ => Transport::Tcp,
    }
}
