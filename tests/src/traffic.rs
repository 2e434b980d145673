//! What a host's kernel says it has received, whatever sdpx reports.

use std::ops::{Add, Sub};

use crate::{Host, Process};

/// Counts since the test began; subtract two to measure. Octets include headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// TCP, loopback included. Outside the guests all of IP, which is no less.
    pub tcp_octets: u64,
    /// RoCE packets from the network that no filter dropped.
    pub rdma_octets: u64,
    /// Packets that the Soft-RoCE device took, since it was added.
    pub rdma_packets: u64,
}

/// eth1 is the lab's control network.
const COUNTERS: &str = r#"
table inet traffic {
    counter tcp_in {}
    counter rdma_in {}
    chain input {
        type filter hook input priority 1000
        iifname "eth1" accept
        meta l4proto tcp counter name tcp_in
        udp dport 4791 counter name rdma_in
    }
}
"#;

pub(crate) fn start_counting(guest: &Host) -> Process {
    let rules = guest.write(".counters.nft", COUNTERS);
    guest.command("nft").arg("-f").arg(rules).spawn()
}

impl Host {
    /// What this host has received.
    pub fn traffic(&self) -> Traffic {
        if self.is_guest() {
            let text = self.sh("nft list counters table inet traffic
                cd /sys/class/infiniband/rxe0/ports/1 && read -r n <hw_counters/rcvd_pkts
                echo rxe ${n:-0}");
            return Traffic {
                tcp_octets: number_after(&text, &["tcp_in", "bytes"]),
                rdma_octets: number_after(&text, &["rdma_in", "bytes"]),
                rdma_packets: number_after(&text, &["rxe"]),
            };
        }
        let text = self.proc_net(&["netstat", "snmp6"]);
        let mut table = text.lines().filter(|line| line.starts_with("IpExt:"));
        let mut row = || table.next().expect("IpExt").split(' ');
        let (_, ipv4) = row()
            .zip(row())
            .find(|(name, _)| *name == "InOctets")
            .expect("InOctets");
        Traffic {
            tcp_octets: number_after(ipv4, &[]) + number_after(&text, &["Ip6InOctets"]),
            ..Traffic::default()
        }
    }
}

/// The word that follows `markers`, found in their order.
fn number_after(text: &str, markers: &[&str]) -> u64 {
    let mut words = text.split_whitespace();
    for marker in markers {
        words.find(|word| word == marker);
    }
    let number = words.next().and_then(|word| word.parse().ok());
    number.unwrap_or_else(|| panic!("no number after {markers:?} in {text}"))
}

impl Traffic {
    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            tcp_octets: by(self.tcp_octets, other.tcp_octets),
            rdma_octets: by(self.rdma_octets, other.rdma_octets),
            rdma_packets: by(self.rdma_packets, other.rdma_packets),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::add)
    }
}

impl Sub for Traffic {
    type Output = Self;

    /// Saturates, because a device that is added again counts from zero.
    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}
