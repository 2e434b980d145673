//! Two ends placed so that a given transport should carry their streams, and the proof that it did.

use crate::{Host, Lab, Traffic, Transport};

pub struct Pair {
    pub server: Host,
    pub client: Host,
    pub transport: Transport,
}

impl Pair {
    /// Lab guests a and b for RDMA; otherwise one fresh local host for both ends.
    pub fn new(transport: Transport) -> Self {
        let (server, client) = match transport {
            Transport::Rdma => {
                let lab = Lab::acquire();
                (lab.a, lab.b)
            }
            Transport::Shm | Transport::Tcp => {
                let host = Host::local();
                (host.clone(), host)
            }
        };
        Self {
            server,
            client,
            transport,
        }
    }

    /// Starts measuring what both ends receive.
    pub fn meter(&self) -> Meter {
        match self.transport {
            Transport::Rdma => Meter::start(self.transport, &[&self.server, &self.client]),
            _ => Meter::start(self.transport, &[&self.server]),
        }
    }
}

/// The kernels' counters of some hosts, from a starting point.
pub struct Meter {
    transport: Transport,
    hosts: Vec<Host>,
    start: Traffic,
}

impl Meter {
    /// Starts measuring `hosts`, whose streams `transport` should carry.
    pub fn start(transport: Transport, hosts: &[&Host]) -> Self {
        let mut meter = Self {
            transport,
            hosts: hosts.iter().copied().cloned().collect(),
            start: Traffic::default(),
        };
        meter.start = meter.read();
        meter
    }

    /// What the hosts have received since the start.
    pub fn read(&self) -> Traffic {
        let each = self.hosts.iter().map(Host::traffic);
        each.fold(Traffic::default(), |sum, host| sum + host) - self.start
    }

    /// Asserts that the transport carried at least `share` of `payload`, the bytes that the
    /// programs are known to have exchanged. Headers count against a fast transport.
    #[track_caller]
    pub fn assert_carried(&self, payload: u64, share: f64) {
        let seen = self.read();
        let least = (payload as f64 * share) as u64;
        let off_tcp = payload.saturating_sub(seen.tcp_octets) >= least;
        let carried = match self.transport {
            Transport::Tcp => seen.tcp_octets >= least,
            Transport::Shm => off_tcp,
            Transport::Rdma => off_tcp && seen.rdma_octets >= least && seen.rdma_packets > 0,
        };
        let (transport, percent) = (self.transport, share * 100.0);
        let claim = format!("{transport:?} carries {percent}% of {payload} bytes: {seen:?}");
        assert!(payload > 0 && carried, "the kernel denies that {claim}");
        println!("{claim}");
    }
}
