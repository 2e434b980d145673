//! `socket`, `listen`, `accept`, `connect` and `shutdown`.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use libc::{sockaddr, socklen_t};
use rustix::net::SocketAddrAny;

use super::{descriptors, enter, explicit, lifecycle};
use crate::config::{Policy, Role};
use crate::report::{self, Reason};
use crate::socket::Kind;
use crate::socket::table::{self, SOCKETS};
use crate::sys::{Critical, real, tcp};

pub(super) fn policy(role: Role, address: Option<SocketAddr>) -> Policy {
    crate::settings()
        .zip(address)
        .map_or(Policy::Tcp, |(settings, address)| {
            settings.policy(role, address)
        })
}

fn is_listed() -> bool {
    crate::settings().is_some_and(|settings| settings.listed) && lifecycle::is_active()
}

/// `own` takes the family.
pub fn socket(
    family: c_int,
    kind: c_int,
    protocol: c_int,
    own: impl FnOnce(c_int) -> c_int,
) -> c_int {
    let is_stream = kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
        && matches!(protocol, 0 | libc::IPPROTO_TCP);
    let (family, is_explicit) = match explicit::tcp_family(family) {
        Some(family) if is_stream => (family, true),
        _ => (family, false),
    };
    let fd = own(family);
    if fd >= 0
        && (is_explicit || lifecycle::is_active())
        && let Some(_critical) = Critical::enter_from_program()
    {
        descriptors::forget_stale(fd);
        if is_explicit {
            lifecycle::activate();
        }
        if is_explicit
            || (is_stream && matches!(family, libc::AF_INET | libc::AF_INET6) && is_listed())
        {
            table::add(fd, Kind::Unconnected, is_explicit);
        }
    }
    fd
}

pub fn listen(fd: RawFd, own: impl FnOnce() -> c_int) -> c_int {
    let result = own();
    if let (0, Some((_critical, socket))) = (result, enter(fd)) {
        // SAFETY: the program has just used the descriptor.
        socket.become_listener(policy(
            Role::Server,
            tcp::local_address(unsafe { BorrowedFd::borrow_raw(fd) }).ok(),
        ));
        super::options::accept_at_once(fd, socket);
    }
    result
}

/// `accept` on `listener` has returned `fd`.
pub fn accepted(listener: RawFd, fd: RawFd) -> RawFd {
    let Some(critical) = (fd >= 0 && lifecycle::is_active())
        .then(Critical::enter_from_program)
        .flatten()
    else {
        return fd;
    };
    descriptors::forget_stale(fd);
    let Some(listener) = SOCKETS.get(listener) else {
        return fd;
    };
    if let Kind::Listener(policy) = listener.kind()
        && let Some(socket) = table::add(fd, Kind::Unconnected, listener.is_explicit())
    {
        if report::wanted() {
            socket.remember(None);
        }
        // The socket has its listener's options.
        if let Some(reason @ Reason::KernelOnlyCall(_)) = listener
            .pin_reason()
            .filter(|&reason| super::options::is_about_options(reason))
        {
            socket.pin_soon(reason);
        }
        socket.become_stream(&critical, Role::Server, policy);
    }
    fd
}

/// # Safety
/// As `connect`.
pub unsafe fn connect(
    fd: RawFd,
    address: *const sockaddr,
    length: socklen_t,
    own: impl FnOnce() -> c_int,
) -> c_int {
    let Some((critical, socket)) = enter(fd) else {
        return own();
    };
    socket.recall();
    let is_readable = !address.is_null()
        && (2..=size_of::<libc::sockaddr_storage>()).contains(&(length as usize));
    // SAFETY: the caller's promise.
    let target = is_readable.then(|| unsafe { SocketAddrAny::read(address.cast(), length) });
    if target
        .as_ref()
        .is_some_and(|target| target.address_family() == rustix::net::AddressFamily::UNSPEC)
    {
        socket.pin(Reason::KernelOnlyCall("connect(AF_UNSPEC)"));
    }
    let result = critical.outside(own);
    let errno = real::errno();
    let has_begun = result == 0 || matches!(errno, libc::EINPROGRESS | libc::EINTR);
    if let (true, Kind::Unconnected, Some(Ok(target))) = (
        has_begun && SOCKETS.holds(fd, socket),
        socket.kind(),
        target.map(SocketAddr::try_from),
    ) {
        let target = tcp::canonical(target);
        if report::wanted() {
            socket.remember(Some(target));
        }
        socket.become_stream(&critical, Role::Client, policy(Role::Client, Some(target)));
    }
    drop(critical);
    real::set_errno(errno);
    result
}

pub fn shutdown(fd: RawFd, how: c_int, own: impl FnOnce() -> c_int) -> c_int {
    if let (Some((_critical, socket)), libc::SHUT_RD | libc::SHUT_WR | libc::SHUT_RDWR) =
        (enter(fd), how)
        && matches!(socket.kind(), Kind::Stream(..))
        && !socket.shut_down(how != libc::SHUT_WR, how != libc::SHUT_RD)
    {
        return 0;
    }
    own()
}
