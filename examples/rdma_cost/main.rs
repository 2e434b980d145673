//! What the RDMA transport costs the processor, which the lab's emulation hides.
//!
//! One thread plays both ends of a link over simulated verbs, from a stream's ring to its peer's.
//! The simulation's own time is measured alone and taken off. Run it with
//! `cargo run --release --example rdma_cost`; it needs valgrind.

mod cost;

use std::time::{Duration, Instant};

use cost::Cost;
use sdpx_core::transport::rdma::verbs::simulated::{Counters, Fabric, Simulated};
use sdpx_core::transport::rdma::verbs::{Completion, POLL_BATCH, QueuePair, Shape, Write};
use sdpx_core::transport::rdma::{Keeper, Opening, Roster, Trust};
use sdpx_core::transport::ring::{CAPACITY, Consumer, Producer};
use sdpx_core::transport::{Carrier, Pipe};

/// That of a process's first link under an 8 MiB memlock limit.
const RING: u32 = 256 << 10;

struct Stream {
    producer: Producer,
    consumer: Consumer,
    carrier: std::sync::Arc<dyn Carrier>,
}

impl Stream {
    fn new(opening: Opening<Simulated>) -> Self {
        let Pipe::Mirrored { end, carrier, .. } = opening.into_pipe([0; 32]) else {
            unreachable!("a link's pipes are mirrored");
        };
        carrier.release();
        Self {
            producer: Producer::new(end.clone(), CAPACITY),
            consumer: Consumer::new(end),
            carrier,
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        assert_eq!(self.producer.room(bytes.len()), bytes.len());
        self.producer.put(bytes);
        self.producer.publish();
        self.carrier.wrote();
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> bool {
        let is_there = self.consumer.available(buffer.len()) == Ok(buffer.len());
        if is_there {
            // SAFETY: the buffer is valid for its length.
            unsafe { self.consumer.peek(0, buffer.as_mut_ptr(), buffer.len()) };
            self.consumer
                .consume(buffer.len())
                .expect("nothing freezes the ring");
            self.carrier.consumed();
        }
        is_there
    }
}

struct Case {
    name: &'static str,
    size: usize,
    streams: usize,
    /// Writes on each stream between two waits. The network carries nothing meanwhile.
    burst: usize,
    is_echoed: bool,
}

const CASES: [Case; 4] = [
    Case {
        name: "round trip, 64 B",
        size: 64,
        streams: 1,
        burst: 1,
        is_echoed: true,
    },
    Case {
        name: "the same, 50 streams",
        size: 64,
        streams: 50,
        burst: 1,
        is_echoed: true,
    },
    Case {
        name: "writes of 64 B",
        size: 64,
        streams: 1,
        burst: 64,
        is_echoed: false,
    },
    Case {
        name: "writes of 128 KiB",
        size: 128 << 10,
        streams: 1,
        burst: 1,
        is_echoed: false,
    },
];

fn shape() -> Shape {
    Shape::with_ring(RING).expect("an allowed size")
}

/// Posts, carries and polls a request of `len` bytes, in the simulation alone.
fn bare_requests(len: u32) -> impl FnMut(u32) {
    let (fabric, [mut from, mut to]) = Fabric::connect(shape());
    let (mut polled, mut count) = ([Completion::Sent(0); POLL_BATCH], 0u32);
    let mut round = move || {
        count += 1;
        let signal = count.is_multiple_of(32).then_some(0);
        let offset = count % (RING / len) * len;
        from.post_write(Write {
            offset,
            len,
            immediate: Some(0),
            signal,
            inline: false,
        })
        .unwrap();
        fabric.carry_all(0);
        to.poll(&mut polled).unwrap();
        if signal.is_some() {
            to.post_receives(32).unwrap();
            from.poll(&mut polled).unwrap();
        }
    };
    move |rounds| (0..rounds).for_each(|_| round())
}

/// The network, and what runs a number of rounds of the case on it.
fn prepare(case: &'static Case) -> (Fabric, impl FnMut(u32)) {
    let (fabric, queues) = Fabric::connect(shape());
    let rosters: [&Roster<Simulated>; 2] = [(); 2].map(|()| &*Box::leak(Box::default()));
    let mut keepers = rosters.map(|roster| Keeper::new(roster).unwrap());
    let links: Vec<_> = (keepers.iter_mut().zip(queues))
        .map(|(keeper, queue)| keeper.add(queue, shape(), Duration::MAX).unwrap())
        .collect();
    let open = |_| {
        let ends = [0, 1].map(|end| Opening::new(&links[end], Trust::Convinced).unwrap());
        (0..2).for_each(|end| ends[end].pair(ends[1 - end].id()));
        ends.map(Stream::new)
    };
    let mut streams: Vec<_> = (0..case.streams).map(open).collect();
    let mut buffer = vec![1; case.size];

    let network = fabric.clone();
    let mut send = move |from: usize| {
        for stream in &mut streams {
            (0..case.burst).for_each(|_| stream[from].write(&buffer));
        }
        for stream in &mut streams {
            for _ in 0..case.burst {
                while !stream[1 - from].try_read(&mut buffer) {
                    // The writer waits, the network carries, and the reader polls.
                    if !case.is_echoed || case.streams > 1 {
                        rosters[from].poll();
                    }
                    fabric.carry_all(from);
                    if !case.is_echoed {
                        fabric.carry_all(1 - from);
                    }
                    rosters[1 - from].poll();
                }
            }
        }
    };
    let mut serve = move || {
        keepers
            .iter_mut()
            .for_each(|keeper| _ = keeper.advance(Instant::now()))
    };
    // A link is polled by waiters only once the service thread has seen it in use.
    links
        .iter()
        .for_each(|link| link.with_program(|_, _| Ok(())));
    serve();
    let run = move |rounds| {
        (0..rounds).for_each(|_| (0..=usize::from(case.is_echoed)).for_each(&mut send));
        serve();
    };
    (network, run)
}

fn measure(index: usize) {
    let case = &CASES[index];
    let (fabric, run) = prepare(case);
    let (total, rounds) = Cost::of(run, &["case", &index.to_string()]);
    let messages = (case.streams * case.burst) as f64;
    let each = |count: fn(Counters) -> u64| {
        (count(fabric.counters(0)) + count(fabric.counters(1))) as f64 / rounds as f64 / messages
    };
    let (requests, bytes) = (each(|it| it.requests), each(|it| it.bytes));
    let len = (bytes / requests) as u32;
    let (simulation, _) = Cost::of(bare_requests(len), &["request", &len.to_string()]);
    let own = |part: fn(Cost) -> f64| part(total) / messages - requests * part(simulation);
    let payload = (case.size << usize::from(case.is_echoed)) as f64;
    println!(
        "{:22}{:>8.0}{:>8.1}{:>14.0}{:>10.3}{requests:>10.3}{:>11.3}{:>14.2}",
        case.name,
        own(|it| it.nanoseconds),
        payload * 8.0 / own(|it| it.nanoseconds),
        own(|it| it.instructions),
        own(|it| it.system_calls),
        each(|it| it.signalled),
        bytes / payload,
    );
}

fn main() {
    // `Cost::of` runs this program again, to count one subject's rounds.
    if let [_, subject, which, rounds] = &std::env::args().collect::<Vec<_>>()[..] {
        let [which, rounds] = [which, rounds].map(|number| number.parse().expect("a number"));
        return match subject.as_str() {
            "case" => prepare(&CASES[which as usize]).1(rounds),
            _ => bare_requests(which)(rounds),
        };
    }
    println!("For each write or round trip, both ends together. A request is one doorbell.");
    println!(
        "{:22}{:>8}{:>8}{:>14}{:>10}{:>10}{:>11}{:>14}",
        "", "own ns", "Gbit/s", "instructions", "syscalls", "requests", "signalled", "wire/payload"
    );
    (0..CASES.len()).for_each(measure);
}
