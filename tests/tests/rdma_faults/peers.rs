//! The peer process stops, dies or goes quiet.

use std::thread::sleep;
use std::time::Duration;

use sdpx_tests::{Host, Lab, Transport, wait_until};

use crate::rig::{Client, PORT, Rig, echo, queue_pairs, usual};

#[test]
fn a_killed_server_resets_a_flow_and_leaves_no_queue_pair() {
    let mut rig = Rig::upgraded();
    rig.client.order("flow");
    rig.client.wait_for_bytes(2 << 20);
    rig.server.signal("KILL");
    assert_eq!(rig.client.try_order("stop"), "error ConnectionReset");
    wait_until("the link is gone", || queue_pairs(&rig.lab.b) == 0);
}

#[test]
#[ignore = "long: two flows and a pause"]
fn a_stopped_server_loses_nothing_and_keeps_its_link() {
    let mut rig = Rig::upgraded();
    rig.client.order("flow");
    rig.client.wait_for_bytes(2 << 20);
    rig.server.signal("STOP");
    // Long enough for the watchdog, which must not take a stopped process for a dead path.
    sleep(Duration::from_secs(2));
    assert_eq!(queue_pairs(&rig.lab.b), 1);
    rig.server.signal("CONT");
    rig.client.wait_for_bytes(4 << 20);
    rig.client.order("stop");
}

#[test]
fn closing_is_bounded_while_the_server_is_stopped() {
    let mut rig = Rig::upgraded();
    rig.server.signal("STOP");
    rig.client.order("close");
    rig.server.signal("CONT");
    wait_until("the server has closed too", || {
        !rig.lab.a.report().is_empty()
    });
    assert!(
        !rig.server.stderr().contains("a stream failed"),
        "every byte was read, so the end is clean"
    );
}

/// The client sets an option, and the server's host then falls silent. Returns the last answer.
fn after_the_host_has_gone(option: &str, before: &[&str], after: &str) -> String {
    let mut rig = Rig::upgraded();
    rig.client.order(option);
    before.iter().for_each(|order| _ = rig.client.order(order));
    assert_eq!(rig.client.on_rdma(), 2);
    rig.lab.a.sh("nft 'table inet fault { chain input { type filter hook input priority 0; iifname eth0 drop; }; chain output { type filter hook output priority 0; oifname eth0 meta l4proto tcp drop; }; }'");
    let answer = rig.client.try_order(after);
    rig.client.order("close");
    wait_until("the link is gone", || queue_pairs(&rig.lab.b) == 0);
    answer
}

#[test]
#[ignore = "long: an idle variant of a quick test"]
fn keepalive_finds_that_an_idle_streams_host_has_gone() {
    let answer = after_the_host_has_gone("keepalive 4", &[], "listen");
    assert_eq!(answer, "error TimedOut");
}

#[test]
fn the_user_timeout_ends_a_request_to_a_host_that_has_gone() {
    let answer = after_the_host_has_gone("user-timeout 3", &[], "ping");
    assert_eq!(answer, "error TimedOut");
}

#[test]
#[ignore = "long: a busy variant of a quick test"]
fn the_user_timeout_ends_a_flow_to_a_host_that_has_gone() {
    let answer = after_the_host_has_gone("user-timeout 3", &["flow"], "stop");
    assert_eq!(answer, "error TimedOut");
}

/// How often the threads of a process have gone to sleep.
fn sleeps(host: &Host, pid: u32) -> String {
    host.sh(&format!("grep -h ^voluntary /proc/{pid}/task/*/status"))
}

#[test]
#[ignore = "long: waits for a link to rest and to close"]
fn idle_streams_wake_nobody_and_an_unused_link_closes() {
    let mut rig = Rig::upgraded();
    let ends = [
        (&rig.lab.a, rig.server.pid()),
        (&rig.lab.b, rig.client.process.pid()),
    ];
    wait_until("both processes sleep for two seconds on end", || {
        let before = ends.map(|(host, pid)| sleeps(host, pid));
        sleep(Duration::from_secs(2));
        before == ends.map(|(host, pid)| sleeps(host, pid))
    });
    assert_eq!(rig.client.on_rdma(), 2);
    rig.client.order("close");
    wait_until("the link is gone", || {
        queue_pairs(&rig.lab.a) + queue_pairs(&rig.lab.b) == 0
    });
}

#[test]
fn ipv6_works() {
    let lab = Lab::acquire();
    let address = format!("[fd00:18::1]:{PORT}").parse().unwrap();
    let server = usual(echo(&lab.a, "serve", address)).spawn();
    let mut client = Client::start(usual(echo(&lab.b, "drive", address)));
    server.wait_for_port(PORT);
    client.order("open 1");
    client.order("upgrade");
    Rig {
        client,
        server,
        lab,
    }
    .assert_flow_uses(Transport::Rdma);
}
