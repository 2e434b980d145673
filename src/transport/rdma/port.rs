//! A stream's handle on its channel.

use std::sync::Arc;

use super::channel::{Slack, Trust};
use super::frame::ChannelId;
use super::link::Link;
use super::multiplexer::Multiplexer;
use super::verbs::QueuePair;
use crate::report::Reason;
use crate::transport::{Carrier, End, Pipe, Segment, Side};

struct Port<Q: QueuePair> {
    link: Arc<Link<Q>>,
    channel: ChannelId,
    slack: Arc<Slack>,
    /// The stream's side.
    end: End,
}

/// A channel that no stream has yet. Dropping it closes the channel.
pub struct Opening<Q: QueuePair> {
    port: Port<Q>,
}

impl<Q: QueuePair> Opening<Q> {
    pub fn new(link: &Arc<Link<Q>>, trust: Trust) -> Result<Self, Reason> {
        let segment = Segment::private().map_err(|_| Reason::Resources)?;
        let (channel, slack) = link
            .with(|multiplexer| Ok(multiplexer.open(segment.end(Side::Second), trust)))
            .ok_or(Reason::LinkFailed)?
            .ok_or(Reason::Resources)?;
        Ok(Self {
            port: Port {
                link: Arc::clone(link),
                channel,
                slack,
                end: segment.end(Side::First),
            },
        })
    }

    /// What the peer must call this channel.
    pub fn id(&self) -> ChannelId {
        self.port.channel
    }

    pub fn pair(&self, remote: ChannelId) {
        self.port.link.with(|multiplexer| {
            multiplexer.pair(self.id(), remote);
            Ok(())
        });
    }

    pub fn into_pipe(self, key: [u8; 32]) -> Pipe {
        Pipe::Mirrored {
            end: self.port.end.clone(),
            carrier: Arc::new(self.port),
            key,
        }
    }
}

impl<Q: QueuePair> Carrier for Port<Q> {
    fn release(&self) {
        self.link
            .with(|multiplexer| multiplexer.release(self.channel));
    }

    fn wrote(&self) {
        if self.slack.covers_writes(&self.end) {
            return;
        }
        self.link
            .with_program(|multiplexer, merge| multiplexer.wrote(self.channel, merge));
    }

    fn consumed(&self) {
        if self.slack.covers_reads(&self.end) {
            return;
        }
        self.link
            .with_program(|multiplexer, _| multiplexer.consumed(self.channel));
    }

    fn status_changed(&self) {
        self.link
            .with(|multiplexer| multiplexer.status_changed(self.channel));
    }

    fn is_status_delivered(&self) -> bool {
        let delivered = self.link.with(|multiplexer| {
            multiplexer.poll()?;
            Ok(multiplexer.is_status_delivered(self.channel))
        });
        delivered == Some(true)
    }

    fn poll(&self) {
        self.link.try_with(Multiplexer::poll);
    }

    fn close(&self) {
        self.link
            .with(|multiplexer| multiplexer.close(self.channel));
    }
}

impl<Q: QueuePair> Drop for Port<Q> {
    fn drop(&mut self) {
        self.close();
    }
}
