//! Reading and writing.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use rustix::io::Errno;

use super::{enter, finish};
use crate::report::Reason;
use crate::socket::table::SOCKETS;
use crate::socket::{Direction, Look, Parked, ReadStep, Session, Socket, Source, WriteStep};
use crate::sys::{Buffers, Critical, MOST_PER_CALL, real};
use crate::transport::doorbell::Interest;
use crate::wait::{self, Patience, Woken};

/// The flags of a send that a ring can honour. The others mean nothing to it.
const RING_SEND_FLAGS: c_int = MSG_DONTWAIT
    | MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_DONTROUTE
    | libc::MSG_CONFIRM
    | MSG_WAITALL;

const SPECIAL_FILE: Reason =
    Reason::KernelOnlyCall("sendfile from a file that cannot simply be read");

/// One call of the program's on one socket.
struct Call<'a> {
    critical: &'a Critical,
    socket: &'static Socket,
    life: u32,
    fd: RawFd,
    flags: c_int,
    direction: Direction,
    /// The bytes moved so far.
    done: usize,
    patience: Option<Patience>,
}

impl<'a> Call<'a> {
    #[inline]
    fn new(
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
    fn end(&self, result: Result<usize, Errno>) -> Result<usize, Errno> {
        match result {
            Ok(more) => Ok(self.done + more),
            Err(error) if self.done == 0 => Err(error),
            Err(Errno::AGAIN | Errno::INTR | Errno::PIPE | Errno::BADF | Errno::FAULT) => {
                Ok(self.done)
            }
            Err(error) => {
                self.socket.keep_error(error);
                Ok(self.done)
            }
        }
    }

    /// Blocks as the socket's mode and time-out say, until it may be worth trying again.
    #[inline]
    fn wait(&mut self, session: &Session) -> Result<(), Errno> {
        if self.flags & MSG_DONTWAIT != 0 || session.is_nonblocking() {
            return Err(Errno::AGAIN);
        }
        let events = if self.direction == Direction::In {
            libc::POLLIN
        } else {
            libc::POLLOUT
        };
        let patience = self
            .patience
            .get_or_insert_with(|| Patience::new(session.timeouts[self.direction].get()));
        // SAFETY: only polled; at worst another thread has closed it.
        let (fd, mut look) = (unsafe { BorrowedFd::borrow_raw(self.fd) }, Look::default());
        match wait::for_session(
            self.critical,
            session,
            Session::interest(events),
            patience,
            || session.events(fd, events, &mut look) != 0,
        ) {
            Woken::Ready => {}
            Woken::TimedOut => return Err(Errno::AGAIN),
            Woken::Signalled { restarts: true }
                if self.done == 0 && matches!(patience, Patience::Endless) =>
            {
                self.critical.outside(|| ())
            }
            Woken::Signalled { .. } => return Err(Errno::INTR),
        }
        self.check_open()
    }

    /// Waits out a hold that the program must not notice.
    fn wait_unseen(&self, session: &Arc<Session>, changes: u32) -> Result<(), Errno> {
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

    fn check_open(&self) -> Result<(), Errno> {
        if SOCKETS.holds(self.fd, self.socket) && self.socket.life() == self.life {
            Ok(())
        } else {
            Err(Errno::BADF)
        }
    }

    #[inline(always)]
    fn own_call(
        &self,
        parked: Parked,
        moved: Option<Buffers>,
        own: impl FnOnce() -> isize,
    ) -> Result<usize, Errno> {
        self.count(parked, moved, self.critical.outside(|| real::checked(own)))
    }

    /// The program's own call if nothing has been moved yet, or else one for the rest.
    fn in_kernel(
        &self,
        parked: Parked,
        moved: Option<Buffers>,
        own: impl FnOnce() -> isize,
        rest: impl FnOnce() -> Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        if self.done == 0 {
            self.own_call(parked, moved, own)
        } else {
            self.count(parked, moved, rest())
        }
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

/// Any call of the `read` and `recv` families. `buffers` gives `None` for arguments that the
/// kernel must judge.
#[inline(always)]
pub fn receive<'a>(
    fd: RawFd,
    buffers: impl FnOnce() -> Option<Buffers<'a>>,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> isize {
    let Some((critical, socket)) = enter(fd) else {
        return own();
    };
    let Some(mut buffers) = buffers().filter(|_| flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0)
    else {
        drop(critical);
        return own();
    };
    socket.claim(Direction::In);
    let (whole, mut done) = (buffers, 0);
    if socket.is_engaged() {
        real::pthread_testcancel();
        done = socket.read_ring(&critical, fd, &mut buffers, flags);
        if done > 0 && (flags & MSG_WAITALL == 0 || buffers.remaining() == 0) {
            return finish(critical, Ok(done));
        }
    }
    let mut call = Call::new(&critical, socket, fd, flags, Direction::In, done);
    let result = match socket.park(Direction::In).filter(|_| done == 0) {
        Some(parked) => call.own_call(parked, (flags & MSG_TRUNC == 0).then_some(buffers), own),
        None => receive_slowly(&mut call, whole, buffers, own),
    };
    let result = call.end(result);
    finish(critical, result)
}

#[inline(never)]
fn receive_slowly<'a>(
    call: &mut Call,
    whole: Buffers<'a>,
    mut buffers: Buffers<'a>,
    own: impl FnOnce() -> isize,
) -> Result<usize, Errno> {
    let (socket, flags) = (call.socket, call.flags);
    loop {
        if call.done > 0 && (flags & MSG_WAITALL == 0 || buffers.remaining() == 0) {
            return Ok(0);
        }
        if call.done > 0 && flags & MSG_PEEK != 0 {
            socket.pin(Reason::KernelOnlyCall("MSG_PEEK with MSG_WAITALL"));
            (call.done, buffers) = (0, whole);
        }
        match socket.next_read_step(call.critical, &mut buffers, flags) {
            ReadStep::Retry => call.check_open()?,
            ReadStep::Kernel(parked) => {
                let rest =
                    || buffers.kernel_call(libc::SYS_recvmsg, call.fd, flags, Some(call.critical));
                return call.in_kernel(
                    parked,
                    (flags & MSG_TRUNC == 0).then_some(buffers),
                    own,
                    rest,
                );
            }
            ReadStep::Answered(Ok(length @ 1..)) => call.done += length,
            ReadStep::Answered(result) => return result,
            ReadStep::Empty(session) if whole.remaining() == 0 && session.has_input() => {
                return Ok(0);
            }
            ReadStep::Empty(session) => call.wait(&session)?,
        }
        if buffers.remaining() > 0 && (call.done == 0 || flags & MSG_PEEK == 0) {
            call.done += socket.read_ring(call.critical, call.fd, &mut buffers, flags);
        }
    }
}

/// Any call of the `write` and `send` families, with `buffers` as for [`receive`].
#[inline(always)]
pub fn send<'a>(
    fd: RawFd,
    buffers: impl FnOnce() -> Option<Buffers<'a>>,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> isize {
    let Some((critical, socket)) = enter(fd) else {
        return own();
    };
    if flags & !RING_SEND_FLAGS != 0 {
        socket.pin(Reason::KernelOnlyCall(
            "urgent data, zero-copy or fast open",
        ));
    }
    let Some(buffers) = buffers() else {
        drop(critical);
        return own();
    };
    let result = write(&critical, socket, fd, Source::Memory(buffers), flags, own);
    finish(critical, result)
}

/// # Safety
/// As `sendfile`.
pub unsafe fn send_file(
    fd: RawFd,
    file: RawFd,
    offset: *mut i64,
    count: usize,
    own: impl FnOnce() -> isize,
) -> isize {
    super::leave_to_kernel(file, Reason::KernelOnlyCall("sendfile from a socket"));
    let Some((critical, socket)) = enter(fd).filter(|_| file >= 0) else {
        return own();
    };
    // SAFETY: the program's descriptor, for the length of its call.
    let file = unsafe { BorrowedFd::borrow_raw(file) };
    // Only a read at an offset fails by itself where the file cannot seek.
    if socket.is_engaged() && offset.is_null() && rustix::fs::tell(file).is_err() {
        socket.pin(SPECIAL_FILE);
    }
    // SAFETY: the caller's promise. The real call writes to it as well, hence the cell.
    let offset = unsafe { offset.cast::<std::cell::Cell<i64>>().as_ref() };
    let source = Source::File {
        fd: file,
        offset,
        remaining: count.min(MOST_PER_CALL),
    };
    let result = write(&critical, socket, fd, source, 0, own);
    finish(critical, result)
}

#[inline(always)]
fn write(
    critical: &Critical,
    socket: &'static Socket,
    fd: RawFd,
    mut source: Source,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> Result<usize, Errno> {
    socket.claim(Direction::Out);
    let mut done = 0;
    if socket.is_engaged() {
        real::pthread_testcancel();
        done = write_ring(critical, socket, fd, &mut source);
        if done > 0 && source.remaining() == 0 {
            return Ok(done);
        }
    }
    let mut call = Call::new(critical, socket, fd, flags, Direction::Out, done);
    let result = match (socket.park(Direction::Out).filter(|_| done == 0), source) {
        (Some(parked), Source::Memory(buffers)) => call.own_call(parked, Some(buffers), own),
        (Some(parked), Source::File { .. }) => call.own_call(parked, None, own),
        (None, source) => write_slowly(&mut call, source, own),
    };
    call.end(result)
}

/// Only a file can fail to give its bytes, and the kernel then knows what to answer.
#[inline]
fn write_ring(
    critical: &Critical,
    socket: &'static Socket,
    fd: RawFd,
    source: &mut Source,
) -> usize {
    socket.write_ring(critical, fd, source).unwrap_or_else(|_| {
        socket.pin(SPECIAL_FILE);
        0
    })
}

#[inline(never)]
fn write_slowly(
    call: &mut Call,
    mut source: Source,
    own: impl FnOnce() -> isize,
) -> Result<usize, Errno> {
    loop {
        match call.socket.next_write_step(call.critical) {
            WriteStep::Kernel(parked) => return write_in_kernel(call, parked, source, own),
            WriteStep::Shut if call.done == 0 => {
                if call.flags & MSG_NOSIGNAL == 0 {
                    // SAFETY: raising a signal has no preconditions.
                    unsafe { libc::raise(libc::SIGPIPE) };
                }
                return Err(Errno::PIPE);
            }
            WriteStep::Shut => return Ok(0),
            _ if source.remaining() == 0 => return Ok(0),
            WriteStep::Retry => call.check_open()?,
            WriteStep::Full(session) => call.wait(&session)?,
            WriteStep::Held(session, changes) => call.wait_unseen(&session, changes)?,
        }
        call.done += call
            .socket
            .write_ring(call.critical, call.fd, &mut source)?;
        if source.remaining() == 0 {
            return Ok(0);
        }
    }
}

fn write_in_kernel(
    call: &Call,
    parked: Parked,
    source: Source,
    own: impl FnOnce() -> isize,
) -> Result<usize, Errno> {
    let fd = call.fd;
    let buffers = match source {
        Source::Memory(buffers) => buffers,
        Source::File {
            fd: file,
            offset,
            remaining,
        } => {
            let offset = offset.map_or(std::ptr::null_mut(), std::cell::Cell::as_ptr);
            let file = std::os::fd::AsRawFd::as_raw_fd(&file);
            let rest = || {
                // SAFETY: the offset is null or the program's.
                real::checked(|| unsafe {
                    real::syscall(
                        libc::SYS_sendfile,
                        fd.into(),
                        file.into(),
                        offset as _,
                        remaining as _,
                        0,
                        0,
                    )
                })
            };
            return call.in_kernel(parked, None, own, || call.critical.outside(rest));
        }
    };
    // The kernel raises no SIGPIPE for a call that has sent something.
    let flags = call.flags | MSG_NOSIGNAL;
    call.in_kernel(parked, Some(buffers), own, || {
        buffers.kernel_call(libc::SYS_sendmsg, fd, flags, Some(call.critical))
    })
}
