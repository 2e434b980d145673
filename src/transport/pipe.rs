//! A stream's side of a segment, and what keeps the far side up to date.

use std::sync::Arc;

use super::End;
use crate::report::Transport;
use crate::stream::Status;

/// Mirrors the far side of a private segment to another host.
///
/// It holds that side's [`End`], with its producer (window: the full capacity) and consumer. It
/// consumes only what the remote *program* has consumed, publishes the remote status after any
/// bytes sent before it, and calls [`End::hang_up`] when its link fails or the remote end closes.
/// The methods are called from any thread, inside a critical stretch, and never block. The stream's
/// locks may be held, which is safe because an `End` takes none. They are no cancellation points,
/// and a panic in one only hangs its link up.
pub trait Carrier: Send + Sync {
    /// The peer has proved itself: the ring's bytes may leave the host from now on.
    fn release(&self);
    /// The stream has published bytes.
    fn wrote(&self);
    /// The stream has consumed bytes.
    fn consumed(&self);
    /// The stream has published a status.
    fn status_changed(&self);
    /// Whether the latest status has reached the other host. After `false`, the carrier calls
    /// [`End::alert_far_side`] when it has.
    fn is_status_delivered(&self) -> bool;
    /// Applies what has arrived on the link, unless another thread is doing so.
    fn poll(&self);
    /// The stream has no more use for the pipe.
    fn close(&self);
}

pub enum Pipe {
    /// The peer process, already proved, maps the far side.
    Shared(End),
    Mirrored {
        end: End,
        carrier: Arc<dyn Carrier>,
        /// Known only to the two ends of the link, and bound to the link and the connection.
        key: [u8; 32],
    },
}

impl Pipe {
    #[inline]
    pub fn end(&self) -> &End {
        match self {
            Self::Shared(end) | Self::Mirrored { end, .. } => end,
        }
    }

    pub fn transport(&self) -> Transport {
        match self {
            Self::Shared(_) => Transport::Shm,
            Self::Mirrored { .. } => Transport::Rdma,
        }
    }

    /// Tells a peer that may already have the pipe not to wait for us.
    pub fn decline(self) {
        self.end().publish_status(Status {
            stopped_at: Some(0),
            closing: true,
            done: true,
            ..Status::default()
        });
        self.with_carrier(|carrier| {
            carrier.status_changed();
            carrier.close();
        });
    }

    /// Calls the carrier, if there is one.
    #[inline]
    pub fn with_carrier<R>(&self, call: impl FnOnce(&dyn Carrier) -> R) -> Option<R> {
        match self {
            Self::Shared(_) => None,
            Self::Mirrored { carrier, .. } => Some(call(&**carrier)),
        }
    }
}
