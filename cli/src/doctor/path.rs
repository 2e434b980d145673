//! `sdpx doctor HOST`: the path to another host, step by step, up to the first that fails.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use sdpx_core::report::{Reason, Transport};

use super::finding::Findings;
use super::machine::Machine;
use crate::bench::Peer;

pub fn check(machine: &Machine, host: &str, port: u16, findings: &mut Findings) {
    let Some(peer) = check_tcp(host, port, findings) else {
        return;
    };
    if let Some(setup) = check_route(machine, peer.address, findings) {
        check_stream(&peer, setup, findings);
    }
}

fn check_tcp(host: &str, port: u16, findings: &mut Findings) -> Option<Peer> {
    let (check, peer) = (findings.check("tcp", "tcp"), Peer::connect(host, port));
    match &peer {
        Ok(peer) => check.ok(format!("`sdpx bench -s` answers at {}", peer.address)),
        Err(error) => check.error(
            format!("{error:#}"),
            "Start `sdpx bench -s` there, and let its port through any firewall.",
        ),
    }
    peer.ok()
}

/// Gives the name of the next step, which depends on the transport.
fn check_route(
    machine: &Machine,
    peer: SocketAddr,
    findings: &mut Findings,
) -> Option<&'static str> {
    let check = findings.check("route", "route");
    let source = match source_for(peer) {
        Ok(source) => source,
        Err(error) => {
            check.error(error, format!("See `ip route get {}`.", peer.ip()));
            return None;
        }
    };
    if source == peer.ip().to_canonical() || source.is_loopback() {
        check.ok("stays on this host");
        return Some("shm");
    }
    let capable = machine.rdma_addresses();
    if let Some((port, interface, _)) = capable.iter().find(|(_, _, own)| own.addr() == source) {
        check.ok(format!("from {source} on {interface}, over {port}"));
        return Some("rdma_cm");
    }
    let networks: Vec<_> = capable
        .iter()
        .map(|(_, _, own)| own.trunc().to_string())
        .collect();
    let cure = match networks.join(" or ").as_str() {
        "" => "This host has no such address: `sdpx doctor` says why.".to_owned(),
        networks => format!("Use the other host's address in {networks}."),
    };
    check.error(
        format!("leaves from {source}, which no active RDMA port serves"),
        cure,
    );
    None
}

/// Connecting a datagram socket consults the routes and sends nothing.
fn source_for(peer: SocketAddr) -> io::Result<IpAddr> {
    let any = match peer {
        SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip().to_canonical())
}

fn check_stream(peer: &Peer, setup: &'static str, findings: &mut Findings) {
    let probe = match peer.probe() {
        Ok(probe) => probe,
        Err(error) => {
            return findings.check("data", "data").error(
                format!("the test stream failed: {error:#}"),
                "It uses a second TCP port. Behind a firewall, fix that with \
                 `sdpx bench -s --data-port PORT` and let it through.",
            );
        }
    };
    let reason = probe.reason.unwrap_or_else(|| Reason::NoPeer.to_string());
    let link_failed = reason == Reason::LinkFailed.to_string();
    if probe.transport == Transport::Tcp && !link_failed {
        let cure = match setup {
            "shm" => "Run `sdpx doctor`, and check the settings of both ends with `sdpx explain`.",
            _ => {
                "Run `sdpx doctor` on both hosts. For RoCE v2, let UDP port 4791 through both ways."
            }
        };
        return findings.check(setup, setup).error(reason, cure);
    }
    findings
        .check(setup, setup)
        .ok("the two ends found each other");
    let check = findings.check("data", "data");
    match probe.transport {
        Transport::Tcp => check.error(
            reason,
            "Check that both hosts and the switches between them have the same MTU.",
        ),
        fast => check.ok(format!("checked bytes went both ways over {}", fast.name())),
    }
}
