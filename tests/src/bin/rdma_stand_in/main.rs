//! Claims one end of a TCP connection over RDMA without holding it, for the tests of trust.
//!
//! It prints each finding. Given a pipe, it asks for the stream's bytes and prints how many came.

mod requests;

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use clap::Parser;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sdpx_core::discovery::{Finding, Sample, Search, SearchId, remote};
use sdpx_core::stream::{Role, Status};
use sdpx_core::sys::tcp::Endpoints;
use sdpx_core::transport::Pipe;

#[derive(Parser)]
struct Arguments {
    /// Call as the server, instead of listening as the client.
    #[arg(long)]
    server: bool,
    local: SocketAddr,
    peer: SocketAddr,
    /// The first bytes that it claims to have sent.
    #[arg(long, default_value = "")]
    sent: String,
    /// The first bytes that it claims to have received.
    #[arg(long, default_value = "")]
    received: String,
    #[arg(long, default_value_t = 120)]
    seconds: u64,
    /// Make this many rounds of requests that lead nowhere, instead of a search.
    #[arg(long)]
    flood: Option<u32>,
    /// Look the client up in another version of the protocol, instead of a search.
    #[arg(long)]
    another_version: bool,
}

fn sample(text: &str) -> Sample {
    let mut sample = Sample::default();
    sample.extend(text.as_bytes());
    sample
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Arguments::parse();
    let endpoints = Endpoints {
        local: arguments.local,
        peer: arguments.peer,
    };
    if let Some(rounds) = arguments.flood {
        return requests::flood(endpoints, rounds);
    } else if arguments.another_version {
        return requests::speak_another_version(endpoints);
    }
    let end = Instant::now() + Duration::from_secs(arguments.seconds);
    let search = Search {
        id: SearchId(1),
        role: if arguments.server {
            Role::Server
        } else {
            Role::Client
        },
        endpoints,
        sent: sample(&arguments.sent),
        received: sample(&arguments.received),
        deadline: end,
    };
    let mut finder = remote::finder()?;
    finder.start(search, std::io::stdin().as_fd(), Instant::now())?;
    println!("searching");

    let (mut findings, mut pipe, mut heard) = (Vec::new(), None::<Pipe>, None);
    while Instant::now() < end {
        let next = finder.advance(Instant::now(), &mut findings);
        for (_, finding) in findings.drain(..) {
            match finding {
                Finding::PeerSeen => println!("peer seen"),
                Finding::Failed(reason) => return Err(reason.into()),
                Finding::Found(found) => {
                    println!("found");
                    found.end().publish_status(Status {
                        ready: true,
                        ..Status::default()
                    });
                    found.with_carrier(|carrier| carrier.status_changed());
                    pipe = Some(found);
                }
            }
        }
        if let Some(end) = pipe.as_ref().map(Pipe::end) {
            let news = (
                end.far_status().ready,
                end.far_status().switched_at.is_some(),
                end.arrived(),
            );
            if heard.replace(news) != Some(news) {
                println!(
                    "peer ready: {}, switched: {}, bytes: {}",
                    news.0, news.1, news.2
                );
            }
            if end.has_far_side_hung_up() {
                println!("hung up");
                break;
            }
        }
        let left = next
            .unwrap_or(end)
            .min(end)
            .saturating_duration_since(Instant::now());
        let fd = finder.fd();
        poll(
            &mut [PollFd::new(&fd, PollFlags::IN)],
            Some(&Timespec::try_from(left)?),
        )?;
    }
    Ok(())
}
