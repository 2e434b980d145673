//! Many streams, many peers, and a long run with faults, all within 8 MiB of locked memory.

use std::time::{Duration, Instant};

use sdpx_tests::{Command, Lab, Meter, Transport, wait_until};

use crate::rig::{
    Client, HOUR, Rig, cut_path_to, descriptors, echo, memory_kib, mend_path_to, queue_pairs,
    server_address, status_of, usual,
};

fn lasting(command: Command) -> Command {
    usual(command).deadline(HOUR)
}

/// Returns the bytes that each idle stream holds. The times are printed for runs of two sizes to be
/// compared.
fn streams_share_one_link(count: u64) -> u64 {
    let mut rig = Rig::with(Lab::acquire(), lasting, lasting);
    rig.client.order("open 1");
    rig.client.order("upgrade");
    let before = memory_kib(&rig.lab.a, rig.server.pid());
    let start = Instant::now();
    rig.client.order(&format!("open {}", count - 1));
    rig.client.order("upgrade");
    println!("{count} streams upgraded in {:?}", start.elapsed());

    let meter = Meter::start(Transport::Rdma, &[&rig.lab.a, &rig.lab.b]);
    let start = Instant::now();
    rig.client.order("ping 20");
    println!("20 round trips on each took {:?}", start.elapsed());
    meter.assert_carried(count * 20 * 2 * 64, 0.9);
    assert_eq!(
        (rig.client.on_rdma(), queue_pairs(&rig.lab.a)),
        (2 * count, 1)
    );
    let each = (memory_kib(&rig.lab.a, rig.server.pid()) - before) * 1024 / (count - 1);
    println!("{each} bytes for each idle stream");
    each
}

#[test]
fn a_hundred_streams_share_one_link() {
    streams_share_one_link(100);
}

#[test]
#[ignore = "long: 1,000 streams"]
fn a_thousand_streams_share_one_link_at_16_kib_each() {
    assert!(streams_share_one_link(1000) <= 16 << 10);
}

#[test]
#[ignore = "long: 10,000 streams"]
fn ten_thousand_streams_share_one_link_at_16_kib_each() {
    assert!(streams_share_one_link(10_000) <= 16 << 10);
}

#[test]
#[ignore = "long: 200 processes"]
fn two_hundred_peer_processes() {
    let mut rig = Rig::with(Lab::acquire(), lasting, lasting);
    let start = |_| {
        let mut client =
            Client::start(lasting(echo(&rig.lab.b, "drive", server_address(&rig.lab))));
        client.order("open 1");
        client.order("upgrade");
        client
    };
    let mut clients: Vec<_> = (0..199).map(start).collect();
    rig.client.order("open 1");
    rig.client.order("upgrade");
    for client in &mut clients {
        client.order("ping 10");
        assert_eq!(client.on_rdma(), 2);
    }
    assert_eq!(queue_pairs(&rig.lab.a), 200);
    println!(
        "{} KiB pinned",
        status_of(&rig.lab.a, rig.server.pid(), "VmPin")
    );
    rig.assert_flow_uses(Transport::Rdma);
}

#[test]
#[ignore = "long: a ten-minute soak"]
fn churn_and_faults_leak_nothing() {
    let mut rig = Rig::with(Lab::acquire(), lasting, lasting);
    let ends = [
        (rig.lab.a.clone(), rig.server.pid()),
        (rig.lab.b.clone(), rig.client.process.pid()),
    ];
    let (start, mut first) = (Instant::now(), None);
    for round in (0..).take_while(|_| start.elapsed() < Duration::from_secs(600)) {
        rig.client.order("open 30");
        rig.client.order("upgrade");
        rig.client.order("flow");
        let victim = &ends[round % 2].0;
        cut_path_to(victim);
        rig.client.order("ping 5");
        rig.client.wait_for_bytes(4 << 20);
        mend_path_to(victim);
        rig.client.order("stop");
        rig.client.order("upgrade");
        rig.client.order("close");

        wait_until("the links are gone", || {
            ends.iter().all(|(host, _)| queue_pairs(host) == 0)
        });
        let held = ends
            .each_ref()
            .map(|end| (descriptors(&end.0, end.1), memory_kib(&end.0, end.1)));
        println!("round {round}: descriptors and KiB {held:?}");
        for (now, then) in held.into_iter().zip(*first.get_or_insert(held)) {
            assert!(
                now.0 <= then.0 && now.1 <= then.1 + 1024,
                "from {then:?} to {now:?}"
            );
        }
    }
}
