//! What the multiplexer promises of work requests, fairness and secrecy.

use super::Rig;
use crate::stream::Status;
use crate::transport::rdma::Trust;
use crate::transport::ring::CAPACITY;

const RING: u32 = 256 << 10;

#[test]
fn a_round_trip_is_two_inline_requests() {
    let mut rig = Rig::new(RING);
    let mut stream = rig.open(CAPACITY);
    rig.settle();
    for end in (0..2).cycle().take(2 * 640) {
        rig.write(&mut stream, end, 64);
        rig.settle();
        assert_eq!(rig.read(&mut stream, 1 - end, 64), 64);
    }
    for counters in [0, 1].map(|end| rig.fabric.counters(end)) {
        assert_eq!(
            (counters.requests, counters.inline, counters.signalled),
            (640, 640, 10)
        );
        assert_eq!(
            counters.events, 640,
            "a sleeper wakes once for each message"
        );
    }
}

#[test]
fn a_header_and_its_body_are_never_held() {
    let mut rig = Rig::new(RING);
    let mut stream = rig.open(CAPACITY);
    for round in 1..=20 {
        rig.write(&mut stream, 0, 20);
        rig.write(&mut stream, 0, 200);
        assert_eq!(rig.fabric.counters(0).requests, 2 * round);
        rig.settle();
    }
}

#[test]
fn small_writes_of_many_streams_share_a_request_that_goes_before_a_wait() {
    let mut rig = Rig::new(RING);
    let mut streams: Vec<_> = (0..50).map(|_| rig.open(CAPACITY)).collect();
    for expected in [3, 2, 2] {
        let before = rig.fabric.counters(0).requests;
        streams
            .iter_mut()
            .for_each(|stream| _ = rig.write(stream, 0, 64));
        rig.ends[0].poll_for_waiter().unwrap();
        assert_eq!(rig.fabric.counters(0).requests - before, expected);
        assert!(!rig.ends[0].has_work());
        rig.settle();
        assert!(
            streams
                .iter_mut()
                .all(|stream| rig.read(stream, 1, 100) == 64)
        );
        rig.ends[0].poll().unwrap();
    }
}

#[test]
fn streams_that_switch_together_share_work_requests() {
    let mut rig = Rig::new(RING);
    let streams: Vec<_> = (0..50).map(|_| rig.open(CAPACITY)).collect();
    for stream in &streams {
        stream.programs[0].end.publish_status(Status {
            ready: true,
            ..Status::default()
        });
        rig.ends[0].status_changed(stream.ids[0]).unwrap();
    }
    rig.settle();
    assert_eq!(rig.fabric.counters(0).requests, 2);
    assert!(
        streams
            .iter()
            .all(|stream| stream.programs[1].end.far_status().ready)
    );
}

#[test]
fn a_reader_that_never_reads_does_not_block_its_neighbour() {
    let mut rig = Rig::new(4 << 10);
    let (mut slow, mut quick) = (rig.open(CAPACITY), rig.open(CAPACITY));
    assert_eq!(rig.write(&mut slow, 0, 2 * CAPACITY), CAPACITY);
    rig.write(&mut quick, 0, 10);
    while quick.programs[1].end.arrived() == 0 {
        for end in 0..2 {
            rig.fabric.carry(end);
            rig.ends[end].poll().unwrap();
        }
    }
    assert!(
        slow.programs[1].end.arrived() < 16 << 10,
        "the streams take turns"
    );
    rig.settle();
    assert_eq!(rig.write(&mut slow, 0, 1), 0);
    rig.write(&mut quick, 0, 100_000);
    rig.settle();
    assert_eq!(rig.read(&mut quick, 1, usize::MAX), 100_010);
}

#[test]
fn no_byte_leaves_before_the_stream_releases_it() {
    let mut rig = Rig::new(RING);
    let mut stream = rig.open_with(CAPACITY, [Trust::Convinced; 2]);
    rig.write(&mut stream, 0, 1000);
    stream.programs[0].end.publish_status(Status {
        ready: true,
        ..Status::default()
    });
    rig.ends[0].status_changed(stream.ids[0]).unwrap();
    rig.settle();
    assert!(stream.programs[1].end.far_status().ready);
    assert!(rig.fabric.counters(0).bytes < 100);
    rig.ends[0].release(stream.ids[0]).unwrap();
    rig.settle();
    assert_eq!(rig.read(&mut stream, 1, usize::MAX), 1000);
}

#[test]
fn a_wary_end_hears_that_the_peer_is_ready_only_after_its_token() {
    let mut rig = Rig::new(RING);
    let stream = rig.open_with(CAPACITY, [Trust::Wary, Trust::Convinced]);
    let [wary, peer] = stream.programs.each_ref().map(|program| &program.end);
    peer.publish_status(Status {
        ready: true,
        switched_at: Some(5),
        ..Status::default()
    });
    rig.ends[1].status_changed(stream.ids[1]).unwrap();
    rig.settle();
    assert_eq!(
        wary.far_status(),
        Status {
            switched_at: Some(5),
            ..Status::default()
        }
    );
    wary.publish_status(Status {
        echo: Some([7; 16]),
        ..Status::default()
    });
    rig.ends[0].status_changed(stream.ids[0]).unwrap();
    assert!(wary.far_status().ready);
}

#[test]
fn closing_delivers_the_last_status_and_then_hangs_up() {
    let mut rig = Rig::new(4 << 10);
    let mut stream = rig.open(CAPACITY);
    rig.write(&mut stream, 0, 100_000);
    stream.programs[0].end.publish_status(Status {
        done: true,
        ..Status::default()
    });
    rig.ends[0].status_changed(stream.ids[0]).unwrap();
    assert!(!rig.ends[0].is_status_delivered(stream.ids[0]));
    rig.ends[0].close(stream.ids[0]).unwrap();
    rig.settle();
    let peer = &stream.programs[1].end;
    assert!(peer.far_status().done && peer.has_far_side_hung_up());
    assert!(!rig.ends[0].has_channels());
}

#[test]
fn a_status_is_not_starved_by_the_bytes_behind_it() {
    let mut rig = Rig::new(4 << 10);
    let mut stream = rig.open(CAPACITY);
    rig.write(&mut stream, 0, 10_000);
    stream.programs[0].end.publish_status(Status {
        ready: true,
        ..Status::default()
    });
    rig.ends[0].status_changed(stream.ids[0]).unwrap();
    rig.write(&mut stream, 0, 100_000);
    while stream.programs[1].end.arrived() < 20_000 {
        for end in 0..2 {
            while rig.fabric.carry(end) {}
            rig.ends[1 - end].poll().unwrap();
        }
    }
    assert!(stream.programs[1].end.far_status().ready);
}
