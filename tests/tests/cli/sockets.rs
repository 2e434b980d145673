//! Explicit `AF_INET_SDP` sockets. No program here is listed, so nothing else can upgrade a stream.

use sdpx_tests::{Command, Host, Meter, Pair, Transport};

use crate::{assert_has, compile};

const ECHOED: u64 = 2 * 256 * 16384;

fn unlisted(command: Command) -> Command {
    command.sdpx().env("SDPX_APPS", "")
}

fn c_program(host: &Host) -> Command {
    host.command(compile(
        host,
        "explicit",
        include_str!("fixtures/explicit.c"),
        "-pthread",
    ))
}

#[test]
fn an_explicit_socket_is_fast_beside_an_ordinary_one() {
    let host = Host::local();
    let program = unlisted(c_program(&host));
    for version in ["4", "6", "sdp"] {
        let meter = Meter::start(Transport::Shm, &[&host]);
        assert_eq!(
            program.clone().arg(version).run().stdout,
            "shm shm\ntcp tcp\n"
        );
        meter.assert_carried(ECHOED, 0.95);
    }
}

#[test]
fn an_explicit_socket_fails_rather_than_use_tcp() {
    let host = Host::local();
    let program = unlisted(c_program(&host)).env("SDPX_TRANSPORTS", "rdma,tcp");
    let output = program.output();
    assert_ne!(output.code, 0);
    assert_eq!(output.stdout, "");
    assert_has(&output.stderr, "sdpx: explicit[");
    assert!(host.traffic().tcp_octets < 16384);
}

#[test]
fn the_jdk_uses_its_sdp_rules() {
    let host = Host::local();
    host.write("Sdp.java", include_str!("fixtures/Sdp.java"));
    host.write("sdp.conf", "bind 127.0.0.1 7000\nconnect 127.0.0.1 7000\n");
    let java = host
        .command("java")
        .words("-Dcom.sun.sdp.conf=sdp.conf -Xshare:auto");
    let meter = Meter::start(Transport::Shm, &[&host]);
    unlisted(java.words("-Djava.net.preferIPv4Stack=true Sdp.java")).run();
    meter.assert_carried(ECHOED, 0.95);
}

fn qperf(transport: Transport) {
    let pair = Pair::new(transport);
    let server = unlisted(pair.server.command("qperf")).spawn();
    server.wait_for_port(19765);
    let client = pair
        .client
        .command("qperf")
        .arg(pair.server.address().to_string());
    let client = unlisted(client).words("--time 2 --unify_units --precision 12 -vvs");
    assert_has(&client.clone().arg("sdp_lat").run().stdout, "latency");

    let meter = pair.meter();
    let results = client.arg("sdp_bw").run().stdout;
    let received = results
        .lines()
        .find(|line| line.contains("recv_bytes"))
        .expect(&results);
    let digits: String = received.chars().filter(char::is_ascii_digit).collect();
    meter.assert_carried(digits.parse().unwrap(), 0.8);
}

#[test]
fn qperf_measures_sdp_on_shared_memory() {
    qperf(Transport::Shm);
}

#[test]
fn qperf_measures_sdp_on_rdma() {
    qperf(Transport::Rdma);
}
