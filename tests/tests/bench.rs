//! `sdpx bench`, and the workloads that it shares with the benchmarks.

use std::time::Duration;

use sdpx_tests::{Command, Host, Lab, Meter, Output, Process, Transport, sdpx};
use sdpx_workload::{Call, End, Endpoint, Job, Outcome, Wait, Work, read_answer};
use serde_json::Value;

const PORT: u16 = 5344;
const MEASUREMENTS: [&str; 4] = ["latency", "latency_p99", "message_rate", "bandwidth"];

fn bench(host: &Host, arguments: &str) -> Command {
    host.command(sdpx()).arg("bench").words(arguments)
}

fn serve(host: &Host) -> Process {
    let server = bench(host, &format!("-s -B {}", host.address())).spawn();
    server.wait_for_port(PORT);
    server
}

/// Checks a run's JSON, in which `transport` must have carried every measurement.
#[track_caller]
fn results(command: Command, transport: &str) -> Value {
    let results: Value = serde_json::from_str(&command.arg("--json").run().stdout).expect("JSON");
    assert_eq!(results["transport"], transport, "{results}");
    assert_eq!(
        results["reason"].is_string(),
        transport == "tcp",
        "{results}"
    );
    for row in MEASUREMENTS.map(|name| &results[name]) {
        assert_eq!(row["transport"], transport, "{results}");
        assert_eq!(
            row["share_off_tcp"].as_f64() > Some(0.5),
            transport != "tcp",
            "{results}"
        );
        for figure in ["tcp", "sdpx", "gain"] {
            assert!(row[figure].as_f64() > Some(0.0), "{results}");
        }
    }
    results
}

#[track_caller]
fn assert_fails(output: Output, message: &str) {
    assert!(
        matches!(output.code, 1 | 2) && output.stderr.contains(message),
        "{output:?}"
    );
    assert_eq!(output.stdout, "");
}

#[test]
fn streams_that_stay_on_tcp_are_called_so() {
    let host = Host::local();
    let table = bench(&host, "-t 0.02")
        .env("SDPX_TRANSPORTS", "tcp")
        .run()
        .stdout;
    assert_eq!(
        table
            .lines()
            .filter(|line| line.ends_with("x  tcp"))
            .count(),
        MEASUREMENTS.len(),
        "{table}"
    );
    assert!(table.contains("The streams stayed on TCP: "), "{table}");
}

#[test]
fn the_server_refuses_bad_requests_and_goes_on() {
    let host = Host::local();
    let server = serve(&host);
    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{PORT}; read -r _ <&3");
    let silent = host
        .shell(&format!("{connect}; echo connected; sleep 170"))
        .spawn();
    silent.wait_for_text("connected");
    let request = |work: &str, size: u64, milliseconds: u64| {
        format!(
            r#"{{"work":"{work}","size":{size},"milliseconds":{milliseconds},"preload":false}}"#
        )
    };
    for (line, answer) in [
        ("GET / HTTP/1.1".into(), "bad request"),
        ("x".repeat(4095), "bad request"),
        (request("flow", 0, 1), "a message has 1 to"),
        (request("flow", 1 << 40, 1), "a message has 1 to"),
        (request("flow", 64, u64::MAX), "at most 60 seconds"),
        (request("connections", 64, 1), "not served"),
        // This one is fine, but its client leaves.
        (request("flow", 64, 60_000), r#"{"Ok":"#),
    ] {
        let reply = host.sh(&format!("{connect}; echo '{line}' >&3; head -n 1 <&3"));
        assert!(reply.contains(answer), "{line} got {reply}");
    }
    for _ in 0..2 {
        results(
            bench(&host, "-c 127.0.0.1 -t 0.02").env("SDPX_TRANSPORTS", "tcp"),
            "tcp",
        );
    }
    assert!(server.is_running());
    sdpx_tests::wait_until("every run's end is gone", || {
        host.sh(&format!(
            "cat /proc/{}/task/*/children 2>/dev/null || true",
            server.pid()
        ))
        .trim()
        .is_empty()
    });
}

#[test]
fn wrong_bytes_fail_the_run() {
    let host = Host::local();
    host.write(
        "control",
        "echo '{\"sdpx_bench\":1}'; read -r _ && echo '{\"Ok\":6000}'; cat; echo '{\"Ok\":null}'",
    );
    host.write("data", "printf '!'; head -c 4096 /dev/zero; cat >/dev/null");
    let _stand_ins = [(PORT, "control"), (6000, "data")].map(|(port, script)| {
        let listen = format!("TCP-LISTEN:{port},bind=127.0.0.1,fork");
        let server = host
            .command("socat")
            .args([listen, format!("EXEC:sh {script}")])
            .spawn();
        server.wait_for_port(port);
        server
    });
    assert_fails(
        bench(&host, "-c 127.0.0.1").output(),
        "the bytes received are not those sent",
    );
}

#[test]
fn mistakes_are_named() {
    let host = Host::local();
    assert_fails(
        bench(&host, "-c 127.0.0.1").output(),
        "cannot reach `sdpx bench -s` at 127.0.0.1:5344",
    );
    assert_fails(
        bench(&host, "-s -c 127.0.0.1").output(),
        "cannot be used with",
    );
    for time in ["0", "61", "nan", "soon"] {
        assert_fails(
            bench(&host, "-t").arg(time).output(),
            "give a number of seconds",
        );
    }
    let _server = serve(&host);
    assert_fails(
        bench(&host, "-s -B 127.0.0.1").output(),
        "cannot listen on 127.0.0.1:5344",
    );
}

#[test]
fn every_interface_moves_checked_bytes_that_the_kernel_counts() {
    let host = Host::local();
    let calls = [
        Call::ReadWrite,
        Call::SendRecv,
        Call::Vectored,
        Call::Msg,
        Call::Mmsg,
        Call::Sendfile,
    ];
    let waits = [
        Wait::Blocking,
        Wait::Poll,
        Wait::Select,
        Wait::EpollLevel,
        Wait::EpollEdge,
    ];
    // Thirty cases pair each call with each wait. The other lists' lengths spread them over those.
    let shapes = [
        (1, 1, 1),
        (13, 4, 1),
        (300_001, 4, 2),
        (5_000_000, 2, 1),
        (64, 3, 3),
        (70_000, 1, 1),
        (4096, 9, 2),
    ];
    for case in 0..30 {
        let (size, streams, threads) = shapes[case % shapes.len()];
        let work = if case / 3 % 2 == 0 {
            Work::RoundTrips
        } else {
            Work::Flow
        };
        let (call, wait) = (calls[case % calls.len()], waits[case % waits.len()]);
        let job = Job {
            call,
            wait,
            streams,
            threads,
            ..Job::new(work, size, Duration::from_millis(20))
        };
        let endpoint = Endpoint::Tcp((host.address(), 7000 + case as u16).into());
        let end = |end| bench(&host, "--end").arg(serde_json::to_string(&end).expect("JSON"));
        let server = end(End::Server(endpoint.clone(), job)).spawn();
        server.wait_for_text("Ok");
        let outcome: Outcome = read_answer(end(End::Client(endpoint, job)).run().stdout.as_bytes())
            .expect("an outcome");
        server.wait().success();
        assert!(
            outcome.bytes > 0 && outcome.upgraded.is_none(),
            "{job:?}: {outcome:?}"
        );
        // Only a stream with one message in flight has no backlog to blur the count.
        if work == Work::RoundTrips && streams == 1 {
            assert!(
                outcome.tcp_bytes.abs_diff(outcome.bytes) <= 2 * size as u64,
                "{job:?}: {outcome:?}"
            );
        }
    }
}

#[test]
fn alone_it_measures_shared_memory() {
    let host = Host::local();
    // The allowlist of the user's own programs must not turn the measurement off.
    let command = bench(&host, "-t 0.2")
        .sdpx()
        .env("SDPX_APPS", "redis-server");
    let meter = Meter::start(Transport::Shm, &[&host]);
    let results = results(command, "shm");
    let on_shm: u64 = host.report().iter().map(|stream| stream.received.shm).sum();
    assert!(
        on_shm >= bytes_timed(&results, "sdpx", 0.2) / 2,
        "{results}"
    );
    assert!(
        meter.read().tcp_octets >= bytes_timed(&results, "tcp", 0.2),
        "{results}"
    );
}

/// The least that the bandwidth figure of `contender` stands for.
fn bytes_timed(results: &Value, contender: &str, seconds: f64) -> u64 {
    (results["bandwidth"][contender].as_f64().expect("a number") * 1e9 / 8.0 * seconds) as u64
}

#[test]
fn across_hosts_it_measures_rdma_where_there_is_some() {
    let lab = Lab::acquire();
    let _server = serve(&lab.a);
    let arguments = format!("-c {} -t 0.5", lab.a.address());
    let meter = Meter::start(Transport::Rdma, &[&lab.b]);
    let fast = results(bench(&lab.b, &arguments), "rdma");
    assert!(
        meter.read().rdma_octets >= bytes_timed(&fast, "sdpx", 0.5) / 2,
        "{fast}"
    );
    results(bench(&lab.c, &arguments), "tcp");
}
