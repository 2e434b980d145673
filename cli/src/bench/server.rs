//! `sdpx bench -s`: starts a measured end for each request.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sdpx_core::report::Inert;
use sdpx_workload::{End, Endpoint, read_line, write_line};

use super::end::RunningEnd;
use super::protocol::{GREETING, Request, within};

/// Further clients wait in the listener's backlog.
const MOST_CLIENTS: usize = 32;
const MOST_RUNS: usize = 4;
const REQUEST_TIME: Duration = Duration::from_secs(10);
const EXIT_TIME: Duration = Duration::from_secs(2);

pub struct Server {
    listener: TcpListener,
    data_port: u16,
    runs: AtomicUsize,
}

impl Server {
    /// Listens on the first of `addresses` that this host has.
    pub fn bind(addresses: &[SocketAddr], data_port: Option<u16>) -> Result<Self> {
        // Better now than in the first client's run.
        crate::library::path()?;
        let last = addresses.last().context("no address to listen on")?;
        let listener =
            TcpListener::bind(addresses).with_context(|| format!("cannot listen on {last}"))?;
        Ok(Self {
            listener,
            data_port: data_port.unwrap_or(0),
            runs: AtomicUsize::new(0),
        })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves several clients at once, and logs what goes wrong with each.
    pub fn serve_many(self) -> ! {
        let server = Arc::new(self);
        let serve = move || loop {
            if let Err(error) = server.serve_one() {
                let _ = writeln!(
                    std::io::stderr(),
                    "sdpx bench: {}",
                    Inert(format_args!("{error:#}"))
                );
            }
        };
        for _ in 1..MOST_CLIENTS {
            std::thread::spawn(serve.clone());
        }
        serve()
    }

    /// Serves a client in this process, which reports the errors itself.
    pub fn serve_in_turn(self) -> ! {
        loop {
            let _ = self.serve_one();
        }
    }

    fn serve_one(&self) -> Result<()> {
        // A failure such as a full descriptor table would repeat at once.
        let pause = |_: &_| std::thread::sleep(Duration::from_secs(1));
        let (control, client) = self
            .listener
            .accept()
            .inspect_err(pause)
            .context("cannot accept")?;
        let outcome = self.converse(&control);
        let _ = write_line(
            &control,
            &outcome.as_ref().map_err(|error| format!("{error:#}")),
        );
        outcome.with_context(|| client.ip().to_canonical())
    }

    fn converse(&self, control: &TcpStream) -> Result<()> {
        write_line(control, &GREETING)?;
        let request: Request = match read_line(within(control, REQUEST_TIME)) {
            // It only came to see whether a server is here.
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => return Ok(()),
            request => request.context("bad request")?,
        };
        let others = self.runs.fetch_add(1, Relaxed);
        let outcome = self.run(control, request, others);
        self.runs.fetch_sub(1, Relaxed);
        outcome
    }

    fn run(&self, control: &TcpStream, request: Request, others: usize) -> Result<()> {
        let job = request.job()?;
        ensure!(others < MOST_RUNS, "it is busy with {MOST_RUNS} other runs");
        // The address that the client reached decides the interface, and so the RDMA device.
        let mut address = control.local_addr()?;
        address.set_ip(address.ip().to_canonical());
        address.set_port(self.data_port);
        let mut end = RunningEnd::start(
            &End::Server(Endpoint::Tcp(address), job),
            request.preload,
            None,
        )?;
        let Endpoint::Tcp(bound) = end.answer()? else {
            bail!("the end does not listen on TCP")
        };
        write_line(control, &Ok::<_, ()>(bound.port()))?;
        // Whatever the client does next ends the run.
        let _ = within(control, job.time_limit()).read(&mut [0]);
        end.finish(EXIT_TIME)
    }
}
