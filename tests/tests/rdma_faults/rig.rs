//! An echo server on guest a, and a client on guest b that checks every byte.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{ChildStdin, ChildStdout};
use std::time::Duration;

use sdpx_tests::{Command, Host, Lab, Meter, Process, Reason, Transport, wait_until};

pub const PORT: u16 = 7100;
pub const USUAL_MEMLOCK: u64 = 8 << 20;
/// The limit of the long tests' programs.
pub const HOUR: Duration = Duration::from_secs(3600);

/// One of the tests' own programs, where any user of `host` can run it.
pub fn program(host: &Host, built: &str) -> Command {
    let copy = host.dir().join(built.rsplit('/').next().unwrap());
    if !copy.exists() {
        fs::copy(built, &copy).unwrap();
    }
    host.command(copy)
}

pub fn echo(host: &Host, mode: &str, server: SocketAddr) -> Command {
    program(host, env!("CARGO_BIN_EXE_echo")).args([mode, &server.to_string()])
}

/// How users run programs: under the library, unprivileged, with the usual limit.
pub fn usual(command: Command) -> Command {
    command.sdpx().unprivileged().memlock(USUAL_MEMLOCK)
}

pub fn server_address(lab: &Lab) -> SocketAddr {
    (lab.a.address(), PORT).into()
}

pub struct Client {
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
    pub process: Process,
}

impl Client {
    pub fn start(command: Command) -> Self {
        let mut process = command.piped().spawn();
        let (orders, answers) = process.pipes();
        Self {
            orders,
            answers: BufReader::new(answers),
            process,
        }
    }

    #[track_caller]
    pub fn try_order(&mut self, order: &str) -> String {
        writeln!(self.orders, "{order}").unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        assert!(answer.ends_with('\n'), "the client ended during `{order}`");
        answer.trim_end().into()
    }

    /// The numbers in the answer to an order that must succeed.
    #[track_caller]
    pub fn order(&mut self, order: &str) -> Vec<u64> {
        let answer = self.try_order(order);
        assert!(!answer.starts_with("error"), "`{order}`: {answer}");
        answer
            .split_whitespace()
            .map(|word| word.parse().unwrap())
            .collect()
    }

    /// The number of directions of its streams that are on RDMA.
    pub fn on_rdma(&mut self) -> u64 {
        self.order("count")[2]
    }

    /// Waits until the flow has brought back this many more bytes.
    #[track_caller]
    pub fn wait_for_bytes(&mut self, bytes: u64) {
        let goal = self.order("progress")[0] + bytes;
        wait_until("the flow moves", || self.order("progress")[0] >= goal);
    }
}

pub struct Rig {
    pub client: Client,
    pub server: Process,
    pub lab: Lab,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Lab::acquire(), usual, usual)
    }

    pub fn with(
        lab: Lab,
        server: impl FnOnce(Command) -> Command,
        client: impl FnOnce(Command) -> Command,
    ) -> Self {
        let address = server_address(&lab);
        let server = server(echo(&lab.a, "serve", address)).spawn();
        let client = Client::start(client(echo(&lab.b, "drive", address)));
        server.wait_for_port(PORT);
        Self {
            client,
            server,
            lab,
        }
    }

    /// With one stream, which is on RDMA.
    pub fn upgraded() -> Self {
        let mut rig = Self::new();
        rig.client.order("open 1");
        rig.client.order("upgrade");
        rig
    }

    /// Shows by the kernels' counters that `transport` carries a flow on the first stream.
    #[track_caller]
    pub fn assert_flow_uses(&mut self, transport: Transport) {
        let meter = Meter::start(transport, &[&self.lab.a, &self.lab.b]);
        self.client.order("flow");
        self.client.wait_for_bytes(8 << 20);
        meter.assert_carried(2 * self.client.order("stop")[0], 0.5);
    }

    /// Closes the streams, and asserts that `host` reports one of them with this reason.
    #[track_caller]
    pub fn assert_reason(&mut self, host: &Host, reason: Reason) {
        self.client.order("close");
        wait_until("a stream is reported", || !host.report().is_empty());
        let report = host.report();
        let has_reason =
            |record: &sdpx_tests::StreamRecord| record.reason == Some(reason.to_string());
        assert!(report.iter().any(has_reason), "not {reason:?}: {report:#?}");
    }
}

/// The reliable queue pairs that exist on `host`.
pub fn queue_pairs(host: &Host) -> usize {
    host.sh("rdma resource show qp").matches("type RC").count()
}

/// Drops RoCE packets as they come in: on their way out, that would break the connection manager.
pub fn cut_path_to(host: &Host) {
    host.sh("nft 'table inet fault { chain input { type filter hook input priority 0; udp dport 4791 drop; }; }'");
}

pub fn mend_path_to(host: &Host) {
    host.sh("nft delete table inet fault");
}

/// A figure in kB, or a count, from a process's `status` file.
pub fn status_of(host: &Host, pid: u32, field: &str) -> u64 {
    let text = host.sh(&format!("grep ^{field}: /proc/{pid}/status"));
    text.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Page tables count too, since each stream's rings are mapped sparsely.
pub fn memory_kib(host: &Host, pid: u32) -> u64 {
    status_of(host, pid, "RssAnon") + status_of(host, pid, "VmPTE")
}

pub fn descriptors(host: &Host, pid: u32) -> usize {
    host.sh(&format!("ls /proc/{pid}/fd")).lines().count()
}
