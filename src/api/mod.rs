//! What each libc call means. The hooks hand over their arguments and a closure that makes the
//! real call; results follow C's convention.

pub mod descriptors;
pub mod explicit;
pub mod io;
pub mod lifecycle;
pub mod messages;
pub mod options;
pub mod processes;
pub mod sockets;
pub mod waits;

use std::os::fd::RawFd;

use rustix::io::Errno;

use crate::report::Reason;
use crate::socket::Socket;
use crate::socket::table::SOCKETS;
use crate::sys::{Critical, real};

/// Whether sdpx follows the descriptor as a TCP socket.
#[inline]
pub fn is_socket(fd: RawFd) -> bool {
    SOCKETS.get(fd).is_some()
}

/// The socket behind a descriptor, unless it is not ours or sdpx itself is the caller.
#[inline]
fn enter(fd: RawFd) -> Option<(Critical, &'static Socket)> {
    let socket = SOCKETS.get(fd)?;
    Some((Critical::enter_from_program()?, socket))
}

/// Leaves the critical stretch first: a handler that runs then could change `errno`.
#[inline]
fn finish(critical: Critical, result: Result<usize, Errno>) -> isize {
    drop(critical);
    result.map_or_else(fail, |count| count as isize)
}

fn fail<T: From<i8>>(error: Errno) -> T {
    real::set_errno(error.raw_os_error());
    T::from(-1)
}

/// Returns a stream to TCP for good, before a call that only the kernel can serve.
#[inline]
pub fn leave_to_kernel(fd: RawFd, reason: Reason) {
    if let Some((_critical, socket)) = enter(fd) {
        socket.pin(reason);
    }
}
