//! The addresses that programs written for kernel SDP give to its sockets.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};

use libc::{sa_family_t, sockaddr, socklen_t};
use rustix::net::{AddressFamily, SocketAddrAny, sockopt};

use crate::socket::table::SOCKETS;
use crate::sys::tcp;

/// The TCP family that stands in for an SDP one.
pub(super) fn tcp_family(family: c_int) -> Option<c_int> {
    const AF_INET_SDP: c_int = 27;
    const AF_INET6_SDP: c_int = 28;
    match family {
        AF_INET_SDP => Some(libc::AF_INET),
        AF_INET6_SDP => Some(libc::AF_INET6),
        _ => None,
    }
}

/// Calls `bind` or `connect` with the address as the TCP socket under an explicit one needs it.
///
/// # Safety
/// As `bind`.
pub unsafe fn with_tcp_address(
    fd: RawFd,
    address: *const sockaddr,
    length: socklen_t,
    call: impl FnOnce(*const sockaddr, socklen_t) -> c_int,
) -> c_int {
    let is_readable = !address.is_null()
        && (2..=size_of::<libc::sockaddr_storage>()).contains(&(length as usize));
    if !is_readable || !SOCKETS.get(fd).is_some_and(|socket| socket.is_explicit()) {
        return call(address, length);
    }
    // SAFETY: the caller's promise. The copy is at least as long as its family field.
    let (socket, given) = unsafe {
        let mut given = SocketAddrAny::read(address.cast(), length);
        if let Some(family) = tcp_family(given.address_family().as_raw().into()) {
            (given.as_mut_ptr().cast::<sa_family_t>()).write(family as sa_family_t);
        }
        (BorrowedFd::borrow_raw(fd), given)
    };
    // qperf makes an AF_INET_SDP socket for every address, IPv6's wildcard included.
    let fitting = match SocketAddr::try_from(given.clone()) {
        Ok(wide @ SocketAddr::V6(_))
            if sockopt::socket_domain(socket) == Ok(AddressFamily::INET) =>
        {
            match wide.ip().is_unspecified() {
                true => SocketAddr::from((Ipv4Addr::UNSPECIFIED, wide.port())).into(),
                false => tcp::canonical(wide).into(),
            }
        }
        _ => given,
    };
    call(fitting.as_ptr().cast(), fitting.addr_len())
}
