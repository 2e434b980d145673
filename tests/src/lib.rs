//! What the end-to-end tests share. `docs/testing.md` says how to run them.
//!
//! A [`Host`] runs programs: [`Host::local`] is a fresh network namespace on this machine, and
//! [`Lab`] has two Soft-RoCE guests and a host without RDMA. A [`Pair`] is a server's and a
//! client's host, so that one scenario serves both fast transports:
//!
//! ```no_run
//! use sdpx_tests::{Pair, Transport};
//!
//! let pair = Pair::new(Transport::Rdma);
//! let server = pair.server.command("iperf3").args(["-s", "-1"]).sdpx().spawn();
//! server.wait_for_port(5201);
//! let meter = pair.meter();
//! let address = pair.server.address().to_string();
//! pair.client.command("iperf3").args(["-n", "64M", "-c", &address]).sdpx().run();
//! meter.assert_carried(64 << 20, 0.95);
//! ```
//!
//! Everything panics on failure, with the output of the programs involved, and cleans up on drop.

mod build;
mod command;
mod host;
mod lab;
mod pair;
mod process;
mod traffic;
mod wait;

pub use build::{build_dir, library, project_dir, sdpx};
pub use command::Command;
pub use host::Host;
pub use lab::Lab;
pub use pair::{Meter, Pair};
pub use process::{Output, Process};
pub use sdpx_core::report::{ByteCounts, Reason, StreamRecord, Transport};
pub use traffic::Traffic;
pub use wait::{PATIENCE, wait_until};
