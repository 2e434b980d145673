//! Publishing, consuming, starting over and freezing.

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::stream::Status;
use crate::sync::LOADS_ARE_RELAXED;
use crate::transport::ring::{Consumer, Producer};
use crate::{End, check};

/// loom cannot see the ring's raw copies, so each byte has a cell that is touched along with it.
type Shadows = Rc<[UnsafeCell<()>; 3]>;

/// Writes each byte's offset plus one.
struct Writer {
    producer: Producer,
    shadows: Shadows,
    places: Vec<*mut u8>,
}

impl Writer {
    fn try_write(&mut self) {
        if self.producer.room(1) == 0 {
            return;
        }
        let place = self.producer.spare(1).0;
        self.places.push(place);
        let overwritten = self.places.iter().zip(&*self.shadows);
        for (_, shadow) in overwritten.filter(|(old, _)| **old == place) {
            shadow.with_mut(|_| ());
        }
        self.producer.put(&[self.places.len() as u8]);
        self.producer.publish();
    }
}

struct Reader {
    consumer: Consumer,
    shadows: Shadows,
}

impl Reader {
    fn try_read(&mut self) -> bool {
        if self.consumer.available(1).unwrap() == 0 {
            return false;
        }
        let (offset, mut byte) = (self.consumer.tail(), 0);
        self.shadows[offset as usize].with(|_| ());
        // SAFETY: there is room for one byte.
        unsafe { self.consumer.peek(0, &mut byte, 1) };
        assert_eq!(u64::from(byte), offset + 1);
        self.consumer.consume(1).is_ok()
    }
}

fn direction(from: &End, to: &End, window: usize) -> (Writer, Reader) {
    let shadows = Shadows::default();
    let writer = Writer {
        producer: Producer::new(from.clone(), window),
        shadows: Rc::clone(&shadows),
        places: Vec::new(),
    };
    let consumer = Consumer::new(to.clone());
    (writer, Reader { consumer, shadows })
}

/// A window of one makes every byte start the ring over, on top of the last.
fn stream(window: usize, writes: usize) {
    check(move |[near, far]| {
        let (mut writer, mut reader) = direction(&near, &far, window);
        let reading = thread::spawn(move || {
            (0..2).for_each(|_| _ = reader.try_read());
            reader
        });
        (0..writes).for_each(|_| writer.try_write());
        let mut reader = reading.join().unwrap();
        while reader.try_read() {}
        assert_eq!(reader.consumer.tail(), writer.producer.head());
    });
}

#[test]
fn bytes_arrive_in_order_while_the_ring_starts_over() {
    stream(1, 2);
    stream(2, 3);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_load_that_does_not_acquire_is_caught() {
    LOADS_ARE_RELAXED.set(true);
    stream(1, 1);
}

#[test]
fn an_acknowledgement_that_rides_on_a_reply_frees_only_what_was_read() {
    check(|[near, far]| {
        let (mut request, mut requests) = direction(&near, &far, 1);
        let (mut reply, mut replies) = direction(&far, &near, 2);
        request.try_write();
        let serving = thread::spawn(move || {
            reply.try_write();
            assert!(requests.try_read());
            reply.try_write();
        });
        replies.consumer.available(2).unwrap();
        request.try_write();
        serving.join().unwrap();
        assert!(near.published() - near.acknowledged() <= 1);
    });
}

#[test]
fn a_frozen_ring_splits_its_bytes_exactly_between_reader_and_replay() {
    check(|[near, far]| {
        let (mut writer, mut reader) = direction(&near, &far, 2);
        writer.try_write();
        let reading = thread::spawn(move || (0..2).take_while(|_| reader.try_read()).count());
        writer.try_write();
        let from = near.freeze_outgoing();
        let (start, length) = writer.producer.retained(from).unwrap();
        // SAFETY: the stretch lies in the segment, and nothing writes to it.
        let replay = unsafe { std::slice::from_raw_parts(start, length) };
        assert_eq!(replay, &[1, 2][reading.join().unwrap()..]);
        assert_eq!(far.freeze_incoming(), from);
    });
}

#[test]
fn a_reader_that_stops_sees_the_last_write_or_the_writer_sees_it_stop() {
    check(|[near, far]| {
        let (mut writer, _) = direction(&near, &far, 1);
        let stopping = thread::spawn(move || {
            far.publish_status(Status {
                stopped_at: Some(far.freeze_incoming()),
                ..Status::default()
            });
            far.arrived() != far.consumed()
        });
        writer.try_write();
        let is_stale = near.far_version() != 0;
        assert!(stopping.join().unwrap() || is_stale);
    });
}

#[test]
fn a_status_flag_vouches_for_its_value() {
    check(|[near, far]| {
        let status = Status {
            switched_at: Some(7),
            echo: Some([9; 16]),
            ..Status::default()
        };
        let publishing = thread::spawn(move || far.publish_status(status));
        assert!([Status::default(), status].contains(&near.far_status()));
        publishing.join().unwrap();
    });
}
