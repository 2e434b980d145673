//! An engaged socket: starting a session, stepping its state machine, and ending it.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use super::control::Control;
use super::reading::Reader;
use super::service::Service;
use super::session::View;
use super::watchdog::{Verdict, Watchdog};
use super::wiring::{Books, Wiring};
use super::{Both, Direction, Kind, Session, Socket, replay};
use crate::config::Policy;
use crate::report::{ByteCounts, Reason, Transport};
use crate::stream::{Fatal, Marks, ReadFrom, STOP_PATIENCE, Stream, TcpState, WriteTo};
use crate::sys::sync::lock;
use crate::sys::{self, tcp};
use crate::transport::Pipe;

/// Keeps writes off TCP while a pipe is on its way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    pub until: Instant,
    /// Writes wait even on a non-blocking socket, as the program has every right to expect room.
    /// Otherwise the socket looks full.
    pub is_eager: bool,
}

pub(super) struct Engagement {
    pub session: Arc<Session>,
    pub service: Arc<Service>,
    /// `None` until there is a peer.
    pub stream: Option<Stream>,
    pub hold: Option<Hold>,
    /// The bytes that the program had read when it last wrote past a hold.
    pub passed_hold_at: Option<u64>,
    /// As of the last view that waiters were shown.
    was_held_eagerly: bool,
    pub books: Books,
    watchdog: Option<Watchdog>,
    /// When the service thread will next look unasked.
    pub scheduled: Option<Instant>,
    /// Both directions are back, and the peer has until then to get our last status.
    parting_until: Option<Instant>,
    pub began: Instant,
}

impl Engagement {
    pub fn leave(&mut self, reason: Option<Reason>) {
        self.hold = None;
        if let Some(stream) = &mut self.stream {
            stream.leave(reason);
        }
    }

    pub fn read_from(&self) -> ReadFrom {
        self.stream
            .as_ref()
            .map_or(ReadFrom::Tcp, Stream::read_from)
    }

    /// How many bytes the program may read from a frozen ring.
    pub fn leftovers(&self) -> u64 {
        self.unread_if(Stream::offers_leftovers)
    }

    /// The incoming ring's bytes that the program has not had, if the stream `counts` them.
    pub fn unread_if(&self, counts: fn(&Stream) -> bool) -> u64 {
        let stream = self.stream.as_ref().filter(|stream| counts(stream));
        stream.map_or(0, |stream| {
            (self.session.end().unread()).saturating_sub(stream.leftovers_read())
        })
    }

    pub fn write_to(&self) -> WriteTo {
        match self.stream.as_ref().map_or(WriteTo::Tcp, Stream::write_to) {
            WriteTo::Tcp if self.hold.is_some() => WriteTo::Nowhere,
            sink => sink,
        }
    }

    /// A socket that has just been writable or answered cannot be full, so a little may go on TCP.
    pub fn may_pass_hold(&self, socket: &Socket) -> bool {
        self.hold.is_some_and(|hold| !hold.is_eager)
            && self.passed_hold_at != Some(socket.tcp_bytes[Direction::In].load(Relaxed))
    }

    pub fn transport(&self, direction: Direction) -> Transport {
        let is_fast = match direction {
            Direction::Out => self.stream.as_ref().is_some_and(Stream::is_sending),
            Direction::In => self.read_from() == ReadFrom::Ring,
        };
        if is_fast {
            self.session.pipe.transport()
        } else {
            Transport::Tcp
        }
    }

    /// Adds the bytes that went through this session's rings.
    pub fn count(&self, direction: Direction, counts: &mut ByteCounts) {
        let (end, transport) = (self.session.end(), self.session.pipe.transport());
        match direction {
            Direction::Out => {
                let delivered = self.books.delivered.unwrap_or(end.published());
                counts.add(transport, delivered);
                counts.add(Transport::Tcp, end.published().saturating_sub(delivered));
            }
            Direction::In => {
                let leftovers = self.stream.as_ref().map_or(0, Stream::leftovers_read);
                counts.add(transport, end.consumed().saturating_add(leftovers));
            }
        }
    }

    pub fn reread_options(&self, socket: &Socket, fd: BorrowedFd) {
        self.session.read_options(fd);
        if self.transport(Direction::Out) != Transport::Tcp {
            socket.set_window(replay::full_window(fd));
            self.session.announce();
        }
    }

    /// Takes in `poll` events of the TCP socket.
    pub fn notice_tcp(&mut self, events: i16) {
        let state = match events {
            _ if events & libc::POLLERR != 0 => TcpState::Reset,
            _ if events & (libc::POLLRDHUP | libc::POLLHUP) != 0 => TcpState::Finished,
            _ => TcpState::Open,
        };
        self.books.tcp = self.books.tcp.max(state);
        if events & !(libc::POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND) != 0 {
            self.books.has_tcp_news = true;
            self.session.tcp_input_edges.fetch_add(1, SeqCst);
        }
        // Under an eager hold nothing has been written, so room is no news.
        let shows_tcp = self.write_to() == WriteTo::Tcp;
        if state != TcpState::Open || (events & libc::POLLOUT != 0 && shows_tcp) {
            self.session.output_edges.fetch_add(1, SeqCst);
        }
    }

    /// The program is about to write to a ring that was idle.
    pub fn wake_watchdog(&mut self, fd: BorrowedFd) {
        // On shared memory the ring outlives us.
        if self.session.is_on_rdma() {
            self.books.guard.raise(fd);
        }
        self.watchdog = Some(Watchdog::new());
    }

    fn tick(&mut self, socket: &Socket, fd: BorrowedFd, now: Instant) {
        let watchdog = self.watchdog.as_mut();
        match watchdog.map(|watchdog| watchdog.tick(&self.session, now)) {
            Some(Verdict::ReaderStalled) => self.leave(Some(Reason::ReaderStalled)),
            Some(Verdict::Idle) if socket.rest_writer() => {
                self.watchdog = None;
                self.books.guard.lower(fd);
            }
            _ => {}
        }
    }

    fn release_hold(&mut self) {
        if self.hold.take().is_some() {
            self.session.announce();
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let stream = self.stream.as_ref().and_then(Stream::deadline);
        let watchdog = self.watchdog.as_ref().map(|watchdog| watchdog.due);
        [
            stream,
            watchdog,
            self.hold.map(|hold| hold.until),
            self.parting_until,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn is_over(&mut self, expects_peer: bool, now: Instant) -> bool {
        let Some(stream) = &self.stream else {
            // A reader asleep in the kernel could not get ready for a peer that comes late.
            return self.hold.is_none() && (!expects_peer || self.books.has_tcp_news);
        };
        stream.has_returned()
            && (self.session.end().has_far_side_hung_up()
                || self
                    .session
                    .pipe
                    .with_carrier(|carrier| carrier.is_status_delivered())
                    .unwrap_or(true)
                || now >= *self.parting_until.get_or_insert(now + STOP_PATIENCE))
    }

    /// Lets the program's calls and waits follow the state machine.
    fn show(&mut self, socket: &Socket, is_fin_owed: bool) {
        let read_from = self.read_from();
        if self.session.is_reading_ring() != (read_from == ReadFrom::Ring) {
            *socket.reader.0.lock() =
                (read_from == ReadFrom::Ring).then(|| Reader::new(&self.session));
        }
        // An eager hold is invisible, and a write after `shutdown` fails without waiting.
        let is_held_eagerly = self.hold.is_some_and(|hold| hold.is_eager);
        let may_have_written = !std::mem::replace(&mut self.was_held_eagerly, is_held_eagerly);
        let looks_like_tcp = is_fin_owed || is_held_eagerly || self.may_pass_hold(socket);
        let write_to = if looks_like_tcp {
            WriteTo::Tcp
        } else {
            self.write_to()
        };
        let view = View::new(read_from, write_to, self.books.tcp != TcpState::Open)
            .with_leftovers(self.leftovers() > 0);
        self.session.show(view, may_have_written);
    }
}

impl Control {
    /// Starts a session, in place of any that stands in. Without a peer, `pipe` is unconnected.
    pub fn engage(
        &mut self,
        socket: &Socket,
        service: &Arc<Service>,
        pipe: Pipe,
        has_peer: bool,
        hold: Option<Hold>,
    ) {
        let now = Instant::now();
        let session = self.fd().map(|fd| (fd, Arc::new(Session::new(pipe, fd))));
        let (Some((fd, session)), Kind::Stream(role, _)) = (session, self.kind) else {
            return;
        };
        socket.read_ancillary_options(fd);
        let ticket = service.ticket(socket);
        let replaced = self.engagement.take();
        let may_switch = socket
            .custody
            .cell()
            .map_or(Some(Both([true; 2])), |cell| cell.engage(ticket, false));
        if let (Some(cell), true) = (socket.custody.cell(), has_peer) {
            cell.has_met_peer.store(true, Relaxed);
        }
        if replaced.is_none() && service.watch(socket, fd).is_err() {
            self.pin(Reason::Resources);
        }
        session.end().subscribe(ticket);
        let marks = match &session.pipe {
            Pipe::Shared(_) => None,
            Pipe::Mirrored { key, .. } => {
                let role = role.expect("a search settles the role");
                Some(Marks::new(key, role, sys::random()))
            }
        };
        let mut engagement = Engagement {
            session: Arc::clone(&session),
            service: Arc::clone(service),
            stream: has_peer.then(|| Stream::new(marks, now)),
            hold,
            passed_hold_at: None,
            was_held_eagerly: hold.is_some_and(|hold| hold.is_eager),
            books: Books {
                tcp: replaced
                    .as_ref()
                    .map_or(TcpState::Open, |old| old.books.tcp),
                ..Books::default()
            },
            watchdog: None,
            scheduled: None,
            parting_until: None,
            began: now,
        };
        if self.pin.is_some() {
            engagement.leave(self.pin);
        }
        match (may_switch, &mut engagement.stream) {
            (None, _) => engagement.leave(Some(Reason::SharedByProcesses)),
            (Some(may_switch), Some(stream)) => {
                if !may_switch[Direction::Out] || self.closing.has_shut_writes {
                    stream.leave_sending();
                }
                if !may_switch[Direction::In] {
                    stream.leave_receiving();
                }
            }
            (Some(_), None) => {}
        }
        self.engagement = Some(engagement);
        *lock(&socket.session) = Some(session);
        // Pairs with `Socket::park`: a thread either sees this or is seen to be parked.
        socket.engaged.store(true, SeqCst);
        self.watchers_are_behind = true;
        if let Some(replaced) = replaced {
            replaced.session.finish();
        }
    }

    /// Does all that an engaged socket can do now.
    pub fn advance(&mut self, socket: &Socket, now: Instant) {
        let Some(fd) = self.fd().filter(|_| self.engagement.is_some()) else {
            return;
        };
        if socket.custody.cell().is_some_and(|cell| cell.is_recalled()) {
            self.leave(Some(Reason::SharedByProcesses));
        }
        if let Err(Fatal(reason)) = self.step(socket, fd, now) {
            return self.abort(socket, reason);
        }
        self.send_owed_fin(fd, now);
        let Some(engagement) = &mut self.engagement else {
            return;
        };
        if engagement.is_over(self.courtship.is_eager && self.courtship.is_on(), now) {
            return self.disengage(socket, now);
        }
        engagement.show(socket, self.closing.is_fin_owed);
        if let Some(deadline) = [
            engagement.deadline(),
            self.closing.until,
            self.closing.fin_due,
        ]
        .into_iter()
        .flatten()
        .min()
            && engagement
                .scheduled
                .is_none_or(|scheduled| deadline < scheduled)
        {
            engagement.scheduled = Some(deadline);
            engagement.service.schedule(socket, deadline);
        }
    }

    fn step(&mut self, socket: &Socket, fd: BorrowedFd, now: Instant) -> Result<(), Fatal> {
        let Some(engagement) = &mut self.engagement else {
            return Ok(());
        };
        engagement.tick(socket, fd, now);
        let is_required =
            matches!(self.kind, Kind::Stream(_, Policy::Require)) && self.courtship.is_first;
        if let Some(stream) = &mut engagement.stream {
            let version = engagement.session.end().far_version();
            let mut wiring = Wiring {
                socket,
                session: &engagement.session,
                fd,
                books: &mut engagement.books,
                uncounted: &mut self.uncounted,
                are_sets_ours: self
                    .registrations
                    .iter()
                    .all(|registration| !registration.in_kernel),
                is_eager: self.courtship.is_eager,
            };
            let was_alive = !stream.has_peer_died();
            stream.advance(&mut wiring, now)?;
            let end = wiring.session.end();
            let left_unread = end.acknowledged() != end.published();
            let got_fin = wiring.books.tcp == TcpState::Finished;
            if was_alive && stream.has_peer_died() && left_unread && got_fin {
                // Its kernel did not know of the bytes that it left unread, and sent FIN for a reset.
                socket.keep_error(rustix::io::Errno::CONNRESET);
            }
            // Only now: a write that races with this step must not return before its replay.
            engagement.session.seen_version.store(version, Relaxed);
            if wiring.books.is_miscounted && stream.reason().is_none() {
                // Another holder's bytes are no reason never to try again.
                let reason = if socket.is_shared() {
                    Reason::SharedByProcesses
                } else {
                    *self.pin.get_or_insert(Reason::IoPastLibc)
                };
                stream.leave(Some(reason));
                stream.advance(&mut wiring, now)?;
            }
            if stream.write_to() != WriteTo::Ring {
                engagement.watchdog = None;
            }
            if stream.write_to() != WriteTo::Tcp || stream.has_sender_returned() {
                engagement.release_hold();
            }
        } else if engagement.hold.is_some_and(|hold| hold.is_eager) && engagement.books.has_tcp_news
        {
            // A peer that has written or closed is not waiting for us.
            let has_written = rustix::io::ioctl_fionread(fd).is_ok_and(|unread| unread > 0);
            if has_written && is_required {
                return Err(Fatal(Reason::NoPeer));
            }
            if has_written || engagement.books.tcp != TcpState::Open {
                engagement.release_hold();
            }
        }
        if engagement.hold.is_some_and(|hold| now >= hold.until) {
            if is_required {
                return Err(Fatal(self.reason.unwrap_or(Reason::NoPeer)));
            }
            engagement.release_hold();
        }
        Ok(())
    }

    /// Resets the connection: the only honest end for a stream that cannot be made whole.
    pub fn abort(&mut self, socket: &Socket, reason: Reason) {
        match self.endpoints() {
            Some(ends) => log::error!(
                "{} to {}: {reason}; the connection is reset",
                ends.local,
                ends.peer
            ),
            None => log::error!("{reason}; the connection is reset"),
        }
        if let Some(fd) = self.fd() {
            tcp::reset(fd);
        }
        self.pin = Some(reason);
        self.courtship.call_off();
        self.disengage(socket, Instant::now());
    }

    pub fn disengage(&mut self, socket: &Socket, now: Instant) {
        let Some(mut engagement) = self.engagement.take() else {
            return;
        };
        *socket.writer.0.lock() = None;
        *socket.reader.0.lock() = None;
        for direction in [Direction::Out, Direction::In] {
            engagement.count(direction, &mut self.carried[direction]);
        }
        if let Some(fd) = self.fd() {
            engagement.books.guard.lower(fd);
            engagement.service.unwatch(socket, fd);
        }
        engagement
            .session
            .pipe
            .with_carrier(|carrier| carrier.close());
        *lock(&socket.session) = None;
        socket.engaged.store(false, SeqCst);
        engagement.session.finish();
        self.watchers_are_behind = true;
        if let Some(stream) = &engagement.stream {
            self.reason = stream.reason().or(self.reason);
            let end = engagement.session.end();
            let has_carried = end.published() > 0 || end.consumed() > 0;
            if stream.reason().is_none() && has_carried {
                self.closing.transport = engagement.session.pipe.transport();
            }
            if let (Some(reason), Some(ends)) = (stream.reason(), self.endpoints) {
                log::info!("{} to {}: back on TCP: {reason}", ends.local, ends.peer);
            }
            self.courtship
                .after_session(stream.reason(), now - engagement.began, now);
        }
        if let Some(cell) = socket.custody.cell() {
            if engagement.books.is_miscounted {
                Direction::BOTH
                    .into_iter()
                    .for_each(|direction| self.rebase(socket, direction));
            }
            cell.disengage();
        }
    }
}
