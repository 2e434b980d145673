//! One stream on a link: the far side of its segment, and what the peer has yet to hear of it.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Release, SeqCst},
};

use super::Failure;
use super::frame::{Address, Body, ChannelId, Writer};
use crate::stream::Status;
use crate::transport::End;
use crate::transport::ring::{CAPACITY, Consumer, Producer};

/// How far the proof has convinced this end that the peer holds the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Convinced,
    /// The peer knew less of the stream than we do. Its TOKEN must come first: until then our
    /// stream does not hear that the peer is ready, and so puts no byte in band.
    Wary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    /// The status goes once the bytes up to this offset have gone.
    Queued(u64),
    /// It is in this work request.
    Posted(u32),
    Done,
}

/// The lists of the multiplexer that hold this channel.
#[derive(Default)]
pub struct Listed {
    pub ready: bool,
    pub unreported: bool,
    pub untrimmed: bool,
}

/// Offsets below which a stream need not call its link, and so takes no lock.
///
/// The stream moves its offset and then reads the limit; the link zeroes the limit and then reads
/// the offset. All four steps are sequentially consistent, so one of them sees the other.
#[derive(Default)]
pub struct Slack {
    published: AtomicU64,
    consumed: AtomicU64,
}

impl Slack {
    #[inline]
    pub fn covers_writes(&self, end: &End) -> bool {
        end.published() < self.published.load(SeqCst)
    }

    #[inline]
    pub fn covers_reads(&self, end: &End) -> bool {
        end.consumed() < self.consumed.load(SeqCst)
    }
}

/// Returns whether there was any.
#[inline]
fn revoke(slack: &AtomicU64) -> bool {
    let had_slack = slack.load(SeqCst) != 0;
    if had_slack {
        slack.store(0, SeqCst);
        std::sync::atomic::fence(SeqCst);
    }
    had_slack
}

pub struct Channel {
    end: End,
    pub slack: Arc<Slack>,
    to_program: Producer,
    from_program: Consumer,
    pub remote: Option<ChannelId>,
    pub listed: Listed,
    trust: Trust,
    is_released: bool,
    is_closed: bool,
    has_hung_up: bool,

    /// Of our program's bytes: those that we know of, have sent, and know to be consumed.
    noticed: u64,
    sent: u64,
    acknowledged: u64,
    /// Of the peer's bytes: those reported as consumed, and how many more call for a report.
    reported: u64,
    report_step: u64,
    arrived_at_last_trim: u64,

    status: Status,
    delivery: Delivery,
    is_delivery_awaited: bool,
    remote_status: Status,
}

impl Channel {
    pub fn new(end: End, trust: Trust) -> Self {
        Self {
            to_program: Producer::new(end.clone(), CAPACITY),
            from_program: Consumer::new(end.clone()),
            end,
            slack: Arc::default(),
            remote: None,
            listed: Listed::default(),
            trust,
            is_released: false,
            is_closed: false,
            has_hung_up: false,
            noticed: 0,
            sent: 0,
            acknowledged: 0,
            reported: 0,
            report_step: u64::MAX,
            arrived_at_last_trim: 0,
            status: Status::default(),
            delivery: Delivery::Done,
            is_delivery_awaited: false,
            remote_status: Status::default(),
        }
    }

    pub fn release(&mut self) {
        self.is_released = true;
    }

    /// Only the last status and the closing frame are still to be sent.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.noticed = self.sent;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.has_hung_up, true) {
            self.end.hang_up();
        }
    }

    /// Returns how many more bytes there are to send than at the last call.
    #[inline]
    pub fn notice_bytes(&mut self) -> u64 {
        if !self.is_released || self.is_closed {
            return 0;
        }
        let head = self.end.arrived();
        head - std::mem::replace(&mut self.noticed, head)
    }

    /// The channel is held, and may gather this many more bytes without a call.
    pub fn allow_writes(&self, len: u64) {
        self.slack.published.store(self.noticed + len, Release);
    }

    /// The channel is listed for the next report, so reads need no call until one is due sooner.
    pub fn allow_reads(&self) {
        let due = self.reported.saturating_add(self.report_step);
        self.slack.consumed.store(due, Release);
    }

    pub fn revoke_reads(&self) {
        revoke(&self.slack.consumed);
    }

    pub fn notice_status(&mut self) {
        self.notice_bytes();
        self.status = self.end.far_status();
        self.delivery = Delivery::Queued(self.noticed);
        if self.trust == Trust::Wary && self.status.echo.is_some() {
            self.trust = Trust::Convinced;
            self.show_remote_status();
        }
    }

    /// After `false`, the stream is alerted once it is.
    pub fn is_status_delivered(&mut self) -> bool {
        self.is_delivery_awaited = self.delivery != Delivery::Done;
        !self.is_delivery_awaited
    }

    pub fn has_status_in(&self, request: u32) -> bool {
        self.delivery == Delivery::Posted(request)
    }

    pub fn request_arrived(&mut self, request: u32) {
        if self.has_status_in(request) {
            self.delivery = Delivery::Done;
            if std::mem::take(&mut self.is_delivery_awaited) {
                self.end.alert_far_side();
            }
        }
    }

    /// The bytes that our program has consumed and the peer does not know of.
    #[inline]
    pub fn unreported(&self) -> u64 {
        self.end.acknowledged() - self.reported
    }

    /// Whether the peer's writer could soon be waiting for a report.
    #[inline]
    pub fn is_report_due(&self) -> bool {
        self.unreported() >= self.report_step
    }

    /// Frees the pages of a ring that has been empty and quiet since the last call, and says so.
    pub fn trim(&mut self) -> bool {
        let arrived = self.to_program.head();
        let is_quiet = std::mem::replace(&mut self.arrived_at_last_trim, arrived) == arrived;
        let is_idle = is_quiet && self.end.acknowledged() == arrived;
        if is_idle {
            self.to_program.trim();
        }
        is_idle
    }

    /// Writes what the peer has yet to hear into the batch of `request`. `None` means that there is
    /// more than fits.
    #[inline]
    pub fn fill(&mut self, batch: &mut Writer, request: u32) -> Option<()> {
        let Some(channel) = self.remote else {
            return Some(());
        };
        if revoke(&self.slack.published) {
            self.notice_bytes();
        }
        let consumed = self.end.acknowledged();
        let address = Address {
            channel,
            consumed: consumed as u32,
            window_log: self.end.incoming_window().max(1).ilog2() as u8,
        };
        // Also first, or a backlog that fills every batch would keep it out for good.
        self.put_status(batch, address, request)?;
        while self.sent < self.noticed || consumed != self.reported {
            let unsent = (self.noticed - self.sent) as usize;
            let Some(place) = batch.data(address, unsent) else {
                break;
            };
            let skip = (self.sent - self.from_program.tail()) as usize;
            let _ = self.from_program.available(skip + unsent);
            // SAFETY: the place is valid for its length.
            unsafe {
                self.from_program
                    .peek(skip, place.as_mut_ptr(), place.len())
            };
            self.sent += place.len() as u64;
            self.reported = consumed;
        }
        self.put_status(batch, address, request)?;
        if self.is_closed {
            batch.put(address, Body::Close)?;
        }
        (self.sent == self.noticed && consumed == self.reported).then_some(())
    }

    #[inline]
    fn put_status(&mut self, batch: &mut Writer, address: Address, request: u32) -> Option<()> {
        if matches!(self.delivery, Delivery::Queued(after) if after.min(self.noticed) <= self.sent)
        {
            batch.put(address, Body::Status(self.status))?;
            self.delivery = Delivery::Posted(request);
        }
        Some(())
    }

    #[inline]
    pub fn apply(&mut self, address: Address, body: Body, stamp: u64) -> Result<(), Failure> {
        self.acknowledge(address.consumed)?;
        let step = 1 << address.window_log.clamp(2, 20) >> 2;
        if step < std::mem::replace(&mut self.report_step, step) {
            self.revoke_reads();
        }
        match body {
            Body::Data([]) | Body::Control(_) => {}
            Body::Data(bytes) => {
                if self.to_program.room(bytes.len()) < bytes.len() {
                    return Err(Failure::Violation(
                        "more bytes than the stream's ring holds",
                    ));
                }
                self.to_program.put(bytes);
                self.to_program.stamp(stamp);
                self.to_program.publish();
            }
            Body::Status(status) => self.apply_status(status)?,
            Body::Close => self.hang_up(),
        }
        Ok(())
    }

    #[inline]
    fn acknowledge(&mut self, consumed: u32) -> Result<(), Failure> {
        let more = u64::from(consumed.wrapping_sub(self.acknowledged as u32));
        if more > self.sent - self.acknowledged {
            return Err(Failure::Violation("an acknowledgement of bytes not sent"));
        }
        if more > 0 {
            self.acknowledged += more;
            // A frozen ring keeps its tail: the stream has chosen where its replay starts.
            let _ = self.from_program.consume(more as usize);
        }
        Ok(())
    }

    /// A status only grows, so a peer can wake the stream's threads only a few times with it.
    fn apply_status(&mut self, status: Status) -> Result<(), Failure> {
        let [old, new] = [self.remote_status, status].map(|status| status.to_words()[0]);
        if old & !new != 0 {
            return Err(Failure::Violation("a status that takes something back"));
        }
        if old != new {
            self.remote_status = status;
            self.show_remote_status();
        }
        Ok(())
    }

    fn show_remote_status(&self) {
        self.end.publish_status(Status {
            ready: self.remote_status.ready && self.trust == Trust::Convinced,
            ..self.remote_status
        });
    }
}
