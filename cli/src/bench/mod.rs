//! `sdpx bench`: latency, message rate and bandwidth, beside TCP's.

mod client;
mod end;
pub mod protocol;
mod results;
mod server;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

pub use client::Peer;
use server::Server;

/// Where `sdpx bench -s` listens unless told otherwise.
pub const DEFAULT_PORT: u16 = 5344;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Serve clients until stopped
    #[arg(short, long, conflicts_with_all = ["client", "time", "json"])]
    server: bool,
    /// Measure against `sdpx bench -s` on HOST [default: both ends on this host]
    #[arg(short, long, value_name = "HOST")]
    client: Option<String>,
    /// The server's port; with -s, 0 picks a free one
    #[arg(short, long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// With -s: listen on this address only
    #[arg(short = 'B', long, value_name = "ADDRESS", requires = "server")]
    bind: Option<IpAddr>,
    /// With -s: the port of the measured streams, for firewalls [default: any free one]
    #[arg(long, value_name = "PORT", requires = "server")]
    data_port: Option<u16>,
    /// How long each of the six measurements lasts
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = sdpx_workload::parse_seconds)]
    time: Duration,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Be one of the measured programs
    #[arg(long, hide = true)]
    end: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(end) = &args.end {
        return Ok(sdpx_workload::run_end(end));
    }
    if args.server {
        let everywhere = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let hosts = args.bind.map_or(everywhere, |host| vec![host]);
        let addresses: Vec<_> = hosts
            .into_iter()
            .map(|host| SocketAddr::new(host, args.port))
            .collect();
        let server = Server::bind(&addresses, args.data_port)?;
        println!("Listening on {}", server.address()?);
        server.serve_many();
    }
    let peer = match &args.client {
        Some(host) => Peer::connect(host, args.port)?,
        None => {
            let server = Server::bind(&[(Ipv4Addr::LOCALHOST, 0).into()], None)?;
            let address = server.address()?;
            std::thread::spawn(move || server.serve_in_turn());
            Peer::connect(&address.ip().to_string(), address.port())?
        }
    };
    let results = results::measure(&peer, args.time)?;
    let output = std::io::stdout().lock();
    if args.json {
        sdpx_workload::write_line(output, &results)?;
    } else {
        results.print(output)?;
    }
    Ok(ExitCode::SUCCESS)
}
