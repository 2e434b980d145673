//! Requests to a listening client that no search of a real server would make.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sdpx_core::discovery::remote::messages::{Query, Reply, seal, unseal};
use sdpx_core::sys::tcp::Endpoints;
use sdpx_core::transport::rdma::cm::{Channel, EventKind, PrivateData, Service};
use zerocopy::FromZeros;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Timespec = Timespec {
    tv_sec: 60,
    tv_nsec: 0,
};

/// Makes a request, and returns what came with its refusal.
fn refusal(
    channel: &Arc<Channel>,
    service: Service,
    Endpoints { mut local, peer }: Endpoints,
    data: &[u8],
) -> Outcome<PrivateData> {
    local.set_port(0);
    let id = channel.create(service)?;
    id.resolve_address(local, peer)?;
    loop {
        poll(
            &mut [PollFd::new(&channel.as_fd(), PollFlags::IN)],
            Some(&PATIENCE),
        )?;
        let event = channel.next_event().ok_or("no answer")?;
        match event.kind {
            EventKind::AddressResolved => id.resolve_route()?,
            EventKind::RouteResolved => id.connect(fastrand::u32(100..1 << 24), data)?,
            EventKind::Refused => return Ok(event.data),
            _ => return Err("the request was not refused".into()),
        }
    }
}

fn query(ends: Endpoints) -> Vec<u8> {
    seal(&Query {
        client_port: ends.peer.port().into(),
        server_port: ends.local.port().into(),
        ..Query::new_zeroed()
    })
}

/// Looks the client up until it has said which version it speaks.
pub fn speak_another_version(ends: Endpoints) -> Outcome<()> {
    let (channel, mut query) = (Channel::open()?, query(ends));
    query[4] ^= 1;
    while unseal::<()>(&refusal(&channel, Service::LookUp, ends, &query)?).is_err() {}
    println!("answered");
    Ok(())
}

/// Sends rounds of a good look-up, a look-up of noise, and a link request with a made-up ticket.
pub fn flood(ends: Endpoints, rounds: u32) -> Outcome<()> {
    let channel = Channel::open()?;
    let noise = || seal(&std::array::from_fn::<u8, 40, _>(|_| fastrand::u8(..)));
    let mut done = 0;
    while done < rounds {
        let answer = refusal(&channel, Service::LookUp, ends, &query(ends))?;
        // The client listens only while it searches.
        let Ok(Reply { door, .. }) = unseal(&answer) else {
            continue;
        };
        let peer = SocketAddr::new(ends.peer.ip(), door.port.get());
        refusal(&channel, Service::LookUp, ends, &noise())?;
        refusal(
            &channel,
            Service::Link,
            Endpoints { peer, ..ends },
            &noise(),
        )?;
        done += 1;
    }
    println!("answered");
    Ok(())
}
