//! Each function takes any bytes, and panics if sdpx mishandles them.
//!
//! `fuzz/` runs them under libFuzzer, and the tests here on seeded changes to valid input.

mod command;
mod host_files;
mod kernel;
mod neighbour;
mod segment;
mod switch;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{MemfdFlags, memfd_create};
use sdpx_core::config::{Policy, ProgramNames, Role, Settings, variables};
use sdpx_core::discovery::local::proof;
use sdpx_core::discovery::remote::messages::{self, Query, Reply, Step, Terms};
use sdpx_core::report::Inert;
use sdpx_core::transport::rdma::frame::{self, Writer};

pub use command::{arguments, bench_request, process_files, program_file, stream_records};
pub use host_files::host_files;
pub use kernel::{cm_event, control_data, memory_map, sock_diag};
pub use neighbour::{bell_notes, meeting};
pub use segment::segment;
pub use switch::switch;

/// Reads its input as little-endian words, and then as zeroes.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn next<const N: usize>(&mut self) -> [u8; N] {
        let (taken, rest) = self.0.split_at(N.min(self.0.len()));
        self.0 = rest;
        let mut bytes = [0; N];
        bytes[..taken.len()].copy_from_slice(taken);
        bytes
    }

    /// A length, and up to that many bytes.
    fn datagram(&mut self) -> &[u8] {
        let length = usize::from(self.byte() % 32).min(self.0.len());
        self.0.split_off(..length).expect("no more than there is")
    }

    fn byte(&mut self) -> u8 {
        self.next::<1>()[0]
    }

    /// Mostly small, so that offsets often agree.
    fn offset(&mut self) -> u64 {
        match self.byte() {
            small @ ..0xe0 => u64::from(small % 4),
            near_end @ 0xf0.. => u64::MAX - u64::from(near_end % 16),
            _ => u64::from_le_bytes(self.next()),
        }
    }
}

/// A file in memory that holds `contents`, and a path to it.
fn file_with(contents: &[u8]) -> (OwnedFd, String) {
    let file = memfd_create("input", MemfdFlags::CLOEXEC).expect("a file in memory");
    rustix::io::write(&file, contents).expect("room in memory");
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path)
}

/// Settings with a fault accelerate nothing, and their messages cannot steer a terminal.
fn check_settings(lookup: &dyn Fn(&str) -> Option<OsString>) {
    let names = ProgramNames::new("nginx", "/usr/sbin/nginx");
    let settings = Settings::load(&names, false, lookup);
    for problem in &settings.problems {
        assert!(!Inert(problem).to_string().contains(char::is_control));
    }
    for role in [Role::Client, Role::Server] {
        for address in ["10.0.0.1:80", "[::ffff:10.0.0.1]:0", "[fd00::1]:65535"] {
            let policy = settings.policy(role, address.parse().expect("an address"));
            assert!(settings.problems.is_empty() || policy == Policy::Tcp);
        }
    }
}

/// A `libsdp.conf`.
pub fn rules_file(input: &[u8]) {
    let (_file, path) = file_with(input);
    check_settings(&|name| (name == variables::LIBSDP_CONFIG_FILE).then(|| path.as_str().into()));
}

/// The values of the variables that have a syntax, one a line.
pub fn environment(input: &[u8]) {
    use variables::{APPS, LIBSDP_CONFIG_FILE, LOG, TRANSPORTS, UPGRADE};
    check_settings(&|name| {
        let lines = input.split(|&byte| byte == b'\n');
        let mut values = [APPS, TRANSPORTS, UPGRADE, LOG, "JOURNAL_STREAM"]
            .into_iter()
            .zip(lines);
        match values.find(|(known, _)| *known == name) {
            Some((_, value)) => Some(OsStr::from_bytes(value).into()),
            None => (name == LIBSDP_CONFIG_FILE).then(|| "/dev/null".into()),
        }
    });
}

/// A batch on an RDMA link. Each frame means the same when it is written again.
pub fn link_batch(mut batch: &[u8]) {
    let mut copy = vec![0; batch.len()];
    while let Ok((address, body)) = frame::parse(&mut batch) {
        Writer::new(&mut copy)
            .put(address, body)
            .expect("the room that it came in");
        assert_eq!(frame::parse(&mut &copy[..]), Ok((address, body)));
    }
}

/// The connection manager's private data, or a step of the proof across hosts.
pub fn link_message(input: &[u8]) {
    if let Some((ticket, step)) = Step::decode(input) {
        assert_eq!(step.encode(ticket), input);
    }
    if let Ok(query) = messages::unseal::<Query>(input) {
        assert!(input.starts_with(&messages::seal(&query)));
    }
    if let Ok(reply) = messages::unseal::<Reply>(input) {
        assert!(input.starts_with(&messages::seal(&reply)));
    }
    if let Ok(Ok(shape)) = messages::unseal::<Terms>(input).map(|terms| terms.shape()) {
        assert!(shape.ring.is_power_of_two() && shape.ring <= 1 << 20);
    }
}

/// The kernel's description of a descriptor that a stranger offers as proof.
pub fn fdinfo(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if proof::first_entry(&text).is_some() {
        assert!(text.lines().any(|line| line.starts_with("tfd:")));
    }
}
