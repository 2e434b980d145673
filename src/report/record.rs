//! One stream as `SDPX_REPORT` and `sdpx ls` show it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// What carries a stream's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Tcp,
    Shm,
    Rdma,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Shm, Self::Rdma, Self::Tcp];

    /// The name in settings and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Shm => "shm",
            Self::Rdma => "rdma",
        }
    }
}

/// The program's bytes in one direction, by the transport that delivered them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ByteCounts {
    pub tcp: u64,
    pub shm: u64,
    pub rdma: u64,
}

impl ByteCounts {
    pub fn get(&self, transport: Transport) -> u64 {
        match transport {
            Transport::Tcp => self.tcp,
            Transport::Shm => self.shm,
            Transport::Rdma => self.rdma,
        }
    }

    pub fn add(&mut self, transport: Transport, bytes: u64) {
        let count = match transport {
            Transport::Tcp => &mut self.tcp,
            Transport::Shm => &mut self.shm,
            Transport::Rdma => &mut self.rdma,
        };
        // Another process may have chosen the number.
        *count = count.saturating_add(bytes);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamRecord {
    pub program: String,
    pub pid: u32,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The transport in use; for a finished stream, the one in use when it began to close.
    pub transport: Transport,
    pub sent: ByteCounts,
    pub received: ByteCounts,
    /// Why the stream stayed on TCP or last returned to it: a [`super::Reason`] in words.
    pub reason: Option<String>,
}
