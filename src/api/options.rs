//! Socket options, `fcntl` and `ioctl`. The kernel keeps them all; a few also concern the pipe,
//! and any that sdpx does not know returns the stream to TCP.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::{BorrowedFd, RawFd};

use libc::socklen_t;
use rustix::io::Errno;

use super::{descriptors, enter, fail, finish};
use crate::report::{Reason, Transport};
use crate::socket::Direction;
use crate::sys::private_fd::is_private;
use crate::sys::{Critical, real, tcp};

/// As in `include/sdpx.h`.
const SOL_SDPX: c_int = 0x5344;
const SDPX_TRANSPORT: c_int = 1;
const SDPX_RECEIVE_TRANSPORT: c_int = 2;

const OPTION: Reason =
    Reason::KernelOnlyCall("a socket option that changes how bytes are delivered");

pub(super) fn is_about_options(reason: Reason) -> bool {
    reason == OPTION
}

/// Whether a stream can be off TCP with this option set to `value`.
fn is_harmless(level: c_int, name: c_int, value: Option<c_int>) -> bool {
    use libc::*;
    match (level, name) {
        (SOL_SOCKET, SO_RCVLOWAT) => matches!(value, Some(0 | 1)),
        (
            SOL_SOCKET,
            SO_KEEPALIVE | SO_REUSEADDR | SO_REUSEPORT | SO_LINGER | SO_OOBINLINE | SO_BROADCAST
            | SO_DEBUG,
        )
        | (
            SOL_SOCKET,
            SO_SNDBUF | SO_RCVBUF | SO_SNDBUFFORCE | SO_RCVBUFFORCE | SO_SNDTIMEO | SO_RCVTIMEO
            | SO_SNDLOWAT,
        )
        | (
            SOL_SOCKET,
            SO_PRIORITY | SO_MARK | SO_DONTROUTE | SO_BINDTODEVICE | SO_BUSY_POLL | SO_INCOMING_CPU,
        )
        | (SOL_SOCKET, SO_TIMESTAMP | SO_TIMESTAMPNS)
        | (SOL_SOCKET, SO_ZEROCOPY | SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF)
        | (
            SOL_TCP,
            TCP_NODELAY | TCP_CORK | TCP_QUICKACK | TCP_MAXSEG | TCP_CONGESTION | TCP_WINDOW_CLAMP,
        )
        | (
            SOL_TCP,
            TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT | TCP_USER_TIMEOUT | TCP_SYNCNT
            | TCP_LINGER2,
        )
        | (
            SOL_TCP,
            TCP_DEFER_ACCEPT
            | TCP_FASTOPEN
            | TCP_NOTSENT_LOWAT
            | TCP_THIN_LINEAR_TIMEOUTS
            | TCP_SAVE_SYN
            | TCP_INQ,
        ) => true,
        // A program that asks for IPsec must get it.
        (SOL_IP, IP_IPSEC_POLICY | IP_XFRM_POLICY)
        | (SOL_IPV6, IPV6_IPSEC_POLICY | IPV6_XFRM_POLICY) => false,
        (SOL_IP | SOL_IPV6, _) => true,
        _ => false,
    }
}

/// An eager client sends nothing before it is accepted, so `TCP_DEFER_ACCEPT` would wait in vain.
pub(super) fn accept_at_once(fd: RawFd, listener: &crate::socket::Socket) {
    if listener.is_eager_listener() {
        // SAFETY: the program has just used the descriptor.
        let _ = tcp::set_option(
            unsafe { BorrowedFd::borrow_raw(fd) },
            libc::SOL_TCP,
            libc::TCP_DEFER_ACCEPT,
            0,
        );
    }
}

/// What an inherited socket's last owner may have set.
pub(super) fn inherited_obstacle(socket: BorrowedFd) -> Option<Reason> {
    let has_low_water = tcp::option::<c_int>(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT)
        .is_ok_and(|bytes| bytes > 1);
    let has_protocol =
        tcp::option::<u8>(socket, libc::SOL_TCP, libc::TCP_ULP).is_ok_and(|name| name != 0);
    let signals = rustix::fs::fcntl_getfl(socket)
        .is_ok_and(|flags| flags.contains(rustix::fs::OFlags::ASYNC));
    (has_low_water || has_protocol || signals).then_some(OPTION)
}

/// # Safety
/// As `setsockopt`.
pub unsafe fn set(
    fd: RawFd,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
    own: impl FnOnce() -> c_int,
) -> c_int {
    let Some((critical, socket)) = enter(fd) else {
        return own();
    };
    // SAFETY: the caller's promise.
    let number = (!value.is_null() && length as usize >= size_of::<c_int>())
        .then(|| unsafe { value.cast::<c_int>().read_unaligned() });
    socket.recall();
    let result = match (level, name, number) {
        (SOL_SDPX, SDPX_TRANSPORT, Some(0)) => {
            socket.return_now(Reason::Requested);
            Ok(0)
        }
        (SOL_SDPX, SDPX_TRANSPORT, Some(_)) => {
            socket.upgrade_now(&critical);
            Ok(0)
        }
        (SOL_SDPX, SDPX_TRANSPORT, None) => Err(Errno::INVAL),
        (SOL_SDPX, ..) => Err(Errno::NOPROTOOPT),
        (libc::SOL_SOCKET, libc::SO_LINGER, _) => socket
            .with_own_linger(|| real::checked(own))
            .unwrap_or(Err(Errno::CONNRESET)),
        _ if is_harmless(level, name, number) => socket
            .between_steps(|| real::checked(own))
            .inspect(|_| match (level, name) {
                (libc::SOL_SOCKET, libc::SO_TIMESTAMP | libc::SO_TIMESTAMPNS)
                | (libc::SOL_TCP, libc::TCP_INQ) => {
                    // SAFETY: the kernel has just taken the descriptor.
                    socket.read_ancillary_options(unsafe { BorrowedFd::borrow_raw(fd) });
                }
                (libc::SOL_SOCKET, _) => socket.reread_options(),
                (libc::SOL_TCP, libc::TCP_DEFER_ACCEPT) => accept_at_once(fd, socket),
                _ => {}
            }),
        // One that the kernel refuses changes nothing.
        _ => {
            socket.return_for_call(OPTION);
            real::checked(own).inspect(|_| socket.pin(OPTION))
        }
    };
    finish(critical, result) as c_int
}

/// # Safety
/// As `getsockopt`.
pub unsafe fn get(
    fd: RawFd,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut socklen_t,
    own: impl FnOnce() -> c_int,
) -> c_int {
    let is_ours = matches!(
        (level, name),
        (SOL_SDPX, _) | (libc::SOL_SOCKET, libc::SO_LINGER | libc::SO_ERROR)
    );
    let Some((critical, socket)) = is_ours.then(|| enter(fd)).flatten() else {
        return own();
    };
    let answer = |number: c_int| {
        // SAFETY: the caller's promise.
        match unsafe { length.as_mut() } {
            Some(length) if !value.is_null() && *length as usize >= size_of::<c_int>() => {
                // SAFETY: the caller's promise, and the length was just checked.
                unsafe { value.cast::<c_int>().write_unaligned(number) };
                *length = size_of::<c_int>() as socklen_t;
                Ok(0)
            }
            _ => Err(Errno::INVAL),
        }
    };
    let transport = |direction| match socket.transport(direction) {
        Transport::Tcp => 0,
        Transport::Shm => 1,
        Transport::Rdma => 2,
    };
    let result = match (level, name) {
        (SOL_SDPX, SDPX_TRANSPORT) => answer(transport(Direction::Out)),
        (SOL_SDPX, SDPX_RECEIVE_TRANSPORT) => answer(transport(Direction::In)),
        (SOL_SDPX, _) => Err(Errno::NOPROTOOPT),
        (_, libc::SO_LINGER) => {
            socket.recall();
            socket
                .with_own_linger(|| real::checked(own))
                .unwrap_or(Err(Errno::CONNRESET))
        }
        _ => socket
            .take_error()
            .map_or_else(|| real::checked(own), |error| answer(error.raw_os_error())),
    };
    finish(critical, result) as c_int
}

#[inline]
pub fn fcntl(fd: RawFd, command: c_int, argument: usize, own: impl FnOnce() -> c_int) -> c_int {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => descriptors::duplicate(fd, None, own),
        _ if is_private(fd) && Critical::enter_from_program().is_some() => fail(Errno::BADF),
        libc::F_SETFL => set_mode(fd, argument as c_int & libc::O_ASYNC != 0, own),
        _ => own(),
    }
}

fn set_mode(fd: RawFd, wants_signals: bool, own: impl FnOnce() -> c_int) -> c_int {
    let Some((critical, socket)) = enter(fd) else {
        return own();
    };
    if crate::sys::per_process::is_vfork_child() {
        socket.hand_over_from_vfork_child();
        return own();
    }
    socket.recall();
    if wants_signals {
        socket.pin(Reason::KernelOnlyCall("O_ASYNC"));
    }
    let result = real::checked(own);
    socket.reread_options();
    finish(critical, result) as c_int
}

/// # Safety
/// As `ioctl`.
#[inline]
pub unsafe fn ioctl(
    fd: RawFd,
    request: c_ulong,
    argument: *mut c_void,
    own: impl FnOnce() -> c_int,
) -> c_int {
    match request as u32 as c_ulong {
        libc::FIONBIO => set_mode(fd, false, own),
        libc::FIOASYNC => set_mode(fd, true, own),
        libc::FIONREAD if !argument.is_null() => {
            let unread = enter(fd).and_then(|(_critical, socket)| {
                socket.claim(Direction::In);
                socket.unread()
            });
            // SAFETY: the caller's promise.
            unread
                .map(|unread| unsafe { argument.cast::<c_int>().write_unaligned(unread as c_int) })
                .map_or_else(own, |()| 0)
        }
        // Bytes in a ring count as acknowledged, so the kernel's SIOCOUTQ is right. No other
        // request concerns the stream's bytes.
        _ => own(),
    }
}
