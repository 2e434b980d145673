//! Another user claims a plain program's end of a connection whose other end runs sdpx.

use std::net::SocketAddr;

use sdpx_tests::{Command, Host, Lab, Process, Reason, Transport, wait_until};

use crate::rig::{PORT, Rig, descriptors, memory_kib, program, queue_pairs, server_address, usual};

/// As long as a sample, and wrong.
const GUESS: &str = "0123456789abcdef0123456789abcdef";

fn plain(command: Command) -> Command {
    command
}

/// A stand-in on `host` that claims that end of the stream.
fn stand_in(rig: &Rig, host: &Host) -> Command {
    let line = rig
        .lab
        .b
        .sh(&format!("ss -Htn4 state established dport = {PORT}"));
    let client: SocketAddr = line.split_whitespace().nth(2).unwrap().parse().unwrap();
    let server = server_address(&rig.lab);
    let claim = match host.address() == client.ip() {
        true => format!("{client} {server}"),
        false => format!("--server {server} {client}"),
    };
    let stand_in = program(host, env!("CARGO_BIN_EXE_rdma_stand_in")).unprivileged();
    stand_in.words(&claim)
}

/// Opens the stream, and has a stand-in search for its other end, knowing `guess` of its bytes.
fn impersonate(rig: &mut Rig, host: &Host, guess: &str) -> Process {
    rig.client.order("open 1");
    let stand_in = stand_in(rig, host)
        .args(["--sent", guess, "--received", guess])
        .spawn();
    stand_in.wait_for_text("searching");
    stand_in
}

/// Keeps the stream busy until the stand-in prints `text`.
fn ping_until(rig: &mut Rig, stand_in: &Process, text: &str) {
    wait_until(text, || {
        rig.client.order("ping 50");
        (stand_in.stdout() + &stand_in.stderr()).contains(text)
    });
}

fn wait_for_reason(host: &Host, reason: Reason) {
    wait_until("a live stream gives the reason", || {
        let ls = host.command(sdpx_tests::sdpx()).args(["ls", "--json"]);
        ls.run().stdout.contains(&reason.to_string())
    });
}

#[test]
fn a_squatter_with_a_wrong_guess_gets_no_pipe() {
    let mut rig = Rig::with(Lab::acquire(), usual, plain);
    let (a, b) = (rig.lab.a.clone(), rig.lab.b.clone());
    let squatter = impersonate(&mut rig, &b, GUESS);
    ping_until(&mut rig, &squatter, "peer seen");
    wait_for_reason(&a, Reason::Unproven);
    rig.assert_flow_uses(Transport::Tcp);
    assert!(!squatter.stdout().contains("found"));
}

#[test]
#[ignore = "long: the other end of a quick test"]
fn a_caller_with_a_wrong_guess_gets_no_pipe() {
    let mut rig = Rig::with(Lab::acquire(), plain, usual);
    let a = rig.lab.a.clone();
    let caller = impersonate(&mut rig, &a, GUESS);
    ping_until(&mut rig, &caller, "Unproven");
    rig.assert_flow_uses(Transport::Tcp);
    assert!(!caller.stdout().contains("found"));
}

/// Claiming to have seen no byte needs no guess. The plain end checks that nothing comes in band.
fn an_impostor_who_claims_nothing_gets_nothing(mut rig: Rig, host: &Host) {
    let impostor = impersonate(&mut rig, host, "");
    ping_until(&mut rig, &impostor, "found");
    rig.client.order("ping 200");
    rig.assert_flow_uses(Transport::Tcp);
    let heard = impostor.stdout();
    let mut news = heard.lines().filter(|line| line.contains("bytes"));
    assert!(
        news.all(|line| line.ends_with("switched: false, bytes: 0")),
        "{heard}"
    );
}

#[test]
fn a_squatter_who_claims_to_have_seen_nothing_draws_no_byte() {
    let rig = Rig::with(Lab::acquire(), usual, plain);
    let host = rig.lab.b.clone();
    an_impostor_who_claims_nothing_gets_nothing(rig, &host);
}

#[test]
#[ignore = "long: the other end of a quick test"]
fn a_caller_who_claims_to_have_seen_nothing_draws_no_byte() {
    let rig = Rig::with(Lab::acquire(), plain, usual);
    let host = rig.lab.a.clone();
    an_impostor_who_claims_nothing_gets_nothing(rig, &host);
}

#[test]
#[ignore = "long: the quick tests have it on one host"]
fn a_caller_with_another_version_leaves_the_stream_on_tcp() {
    let mut rig = Rig::with(Lab::acquire(), plain, usual);
    rig.client.order("open 1");
    let caller = stand_in(&rig, &rig.lab.a).arg("--another-version").spawn();
    ping_until(&mut rig, &caller, "answered");
    wait_for_reason(&rig.lab.b, Reason::VersionMismatch);
    rig.assert_flow_uses(Transport::Tcp);
}

#[test]
#[ignore = "long: thousands of requests"]
fn a_flood_of_requests_leaves_nothing_behind() {
    let mut rig = Rig::with(Lab::acquire(), plain, usual);
    rig.client.order("open 1");
    let (host, pid) = (rig.lab.b.clone(), rig.client.process.pid());
    let [few, many] = ["200", "2000"].map(|rounds| {
        let flood = stand_in(&rig, &rig.lab.a).args(["--flood", rounds]).spawn();
        ping_until(&mut rig, &flood, "answered");
        let identifiers = host.sh("rdma resource show cm_id").lines().count();
        assert!(identifiers <= 2 && queue_pairs(&host) == 0);
        (descriptors(&host, pid), memory_kib(&host, pid))
    });
    assert!(
        many.0 == few.0 && many.1 <= few.1 + 64,
        "descriptors and KiB: {few:?}, then {many:?}"
    );
    rig.assert_flow_uses(Transport::Tcp);
}
