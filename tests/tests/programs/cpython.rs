//! CPython's own network tests give the same results with the library as without.
//!
//! Each run has a network namespace with only loopback, so no test reaches another host.

use std::collections::BTreeSet;
use std::time::Duration;

use sdpx_tests::Host;

use crate::support::fixture;

struct Run {
    /// "NAME OUTCOME" for each test.
    results: BTreeSet<String>,
    /// The traceback of each test that failed, with two blank lines between.
    tracebacks: String,
    streams: usize,
    upgraded: usize,
}

fn run(suite: &str, upgrade: Option<&str>) -> Run {
    let host = Host::local();
    let mut python = host
        .command("/usr/bin/python3")
        .arg("-B")
        .arg(fixture("cpython_suite.py"));
    if let Some(upgrade) = upgrade {
        python = python.sdpx().env("SDPX_UPGRADE", upgrade);
    }
    let python = python.args([suite, "results"]).env("TMPDIR", host.dir());
    let output = python.deadline(Duration::from_secs(1200)).run();
    let results = std::fs::read_to_string(host.dir().join("results")).unwrap();
    let report = host.report();
    Run {
        results: results.lines().map(String::from).collect(),
        tracebacks: output.stdout,
        streams: report.len(),
        upgraded: report
            .iter()
            .filter(|s| s.sent.shm + s.received.shm > 0)
            .count(),
    }
}

fn same_results(suite: &str, uses_tcp: bool) {
    let bare = run(suite, None).results;
    assert!(bare.iter().any(|result| result.ends_with(" passed")));
    let mut differences = Vec::new();
    for upgrade in ["auto", "eager"] {
        let Run {
            results,
            tracebacks,
            streams,
            upgraded,
        } = run(suite, Some(upgrade));
        let tests = results.len();
        println!("{suite}, {upgrade}: {tests} tests, {upgraded} of {streams} stream ends upgraded");
        differences.extend(results.difference(&bare).map(|r| format!("{upgrade}: {r}")));
        differences.extend(
            bare.difference(&results)
                .map(|r| format!("not {upgrade}: {r}")),
        );
        for traceback in tracebacks.split("\n\n\n") {
            let test = traceback.trim_start().lines().next().unwrap_or_default();
            if bare.contains(&format!("{test} passed")) {
                println!("{traceback}");
            }
        }
        if uses_tcp && upgrade == "eager" && upgraded == 0 {
            differences.push("eager: no stream upgraded".into());
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}

macro_rules! suites {
    ($($suite:ident: $uses_tcp:literal,)*) => {$(
        #[test]
        #[ignore = "long: a whole CPython suite, three times"]
        fn $suite() {
            same_results(stringify!($suite), $uses_tcp);
        }
    )*};
}

// True where the suite reads data from TCP, so that some of it must leave TCP under `eager`.
suites! {
    test_asyncio: true,
    test_epoll: false,
    test_ftplib: true,
    test_httplib: true,
    test_httpservers: true,
    test_poll: false,
    test_select: false,
    test_selectors: false,
    test_socket: true,
    test_socketserver: true,
    test_ssl: true,
}
