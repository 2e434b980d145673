//! Connects the state machine to the real socket and pipe.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::net::{RecvFlags, recv};

use super::replay::{self, Guard};
use super::writing::Writer;
use super::{Both, Direction, Session, Socket};
use crate::stream::{FRAME_SIZE, Io, Status, TcpBroken, TcpState};
use crate::sys::real;
use crate::sys::tcp::{self, Phase};
use crate::transport::ring::Producer;

/// What the wiring keeps from one step to the next.
#[derive(Default)]
pub(super) struct Books {
    pub tcp: TcpState,
    /// TCP may have bytes that no step has looked at.
    pub has_tcp_news: bool,
    pub guard: Guard,
    /// The ring's producer, from when writes stop until the replay ends.
    pub stopped: Option<Producer>,
    /// The outgoing ring's bytes that the pipe delivered, once the rest are replayed.
    pub delivered: Option<u64>,
    /// The kernel has moved bytes that the hooks did not see.
    pub is_miscounted: bool,
}

pub(super) struct Wiring<'a> {
    pub socket: &'a Socket,
    pub session: &'a Arc<Session>,
    pub fd: BorrowedFd<'a>,
    pub books: &'a mut Books,
    pub uncounted: &'a mut Both<u64>,
    /// No epoll set leaves the socket to the kernel.
    pub are_sets_ours: bool,
    /// The stream is to switch before it has shown how it is used.
    pub is_eager: bool,
}

impl Wiring<'_> {
    /// A direction's position, if no thread is in the kernel and the hooks saw all of its bytes.
    fn accounted_position(&mut self, direction: Direction) -> Option<u64> {
        if !self.are_sets_ours
            || self.books.is_miscounted
            || self.socket.has_parked_threads(direction)
        {
            return None;
        }
        let positions = tcp::positions(self.fd).ok()?;
        let counted = self.socket.tcp_bytes[direction]
            .load(SeqCst)
            .wrapping_add(self.uncounted[direction]);
        let agrees = match (direction, positions.phase) {
            (Direction::Out, Phase::Established | Phase::ReadClosed) => {
                positions.has_written(counted)
            }
            (Direction::In, Phase::Established | Phase::WriteClosed | Phase::ReadClosed) => {
                positions.consumed == counted
            }
            _ => return None,
        };
        self.books.is_miscounted = !agrees;
        agrees.then_some(counted)
    }

    fn account(&mut self, direction: Direction, bytes: usize) {
        self.uncounted[direction] = self.uncounted[direction].wrapping_add(bytes as u64);
    }

    fn send(&mut self, bytes: &[u8]) -> Result<usize, TcpBroken> {
        match replay::send_now(self.fd, bytes) {
            Ok(sent) => {
                self.account(Direction::Out, sent);
                replay::push(self.fd);
                Ok(sent)
            }
            Err(error) => {
                self.socket.keep_error(error);
                Err(TcpBroken)
            }
        }
    }

    /// A read of an empty queue would take the error that the program is owed.
    fn has_tcp_bytes(&self) -> bool {
        rustix::io::ioctl_fionread(self.fd).is_ok_and(|unread| unread > 0)
    }
}

impl Io for Wiring<'_> {
    fn peer_status(&mut self) -> Status {
        self.session.end().far_status()
    }

    fn publish(&mut self, status: Status) {
        if status.drained && self.session.is_on_rdma() && status.stopped_at.is_none() {
            // Before the peer can answer with its TOKEN.
            self.session.hide_tcp_input();
        }
        self.session.end().publish_status(status);
        self.session
            .pipe
            .with_carrier(|carrier| carrier.status_changed());
    }

    fn has_hung_up(&mut self) -> bool {
        self.session.is_on_rdma() && self.session.end().has_far_side_hung_up()
    }

    fn tcp_state(&mut self) -> TcpState {
        self.books.tcp
    }

    fn switch_writes(&mut self) -> Option<u64> {
        let written = self.accounted_position(Direction::Out)?;
        replay::push(self.fd);
        *self.socket.writer.0.lock() =
            Some(Writer::new(self.session, replay::early_window(self.fd)));
        Some(written)
    }

    fn widen_window(&mut self) {
        self.socket.set_window(replay::full_window(self.fd));
        self.session.announce();
    }

    fn release(&mut self) {
        self.session.pipe.with_carrier(|carrier| carrier.release());
    }

    fn stop_writes(&mut self) -> u64 {
        self.books.stopped = self
            .socket
            .writer
            .0
            .lock()
            .take()
            .map(Writer::into_producer);
        let head = self.books.stopped.as_ref().map_or(0, Producer::head);
        if head != self.session.end().acknowledged() {
            self.books.guard.raise(self.fd);
        }
        head
    }

    fn freeze_outgoing(&mut self) -> u64 {
        self.session.end().freeze_outgoing()
    }

    fn send_frame(&mut self, frame: [u8; FRAME_SIZE]) -> Result<(), TcpBroken> {
        if self.send(&frame)? < FRAME_SIZE {
            tcp::reset(self.fd);
            return Err(TcpBroken);
        }
        Ok(())
    }

    fn replay(&mut self, mut at: u64) -> Result<u64, TcpBroken> {
        loop {
            let Some(Ok((start, length))) = self
                .books
                .stopped
                .as_ref()
                .map(|producer| producer.retained(at))
            else {
                // The peer asks again for bytes that it had acknowledged.
                tcp::reset(self.fd);
                return Err(TcpBroken);
            };
            if length == 0 {
                return Ok(at);
            }
            // SAFETY: the stretch lies in the session's segment, and only the kernel reads it.
            let sent = self.send(unsafe { std::slice::from_raw_parts(start, length) })?;
            at += sent as u64;
            if sent < length {
                return Ok(at);
            }
        }
    }

    fn end_replay(&mut self, from: u64) {
        self.books.stopped = None;
        self.books.delivered = Some(from);
        self.books.guard.lower(self.fd);
    }

    fn can_watch_reads(&mut self) -> bool {
        let waits_are_ours =
            self.is_eager || !self.session.is_nonblocking() || self.socket.are_waits_ours();
        waits_are_ours && self.accounted_position(Direction::In).is_some()
    }

    fn tcp_consumed(&mut self) -> u64 {
        self.socket.tcp_bytes[Direction::In]
            .load(SeqCst)
            .wrapping_add(self.uncounted[Direction::In])
    }

    fn peek_tcp(&mut self, front: &mut [u8; FRAME_SIZE], only_if_noticed: bool) -> usize {
        if only_if_noticed && !std::mem::take(&mut self.books.has_tcp_news) {
            return 0;
        }
        if !self.has_tcp_bytes() {
            return 0;
        }
        recv(self.fd, front, RecvFlags::PEEK | RecvFlags::DONTWAIT).map_or(0, |(length, _)| length)
    }

    fn discard_tcp(&mut self, count: u64) -> u64 {
        let (fd, flags) = (self.fd.as_raw_fd(), libc::MSG_TRUNC | libc::MSG_DONTWAIT);
        // SAFETY: with `MSG_TRUNC`, TCP writes to no buffer.
        let discard = || unsafe {
            real::syscall(
                libc::SYS_recvfrom,
                fd.into(),
                0,
                count as _,
                flags.into(),
                0,
                0,
            )
        };
        let discarded = if self.has_tcp_bytes() {
            real::checked(discard).unwrap_or(0)
        } else {
            0
        };
        self.account(Direction::In, discarded);
        // Whatever follows has had its edge already.
        self.books.has_tcp_news = true;
        discarded as u64
    }

    fn unread(&mut self) -> u64 {
        self.session.end().unread()
    }

    fn is_incoming_frozen(&mut self) -> bool {
        self.session.end().is_incoming_frozen()
    }

    fn freeze_incoming(&mut self) -> u64 {
        self.session.end().freeze_incoming()
    }
}
