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

/// How often the threads of a process have gone to sleep.
fn sleeps(host: &Host, pid: u32) -> String {
    host.sh(&format!("grep -h ^voluntary /proc/{pid}/task/*/status"))
}

#[test]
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
