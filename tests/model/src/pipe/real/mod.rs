//! The library's own rings, multiplexer, link and keeper at both ends, over simulated verbs.

mod block;
mod host;

use std::hash::{Hash, Hasher};

use fastrand::Rng;
use sdpx_core::stream::Status;
use sdpx_core::transport::rdma::verbs::Shape;
use sdpx_core::transport::rdma::verbs::simulated::Fabric;
use sdpx_core::transport::rdma::{Failure, Trust};
use sdpx_core::transport::ring::{Consumer, Producer};
use sdpx_core::transport::{self, Carrier, End};

use self::host::Host;
use super::{Chore, Message, Pipe, Ring};
use crate::planted::Bug;
use crate::world::Scenario;

/// How the link fails when it is cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cut {
    #[default]
    BothWays,
    /// Whatever leaves this side is lost, its adapter's acknowledgements too.
    OneWay(usize),
    /// This side's adapter flushes its requests with an error.
    Adapter(usize),
}

/// The part of a scenario that only the real transport reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkPlan {
    pub ring: u32,
    /// The real bytes for each of the model's.
    pub block: usize,
    pub cut: Cut,
}

impl LinkPlan {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let side = rng.usize(..2);
        Self {
            ring: Shape::SMALLEST_RING << (2 * rng.u32(..2)),
            block: [1, 1, 90, 700, 1500, block::LONGEST][rng.usize(..6)],
            cut: [Cut::BothWays, Cut::OneWay(side), Cut::Adapter(side)][rng.usize(..3)],
        }
    }
}

/// What a stream holds of its pipe.
struct Half {
    pipe: transport::Pipe,
    producer: Producer,
    consumer: Consumer,
    published: Status,
    is_outgoing_frozen: bool,
}

pub struct Real {
    scenario: Scenario,
    halves: [Half; 2],
    hosts: [Host; 2],
    fabric: Fabric,
    /// Nothing leaves the side.
    is_mute: [bool; 2],
    is_cut: bool,
    has_erred: bool,
}

impl Hash for Real {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for (side, half) in self.halves.iter().enumerate() {
            (self.outgoing(side), self.incoming(side), half.published).hash(hasher);
            (self.far_status(side), self.has_hung_up(side)).hash(hasher);
        }
    }
}

impl Real {
    fn end(&self, side: usize) -> &End {
        self.halves[side].pipe.end()
    }

    fn with_carrier<R>(&self, side: usize, call: impl FnOnce(&dyn Carrier) -> R) -> R {
        let pipe = &self.halves[side].pipe;
        pipe.with_carrier(call).expect("a mirrored pipe")
    }

    /// A block that has come in part is still on its way.
    fn blocks(&self, bytes: u64) -> u8 {
        (bytes / self.scenario.link.block as u64) as u8
    }

    fn serve(&mut self, side: usize) {
        if let Some(failure) = self.hosts[side].serve() {
            self.has_erred |= matches!(failure, Failure::Violation(_) | Failure::Panic);
            self.fail_adapter(side);
        }
    }

    fn fail_adapter(&mut self, side: usize) {
        self.fabric.fail(side);
        self.is_cut = true;
    }
}

impl Pipe for Real {
    const CAN_BE_SHARED_MEMORY: bool = false;
    const LONGEST_HISTORY: usize = 1000;

    fn new(scenario: Scenario) -> Self {
        let shape = Shape::with_ring(scenario.link.ring).expect("a ring that a link can have");
        let (fabric, [first, second]) = Fabric::connect(shape);
        let [(first, ours), (second, theirs)] = [(0, first), (1, second)].map(|(side, queue)| {
            let trust = match scenario.is_wary(side) {
                true => Trust::Wary,
                false => Trust::Convinced,
            };
            Host::new(queue, shape, trust)
        });
        ours.pair(theirs.id());
        theirs.pair(ours.id());
        let window = usize::from(scenario.window) * scenario.link.block;
        Self {
            scenario,
            halves: [ours, theirs].map(|opening| {
                let pipe = opening.into_pipe([0; 32]);
                Half {
                    producer: Producer::new(pipe.end().clone(), window),
                    consumer: Consumer::new(pipe.end().clone()),
                    pipe,
                    published: Status::default(),
                    is_outgoing_frozen: false,
                }
            }),
            hosts: [first, second],
            fabric,
            is_mute: [false; 2],
            is_cut: false,
            has_erred: false,
        }
    }

    fn outgoing(&self, side: usize) -> Ring {
        Ring {
            head: self.blocks(self.end(side).published()),
            tail: self.blocks(self.end(side).acknowledged()),
            is_frozen: self.halves[side].is_outgoing_frozen,
        }
    }

    fn incoming(&self, side: usize) -> Ring {
        Ring {
            head: self.blocks(self.end(side).arrived()),
            tail: self.blocks(self.end(side).consumed()),
            is_frozen: self.end(side).is_incoming_frozen(),
        }
    }

    fn freeze_outgoing(&mut self, side: usize) -> u8 {
        self.halves[side].is_outgoing_frozen = true;
        self.blocks(self.end(side).freeze_outgoing())
    }

    fn freeze_incoming(&mut self, side: usize) -> u8 {
        self.blocks(self.end(side).freeze_incoming())
    }

    fn write(&mut self, side: usize) {
        let (name, length) = (self.outgoing(side).head, self.scenario.link.block);
        let producer = &mut self.halves[side].producer;
        assert_eq!(producer.room(length), length);
        producer.put(&[name]);
        producer.put(block::body(side, name, length));
        producer.publish();
        if self.scenario.bug != Some(Bug::WriteNotAnnounced) {
            self.with_carrier(side, |carrier| carrier.wrote());
        }
    }

    fn consume(&mut self, side: usize) -> Option<u8> {
        let mut bytes = vec![0; self.scenario.link.block];
        let consumer = &mut self.halves[side].consumer;
        assert_eq!(consumer.available(bytes.len()), Ok(bytes.len()));
        // SAFETY: the vector is valid for its length.
        unsafe { consumer.peek(0, bytes.as_mut_ptr(), bytes.len()) };
        assert_eq!(consumer.consume(bytes.len()), Ok(()));
        self.with_carrier(side, |carrier| carrier.consumed());
        block::name(1 - side, &bytes)
    }

    fn leftover(&self, side: usize, skip: u8) -> Option<u8> {
        let mut bytes = vec![0; self.scenario.link.block];
        let skip = usize::from(skip) * bytes.len();
        let mut consumer = Consumer::at_tail(self.end(side).clone());
        consumer.available(skip + bytes.len()).ok()?;
        // SAFETY: the vector is valid for its length.
        unsafe { consumer.peek(skip, bytes.as_mut_ptr(), bytes.len()) };
        block::name(1 - side, &bytes)
    }

    fn retained(&self, side: usize, offset: u8) -> Option<u8> {
        let length = self.scenario.link.block;
        let from = u64::from(offset) * length as u64;
        let mut bytes = Vec::new();
        for _stretch in 0..2 {
            let at = from + bytes.len() as u64;
            let (start, kept) = self.halves[side].producer.retained(at).ok()?;
            // SAFETY: the stretch lies in the segment, and no other thread has that.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start, kept) });
        }
        block::name(side, bytes.get(..length)?)
    }

    fn release(&mut self, side: usize) {
        self.with_carrier(side, |carrier| carrier.release());
    }

    fn publish(&mut self, side: usize, status: Status) {
        self.halves[side].published = status;
        self.end(side).publish_status(status);
        self.with_carrier(side, |carrier| carrier.status_changed());
    }

    fn far_status(&self, side: usize) -> Status {
        self.end(side).far_status()
    }

    fn is_status_delivered(&mut self, side: usize) -> bool {
        self.with_carrier(side, |carrier| carrier.is_status_delivered())
    }

    fn has_hung_up(&self, side: usize) -> bool {
        self.end(side).has_far_side_hung_up()
    }

    fn close(&mut self, side: usize) {
        self.with_carrier(side, |carrier| carrier.close());
    }

    fn is_possible(&self, side: usize, chore: Chore) -> bool {
        match chore {
            Chore::Deliver => !self.is_mute[side] && self.fabric.can_land(side),
            Chore::Acknowledge => !self.is_mute[1 - side] && self.fabric.is_owed_completion(side),
            Chore::Serve | Chore::Spin | Chore::Doze => self.hosts[side].is_up(),
            Chore::Tick => self.hosts[side].is_up() && self.hosts[side].has_timer(),
        }
    }

    /// No thread polls unasked, so a wake-up that the link loses starves a reader.
    fn is_due(&self, side: usize, chore: Chore) -> bool {
        let host = &self.hosts[side];
        match chore {
            Chore::Deliver | Chore::Acknowledge => true,
            Chore::Serve => host.is_service_called(),
            Chore::Spin => false,
            Chore::Doze => host.is_asleep() && self.fabric.has_event(side),
            // The earlier first: a host that waits for the other's credit ticks until it comes.
            Chore::Tick => host.near_timer().is_some_and(|own| {
                (self.hosts[1 - side].near_timer()).is_none_or(|other| own <= other)
            }),
        }
    }

    fn perform(&mut self, side: usize, chore: Chore) {
        match chore {
            Chore::Deliver => _ = self.fabric.land(side),
            Chore::Acknowledge => _ = self.fabric.acknowledge(side),
            Chore::Serve => self.serve(side),
            Chore::Spin => self.hosts[side].spin(),
            Chore::Doze => self.hosts[side].doze(self.fabric.has_event(side)),
            Chore::Tick => {
                self.hosts[side].await_timer();
                self.serve(side);
            }
        }
    }

    fn poll(&mut self, side: usize) {
        self.with_carrier(side, |carrier| carrier.poll());
    }

    fn cut(&mut self) {
        self.is_cut = true;
        match self.scenario.link.cut {
            Cut::BothWays => self.is_mute = [true; 2],
            Cut::OneWay(side) => self.is_mute[side] = true,
            Cut::Adapter(side) => self.fail_adapter(side),
        }
    }

    fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// The link's own watchdog has to find that out.
    fn has_lost_message(&self, _side: usize) -> bool {
        false
    }

    fn notice_cut(&mut self, side: usize) {
        // The queue pair is destroyed only after its last completions are taken.
        self.hosts[side].disconnect();
        self.serve(side);
    }

    fn kill(&mut self, side: usize) {
        self.fail_adapter(side);
        self.hosts[side].disconnect();
    }

    fn has_erred(&self) -> bool {
        self.has_erred
    }

    fn impersonate(&mut self, message: Message) {
        match message {
            Message::Byte if self.outgoing(1).head == 0 => {
                self.release(1);
                self.write(1);
            }
            Message::Byte | Message::Consumed => {}
            Message::Status(status) => self.publish(1, status),
            Message::Close => self.close(1),
        }
    }

    fn claimed(&self) -> Status {
        self.halves[1].published
    }
}
