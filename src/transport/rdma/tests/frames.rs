//! The frame parser, and a peer that writes nonsense.

use proptest::prelude::*;

use super::{Rig, Stream};
use crate::stream::Status;
use crate::transport::rdma::Failure;
use crate::transport::rdma::frame::{self, Address, Body, ChannelId, Writer};
use crate::transport::rdma::verbs::{QueuePair, Write};
use crate::transport::ring::CAPACITY;

/// Has end 0 send `bytes` as a batch, and returns what end 1 makes of it.
fn inject(rig: &mut Rig, bytes: &[u8]) -> Result<(), Failure> {
    rig.fabric.set_instant(true);
    rig.ends[0].poll().unwrap();
    let batches = rig.ends[0].batches();
    batches.room().unwrap()[..bytes.len()].copy_from_slice(bytes);
    batches.send(bytes.len() as u32, false).unwrap();
    rig.ends[1].poll()
}

fn framed(stream: &Stream, consumed: u32, body: Body) -> Vec<u8> {
    let mut bytes = vec![0; 64 << 10];
    let mut writer = Writer::new(&mut bytes);
    let address = Address {
        channel: stream.ids[1],
        consumed,
        window_log: 20,
    };
    writer.put(address, body).unwrap();
    let len = writer.len();
    bytes.truncate(len);
    bytes
}

fn rig() -> (Rig, Stream) {
    let mut rig = Rig::new(256 << 10);
    let stream = rig.open(CAPACITY);
    (rig, stream)
}

#[track_caller]
fn assert_violation(outcome: Result<(), Failure>, text: &str) {
    assert!(
        matches!(outcome, Err(Failure::Violation(what)) if what.contains(text)),
        "{outcome:?}"
    );
}

#[test]
fn overrunning_a_streams_ring_is_a_violation() {
    let (mut rig, stream) = rig();
    let frame = framed(&stream, 0, Body::Data(&[0; (32 << 10) - frame::HEADER]));
    (0..32).for_each(|_| inject(&mut rig, &frame).unwrap());
    assert_violation(inject(&mut rig, &frame), "more bytes");
    assert_eq!(
        stream.programs[1].end.arrived() as usize,
        CAPACITY - 32 * frame::HEADER
    );
}

#[test]
fn acknowledging_unsent_bytes_is_a_violation() {
    let (mut rig, mut stream) = rig();
    rig.write(&mut stream, 1, 10);
    assert_violation(
        inject(&mut rig, &framed(&stream, 11, Body::Data(&[]))),
        "not sent",
    );
    assert_eq!(stream.programs[1].end.acknowledged(), 0);
}

#[test]
fn taking_a_status_back_is_a_violation() {
    let (mut rig, stream) = rig();
    let status = |stop| {
        framed(
            &stream,
            0,
            Body::Status(Status {
                stop,
                ..Status::default()
            }),
        )
    };
    inject(&mut rig, &status(true)).unwrap();
    assert_violation(inject(&mut rig, &status(false)), "takes something back");
}

#[test]
fn impossible_immediates_are_violations() {
    for (immediate, text) in [(128 << 10, "too long"), (1 << 20, "credit")] {
        let (mut rig, _stream) = rig();
        let write = Write {
            offset: 0,
            len: 0,
            immediate: Some(immediate),
            signal: None,
            inline: false,
        };
        rig.ends[0].batches().queue.post_write(write).unwrap();
        rig.fabric.carry(0);
        assert_violation(rig.ends[1].poll(), text);
    }
}

#[test]
fn ignoring_credit_is_a_violation() {
    let (mut rig, _stream) = rig();
    rig.fabric.set_instant(true);
    for index in 0..4 {
        let (offset, len) = (index << 16, 64 << 10);
        let mut batch = Writer::new(rig.ends[0].batches().queue.staging(offset..offset + len));
        while batch.data(Address::default(), 4084).is_some() {}
        let write = Write {
            offset,
            len,
            immediate: Some(len),
            signal: None,
            inline: false,
        };
        rig.ends[0].batches().queue.post_write(write).unwrap();
    }
    let write = Write {
        offset: 0,
        len: 0,
        immediate: Some(64 << 10),
        signal: None,
        inline: false,
    };
    rig.ends[0].batches().queue.post_write(write).unwrap();
    assert_violation(rig.ends[1].poll(), "no credit");
}

#[test]
fn a_flood_of_control_messages_takes_bounded_memory() {
    let (mut rig, stream) = rig();
    let flood = framed(&stream, 0, Body::Control(&[1; 128 - frame::HEADER])).repeat(256);
    (0..20).for_each(|_| inject(&mut rig, &flood).unwrap());
    assert_eq!(rig.ends[1].take_control().len(), 4096);
}

proptest! {
    #[test]
    fn frames_come_back_as_they_were_written(
        frames in prop::collection::vec(
            (any::<(u32, u32, u8, [u64; 5])>(), 0..4, prop::collection::vec(any::<u8>(), 0..=128)),
            0..10,
        ),
    ) {
        let frames: Vec<_> = frames.iter().map(|&((channel, consumed, window_log, words), kind, ref bytes)| {
            let body = [Body::Data(bytes), Body::Status(Status::from_words(words)), Body::Close, Body::Control(bytes)];
            (Address { channel: ChannelId(channel), consumed, window_log }, body[kind as usize])
        }).collect();
        let mut bytes = [0; 2048];
        let mut writer = Writer::new(&mut bytes);
        frames.iter().for_each(|&(address, body)| writer.put(address, body).unwrap());
        let len = writer.len();
        let mut rest = &bytes[..len];
        for frame in frames {
            prop_assert_eq!(frame::parse(&mut rest), Ok(frame));
        }
        prop_assert!(rest.is_empty());
    }

    #[test]
    fn damaged_frames_end_at_most_their_link_and_spare_other_streams(
        kind in 0..3usize,
        damage in prop::collection::vec((3..60usize, any::<u8>()), 1..4),
        cut in 0..4usize,
    ) {
        let (mut rig, stream) = rig();
        let neighbour = rig.open(CAPACITY);
        let body = [Body::Data(&[0xff; 48]), Body::Status(Status::default()), Body::Close][kind];
        let mut bytes = framed(&stream, 0, body);
        for (index, value) in damage {
            if let Some(byte) = bytes.get_mut(index) {
                *byte = value;
            }
        }
        let outcome = inject(&mut rig, &bytes[..bytes.len() - cut]);
        prop_assert!(matches!(outcome, Ok(()) | Err(Failure::Violation(_))));
        prop_assert!(stream.programs[1].end.arrived() <= 48);
        prop_assert_eq!(neighbour.programs[1].end.arrived(), 0);
    }
}
