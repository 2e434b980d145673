//! The `write` and `send` families, and `sendfile`.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL};
use rustix::io::Errno;

use super::call::{Call, TCP_PIECE};
use crate::api::{enter, finish, leave_to_kernel};
use crate::discovery::Sample;
use crate::report::Reason;
use crate::socket::{Direction, Parked, Socket, Source, WriteStep};
use crate::sys::{Buffers, Critical, MOST_PER_CALL, real, tcp};

/// The flags of a send that a ring can honour. The others mean nothing to it.
const RING_SEND_FLAGS: c_int = MSG_DONTWAIT
    | MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_DONTROUTE
    | libc::MSG_CONFIRM
    | MSG_WAITALL;

/// As much as the smallest default send buffer of TCP's takes.
const TRICKLE: usize = 16 << 10;

const SPECIAL_FILE: Reason =
    Reason::KernelOnlyCall("sendfile from a file that cannot simply be read");

/// `buffers` gives `None` for arguments that the kernel must judge.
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
    leave_to_kernel(file, Reason::KernelOnlyCall("sendfile from a socket"));
    let Some((critical, socket)) = enter(fd).filter(|_| file >= 0) else {
        return own();
    };
    // SAFETY: the program's descriptor, for the length of its call.
    let file = unsafe { BorrowedFd::borrow_raw(file) };
    // SAFETY: the caller's promise. The real call writes to it as well, hence the cell.
    let offset = unsafe { offset.cast::<Cell<i64>>().as_ref() };
    // Only a read at an offset fails by itself where the file cannot seek.
    let position = || {
        offset.map_or_else(
            || rustix::fs::tell(file),
            |offset| offset.get().try_into().map_err(|_| Errno::INVAL),
        )
    };
    match socket.is_engaged().then(position) {
        Some(Err(error @ (Errno::BADF | Errno::INVAL))) => return finish(critical, Err(error)),
        Some(Err(_)) => socket.pin(SPECIAL_FILE),
        _ => {}
    }
    let mut first_bytes = [0; Sample::MOST];
    let peek = || rustix::io::pread(file, &mut first_bytes, position().ok()?).ok();
    let peeked = socket.lacks_sample().then(peek).flatten();
    let source = Source::File {
        fd: file,
        offset,
        remaining: count.min(MOST_PER_CALL),
        // SAFETY: the array outlives the source, and has that many bytes.
        head: peeked
            .and_then(|length| unsafe { Buffers::single(first_bytes.as_ptr().cast(), length) }),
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
        real::test_cancel();
        done = write_ring(critical, socket, fd, &mut source);
        if done > 0 && source.remaining() == 0 {
            return Ok(done);
        }
    }
    let mut call = Call::new(critical, socket, fd, flags, Direction::Out, done);
    let result = match socket
        .park(Direction::Out)
        .filter(|_| !call.goes_in_pieces(source.remaining()))
    {
        Some(parked) => call.own_call(parked, source.buffers(), own),
        None => write_slowly(&mut call, source, own),
    };
    call.end(result)
}

/// Only a file can fail to give its bytes, and the kernel then knows what to answer.
#[inline(always)]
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
            WriteStep::Kernel(parked) if call.goes_in_pieces(source.remaining()) => {
                call.done += write_piece(call, parked, &mut source, TCP_PIECE)?
            }
            WriteStep::Kernel(parked) => return call.own_call(parked, source.buffers(), own),
            WriteStep::Shut if call.done == 0 => {
                if call.flags & MSG_NOSIGNAL == 0 {
                    // SAFETY: raising a signal has no preconditions.
                    unsafe { libc::raise(libc::SIGPIPE) };
                }
                return Err(Errno::PIPE);
            }
            WriteStep::Shut => return Ok(0),
            // An empty write too must learn whether the socket is shut.
            WriteStep::Retry if source.remaining() == 0 => {
                call.check_open()?;
                continue;
            }
            _ if source.remaining() == 0 => return Ok(0),
            WriteStep::Trickle(parked) => {
                call.done += write_piece(call, parked, &mut source, TRICKLE)?
            }
            WriteStep::Retry => call.check_open()?,
            WriteStep::Full(session) => call.wait(&session)?,
            WriteStep::Held(session, changes) => call.wait_unseen(&session, changes)?,
        }
        call.done += write_ring(call.critical, call.socket, call.fd, &mut source);
        if source.remaining() == 0 {
            return Ok(0);
        }
    }
}

fn write_piece(
    call: &mut Call,
    parked: Parked,
    source: &mut Source,
    most: usize,
) -> Result<usize, Errno> {
    let (fd, critical) = (call.borrow_fd(), call.critical);
    match source {
        Source::Memory(buffers) => {
            // The kernel raises no SIGPIPE for a call that has sent something.
            let flags = if call.done > 0 {
                call.flags | MSG_NOSIGNAL
            } else {
                call.flags
            };
            let length = call.piece(parked, Some(*buffers), || {
                buffers.try_tcp(libc::SYS_sendmsg, fd, most, flags)
            })?;
            buffers.take(length, |_, _| ());
            Ok(length)
        }
        Source::File {
            fd: file,
            offset,
            remaining,
            head,
        } => {
            let (offset, most) = (
                offset.map_or(std::ptr::null_mut(), Cell::as_ptr),
                most.min(*remaining),
            );
            // `sendfile` has no flag against waiting, so a piece begins only when there is room.
            let length = call.piece(parked, head.take(), || match tcp::events(fd) & (libc::POLLOUT | libc::POLLERR | libc::POLLHUP) {
                0 => Err(Errno::AGAIN),
                // SAFETY: the signature is libc's, and the offset is null or the program's.
                _ => critical.outside(|| real::checked(|| unsafe {
                    crate::next_function!(sendfile: fn(c_int, c_int, *mut i64, usize) -> isize)(fd.as_raw_fd(), file.as_raw_fd(), offset, most)
                })),
            })?;
            // A short piece has met the file's end, a signal or a time-out.
            *remaining = if length < most {
                0
            } else {
                *remaining - length
            };
            Ok(length)
        }
    }
}
