//! Two connected queue pairs in memory, as strict as the strictest adapter.
//!
//! A breach of a rule panics. These are the rules that Soft-RoCE lets pass:
//! - An unsignalled request holds its send-queue entry until a later completion is *polled*.
//! - A request that is not inline reads its buffer when it is carried, and owns it until then.
//! - Inline data is limited to about 100 bytes, and an empty request has none.
//! - A write with immediate must find a receive, since a retry would cost 655 ms.
//! - Bytes land in any order: they are there only once their completion has been polled.
//! - A request can land long before its sender hears so, and the sender may never hear.
//! - A full completion queue is fatal, and a failure flushes every request, signalled or not.
//! - Notification is one-shot, and ignores completions that are already queued.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};

use super::{Broken, Completion, Notify, POLL_BATCH, QueuePair, Shape, Write};

const INLINE_LIMIT: u32 = 92;
const FLUSHED: Broken = Broken::Status(5);

/// What one end has asked of its adapter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Each is posted alone, so this also counts doorbells.
    pub requests: u64,
    pub signalled: u64,
    pub inline: u64,
    pub bytes: u64,
    pub arms: u64,
    pub events: u64,
}

struct Request {
    write: Write,
    /// The bytes as they were when posted. The rules below keep the buffer so until it is done.
    bytes: Vec<u8>,
}

enum Entry {
    Sent(u64),
    Received(Request),
    Flushed,
}

struct Adapter {
    shape: Shape,
    in_flight: VecDeque<Request>,
    /// The signalled requests that have landed, and whose acknowledgements are on their way.
    landed: VecDeque<u64>,
    receives: u32,
    completions: VecDeque<Entry>,
    armed: Option<Notify>,
    events: OwnedFd,
    events_taken: u64,
    failed: bool,
    counters: Counters,
}

impl Adapter {
    fn complete(&mut self, entry: Entry) {
        let solicited = !matches!(entry, Entry::Sent(_));
        self.completions.push_back(entry);
        let capacity = 2 * self.shape.depth as usize;
        assert!(self.completions.len() <= capacity, "completion overrun");
        if self
            .armed
            .take_if(|&mut notify| solicited || notify == Notify::Any)
            .is_some()
        {
            self.counters.events += 1;
            rustix::io::write(&self.events, &1u64.to_ne_bytes()).expect("raise an event");
        }
    }
}

struct State {
    adapters: [Adapter; 2],
    instant: bool,
    spare_buffers: Vec<Vec<u8>>,
}

impl State {
    fn carry(&mut self, from: usize) -> bool {
        let has_landed = self.land(from);
        while self.acknowledge(from) {}
        has_landed
    }

    fn acknowledge(&mut self, end: usize) -> bool {
        let adapter = &mut self.adapters[end];
        let id = adapter.landed.pop_front();
        id.map(|id| adapter.complete(Entry::Sent(id))).is_some()
    }

    fn land(&mut self, from: usize) -> bool {
        if self.adapters[1 - from].failed {
            return false;
        }
        let Some(request) = self.adapters[from].in_flight.pop_front() else {
            return false;
        };
        let signal = request.write.signal;
        if request.write.immediate.is_some() {
            let target = &mut self.adapters[1 - from];
            target.receives = target.receives.checked_sub(1).expect("receiver not ready");
            target.complete(Entry::Received(request));
        } else {
            assert_eq!(request.write.len, 0, "bytes that no completion announces");
        }
        self.adapters[from].landed.extend(signal);
        true
    }
}

/// The network between the two ends, which are numbered 0 and 1.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<State>>);

impl Fabric {
    /// Two ends with their receives posted. Requests wait for [`Self::carry`].
    pub fn connect(shape: Shape) -> (Self, [Simulated; 2]) {
        let flags = EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE;
        let fabric = Self(Arc::new(Mutex::new(State {
            adapters: [(); 2].map(|()| Adapter {
                shape,
                in_flight: VecDeque::new(),
                landed: VecDeque::new(),
                receives: shape.depth,
                completions: VecDeque::new(),
                armed: None,
                events: eventfd(0, flags).expect("create an event channel"),
                events_taken: 0,
                failed: false,
                counters: Counters::default(),
            }),
            instant: false,
            spare_buffers: Vec::new(),
        })));
        let ends = [0, 1].map(|end| Simulated {
            fabric: fabric.clone(),
            end,
            shape,
            staging: vec![0; shape.ring as usize],
            landing: vec![0; shape.ring as usize],
            send_queue: VecDeque::new(),
            receives: shape.depth,
        });
        (fabric, ends)
    }

    /// Whether each request is carried as soon as it is posted.
    pub fn set_instant(&self, instant: bool) {
        self.lock().instant = instant;
    }

    /// Carries the oldest request of one end, and returns whether there was one.
    pub fn carry(&self, from: usize) -> bool {
        self.lock().carry(from)
    }

    /// Carries every request of one end.
    pub fn carry_all(&self, from: usize) {
        let mut state = self.lock();
        while state.carry(from) {}
    }

    /// The first half of [`Self::carry`]: the request reaches the other end.
    pub fn land(&self, from: usize) -> bool {
        self.lock().land(from)
    }

    /// The second half: the oldest signalled request that has landed completes.
    pub fn acknowledge(&self, end: usize) -> bool {
        self.lock().acknowledge(end)
    }

    pub fn can_land(&self, from: usize) -> bool {
        let adapters = &self.lock().adapters;
        !adapters[from].in_flight.is_empty() && !adapters[1 - from].failed
    }

    pub fn is_owed_completion(&self, end: usize) -> bool {
        !self.lock().adapters[end].landed.is_empty()
    }

    /// Puts one end into the error state. The other one's requests then go unanswered.
    pub fn fail(&self, end: usize) {
        let adapter = &mut self.lock().adapters[end];
        adapter.failed = true;
        let outstanding = adapter.in_flight.drain(..).count() + adapter.landed.drain(..).count();
        for _ in 0..outstanding as u32 + std::mem::take(&mut adapter.receives) {
            adapter.complete(Entry::Flushed);
        }
    }

    pub fn has_event(&self, end: usize) -> bool {
        let adapter = &self.lock().adapters[end];
        adapter.counters.events > adapter.events_taken
    }

    pub fn counters(&self, end: usize) -> Counters {
        self.lock().adapters[end].counters
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("an earlier breach of a rule")
    }
}

pub struct Simulated {
    fabric: Fabric,
    end: usize,
    shape: Shape,
    staging: Vec<u8>,
    landing: Vec<u8>,
    /// Requests and receives that no polled completion has yet freed.
    send_queue: VecDeque<Write>,
    receives: u32,
}

fn indices(range: Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl QueuePair for Simulated {
    fn inline_limit(&self) -> u32 {
        INLINE_LIMIT
    }

    fn staging(&mut self, range: Range<u32>) -> &mut [u8] {
        let in_use = |write: &Write| {
            let overlaps = write.offset < range.end && range.start < write.offset + write.len;
            overlaps && write.len > 0 && !write.inline
        };
        debug_assert!(!self.send_queue.iter().any(in_use), "buffer in use");
        &mut self.staging[indices(range)]
    }

    fn landing(&self, range: Range<u32>) -> &[u8] {
        &self.landing[indices(range)]
    }

    fn post_write(&mut self, write: Write) -> Result<(), Broken> {
        self.send_queue.push_back(write);
        let depth = self.shape.depth as usize;
        assert!(self.send_queue.len() <= depth, "send queue overrun");
        assert!(!write.inline || (1..=INLINE_LIMIT).contains(&write.len));

        let mut state = self.fabric.lock();
        let mut bytes = state.spare_buffers.pop().unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(&self.staging[indices(write.offset..write.offset + write.len)]);
        let adapter = &mut state.adapters[self.end];
        adapter.counters.requests += 1;
        adapter.counters.signalled += u64::from(write.signal.is_some());
        adapter.counters.inline += u64::from(write.inline);
        adapter.counters.bytes += u64::from(write.len);
        if adapter.failed {
            adapter.complete(Entry::Flushed);
            return Ok(());
        }
        adapter.in_flight.push_back(Request { write, bytes });
        while state.instant && state.carry(self.end) {}
        Ok(())
    }

    fn post_receives(&mut self, count: u32) -> Result<(), Broken> {
        self.receives += count;
        assert!(self.receives <= self.shape.depth, "receive queue overrun");
        self.fabric.lock().adapters[self.end].receives += count;
        Ok(())
    }

    fn poll(&mut self, completions: &mut [Completion; POLL_BATCH]) -> Result<usize, Broken> {
        let mut state = self.fabric.lock();
        for (filled, slot) in completions.iter_mut().enumerate() {
            *slot = match state.adapters[self.end].completions.pop_front() {
                None => return Ok(filled),
                Some(Entry::Flushed) => {
                    state.adapters[self.end]
                        .completions
                        .push_front(Entry::Flushed);
                    return if filled == 0 {
                        Err(FLUSHED)
                    } else {
                        Ok(filled)
                    };
                }
                Some(Entry::Sent(id)) => {
                    let done = self.send_queue.iter().position(|w| w.signal.is_some());
                    self.send_queue.drain(..=done.expect("a signalled request"));
                    Completion::Sent(id)
                }
                Some(Entry::Received(Request { write, bytes })) => {
                    self.receives -= 1;
                    self.landing[write.offset as usize..][..bytes.len()].copy_from_slice(&bytes);
                    state.spare_buffers.push(bytes);
                    Completion::Received(write.immediate.expect("an immediate"))
                }
            };
        }
        Ok(POLL_BATCH)
    }

    fn arm(&mut self, notify: Notify) -> Result<(), Broken> {
        let adapter = &mut self.fabric.lock().adapters[self.end];
        adapter.armed = adapter.armed.max(Some(notify));
        adapter.counters.arms += 1;
        Ok(())
    }

    fn take_event(&mut self) -> Result<bool, Broken> {
        let adapter = &mut self.fabric.lock().adapters[self.end];
        let is_taken = rustix::io::read(&adapter.events, &mut [0; 8]).is_ok();
        adapter.events_taken += u64::from(is_taken);
        Ok(is_taken)
    }

    fn halt(&mut self) {
        self.fabric.fail(self.end);
    }

    fn event_fd(&self) -> RawFd {
        self.fabric.lock().adapters[self.end].events.as_raw_fd()
    }
}
