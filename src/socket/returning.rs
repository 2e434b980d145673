//! Bringing a stream back to TCP, for a call that needs the kernel or for another program.

use std::time::{Duration, Instant};

use super::control::Control;
use super::table::POOL;
use super::{Kind, Socket};
use crate::report::Reason;
use crate::stream::Stream;
use crate::sys::contained;
use crate::sys::sync::lock;
use crate::transport::rdma;

/// The longest that sdpx waits for a stream to be back on TCP.
pub(super) const HANDOVER_PATIENCE: Duration = Duration::from_secs(3);
/// After this long, a program that was being started shows as a holder of its sockets.
const SPAWN_TIME: Duration = Duration::from_millis(500);

impl Control {
    pub fn stream(&self) -> Option<&Stream> {
        self.engagement.as_ref()?.stream.as_ref()
    }

    fn hand_over(&mut self) {
        self.may_be_held_elsewhere = true;
        self.courtship.put_off(SPAWN_TIME);
        self.leave(Some(Reason::HandedOver));
    }

    /// Whether the ring holds unread bytes that the kernel's socket may never get.
    pub fn is_owed_bytes(&self) -> bool {
        self.engagement
            .as_ref()
            .is_some_and(|engagement| engagement.session.end().unread() != 0)
            && self.stream().is_some_and(Stream::counts_incoming_ring)
    }

    /// Whether some of those are bytes that the program has not had.
    pub fn has_unread_bytes(&self) -> bool {
        (self.engagement.as_ref()).is_some_and(|it| it.unread_if(Stream::counts_incoming_ring) > 0)
    }

    /// Ends a return that the peer has not answered.
    pub fn force_return(&mut self, socket: &Socket) {
        if self.stream().is_some_and(|stream| !stream.has_returned()) {
            self.abort(socket, Reason::ReturnFailed);
        }
        self.disengage(socket, Instant::now());
    }
}

/// Waits, for a bounded time, until `is_done`. The work is the peer's or the service thread's.
pub(super) fn wait_until(patience: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let until = Instant::now() + patience;
    let mut pause = Duration::from_micros(20);
    while !is_done() {
        if Instant::now() >= until {
            return false;
        }
        // Unlike libc's, this sleep is no cancellation point.
        let _ = pause
            .try_into()
            .map(|pause| rustix::thread::nanosleep(&pause));
        pause = Duration::from_millis(2).min(pause * 2);
        if rdma::is_in_use() {
            contained(rdma::poll);
        }
    }
    true
}

/// Waits for sockets that are leaving to be back on TCP, and resets those that cannot be.
pub fn settle(sockets: &[&'static Socket]) {
    let mut pending: Vec<_> = sockets
        .iter()
        .filter_map(|&socket| Some((socket, socket.session()?)))
        .collect();
    wait_until(HANDOVER_PATIENCE, || {
        pending.retain(|(socket, session)| {
            socket.update(|control| {
                // No wait brings a dead peer's last bytes to TCP.
                if control.stream().is_some_and(Stream::is_orphaned) && control.is_owed_bytes() {
                    control.force_return(socket);
                }
            });
            !session.is_over()
        });
        pending.is_empty()
    });
    for (socket, session) in pending {
        socket.update(|control| {
            if !session.is_over() {
                control.force_return(socket);
            }
        });
    }
    // Another thread may have ended a session, and not yet have told the epoll sets.
    for socket in sockets {
        socket.update(|control| control.watchers_are_behind = true);
    }
}

/// Brings every stream back to TCP. The caller has paused the service, so none upgrades again.
pub fn return_all(reason: Reason) {
    let leave = |socket: &&'static Socket| {
        socket
            .update(|control| {
                if control.engagement.is_some() || control.courtship.is_on() {
                    control.leave(Some(reason));
                }
            })
            .is_some()
            && socket.is_engaged()
    };
    settle(&POOL.all().into_iter().filter(leave).collect::<Vec<_>>());
}

impl Socket {
    /// Returns the stream to TCP for good, before a call that only the kernel can serve.
    pub fn pin(&'static self, reason: Reason) {
        self.keep_on_tcp_everywhere();
        self.update(|control| control.pin(reason));
        settle(&[self]);
    }

    /// As [`Self::pin`], without waiting: the program's calls still pass through sdpx.
    pub fn pin_soon(&'static self, reason: Reason) {
        self.update(|control| control.pin(reason));
    }

    pub(super) fn keep_on_tcp_everywhere(&'static self) {
        self.custody.cell().into_iter().for_each(|cell| cell.pin());
        self.recall();
    }

    /// Returns the stream to TCP, and keeps it there until a call has had its turn.
    pub fn return_for_call(&'static self, reason: Reason) {
        lock(&self.control).courtship.put_off(SPAWN_TIME);
        self.return_now(reason);
    }

    /// As [`Self::return_now`], without waiting.
    pub fn return_soon(&'static self, reason: Reason) {
        self.update(|control| control.leave(Some(reason)));
    }

    /// Returns the stream to TCP for now.
    pub fn return_now(&'static self, reason: Reason) {
        self.recall();
        self.update(|control| control.leave(Some(reason)));
        settle(&[self]);
    }

    /// Starts the return of a stream that a new program will share. [`settle`] ends it.
    pub fn begin_hand_over(&'static self) {
        if !matches!(self.kind(), Kind::Stream(..) | Kind::Unconnected) {
            return;
        }
        self.custody.cell().into_iter().for_each(|cell| cell.lend());
        self.recall();
        self.update(Control::hand_over);
    }

    /// As [`Self::begin_hand_over`] and [`settle`], from a `vfork` child. Its descriptors are not
    /// ours, so the service thread does the work.
    pub fn hand_over_from_vfork_child(&'static self) {
        let mut control = lock(&self.control);
        control.hand_over();
        if let Some(engagement) = &control.engagement {
            engagement.service.look_at(self.index);
        }
        drop(control);
        if let Some(cell) = self.custody.cell() {
            cell.lend();
            cell.recall();
        }
        if !wait_until(HANDOVER_PATIENCE, || !self.is_engaged()) {
            lock(&self.control)
                .engagement
                .iter()
                .for_each(|engagement| engagement.service.abandon(self.index));
            wait_until(HANDOVER_PATIENCE, || !self.is_engaged());
        }
    }

    /// Ends a return that has taken too long.
    pub(super) fn abandon(&'static self) {
        self.update(|control| control.force_return(self));
    }
}
