//! A ring whose window changes while it holds bytes.

use proptest::prelude::*;

use super::ring::{Consumer, Producer};
use super::{Segment, Side};

fn bytes(offset: u64, length: usize) -> Vec<u8> {
    (offset..).take(length).map(|at| (at % 251) as u8).collect()
}

pub fn ring(window: usize) -> (Producer, Consumer) {
    let segment = Segment::private().unwrap();
    let producer = Producer::new(segment.end(Side::First), window);
    (producer, Consumer::new(segment.end(Side::Second)))
}

pub fn write(producer: &mut Producer, most: usize) {
    let length = producer.room(most);
    producer.put(&bytes(producer.head(), length));
    producer.publish();
}

pub fn read(consumer: &mut Consumer, most: usize) {
    let mut got = vec![0; consumer.available(most).unwrap()];
    // SAFETY: the vector has that length.
    unsafe { consumer.peek(0, got.as_mut_ptr(), got.len()) };
    assert!(got == bytes(consumer.tail(), got.len()));
    consumer.consume(got.len()).unwrap();
}

#[test]
fn a_ring_that_is_never_empty_stays_within_its_window() {
    let (mut producer, mut consumer) = ring(8192);
    let start = producer.spare(1).0.addr();
    for _ in 0..100 {
        write(&mut producer, 8192);
        read(&mut consumer, 5000);
        assert!(producer.spare(1).0.addr() - start < 8192);
    }
}

proptest! {
    #[test]
    fn bytes_survive_any_change_of_window(
        steps in prop::collection::vec((0u8..7, 1usize..20_000), 0..60),
    ) {
        let (mut window, (mut producer, mut consumer)) = (1, ring(1));
        for (step, size) in steps {
            match step {
                0 => {
window = size;
producer.set_window(window);
}
                1..4 => write(&mut producer, size),
                _ => read(&mut consumer, size),
            }
        }
        read(&mut consumer, usize::MAX);
        prop_assert_eq!(consumer.tail(), producer.head());
        prop_assert_eq!(producer.room(usize::MAX), window);
    }
}
