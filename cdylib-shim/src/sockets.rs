//! Making and ending connections, and their options.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, socklen_t};
use sdpx_core::api::{explicit, options, sockets};

hooks! {
    fn [socket](family: c_int, kind: c_int, protocol: c_int) -> c_int =
        |_, next| sockets::socket(family, kind, protocol, |family| next(family, kind, protocol));
    fn [bind](fd: c_int, local: *const sockaddr, length: socklen_t) -> c_int =
        |_, next| explicit::with_tcp_address(fd, local, length, |local, length| next(fd, local, length));
    fn [listen](fd: c_int, backlog: c_int) -> c_int = |own, _| sockets::listen(fd, own);
    fn [accept](fd: c_int, peer: *mut sockaddr, length: *mut socklen_t) -> c_int = |own, _| sockets::accepted(fd, own());
    fn [accept4](fd: c_int, peer: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int = |own, _| sockets::accepted(fd, own());
    fn [connect | __connect](fd: c_int, target: *const sockaddr, length: socklen_t) -> c_int =
        |_, next| explicit::with_tcp_address(fd, target, length, |target, length| {
            sockets::connect(fd, target, length, || next(fd, target, length))
        });
    fn [shutdown](fd: c_int, how: c_int) -> c_int = |own, _| sockets::shutdown(fd, how, own);

    fn [setsockopt](fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int =
        |own, _| options::set(fd, level, name, value, length, own);
    fn [getsockopt](fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int =
        |own, _| options::get(fd, level, name, value, length, own);
}
