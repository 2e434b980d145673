//! The `read` and `recv` families.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::{MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use rustix::io::Errno;

use super::call::{Call, TCP_PIECE};
use crate::api::{enter, finish};
use crate::report::Reason;
use crate::socket::{Direction, ReadStep};
use crate::sys::{Buffers, real};

/// `whole` gives `None` for arguments that the
/// kernel must judge.
#[inline(always)]
pub fn receive<'a>(
    fd: RawFd,
    whole: impl Fn() -> Option<Buffers<'a>>,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> isize {
    let Some((critical, socket)) = enter(fd) else {
        return own();
    };
    let Some(mut buffers) = whole().filter(|_| flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0)
    else {
        if flags & (MSG_TRUNC | libc::MSG_ERRQUEUE) == MSG_TRUNC {
            // The kernel discards bytes without looking at the buffer.
            socket.pin(Reason::KernelOnlyCall("MSG_TRUNC without a buffer"));
        }
        drop(critical);
        return own();
    };
    socket.claim(Direction::In);
    let mut done = 0;
    if socket.is_engaged() {
        real::test_cancel();
        done = socket.read_ring(&critical, fd, &mut buffers, flags);
        if done > 0 && (flags & MSG_WAITALL == 0 || buffers.remaining() == 0) {
            return finish(critical, Ok(done));
        }
    }
    let mut call = Call::new(&critical, socket, fd, flags, Direction::In, done);
    let result = match socket
        .park(Direction::In)
        .filter(|_| !goes_in_pieces(&call, &buffers))
    {
        Some(parked) => call.own_call(parked, shown(buffers, flags), own),
        None => receive_slowly(&mut call, whole().unwrap_or(buffers), buffers, own),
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
            ReadStep::Kernel(parked) if goes_in_pieces(call, &buffers) => {
                let fd = call.borrow_fd();
                match call.piece(parked, shown(buffers, flags), || {
                    buffers.try_tcp(libc::SYS_recvmsg, fd, TCP_PIECE, flags)
                })? {
                    0 => return Ok(0),
                    length => {
                        buffers.take(length, |_, _| ());
                        call.done += length;
                    }
                }
            }
            ReadStep::Kernel(parked) => return call.own_call(parked, shown(buffers, flags), own),
            ReadStep::Answered(Ok(1..))
                if flags & MSG_PEEK != 0 && buffers.remaining() > 0 && socket.has_ring_input() =>
            {
                // A peek cannot look past the switch, so the rest must come on TCP first.
                socket.return_now(Reason::KernelOnlyCall("MSG_PEEK during a switch"));
                buffers = whole;
                continue;
            }
            ReadStep::Answered(Ok(length @ 1..)) | ReadStep::Leftovers(length) => {
                call.done += length
            }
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

#[inline]
fn goes_in_pieces(call: &Call, buffers: &Buffers) -> bool {
    call.flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && call.goes_in_pieces(buffers.remaining())
}

/// The buffers, if the kernel will put the bytes there.
#[inline]
fn shown(buffers: Buffers, flags: c_int) -> Option<Buffers> {
    (flags & MSG_TRUNC == 0).then_some(buffers)
}
