//! A program whose streams end too soon to repay their upgrades.

use sdpx_tests::{Command, Host, Pair, Process, Transport};

use crate::support::fixture;

fn program(host: &Host) -> Command {
    let python = host.command("/usr/bin/python3");
    python.arg(fixture("brief.py")).sdpx()
}

fn serve(pair: &Pair, port: &str) -> Process {
    let server = program(&pair.server).args(["serve", port]).spawn();
    server.wait_for_text("listening");
    server
}

/// The lines that one client prints for these streams.
fn ask(pair: &Pair, streams: &[&[&str]]) -> Vec<String> {
    let client = program(&pair.client).args(["ask", &pair.server.address().to_string()]);
    let output = client.args(streams.concat()).spawn().wait().success();
    output.stdout.lines().map(String::from).collect()
}

#[test]
fn brief_streams_put_off_upgrades_until_long_ones_come() {
    let pair = Pair::new(Transport::Shm);
    let _server = serve(&pair, "7009");
    let slow: &[&str] = &["slow:7009"];
    let lines = ask(
        &pair,
        &[slow, &["brief:7009"; 20], slow, &["long:7009"; 5], slow],
    );
    let expected: [&[&str]; 3] = [
        &["slow fast", "slow tcp"],
        &["long fast"; 5],
        &["slow fast"],
    ];
    assert_eq!(lines, expected.concat());
}

#[test]
fn a_long_stream_upgrades_though_one_end_expects_a_brief_one() {
    let pair = Pair::new(Transport::Shm);
    let _servers = ["7009", "7010"].map(|port| serve(&pair, port));
    let to_a_new_server = ask(&pair, &[&["brief:7009"; 20], &["long:7010"]]);
    let from_a_new_client = ask(&pair, &[&["long:7009"]]);
    assert_eq!([to_a_new_server, from_a_new_client], [["long fast"]; 2]);
}
