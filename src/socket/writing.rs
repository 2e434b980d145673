//! The program's writes to an engaged socket.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::footprint::Footprint;
use super::table::SOCKETS;
use super::{Direction, Parked, Session, Socket};
use crate::stream::WriteTo;
use crate::sys::{Buffers, Critical, real};
use crate::transport::rdma::BULK_PIECE;
use crate::transport::ring::{PIECE, Producer};

/// Where a write's bytes come from.
pub enum Source<'a> {
    Memory(Buffers<'a>),
    /// As `sendfile` reads it: at `offset`, or else at the file's own position.
    File {
        fd: BorrowedFd<'a>,
        offset: Option<&'a Cell<i64>>,
        remaining: usize,
        /// Its first bytes, while none has been sent, if the proof of the stream needs them.
        head: Option<Buffers<'a>>,
    },
}

impl Source<'_> {
    #[inline]
    pub fn remaining(&self) -> usize {
        match self {
            Self::Memory(buffers) => buffers.remaining(),
            Self::File { remaining, .. } => *remaining,
        }
    }

    #[inline]
    pub fn buffers(&self) -> Option<Buffers<'_>> {
        match self {
            Self::Memory(buffers) => Some(*buffers),
            Self::File { head, .. } => *head,
        }
    }

    /// Puts up to `room` bytes.
    #[inline(always)]
    fn fill(&mut self, producer: &mut Producer, room: usize) -> Result<usize, Errno> {
        match self {
            Self::Memory(buffers) => {
                buffers.read(room, |bytes| producer.put(bytes));
                Ok(room)
            }
            Self::File {
                fd,
                offset,
                remaining,
                head,
            } => {
                *head = None;
                let length = read_file(*fd, offset.map(Cell::get), producer.spare(room))?;
                producer.advance(length);
                offset
                    .iter()
                    .for_each(|offset| offset.update(|at| at + length as i64));
                *remaining = if length == 0 { 0 } else { *remaining - length };
                Ok(length)
            }
        }
    }
}

fn read_file(
    file: BorrowedFd,
    offset: Option<i64>,
    (to, length): (*mut u8, usize),
) -> Result<usize, Errno> {
    let call = if offset.is_some() {
        libc::SYS_pread64
    } else {
        libc::SYS_read
    };
    let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
    // SAFETY: the stretch is the ring's free memory.
    real::checked(|| unsafe {
        real::syscall(
            call,
            fd.into(),
            to as _,
            length as _,
            offset.unwrap_or(0),
            0,
            0,
        )
    })
}

pub(super) struct Writer {
    producer: Producer,
    session: Arc<Session>,
    /// The watchdog is running. An idle stream has none, and its next write must start it.
    is_watched: bool,
    footprint: Footprint,
}

impl Writer {
    pub fn new(session: &Arc<Session>, window: usize) -> Self {
        Self {
            producer: Producer::new(session.end().clone(), window),
            session: Arc::clone(session),
            is_watched: false,
            footprint: Footprint::of(session),
        }
    }

    pub fn into_producer(self) -> Producer {
        self.producer
    }

    #[inline(always)]
    fn piece(&self, source: &Source, written: usize) -> usize {
        let unconsumed = || {
            self.producer
                .head()
                .wrapping_sub(self.session.end().acknowledged())
        };
        // Each piece of a file is a system call.
        let is_long_file = written >= BULK_PIECE && matches!(source, Source::File { .. });
        if is_long_file || (self.session.is_on_rdma() && unconsumed() >= BULK_PIECE as u64) {
            BULK_PIECE
        } else {
            PIECE
        }
    }

    #[inline(always)]
    fn write(&mut self, source: &mut Source, stamp: u64) -> Result<usize, Errno> {
        let mut written = 0;
        self.session.note_write();
        while source.remaining() > 0 {
            self.footprint.before_write(&mut self.producer);
            let piece = self.piece(source, written);
            let room = self.producer.room(source.remaining().min(piece));
            if room == 0 {
                // The peer can write to the shared copy, and would keep a waiter awake.
                self.producer.restate_window();
                self.session.note_full();
                break;
            }
            match source.fill(&mut self.producer, room) {
                Ok(length) => written += length,
                Err(error) if written == 0 => return Err(error),
                Err(_) => break,
            }
            self.producer.stamp(stamp);
            self.producer.publish();
            self.session.pipe.with_carrier(|carrier| carrier.wrote());
        }
        Ok(written)
    }
}

/// What a write that the ring did not take should do next.
pub enum WriteStep {
    Retry,
    /// Make the real call.
    Kernel(Parked),
    /// Put a small part on TCP.
    Trickle(Parked),
    /// Wait for room, as the socket's mode allows.
    Full(Arc<Session>),
    /// Wait for the session to change from this count, whatever the socket's mode: it is brief.
    Held(Arc<Session>, u32),
    /// `shutdown` has been called.
    Shut,
}

impl Socket {
    /// Writes what fits into the ring. Writes nothing unless the stream is plainly on it.
    #[inline(always)]
    pub fn write_ring(
        &'static self,
        critical: &Critical,
        fd: RawFd,
        source: &mut Source,
    ) -> Result<usize, Errno> {
        let mut guard = self.writer.0.lock_often(critical);
        let Some(writer) = guard
            .as_mut()
            .filter(|writer| writer.is_watched && SOCKETS.holds(fd, self))
        else {
            return Ok(0);
        };
        let written = writer.write(source, critical.next_stamp());
        // Read after publishing: a peer that has stopped either saw our bytes or is seen here, so
        // they are replayed before the call returns.
        let is_stale = writer.session.is_stale();
        drop(guard);
        if is_stale {
            self.advance();
        }
        written
    }

    pub fn next_write_step(&'static self, critical: &Critical) -> WriteStep {
        if let Some(parked) = self.park(Direction::Out) {
            return WriteStep::Kernel(parked);
        }
        if let Some(writer) = self
            .writer
            .0
            .lock_often(critical)
            .as_ref()
            .filter(|writer| writer.is_watched)
        {
            return WriteStep::Full(Arc::clone(&writer.session));
        }
        self.advance();
        let step = self.update(|control| {
            let (Some(fd), Some(engagement)) = (control.fd(), &mut control.engagement) else {
                return WriteStep::Retry;
            };
            let session = Arc::clone(&engagement.session);
            match engagement.write_to() {
                _ if control.closing.is_fin_owed => WriteStep::Shut,
                WriteTo::Tcp => WriteStep::Kernel(Parked::new(self, Direction::Out)),
                WriteTo::Ring => {
                    engagement.wake_watchdog(fd);
                    self.writer
                        .0
                        .lock()
                        .iter_mut()
                        .for_each(|writer| writer.is_watched = true);
                    WriteStep::Retry
                }
                WriteTo::Nowhere if engagement.hold.is_some_and(|hold| hold.is_eager) => {
                    let changes = session.changes();
                    WriteStep::Held(session, changes)
                }
                WriteTo::Nowhere if engagement.may_pass_hold(self) => {
                    engagement.passed_hold_at = Some(self.tcp_bytes[Direction::In].load(Relaxed));
                    WriteStep::Trickle(Parked::new(self, Direction::Out))
                }
                WriteTo::Nowhere => {
                    session.note_full();
                    WriteStep::Full(session)
                }
            }
        });
        step.unwrap_or(WriteStep::Retry)
    }

    pub(super) fn set_window(&self, window: usize) {
        self.writer
            .0
            .lock()
            .iter_mut()
            .for_each(|writer| writer.producer.set_window(window));
    }

    /// Lets the writer go idle, unless it has written again.
    pub(super) fn rest_writer(&self) -> bool {
        self.writer.0.lock().as_mut().is_none_or(|writer| {
            writer.is_watched = writer.session.end().acknowledged() != writer.producer.head();
            writer.producer.trim();
            writer.footprint = Footprint::of(&writer.session);
            !writer.is_watched
        })
    }
}
