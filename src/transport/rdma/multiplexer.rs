//! Many streams over one queue pair. Takes no lock and reads no clock.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::sync::Arc;

use super::Failure;
use super::batches::Batches;
use super::channel::{Channel, Slack, Trust};
use super::frame::{self, Address, Body, ChannelId, Writer};
use super::table::Table;
use super::verbs::{Notify, QueuePair, Shape};
use crate::transport::End;

/// A longer write fills a work request well enough alone.
const LONGEST_HELD_WRITE: u64 = 4096;
/// Holding starts with this many writes between waits, so a header and its body never wait.
const BURST: u32 = 3;
/// After this many held writes, a stream gathers up to [`LONGEST_SLACK`] bytes between calls.
const PATIENT_AFTER: u32 = 4;
const LONGEST_SLACK: u64 = LONGEST_HELD_WRITE / 2;
/// Control messages past this many are dropped, and their searches time out.
const MOST_CONTROL_MESSAGES: usize = 4096;

/// Whether small writes may wait to share a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Allowed,
    Never,
}

/// The program's writes since it last waited, and those before that.
#[derive(Default)]
struct Burst {
    writes: u32,
    previous_writes: u32,
    held_writes: u32,
    held_bytes: u64,
}

impl Burst {
    fn is_on(&self) -> bool {
        self.writes.max(self.previous_writes) >= BURST
    }

    /// Whether the next write could be held, for which this one must be signalled.
    fn is_near(&self) -> bool {
        self.writes >= BURST - 1 || self.is_on()
    }
}

/// After any error the link is lost: call [`Self::fail`] and nothing else.
pub struct Multiplexer<Q> {
    batches: Batches<Q>,
    table: Table,
    /// Channels with something to send, which take turns.
    ready: VecDeque<ChannelId>,
    /// Channels whose programs have consumed a little since their last frame.
    unreported: Vec<ChannelId>,
    untrimmed: Vec<ChannelId>,
    /// Work requests that carry a status and have not completed.
    deliveries: VecDeque<(u32, ChannelId)>,
    outbox: VecDeque<Vec<u8>>,
    inbox: Vec<Vec<u8>>,
    burst: Burst,
    armed: Option<Notify>,
    /// An event has been seen, and is still to be taken from the descriptor.
    has_spent_event: bool,
    /// Counts statuses and control messages, in either direction.
    conversation: u64,
    /// Counts the frames for channels.
    frames: u64,
}

impl<Q: QueuePair> Multiplexer<Q> {
    pub fn new(queue: Q, shape: Shape) -> Self {
        Self {
            batches: Batches::new(queue, shape),
            table: Table::default(),
            ready: VecDeque::new(),
            unreported: Vec::new(),
            untrimmed: Vec::new(),
            deliveries: VecDeque::new(),
            outbox: VecDeque::new(),
            inbox: Vec::new(),
            burst: Burst::default(),
            armed: None,
            has_spent_event: false,
            conversation: 0,
            frames: 0,
        }
    }

    pub fn batches(&mut self) -> &mut Batches<Q> {
        &mut self.batches
    }

    /// Starts to mirror `end`, which is the far side of a stream's segment.
    pub fn open(&mut self, end: End, trust: Trust) -> Option<(ChannelId, Arc<Slack>)> {
        let channel = Channel::new(end, trust);
        let slack = Arc::clone(&channel.slack);
        Some((self.table.insert(channel)?, slack))
    }

    /// Tells a channel its name at the peer. It sends nothing before.
    pub fn pair(&mut self, id: ChannelId, remote: ChannelId) {
        if let Some(channel) = self.table.get(id) {
            channel.remote = Some(remote);
        }
    }

    pub fn release(&mut self, id: ChannelId) -> Result<(), Failure> {
        self.change(id, |channel| {
            channel.release();
            channel.notice_bytes();
        });
        self.flush(false)
    }

    /// Behind another status, this one waits for the service thread's look that every conversation
    /// brings, so that streams which switch or close together share work requests.
    pub fn status_changed(&mut self, id: ChannelId) -> Result<(), Failure> {
        self.conversation += 1;
        self.change(id, Channel::notice_status);
        match self.deliveries.is_empty() {
            true => self.flush(false),
            false => Ok(()),
        }
    }

    pub fn is_status_delivered(&mut self, id: ChannelId) -> bool {
        self.table.get(id).is_some_and(Channel::is_status_delivered)
    }

    pub fn close(&mut self, id: ChannelId) -> Result<(), Failure> {
        self.change(id, Channel::close);
        self.flush(false)
    }

    fn change(&mut self, id: ChannelId, change: impl FnOnce(&mut Channel)) {
        if let Some(channel) = self.table.get(id) {
            change(channel);
            enqueue(&mut self.ready, id, channel);
        }
    }

    #[inline]
    pub fn wrote(&mut self, id: ChannelId, merge: Merge) -> Result<(), Failure> {
        let Some(channel) = self.table.get(id) else {
            return Ok(());
        };
        let len = channel.notice_bytes();
        if len == 0 {
            return Ok(());
        }
        enqueue(&mut self.ready, id, channel);
        let is_small = merge == Merge::Allowed && len <= LONGEST_HELD_WRITE;
        let burst = &mut self.burst;
        burst.writes = burst.writes.saturating_add(is_small.into());
        burst.held_bytes += len;
        let may_hold = is_small
            && burst.is_on()
            && burst.held_bytes < (self.batches.longest_batch() / 2).into();
        if may_hold && self.batches.awaits_completion() {
            burst.held_writes += 1;
            // The longer a burst has been held, the less a look at the completion queue can gain.
            if burst.held_writes >= PATIENT_AFTER {
                channel.allow_writes(LONGEST_SLACK.min(burst.held_bytes / 4));
            }
            self.receive()?;
            if self.batches.awaits_completion() {
                return Ok(());
            }
        }
        let signal = is_small && self.burst.is_near();
        self.flush(signal)?;
        if !self.ready.is_empty() {
            self.receive()?;
            self.flush(signal)?;
        }
        Ok(())
    }

    #[inline]
    pub fn consumed(&mut self, id: ChannelId) -> Result<(), Failure> {
        let Some(channel) = self.table.get(id) else {
            return Ok(());
        };
        if channel.is_report_due() {
            enqueue(&mut self.ready, id, channel);
            return self.flush(false);
        }
        if !replace(&mut channel.listed.unreported, true) {
            self.unreported.push(id);
        }
        channel.allow_reads();
        Ok(())
    }

    /// Applies what has arrived, and sends whatever is not held behind a signalled request.
    #[inline]
    pub fn poll(&mut self) -> Result<(), Failure> {
        self.receive()?;
        let is_holding = self.burst.held_writes > 0;
        if is_holding && self.batches.awaits_completion() {
            return self.batches.send_credit();
        }
        self.flush(is_holding)
    }

    /// The program is about to wait: ends its burst, sends what is held, and polls.
    #[inline]
    pub fn poll_for_waiter(&mut self) -> Result<(), Failure> {
        if self.burst.writes > 0 {
            self.burst.previous_writes = take(&mut self.burst.writes);
            self.flush(false)?;
        }
        self.poll()
    }

    /// Sends what is held, and polls.
    pub fn hurry(&mut self) -> Result<(), Failure> {
        self.flush(false)?;
        self.poll()
    }

    /// Tells the peer of all that the programs have consumed.
    pub fn report(&mut self) -> Result<(), Failure> {
        for id in self.unreported.drain(..) {
            if let Some(channel) = self.table.get(id) {
                channel.listed.unreported = false;
                channel.revoke_reads();
                if channel.unreported() > 0 {
                    enqueue(&mut self.ready, id, channel);
                }
            }
        }
        self.hurry()
    }

    /// Frees the memory of streams that have been idle since the last call. Returns whether any
    /// stream still holds some.
    pub fn trim(&mut self) -> bool {
        self.untrimmed.retain(|&id| {
            self.table.get(id).is_some_and(|channel| {
                channel.listed.untrimmed = !channel.trim();
                channel.listed.untrimmed
            })
        });
        !self.untrimmed.is_empty()
    }

    /// It goes with the others at the service thread's next look.
    pub fn send_control(&mut self, message: &[u8]) -> Result<(), Failure> {
        assert!(message.len() <= frame::LONGEST_CONTROL);
        self.conversation += 1;
        if self.outbox.len() < MOST_CONTROL_MESSAGES {
            self.outbox.push_back(message.to_vec());
        }
        Ok(())
    }

    pub fn take_control(&mut self) -> Vec<Vec<u8>> {
        take(&mut self.inbox)
    }

    /// Makes sure that an event follows whatever this end has to act on.
    #[inline]
    pub fn listen(&mut self) -> Result<(), Failure> {
        if self.has_spent_event {
            self.take_event()?;
        }
        loop {
            let wanted = match self.has_work() {
                true => Notify::Any,
                false => Notify::Received,
            };
            if self.armed >= Some(wanted) {
                return Ok(());
            }
            self.batches.queue.arm(wanted)?;
            self.armed = Some(wanted);
            self.poll()?;
        }
    }

    /// As [`Self::take_event`], but leaves the system call until [`Self::listen`], which a program
    /// that answers reaches only when its answer is on the way.
    pub fn see_event(&mut self) -> Result<(), Failure> {
        match replace(&mut self.has_spent_event, true) {
            // Nobody has listened to this link, and the event would end every sleep.
            true => self.take_event(),
            false => self.poll(),
        }
    }

    /// The event descriptor was readable.
    pub fn take_event(&mut self) -> Result<(), Failure> {
        self.has_spent_event = false;
        if self.batches.queue.take_event()? {
            self.armed = None;
        }
        self.poll()
    }

    /// Applies what landed before the failure, since its sender may count on that, and then tells
    /// every stream.
    pub fn fail(mut self, failure: Failure) -> Q {
        if !matches!(failure, Failure::Violation(_) | Failure::Panic) {
            self.batches.halt();
            let _ = self.receive();
        }
        self.table.channels().for_each(Channel::hang_up);
        self.batches.queue
    }

    /// Whether something waits for a completion or for credit.
    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.ready.is_empty() && self.outbox.is_empty() && self.deliveries.is_empty())
            || self.batches.owes_credit()
    }

    #[inline]
    pub fn conversation(&self) -> u64 {
        self.conversation
    }

    /// Whether only the peer or a stream can give this end anything to do.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        self.batches.settled() && self.unreported.is_empty() && !self.has_work()
    }

    pub fn has_channels(&self) -> bool {
        !self.table.is_empty()
    }

    #[inline]
    fn receive(&mut self) -> Result<(), Failure> {
        while let Some(mut batch) = self.batches.receive()? {
            while !batch.is_empty() {
                let (address, body) = frame::parse(&mut batch)?;
                self.conversation += u64::from(matches!(body, Body::Control(_) | Body::Status(_)));
                if let Body::Control(message) = body {
                    if self.inbox.len() < MOST_CONTROL_MESSAGES {
                        self.inbox.push(message.to_vec());
                    }
                } else if let Some(channel) = self.table.get(address.channel) {
                    self.frames += 1;
                    channel.apply(address, body, self.frames)?;
                    if !replace(&mut channel.listed.untrimmed, true) {
                        self.untrimmed.push(address.channel);
                    }
                }
            }
        }
        while let Some((request, id)) =
            (self.deliveries).pop_front_if(|(request, _)| self.batches.has_arrived(*request))
        {
            if let Some(channel) = self.table.get(id) {
                channel.request_arrived(request);
            }
        }
        Ok(())
    }

    /// Sends as much as credit allows.
    #[inline]
    fn flush(&mut self, signal: bool) -> Result<(), Failure> {
        if !(self.ready.is_empty() && self.outbox.is_empty()) {
            self.send_batches(signal)?;
        }
        self.batches.send_credit()
    }

    fn send_batches(&mut self, signal: bool) -> Result<(), Failure> {
        (self.burst.held_writes, self.burst.held_bytes) = (0, 0);
        while !(self.ready.is_empty() && self.outbox.is_empty()) {
            let (request, deliveries) = (self.batches.next_request(), self.deliveries.len());
            let Some(room) = self.batches.room() else {
                break;
            };
            let mut batch = Writer::new(room);
            // A channel's first frame must not overtake the message that announces the channel.
            let mut fits = |message: &mut Vec<u8>| {
                batch
                    .put(Address::default(), Body::Control(message))
                    .is_some()
            };
            while self.outbox.pop_front_if(&mut fits).is_some() {}
            while self.outbox.is_empty()
                && let Some(id) = self.ready.pop_front()
            {
                let Some(channel) = self.table.get(id) else {
                    continue;
                };
                let is_done = channel.fill(&mut batch, request).is_some();
                if channel.has_status_in(request) {
                    self.deliveries.push_back((request, id));
                }
                if !is_done {
                    self.ready.push_back(id);
                    break;
                }
                channel.listed.ready = false;
                if channel.is_closed() {
                    self.table.remove(id);
                }
            }
            let len = batch.len() as u32;
            if len > 0 {
                self.batches
                    .send(len, signal || self.deliveries.len() > deliveries)?;
            }
        }
        Ok(())
    }
}

#[inline]
fn enqueue(ready: &mut VecDeque<ChannelId>, id: ChannelId, channel: &mut Channel) {
    if !replace(&mut channel.listed.ready, true) {
        ready.push_back(id);
    }
}
