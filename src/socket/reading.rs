//! The program's reads from an engaged socket.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::io::Errno;

use super::control::Control;
use super::engagement::Engagement;
use super::pacing::{Pacing, QuickWait};
use super::table::SOCKETS;
use super::{Direction, Parked, Session, Socket};
use crate::report::Reason;
use crate::stream::{ReadFrom, Stream, TcpState};
use crate::sys::sync::lock;
use crate::sys::{Buffers, Critical, tcp};
use crate::transport::ring::{Consumer, Corrupt, PIECE};

pub(super) struct Reader {
    consumer: Consumer,
    session: Arc<Session>,
    pacing: Pacing,
    quick_wait: QuickWait,
}

impl Reader {
    pub fn new(session: &Arc<Session>) -> Self {
        Self {
            consumer: Consumer::new(session.end().clone()),
            session: Arc::clone(session),
            pacing: Pacing::default(),
            quick_wait: QuickWait::default(),
        }
    }

    #[inline(always)]
    fn read(&mut self, buffers: &mut Buffers, flags: c_int) -> Result<usize, Corrupt> {
        let (known, wanted) = (self.consumer.known(), buffers.remaining());
        if known < wanted && self.session.is_on_rdma() {
            self.consumer.available(wanted)?;
        } else if known < wanted {
            let has_answered = self.session.take_answer();
            if has_answered
                && known == 0
                && flags & libc::MSG_DONTWAIT == 0
                && !self.session.is_nonblocking()
            {
                self.quick_wait.wait(|| self.session.end().has_news());
            }
            let look = || {
                self.consumer
                    .available(wanted)
                    .map(|_| self.consumer.known() - known)
            };
            self.pacing.pace(has_answered, look)?;
        }
        let available = self.consumer.known().min(wanted);
        if flags & libc::MSG_PEEK != 0 {
            copy(&self.consumer, 0, buffers, available, flags);
            return Ok(available);
        }
        let mut read = 0;
        while read < available {
            let (length, mut rest) = ((available - read).min(PIECE), *buffers);
            copy(&self.consumer, 0, &mut rest, length, flags);
            if self.consumer.consume(length).is_err() {
                break;
            }
            (*buffers, read) = (rest, read + length);
            self.session.pipe.with_carrier(|carrier| carrier.consumed());
        }
        Ok(read)
    }
}

/// Gives the program `length` available bytes, from `skip` bytes past the tail.
#[inline(always)]
fn copy(consumer: &Consumer, mut skip: usize, buffers: &mut Buffers, length: usize, flags: c_int) {
    buffers.take(length, |to, stretch| {
        if flags & libc::MSG_TRUNC == 0 {
            // SAFETY: `Buffers` holds the program's writable memory.
            unsafe { consumer.peek(skip, to, stretch) };
        }
        skip += stretch;
    });
}

/// What a read that the ring did not satisfy should do next.
pub enum ReadStep {
    Retry,
    /// Make the real call.
    Kernel(Parked),
    /// TCP answered without waiting. The buffers have moved on past any bytes.
    Answered(Result<usize, Errno>),
    /// The buffers have had this many bytes from a frozen ring.
    Leftovers(usize),
    /// Wait for input, as the socket's mode allows.
    Empty(Arc<Session>),
}

impl Socket {
    /// Reads what the ring has. Reads nothing unless the stream is on it.
    #[inline(always)]
    pub fn read_ring(
        &'static self,
        critical: &Critical,
        fd: RawFd,
        buffers: &mut Buffers,
        flags: c_int,
    ) -> usize {
        let mut guard = self.reader.0.lock_often(critical);
        let Some(reader) = guard.as_mut().filter(|_| SOCKETS.holds(fd, self)) else {
            return 0;
        };
        let mut read = reader.read(buffers, flags);
        if read == Ok(0)
            && reader
                .session
                .pipe
                .with_carrier(|carrier| carrier.poll())
                .is_some()
        {
            read = reader.read(buffers, flags);
        }
        drop(guard);
        read.unwrap_or_else(|Corrupt| {
            self.update(|control| control.abort(self, Reason::ProtocolViolation));
            0
        })
    }

    pub fn next_read_step(
        &'static self,
        critical: &Critical,
        buffers: &mut Buffers,
        flags: c_int,
    ) -> ReadStep {
        if let Some(parked) = self.park(Direction::In) {
            return ReadStep::Kernel(parked);
        }
        if let Some(reader) = self
            .reader
            .0
            .lock_often(critical)
            .as_ref()
            .filter(|reader| reader.session.is_reading_steadily())
        {
            return ReadStep::Empty(Arc::clone(&reader.session));
        }
        self.advance();
        self.update(|control| control.read_tcp(self, buffers, flags))
            .unwrap_or(ReadStep::Retry)
    }

    /// Whether the peer has put bytes in the ring that the program has not consumed.
    pub fn has_ring_input(&self) -> bool {
        self.session()
            .is_some_and(|session| session.end().unread() != 0)
    }

    /// `FIONREAD`, or `None` where the kernel knows.
    pub fn unread(&'static self) -> Option<usize> {
        self.session()?.pipe.with_carrier(|carrier| carrier.poll());
        self.advance();
        let control = lock(&self.control);
        let (fd, engagement) = (control.fd()?, control.engagement.as_ref()?);
        let end = engagement.session.end();
        let in_ring = end.arrived().saturating_sub(end.consumed());
        Some(match engagement.read_from() {
            ReadFrom::Tcp if end.is_incoming_frozen() => rustix::io::ioctl_fionread(fd).ok()?,
            ReadFrom::Tcp => rustix::io::ioctl_fionread(fd).ok()? + in_ring,
            ReadFrom::Ring => in_ring,
            ReadFrom::Nowhere => engagement.leftovers(),
        } as usize)
    }
}

impl Control {
    fn read_leftovers(&mut self, socket: &Socket, buffers: &mut Buffers, flags: c_int) -> ReadStep {
        let Some(Engagement {
            session,
            stream: Some(stream),
            ..
        }) = &mut self.engagement
        else {
            return ReadStep::Retry;
        };
        let mut consumer = Consumer::at_tail(session.end().clone());
        let skip = stream.leftovers_read() as usize;
        let available = consumer.available(skip + buffers.remaining());
        let Ok(length @ 1..) = available.map(|bytes| bytes.saturating_sub(skip)) else {
            self.abort(socket, Reason::ProtocolViolation);
            return ReadStep::Retry;
        };
        copy(&consumer, skip, buffers, length, flags);
        if flags & libc::MSG_PEEK == 0 {
            stream.take_leftovers(length as u64);
            self.advance(socket, Instant::now());
        }
        ReadStep::Leftovers(length)
    }

    /// Reads TCP without waiting, so that no thread is ever in the kernel when a switch comes.
    fn read_tcp(
        &mut self,
        socket: &'static Socket,
        buffers: &mut Buffers,
        flags: c_int,
    ) -> ReadStep {
        let (Some(fd), Some(engagement)) = (self.fd(), &mut self.engagement) else {
            return ReadStep::Retry;
        };
        let session = Arc::clone(&engagement.session);
        match engagement.read_from() {
            ReadFrom::Tcp
                if engagement
                    .stream
                    .as_ref()
                    .is_some_and(Stream::has_receiver_returned) =>
            {
                return ReadStep::Kernel(Parked::new(socket, Direction::In));
            }
            ReadFrom::Tcp => {}
            ReadFrom::Nowhere if engagement.leftovers() > 0 && buffers.remaining() > 0 => {
                return self.read_leftovers(socket, buffers, flags);
            }
            // The ring was frozen after the last step looked.
            ReadFrom::Ring
                if session.end().is_incoming_frozen() && engagement.books.tcp == TcpState::Open =>
            {
                return ReadStep::Retry;
            }
            ReadFrom::Ring | ReadFrom::Nowhere => return ReadStep::Empty(session),
        }
        let events = tcp::events(fd);
        let has_ended = events & (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) != 0;
        let is_unwanted = engagement.stream.is_none()
            && events & libc::POLLIN != 0
            && !engagement.books.has_tcp_news;
        if (has_ended && engagement.books.tcp == TcpState::Open) || is_unwanted {
            // The state machine speaks first: the ring may hold more, or bytes may be missing.
            engagement.notice_tcp(events);
            self.advance(socket, Instant::now());
            return ReadStep::Retry;
        }
        if events & (libc::POLLIN | libc::POLLERR | libc::POLLHUP) == 0 {
            return ReadStep::Empty(session);
        }
        let is_peek = flags & libc::MSG_PEEK != 0;
        let result = buffers.try_tcp(libc::SYS_recvmsg, fd, usize::MAX, flags);
        match result {
            Err(Errno::AGAIN) => return ReadStep::Empty(session),
            Ok(length) => {
                if flags & (libc::MSG_PEEK | libc::MSG_TRUNC) == 0 {
                    let offset = socket.tcp_bytes[Direction::In].load(SeqCst);
                    self.sample(Direction::In, offset, *buffers, length);
                }
                buffers.take(length, |_, _| ());
            }
            Err(_) => {}
        }
        ReadStep::Answered(if is_peek {
            result
        } else {
            socket.count(Direction::In, result, None)
        })
    }
}
