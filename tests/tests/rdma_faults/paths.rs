//! The RDMA path fails while TCP lives.

use sdpx_tests::{Host, Lab, Transport, wait_until};

use crate::rig::{Rig, cut_path_to, mend_path_to, queue_pairs};

/// A fault strikes in the middle of a flow both ways. The flow goes on over TCP, whole, and so does
/// a new connection; after the repair the stream is on RDMA again.
fn survives(strike: impl Fn(&Lab), repair: impl Fn(&Lab)) {
    let mut rig = Rig::upgraded();
    rig.client.order("flow");
    rig.client.wait_for_bytes(2 << 20);
    assert_eq!(rig.client.on_rdma(), 2);
    strike(&rig.lab);
    wait_until("the stream is on TCP", || rig.client.on_rdma() == 0);
    rig.client.wait_for_bytes(4 << 20);
    println!("the longest stall was {} ms", rig.client.order("stop")[1]);
    rig.client.order("open 1");
    rig.client.order("ping 100");

    repair(&rig.lab);
    rig.client.order("upgrade");
    rig.assert_flow_uses(Transport::Rdma);
}

fn remove_device(host: &Host) {
    // This waits for every process to let the device go.
    host.sh("rdma link delete rxe0");
}

fn add_device(host: &Host) {
    host.sh("rdma link add rxe0 type rxe netdev eth0; chmod a+rw /dev/infiniband/*");
}

#[test]
fn the_path_to_the_server_is_cut() {
    survives(|lab| cut_path_to(&lab.a), |lab| mend_path_to(&lab.a));
}

#[test]
#[ignore = "long: the other direction of a quick test"]
fn the_path_to_the_client_is_cut() {
    survives(|lab| cut_path_to(&lab.b), |lab| mend_path_to(&lab.b));
}

#[test]
#[ignore = "long: both directions of a quick test"]
fn the_path_is_cut_both_ways() {
    let both = |change: fn(&Host)| move |lab: &Lab| [&lab.a, &lab.b].into_iter().for_each(change);
    survives(both(cut_path_to), both(mend_path_to));
}

#[test]
fn the_clients_device_is_removed_and_added_again() {
    survives(|lab| remove_device(&lab.b), |lab| add_device(&lab.b));
}

#[test]
#[ignore = "long: the other end of a quick test"]
fn the_servers_device_is_removed_and_added_again() {
    survives(|lab| remove_device(&lab.a), |lab| add_device(&lab.a));
}

#[test]
#[ignore = "long: an idle variant of a quick test"]
fn an_idle_stream_whose_path_was_cut_goes_on_over_tcp() {
    let mut rig = Rig::upgraded();
    cut_path_to(&rig.lab.a);
    cut_path_to(&rig.lab.b);
    rig.client.order("ping 3");
    assert_eq!(rig.client.on_rdma(), 0);
    rig.assert_flow_uses(Transport::Tcp);
}

#[test]
#[ignore = "long: an idle variant of a quick test"]
fn an_idle_stream_does_not_keep_a_device_from_being_removed() {
    let mut rig = Rig::upgraded();
    remove_device(&rig.lab.a);
    wait_until("the other end has let go too", || {
        queue_pairs(&rig.lab.b) == 0
    });
    rig.assert_flow_uses(Transport::Tcp);
}

#[test]
#[ignore = "long: a lossy path is slow"]
fn loss_and_delay_damage_nothing() {
    let mut rig = Rig::upgraded();
    for host in [&rig.lab.a, &rig.lab.b] {
        host.sh("tc qdisc add dev eth0 root netem delay 5ms loss 1%");
    }
    let before = rig.lab.a.traffic();
    rig.client.order("flow");
    rig.client.wait_for_bytes(16 << 20);
    rig.client.order("stop");
    assert!((rig.lab.a.traffic() - before).rdma_octets > 1 << 20);
}

#[test]
#[ignore = "long: TCP backs off while its link is down"]
fn the_port_goes_down_and_comes_back() {
    let mut rig = Rig::upgraded();
    rig.client.order("flow");
    rig.client.wait_for_bytes(2 << 20);
    rig.lab.a.sh("ip link set eth0 down");
    wait_until("both ends have given the link up", || {
        queue_pairs(&rig.lab.a) + queue_pairs(&rig.lab.b) == 0
    });
    rig.lab.a.sh("ip link set eth0 up");
    rig.client.wait_for_bytes(4 << 20);
    rig.client.order("stop");
    // Soft-RoCE's connection manager does not survive its port going down.
    remove_device(&rig.lab.a);
    add_device(&rig.lab.a);
    rig.client.order("upgrade");
    rig.assert_flow_uses(Transport::Rdma);
}
