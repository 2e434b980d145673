//! Random schedules of two ends and the network. `SDPX_SEED` replays one.

use std::ops::Range;

use fastrand::Rng;

use super::{Rig, Stream};
use crate::stream::Status;
use crate::transport::rdma::Failure;

const STEPS: usize = 400;

fn for_seeds(seeds: Range<u64>, schedule: fn(&mut Rng)) {
    let chosen = std::env::var("SDPX_SEED")
        .ok()
        .map(|seed| seed.parse().unwrap());
    for seed in chosen.map_or(seeds, |seed| seed..seed + 1) {
        let outcome = std::panic::catch_unwind(|| schedule(&mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "replay with SDPX_SEED={seed}");
    }
}

fn size(rng: &mut Rng) -> usize {
    let most = 1 << rng.choice([3, 6, 6, 6, 8, 8, 11, 14]).unwrap();
    rng.usize(1..=most)
}

fn open(rig: &mut Rig, rng: &mut Rng) -> Stream {
    rig.open(rng.choice([2 << 10, 32 << 10, 1 << 20]).unwrap())
}

/// Any interleaving of the programs' calls, the service thread's and the network.
fn wander(rng: &mut Rng) -> (Rig, Vec<Stream>) {
    let mut rig = Rig::new(rng.choice([4 << 10, 8 << 10, 32 << 10, 256 << 10]).unwrap());
    let mut streams: Vec<_> = (0..rng.usize(1..6)).map(|_| open(&mut rig, rng)).collect();
    // Uneven weights starve one end or the network, which fills the queues.
    let weights: Vec<usize> = (0..10)
        .flat_map(|step| vec![step; 1 << rng.usize(0..5)])
        .collect();
    for _ in 0..rng.usize(1..STEPS) {
        let (end, index) = (rng.usize(..2), rng.usize(..streams.len()));
        let stream = &mut streams[index];
        match *rng.choice(&weights).unwrap() {
            0 | 1 => _ = rig.write(stream, end, size(rng)),
            2 => _ = rig.read(stream, end, size(rng)),
            3 => (0..rng.usize(..20)).for_each(|_| _ = rig.fabric.carry(end)),
            4 => rig.ends[end].poll().unwrap(),
            5 => rig.ends[end].poll_for_waiter().unwrap(),
            6 if rng.bool() => rig.ends[end].listen().unwrap(),
            6 => rig.ends[end].take_event().unwrap(),
            7 if rng.bool() => rig.ends[end].report().unwrap(),
            7 if rng.bool() => rig.ends[end].batches().probe().unwrap(),
            7 => rig.ends[end].batches().nudge().unwrap(),
            8 => {
                let flags = stream.flags[end] | 1 << rng.u32(..8);
                stream.programs[end]
                    .end
                    .publish_status(Status::from_words([flags, 1, 2, 3, 4]));
                stream.flags[end] = flags;
                rig.ends[end].status_changed(stream.ids[end]).unwrap();
            }
            _ if rng.usize(..8) > 0 => _ = rig.ends[end].trim(),
            _ => {
                // Frames for the old stream may still be on their way when its slot is used again.
                (0..2).for_each(|end| rig.ends[end].close(stream.ids[end]).unwrap());
                *stream = open(&mut rig, rng);
            }
        }
        for Stream {
            programs: [a, b], ..
        } in &streams
        {
            let retains = a.end.acknowledged() <= b.end.consumed()
                && b.end.acknowledged() <= a.end.consumed();
            assert!(
                retains,
                "bytes were let go before the peer's program had them"
            );
        }
    }
    (rig, streams)
}

fn everything_arrives(rng: &mut Rng) {
    let (mut rig, mut streams) = wander(rng);
    rig.settle();
    for stream in &mut streams {
        for end in 0..2 {
            rig.read(stream, end, usize::MAX);
            let (ours, theirs) = (&stream.programs[end].end, &stream.programs[1 - end].end);
            assert_eq!(ours.consumed(), theirs.published());
            assert_eq!(ours.far_status().to_words()[0], stream.flags[1 - end]);
            assert!(!ours.has_far_side_hung_up());
            assert!(rig.ends[end].is_status_delivered(stream.ids[end]));
        }
    }
    rig.settle();
    for program in streams.iter().flat_map(|stream| &stream.programs) {
        assert!(program.end.has_room(), "a writer waits for a timer");
    }
    rig.ends.iter_mut().for_each(|end| end.report().unwrap());
    rig.settle();
    for program in streams.iter().flat_map(|stream| &stream.programs) {
        assert_eq!(program.end.acknowledged(), program.end.published());
    }
}

fn a_failure_loses_nothing_that_was_promised(rng: &mut Rng) {
    let (mut rig, mut streams) = wander(rng);
    let victim = rng.usize(..2);
    let delivered: Vec<_> = (streams.iter())
        .map(|stream| rig.ends[1 - victim].is_status_delivered(stream.ids[1 - victim]))
        .collect();
    rig.fabric.fail(victim);
    let failure = if rng.bool() {
        (0..3).find_map(|_| rig.ends[victim].poll().err())
    } else {
        None
    };
    let end = rig.ends.into_iter().nth(victim).unwrap();
    end.fail(failure.unwrap_or(Failure::Disconnected));
    for (stream, delivered) in streams.iter_mut().zip(delivered) {
        let program = &mut stream.programs[victim];
        assert!(program.end.has_far_side_hung_up());
        program.read(usize::MAX);
        assert!(!delivered || program.end.far_status().to_words()[0] == stream.flags[1 - victim]);
    }
}

#[test]
fn every_byte_status_and_acknowledgement_arrives() {
    for_seeds(0..1000, everything_arrives);
}

#[test]
fn a_failed_link_keeps_delivered_statuses_and_tells_its_streams() {
    for_seeds(0..500, a_failure_loses_nothing_that_was_promised);
}

#[test]
#[ignore = "long: 200,000 schedules"]
fn many_more_schedules() {
    for_seeds(1000..101_000, everything_arrives);
    for_seeds(1000..101_000, a_failure_loses_nothing_that_was_promised);
}
