//! The kernel's own account of what carried a program's traffic.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Counters {
    /// TCP segments with new data, sent in this network namespace.
    pub tcp_data_segments: u64,
    /// Received by this host's RDMA devices.
    pub rdma_packets: u64,
}

/// Runs `program` and answers with the rise of the counters. Its own output tells how it fared.
pub fn run_counted(program: &[String]) -> Result<()> {
    let before = read()?;
    let status = Command::new(&program[0])
        .args(&program[1..])
        .status()
        .with_context(|| program[0].clone())?;
    let after = read()?;
    // The empty line ends any that the program left unfinished.
    println!();
    anyhow::ensure!(status.success(), "the client failed ({status})");
    Ok(sdpx_workload::answer(&Counters {
        tcp_data_segments: after.tcp_data_segments - before.tcp_data_segments,
        rdma_packets: after.rdma_packets.saturating_sub(before.rdma_packets),
    })?)
}

fn read() -> Result<Counters> {
    let table = fs::read_to_string("/proc/net/netstat")?;
    let mut lines = table
        .lines()
        .filter(|line| line.starts_with("TcpExt:"))
        .map(str::split_whitespace);
    let (names, values) = lines
        .next()
        .zip(lines.next())
        .context("/proc/net/netstat has no TcpExt")?;
    let (_, segments) = names
        .zip(values)
        .find(|(name, _)| *name == "TCPOrigDataSent")
        .context("the kernel has no TCPOrigDataSent")?;
    let ports = entries("/sys/class/infiniband").flat_map(|device| entries(device.join("ports")));
    Ok(Counters {
        tcp_data_segments: segments.parse()?,
        rdma_packets: ports.filter_map(|port| packets(&port)).sum(),
    })
}

fn entries<P: AsRef<Path>>(folder: P) -> impl Iterator<Item = PathBuf> + use<P> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// Soft-RoCE keeps the first counter, adapters the second.
fn packets(port: &Path) -> Option<u64> {
    ["hw_counters/rcvd_pkts", "counters/port_rcv_packets"]
        .iter()
        .find_map(|name| {
            fs::read_to_string(port.join(name))
                .ok()?
                .trim()
                .parse()
                .ok()
        })
}
