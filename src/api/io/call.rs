//! What a read and a write have in common once they cannot finish at once.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{MSG_DONTWAIT, MSG_PEEK};
use rustix::io::Errno;

use crate::socket::table::SOCKETS;
use crate::socket::{Direction, Look, Parked, Session, Socket};
use crate::sys::{Buffers, Critical, real, sleep, tcp};
use crate::transport::doorbell::Interest;
use crate::wait::{self, Patience, Woken};

pub const TCP_PIECE: usize = 256 << 10;

/// One call of the program's on one socket.
pub struct Call<'a> {
    pub critical: &'a Critical,
    pub socket: &'static Socket,
    life: u32,
    pub fd: RawFd,
    pub flags: c_int,
    direction: Direction,
    /// The bytes moved so far.
    pub done: usize,
    patience: Option<Patience>,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(
        critical: &'a Critical,
        socket: &'static Socket,
        fd: RawFd,
        flags: c_int,
        direction: Direction,
        done: usize,
    ) -> Self {
        Self {
            critical,
            socket,
            life: socket.life(),
            fd,
            flags,
            direction,
            done,
            patience: None,
        }
    }

    /// Bytes already moved come before an error, which then waits for the next call.
    pub fn end(&self, result: Result<usize, Errno>) -> Result<usize, Errno> {
        match result {
            Ok(more) => Ok(self.done + more),
            Err(error) if self.done == 0 => Err(error),
            Err(error) => {
                self.socket.keep_error(error);
                Ok(self.done)
            }
        }
    }

    /// Blocks as the socket's mode and time-out say, until it may be worth trying again.
    #[inline]
    pub fn wait(&mut self, session: &Session) -> Result<(), Errno> {
        if self.flags & MSG_DONTWAIT != 0 || session.is_nonblocking() {
            if self.direction == Direction::Out {
                self.socket.wake_unseen_writers(self.borrow_fd());
            }
            return Err(Errno::AGAIN);
        }
        let (fd, events, mut look) = (self.borrow_fd(), self.events(), Look::default());
        let patience = self
            .patience
            .get_or_insert_with(|| Patience::new(session.timeouts[self.direction].get()));
        let is_ready = || session.events(fd, events, &mut look) != 0;
        let woken = wait::for_session(
            self.critical,
            session,
            Session::interest(events),
            patience,
            is_ready,
        );
        self.go_on_after(woken)
    }

    /// Waits out a hold that the program must not notice.
    pub fn wait_unseen(&self, session: &Arc<Session>, changes: u32) -> Result<(), Errno> {
        wait::for_session(
            self.critical,
            session,
            Interest::NONE,
            &mut Patience::Endless,
            || session.changes() != changes,
        );
        self.critical.outside(|| ());
        self.check_open()
    }

    pub fn check_open(&self) -> Result<(), Errno> {
        if SOCKETS.holds(self.fd, self.socket) && self.socket.life() == self.life {
            Ok(())
        } else {
            Err(Errno::BADF)
        }
    }

    #[inline(always)]
    pub fn own_call(
        &self,
        parked: Parked,
        moved: Option<Buffers>,
        own: impl FnOnce() -> isize,
    ) -> Result<usize, Errno> {
        self.count(parked, moved, self.critical.outside(|| real::checked(own)))
    }

    /// Whether the call should go to the kernel a piece at a time, so that the stream can leave
    /// TCP in the middle of it.
    #[inline]
    pub fn goes_in_pieces(&self, remaining: usize) -> bool {
        self.done > 0 || (remaining > 4 * TCP_PIECE && self.socket.may_upgrade())
    }

    /// Moves one piece over TCP with `attempt`, which never waits for the peer.
    pub fn piece(
        &mut self,
        parked: Parked,
        moved: Option<Buffers>,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        real::test_cancel();
        let result = loop {
            match attempt() {
                Err(Errno::AGAIN) => self.wait_for_tcp()?,
                result => break result,
            }
        };
        self.count(parked, moved, result)
    }

    fn wait_for_tcp(&mut self) -> Result<(), Errno> {
        let (fd, direction) = (self.borrow_fd(), self.direction);
        if self.flags & MSG_DONTWAIT != 0 || tcp::is_nonblocking(fd) {
            return Err(Errno::AGAIN);
        }
        let asked = &mut [libc::pollfd {
            fd: self.fd,
            events: self.events(),
            revents: 0,
        }];
        let patience = self
            .patience
            .get_or_insert_with(|| Patience::new(direction.timeout(fd)));
        let woken = match sleep::on_descriptors(self.critical, asked, patience.deadline(), None)? {
            0 if self.critical.signalled() => Woken::Signalled {
                restarts: self.critical.restarts(),
            },
            0 if patience.has_run_out() => Woken::TimedOut,
            _ => Woken::Ready,
        };
        self.go_on_after(woken)
    }

    fn go_on_after(&self, woken: Woken) -> Result<(), Errno> {
        match (woken, self.done, self.patience) {
            (Woken::Ready, ..) => {}
            (Woken::TimedOut, ..) => return Err(Errno::AGAIN),
            (Woken::Signalled { restarts: true }, 0, Some(Patience::Endless)) => {
                self.critical.outside(|| ())
            }
            (Woken::Signalled { .. }, ..) => return Err(Errno::INTR),
        }
        self.check_open()
    }

    fn events(&self) -> i16 {
        if self.direction == Direction::In {
            libc::POLLIN
        } else {
            libc::POLLOUT
        }
    }

    pub fn borrow_fd(&self) -> BorrowedFd<'a> {
        // SAFETY: the program's descriptor, for the length of its call.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    #[inline]
    fn count(
        &self,
        parked: Parked,
        moved: Option<Buffers>,
        result: Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        if self.direction == Direction::In && self.flags & MSG_PEEK != 0 {
            return result;
        }
        parked.finish(self.critical, result, moved)
    }
}
