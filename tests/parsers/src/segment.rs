//! A peer that writes anything into the shared segment, between any two uses of the rings.

use sdpx_core::transport::ring::{CAPACITY, Consumer, Producer};
use sdpx_core::transport::{Segment, Side};

use crate::Words;

/// No call panics, or reaches outside the ring.
pub fn segment(input: &[u8]) {
    let (segment, file) = Segment::shared().expect("a segment");
    let half = rustix::fs::fstat(&file).expect("a file").st_size as u64 / 2;
    let end = segment.end(Side::First);
    let mut producer = Producer::new(end.clone(), CAPACITY);
    let mut consumer = Consumer::new(end.clone());
    let data = producer.spare(0).0.addr();
    let assert_inside = |start: usize, length| {
        assert!(data <= start && start + length <= data + CAPACITY);
    };
    let (mut words, mut buffer) = (Words(input), vec![0; CAPACITY]);
    while !words.0.is_empty() {
        let (action, amount) = (words.byte(), words.byte());
        let length = usize::from(amount) << (action / 16).min(12);
        match action % 8 {
            0 => {
                let room = producer.room(length);
                let (start, spare) = producer.spare(room);
                assert_inside(start.addr(), spare);
                producer.put(&buffer[..room]);
                producer.publish();
            }
            1 => {
                let available = consumer.available(length).unwrap_or(0);
                assert!(available <= length);
                // SAFETY: the buffer is longer than any length.
                unsafe { consumer.peek(0, buffer.as_mut_ptr(), available) };
                let _ = consumer.consume(available);
            }
            2 => {
                if let Ok((start, length)) = producer.retained(end.freeze_outgoing()) {
                    assert_inside(start.addr(), length);
                }
            }
            3 => {
                producer.trim();
                let _ = (end.has_room(), end.has_news(), end.far_status());
            }
            _ => {
                // The rings' words. Before them lie the tickets, which would ring real bells.
                let place = u64::from(action & 1) * half + 256 + u64::from(amount % 40) * 8;
                let word = words
                    .offset()
                    .wrapping_add(producer.head() * u64::from(action & 2) / 2);
                rustix::io::pwrite(&file, &word.to_ne_bytes(), place).expect("a writable file");
            }
        }
    }
}
