//! `shutdown`, `close` and the end of the process.

use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use super::control::Control;
use super::returning::{HANDOVER_PATIENCE, wait_until};
use super::table::{self, POOL};
use super::{Direction, Kind, Session, Socket, replay, service};
use crate::report::{Reason, Transport};
use crate::stream::{ReadFrom, STOP_PATIENCE, Stream};
use crate::sys::sync::lock;
use crate::sys::{PrivateFd, contained, tcp};

/// How long a closed socket may take to finish its replay in the background, as the kernel's
/// orphans may.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Closing {
    /// The program has called `shutdown` for writing.
    pub has_shut_writes: bool,
    pub has_shut_reads: bool,
    /// The FIN has yet to follow the replay.
    pub is_fin_owed: bool,
    /// When a closed socket sends its FIN, even if the peer's last word has not come.
    pub fin_due: Option<Instant>,
    /// The program has closed its last descriptor, and the rest must be done by this time.
    pub until: Option<Instant>,
    /// The program closed the socket with bytes unread, which the peer must see as a reset.
    pub must_reset: bool,
    /// What carried the stream when it began to close.
    pub transport: Transport,
    /// A line with no bytes would add nothing to the report.
    pub was_reported: bool,
}

impl Control {
    pub fn send_owed_fin(&mut self, fd: BorrowedFd, now: Instant) {
        self.closing.is_fin_owed |= self.closing.fin_due.take_if(|due| now >= *due).is_some();
        if self.stream().is_none_or(Stream::has_sender_returned)
            && std::mem::take(&mut self.closing.is_fin_owed)
        {
            let _ = rustix::net::shutdown(fd, rustix::net::Shutdown::Write);
        }
    }

    fn note_transport(&mut self) {
        for direction in [Direction::Out, Direction::In] {
            if self.transport(direction) != Transport::Tcp {
                self.closing.transport = self.transport(direction);
            }
        }
    }

    /// Starts the return of a socket that this process will not use again.
    fn begin_closing(&mut self, socket: &Socket) {
        self.note_transport();
        if self.courtship.is_on() {
            self.reason = self.reason.or(Some(Reason::NoPeer));
        }
        // Another holder may still read them; the peer's replay then meets an open socket.
        self.closing.must_reset = self.has_unread_bytes() && self.is_sole_holder(socket);
        self.leave(None);
        self.advance(socket, Instant::now());
    }

    fn is_sole_holder(&self, socket: &Socket) -> bool {
        !socket.is_shared() && !self.may_be_held_elsewhere
    }

    /// Whether the kernel could close the socket now, and nothing be lost or sent astray.
    fn can_close(&self) -> bool {
        // A reset drops what TCP has not sent, too. Two such closers would wait for each other.
        if self.closing.must_reset && self.stream().is_some_and(Stream::is_replaying) {
            return true;
        }
        let is_on_rdma = self
            .engagement
            .as_ref()
            .is_some_and(|engagement| engagement.session.is_on_rdma());
        let awaits_replay = self.is_owed_bytes()
            && self
                .stream()
                .is_some_and(|stream| stream.read_from() != ReadFrom::Ring);
        (!is_on_rdma || self.stream().is_some_and(Stream::is_orphaned))
            && self.stream().is_none_or(Stream::has_sender_returned)
            && (self.closing.must_reset || !awaits_replay)
    }

    /// Ends a closed socket if its time has come, and says whether it has.
    pub fn finish_closing(&mut self, socket: &Socket) -> bool {
        let Some(until) = self.closing.until else {
            return false;
        };
        if !self.can_close() && Instant::now() < until {
            return false;
        }
        contained(|| {
            self.part(socket);
            self.inform_forecast(socket);
            self.report(socket);
        });
        (self.kind, self.hidden, self.closing.until) = (Kind::Vacant, None, None);
        self.fds.clear();
        true
    }

    /// Leaves the socket to the kernel, ready or not.
    fn part(&mut self, socket: &Socket) {
        // The peer, or another holder, would otherwise never learn what it has missed.
        let is_unsent = self
            .stream()
            .is_some_and(|stream| !stream.has_sender_returned());
        // Another holder would also read again what the program has had from a frozen ring.
        let is_unread =
            self.has_unread_bytes() || (self.is_owed_bytes() && !self.is_sole_holder(socket));
        if (is_unread || is_unsent) && !self.closing.must_reset {
            self.abort(socket, Reason::ReturnFailed);
        }
        self.disengage(socket, Instant::now());
        if let (true, Some(fd)) = (self.closing.must_reset, self.fd()) {
            replay::reset_on_close(fd);
        }
    }

    /// The service thread watches the socket by a descriptor that has just been replaced.
    fn rewatch(&mut self, socket: &Socket, before: Option<BorrowedFd>) {
        if let (Some(engagement), Some(before), Some(now)) = (&self.engagement, before, self.fd()) {
            engagement.service.unwatch(socket, before);
            if engagement.service.watch(socket, now).is_err() {
                tcp::reset(now);
            }
        }
    }

    fn own_linger(&mut self, fd: BorrowedFd) -> Option<i32> {
        self.engagement.as_mut()?.books.guard.own_seconds(fd)
    }
}

/// The process is about to end or to run another program. Every byte that it wrote must be in the
/// kernel first. The caller has paused the service.
pub fn part_from_all(is_exit: bool) {
    let sockets = POOL.all();
    let now = Instant::now();
    for socket in &sockets {
        socket.let_peer_drain(now, |_| false);
    }
    for &socket in &sockets {
        socket.update(|control| {
            control.begin_closing(socket);
            // A failed `exec` goes on with its sockets.
            control.closing.must_reset &= is_exit;
            control.courtship.put_off(HANDOVER_PATIENCE);
        });
    }
    wait_until(HANDOVER_PATIENCE, || {
        sockets.iter().all(|socket| {
            !socket.is_engaged() || socket.update(|control| control.can_close()).unwrap_or(true)
        })
    });
    for &socket in &sockets {
        socket.update(|control| {
            if !is_exit {
                control.force_return(socket);
            }
            control.part(socket);
            control.report(socket);
        });
    }
}

impl Socket {
    /// Gives a peer that is reading a moment from `since` to empty the ring, which is quicker than
    /// a replay.
    fn let_peer_drain(&self, since: Instant, is_in_event_loop: impl FnOnce(&Session) -> bool) {
        let Some(session) = self.session() else {
            return;
        };
        let is_eager = self.is_eager();
        let (least, stall) = (
            if is_eager { 1 } else { 16 << 10 },
            if session.is_on_rdma() { 50 } else { 5 },
        );
        let grace = match (is_in_event_loop(&session), is_eager) {
            // Other streams wait behind the call.
            (true, _) => 1,
            (false, true) => 250,
            (false, false) => 2 * stall,
        };
        let (until, stall) = (
            since + Duration::from_millis(grace),
            Duration::from_millis(stall),
        );
        let end = session.end();
        let is_drained = || {
            end.published().wrapping_sub(end.acknowledged()) < least
                || self.writer.0.lock().is_none()
        };
        while !is_drained() && Instant::now() < until {
            let before = end.acknowledged();
            if !wait_until(
                stall.min(until.saturating_duration_since(Instant::now())),
                || end.acknowledged() != before || is_drained(),
            ) {
                return;
            }
        }
    }

    /// `shutdown`. Says whether the kernel's own call should follow now.
    pub fn shut_down(&'static self, reads: bool, writes: bool) -> bool {
        if reads {
            self.keep_on_tcp_everywhere();
        }
        if writes {
            self.claim(Direction::Out);
            self.let_peer_drain(Instant::now(), Session::is_nonblocking);
        }
        let is_deferred = self.update(|control| {
            control.note_transport();
            control.closing.has_shut_writes |= writes;
            if reads {
                control.closing.has_shut_reads = true;
                control.leave(None);
            } else if let Some(engagement) = &mut control.engagement {
                engagement.hold = None;
                engagement.stream.iter_mut().for_each(Stream::leave_sending);
            }
            control.advance(self, Instant::now());
            let defers = !reads
                && control
                    .stream()
                    .is_some_and(|stream| !stream.has_sender_returned());
            control.closing.is_fin_owed |= defers;
            defers
        });
        if reads {
            let is_left = |control: &mut Control| {
                control.stream().is_none_or(|stream| {
                    stream.has_sender_returned()
                        && (stream.has_receiver_returned() || stream.read_from() == ReadFrom::Ring)
                })
            };
            if !wait_until(HANDOVER_PATIENCE, || self.update(is_left).unwrap_or(true)) {
                self.abandon();
            }
        }
        is_deferred != Some(true)
    }

    /// The program is about to close one of the socket's descriptors, which has left the table.
    pub fn close_descriptor(&'static self, fd: RawFd) {
        let mut control = lock(&self.control);
        let is_last = control.fds == [fd];
        let is_simple =
            control.engagement.is_none() && !control.courtship.is_on() && !self.is_shared();
        if is_last && is_simple && control.registrations.is_empty() && !crate::report::wanted() {
            control.inform_forecast(self);
            control.fds.clear();
            drop(control);
            return table::recycle(self);
        }
        let watchers: Vec<_> = control
            .registrations
            .iter()
            .filter(|watch| watch.fd == fd)
            .map(|watch| watch.set)
            .collect();
        let is_engaged = control.engagement.is_some();
        drop(control);
        if !is_last && !watchers.is_empty() {
            // The kernel goes on reporting such a registration, and nobody can name it any more.
            self.pin(Reason::KernelOnlyCall(
                "close of a duplicate that is in an epoll set",
            ));
        }
        for set in watchers {
            set.forget(fd, self, is_last && is_engaged);
        }
        if is_last {
            self.close_last(fd)
        } else {
            self.close_duplicate(fd)
        }
    }

    fn close_duplicate(&'static self, fd: RawFd) {
        self.update(|control| {
            let before = control.fd();
            control.fds.retain(|&other| other != fd);
            control.rewatch(self, before);
            if control.fds.is_empty() {
                // Another thread closed the other duplicate meanwhile.
                control.fds.push(fd);
                control.begin_closing(self);
                control.closing.until = Some(Instant::now());
            } else if before.is_some_and(|before| std::os::fd::AsRawFd::as_raw_fd(&before) == fd)
                && control.engagement.is_none()
            {
                // A search knows the socket by that number.
                control.courtship.call_off();
            }
        });
    }

    fn close_last(&'static self, fd: RawFd) {
        self.let_peer_drain(Instant::now(), Session::is_nonblocking);
        let is_handed_off = self.update(|control| {
            control.begin_closing(self);
            let (now, before) = (Instant::now(), control.fd());
            if !control.can_close() {
                let lingers = before
                    .is_some_and(|fd| control.own_linger(fd).is_some_and(|seconds| seconds > 0));
                control.hidden = before
                    .filter(|_| !lingers && !service::is_paused())
                    .and_then(|fd| PrivateFd::duplicate(fd).ok());
                if control.hidden.is_none() {
                    return false;
                }
                control.rewatch(self, before);
                control.fds.retain(|&other| other != fd);
                let is_orderly = control.is_sole_holder(self)
                    && !control.closing.must_reset
                    && before.is_some_and(|fd| control.own_linger(fd).is_none());
                control.closing.fin_due = is_orderly.then(|| now + STOP_PATIENCE);
            }
            control.closing.until = Some(now + ORPHAN_PATIENCE);
            true
        });
        if is_handed_off != Some(true) {
            wait_until(HANDOVER_PATIENCE, || {
                self.update(|control| control.can_close()).unwrap_or(true)
            });
            self.update(|control| control.closing.until = Some(Instant::now()));
        }
    }

    /// The descriptor was closed past the hooks, and its number is now something else's.
    pub fn lose_descriptor(&'static self, fd: RawFd) {
        let watchers = lock(&self.control).registrations.clone();
        watchers
            .iter()
            .filter(|watch| watch.fd == fd)
            .for_each(|watch| watch.set.forget(fd, self, false));
        self.update(|control| {
            control.fds.retain(|&other| other != fd);
            control.courtship.call_off();
            if control.fds.is_empty() {
                control.disengage(self, Instant::now());
                control.closing.until = Some(Instant::now());
            }
        });
    }
}
