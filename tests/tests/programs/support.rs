//! Small things that several scenarios need.

use std::path::PathBuf;
use std::time::Duration;

use sdpx_tests::{Host, Meter, Output, Pair, Process, project_dir, wait_until};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

/// The share of a long transfer that must leave TCP, for the programs that only move bytes.
pub const NEARLY_ALL: f64 = 0.95;
/// The same for servers that fork, reload or log users in.
pub const MOST: f64 = 0.90;

/// The size of a run: emulated guests get through far less in the same time.
pub fn sized(pair: &Pair, native: u64, emulated: u64) -> u64 {
    match pair.server.is_guest() {
        true => emulated,
        false => native,
    }
}

/// Ends a request-and-answer `load`. Natively it has a fixed size. In the lab it is given no end,
/// because how many requests pass while the first link comes up depends on how busy this machine
/// is: it is interrupted once that start is a small part, which never happens if bytes stay on TCP.
pub fn finish_long_run(pair: &Pair, load: Process, meter: &Meter, share: f64) -> Output {
    if !pair.server.is_guest() {
        return load.wait().success();
    }
    wait_until("the run is long beside its start on TCP", || {
        // Reading a guest's counters takes its only core.
        std::thread::sleep(Duration::from_secs(3));
        assert!(load.is_running());
        let seen = meter.read();
        let allowed = 0.75 * (1.0 - share) * seen.rdma_octets as f64;
        seen.rdma_octets > 8 * MIB && seen.tcp_octets as f64 <= allowed
    });
    load.signal("INT");
    load.wait()
}

pub fn fixture(name: &str) -> PathBuf {
    project_dir()
        .join("tests/tests/programs/fixtures")
        .join(name)
}

/// The first whole number after `label`.
#[track_caller]
pub fn number_after(text: &str, label: &str) -> u64 {
    let number = text.split_once(label).and_then(|(_, rest)| {
        let mut numbers = rest.split(|c: char| !c.is_ascii_digit());
        numbers.find(|digits| !digits.is_empty())?.parse().ok()
    });
    number.unwrap_or_else(|| panic!("no number after {label:?} in:\n{text}"))
}

/// Bytes that are the same on every host, with no two mebibytes alike.
pub struct Content {
    /// A shell command that prints them.
    pub print: String,
    /// What `md5sum` prints for them.
    pub digest: String,
    pub bytes: u64,
    /// The same command for this machine, where digests are quick.
    print_natively: String,
}

impl Content {
    /// At least `mebibytes` long, for printing on `host`.
    pub fn new(host: &Host, mebibytes: u64) -> Self {
        let native = Host::local();
        // An odd length keeps the repeats out of step with every ring and page.
        let block_bytes = mebibytes.min(16) * MIB + 4099;
        let blocks = mebibytes.div_ceil(16);
        let block = host.dir().join("block").display().to_string();
        native.sh(&format!("head -c {block_bytes} /dev/urandom >{block}"));
        let print = |block: &str| {
            format!("for ((i = 0; i < {blocks}; i++)); do printf %08d $i; cat {block}; done")
        };
        let copy = format!("{}/block.copy", host.private_dir());
        host.sh(&format!("cp {block} {copy}"));
        Self {
            print: print(&copy),
            digest: native.sh(&format!("{} | md5sum", print(&block))),
            bytes: blocks * (block_bytes + 8),
            print_natively: print(&block),
        }
    }

    /// What `md5sum` prints for so many copies in a row.
    pub fn digest_of_repeats(&self, times: u64) -> String {
        let print = &self.print_natively;
        Host::local().sh(&format!(
            "{print} >once; cat $(printf 'once %.0s' {{1..{times}}}) | md5sum"
        ))
    }

    /// Stores it as `content` in the private folder of `host`, and returns the file's path.
    pub fn store(&self, host: &Host) -> String {
        let path = format!("{}/content", host.private_dir());
        host.sh(&format!("{} >{path}; chmod 644 {path}", self.print));
        path
    }

    #[track_caller]
    pub fn assert_is_in(&self, host: &Host, path: &str) {
        assert_eq!(host.sh(&format!("md5sum <{path}")), self.digest);
    }
}
