//! A sleeper arms, looks once more and sleeps. Either that look sees the news, or it is woken.

use loom::thread;

use crate::stream::Status;
use crate::sync::Ordering::SeqCst;
use crate::transport::bell::Ticket;
use crate::transport::doorbell::{Doorbell, Interest, Slot};
use crate::transport::ring::{Consumer, Producer};
use crate::{End, check};

const TICKET: Ticket = Ticket(1 << 32 | 1);

#[derive(Clone, Copy)]
enum Bed {
    Futex,
    Bell,
    /// A planted bug.
    BellWithoutFence,
}

fn write(producer: &mut Producer) {
    assert_eq!(producer.room(1), 1);
    producer.put(&[1]);
    producer.publish();
}

/// Races one sleep against `cause`.
fn race(
    bed: Bed,
    end: &End,
    interest: Interest,
    has_news: impl Fn() -> bool,
    cause: impl FnOnce() + 'static,
) {
    let causing = thread::spawn(cause);
    let mut futex = None;
    match bed {
        Bed::Futex => futex = Some(end.doorbell().arm_futex(interest)),
        Bed::BellWithoutFence => end.doorbell().arm(Slot(0), interest, TICKET),
        Bed::Bell => {
            end.doorbell().arm(Slot(0), interest, TICKET);
            Doorbell::fence_after_arming();
        }
    }
    let stays_awake = has_news();
    causing.join().unwrap();
    let is_woken = futex.map_or(TICKET.was_rung(), |(word, old)| word.load(SeqCst) != old);
    assert!(stays_awake || is_woken, "a wake-up was lost");
}

/// With two, the ring for the first byte can be under way while the sleeper arms for the second.
fn wait_for_bytes(bed: Bed, count: u64) {
    check(move |[near, far]| {
        let mut producer = Producer::new(far, 2);
        let cause = move || (0..count).for_each(|_| write(&mut producer));
        race(
            bed,
            &near,
            Interest::DATA,
            || near.arrived() == count,
            cause,
        );
    });
}

#[test]
fn a_write_wakes_a_reader() {
    for bed in [Bed::Futex, Bed::Bell] {
        wait_for_bytes(bed, 1);
        wait_for_bytes(bed, 2);
    }
}

#[test]
#[should_panic(expected = "a wake-up was lost")]
fn a_missing_fence_is_caught() {
    wait_for_bytes(Bed::BellWithoutFence, 1);
}

#[test]
fn a_read_wakes_a_writer() {
    for bed in [Bed::Futex, Bed::Bell] {
        check(move |[near, far]| {
            write(&mut Producer::new(near.clone(), 1));
            let mut consumer = Consumer::new(far);
            assert_eq!(consumer.available(1), Ok(1));
            let cause = move || consumer.consume(1).unwrap();
            race(bed, &near, Interest::ROOM, || near.has_room(), cause);
        });
    }
}

#[test]
fn a_status_or_a_hang_up_wakes_every_sleeper() {
    let publish = |end: &End| {
        end.publish_status(Status {
            stop: true,
            ..Status::default()
        });
    };
    for bed in [Bed::Futex, Bed::Bell] {
        for tell in [publish, End::hang_up] {
            check(move |[near, far]| {
                let has_news = || near.far_version() != 0;
                race(bed, &near, Interest::NONE, has_news, move || tell(&far));
            });
        }
    }
}

#[test]
fn a_slot_that_changes_hands_rings_its_new_ticket() {
    check(|[near, far]| {
        near.doorbell()
            .arm(Slot(0), Interest::DATA, Ticket(3 << 32));
        let mut producer = Producer::new(far, 1);
        let writing = thread::spawn(move || write(&mut producer));
        near.doorbell().disarm(Slot(0));
        near.doorbell().arm(Slot(0), Interest::DATA, TICKET);
        Doorbell::fence_after_arming();
        let stays_awake = near.has_news();
        writing.join().unwrap();
        assert!(stays_awake || TICKET.was_rung());
    });
}
