//! What the `sdpx` command reads from its user, from other processes and from the network.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use sdpx::bench::protocol::Request;
use sdpx::library::{FILE_NAME, preload_list};
use sdpx::run::{inspect, summary};
use sdpx::streams::process::Process;
use sdpx::streams::{Survey, metrics, status};
use sdpx_workload::{LONGEST_RUN, Work};

use crate::file_with;

/// A number of seconds, and an `LD_PRELOAD` to which the library is added.
pub fn arguments(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let times = [
        sdpx::seconds(&text).ok(),
        sdpx_workload::parse_seconds(&text).ok(),
    ];
    for time in times.into_iter().flatten() {
        assert!(!time.is_zero() && time <= Duration::from_secs(86_400));
    }
    let ours = Path::new("/lib").join(FILE_NAME);
    let list = preload_list(&ours, OsStr::from_bytes(input));
    assert!(list.as_bytes().ends_with(ours.as_os_str().as_bytes()));
    assert_eq!(preload_list(&ours, &list), list);
}

/// What anyone may send to `sdpx bench -s`. The work that it orders is bounded.
pub fn bench_request(input: &[u8]) {
    let request = sdpx_workload::read_line::<Request>(input).ok();
    if let Some(job) = request.and_then(|request| request.job().ok()) {
        assert!(job.work != Work::Connections && (job.streams, job.threads) == (1, 1));
        assert!((1..=1 << 20).contains(&job.size));
        assert!(job.duration <= LONGEST_RUN && job.duration < job.time_limit());
    }
}

/// A process's `status`, `comm`, `cmdline` and `maps`, with a form feed after each.
pub fn process_files(input: &[u8]) {
    let file = |wanted: &str| {
        let names = ["status", "comm", "cmdline", "maps"].into_iter();
        let mut files = names.zip(input.split(|&byte| byte == b'\x0c'));
        let (_, bytes) =
            (files.find(|(name, _)| *name == wanted)).ok_or(io::ErrorKind::NotFound)?;
        Ok(bytes.to_vec())
    };
    if let Some(process) = Process::read(7, file) {
        let holds = |name, word| file(name).map(|it| String::from_utf8_lossy(&it).contains(word));
        assert!(holds("status", "Uid:").is_ok_and(|is_so| is_so));
        assert!(holds("maps", FILE_NAME).unwrap_or(true));
        assert!(process.own_pid == 7 || holds("status", "NSpid:").is_ok_and(|is_so| is_so));
    }
}

/// The script or executable that `sdpx run` is to start.
pub fn program_file(input: &[u8]) {
    let (_file, path) = file_with(input);
    if inspect::obstacle(path.as_ref()).is_some() {
        assert!(input.starts_with(b"\x7fELF") || input.starts_with(b"#!"));
    }
}

/// What a process says of its streams. It can neither steer a terminal nor forge a metric.
pub fn stream_records(input: &[u8]) {
    let Ok(streams) = status::parse(input, 7) else {
        return;
    };
    assert!(streams.iter().all(|stream| stream.pid == 7));
    let table = summary::render(streams.iter().cloned()).expect("a table");
    assert!(table.lines().count() <= streams.len() + 2);
    let gaps = Vec::new();
    let metrics = metrics::render(&Survey { streams, gaps }, true);
    for line in metrics.lines().filter(|line| !line.starts_with("# ")) {
        let (series, value) = line.rsplit_once(' ').expect("a value");
        assert!(series.starts_with("sdpx_") && value.parse::<u64>().is_ok());
    }
    assert!(!(table + &metrics).contains(|c: char| c.is_control() && c != '\n'));
}
