//! Making sockets, and their addresses and options.

use std::ffi::c_int;
use std::net::SocketAddr;

use rustix::net::SocketAddrAny;

use super::{Fd, Ret, count, plain_calls, status};

plain_calls! {
    fn socket(family: c_int, kind: c_int, protocol: c_int);
    fn listen(fd: Fd, backlog: c_int);
    fn shutdown(fd: Fd, how: c_int);
    fn sockatmark(fd: Fd);
}

pub fn unix_pair() -> [Fd; 2] {
    plain_calls! { fn socketpair(family: c_int, kind: c_int, protocol: c_int, ends: &mut [Fd; 2]); }
    let mut ends = [0; 2];
    socketpair(libc::AF_UNIX, libc::SOCK_STREAM, 0, &mut ends).unwrap();
    ends
}

pub fn bind(fd: Fd, address: SocketAddr) -> Ret {
    let address = SocketAddrAny::from(address);
    // SAFETY: the pointer and length are those of `address`.
    status(unsafe { libc::bind(fd, address.as_ptr().cast(), address.addr_len()) })
}

pub fn connect(fd: Fd, address: SocketAddr) -> Ret {
    let address = SocketAddrAny::from(address);
    // SAFETY: the pointer and length are those of `address`.
    status(unsafe { libc::connect(fd, address.as_ptr().cast(), address.addr_len()) })
}

/// `connect` to AF_UNSPEC, which aborts the connection and leaves the socket free for another.
pub fn disconnect(fd: Fd) -> Ret {
    let unspecified = libc::sockaddr {
        sa_family: libc::AF_UNSPEC as u16,
        sa_data: [0; 14],
    };
    // SAFETY: the pointer and length are those of `unspecified`.
    status(unsafe { libc::connect(fd, &unspecified, size_of_val(&unspecified) as u32) })
}

pub fn sendto(fd: Fd, bytes: &[u8], flags: c_int, to: SocketAddr) -> Ret<usize> {
    let to = SocketAddrAny::from(to);
    // SAFETY: the pointers and lengths are those of `bytes` and `to`.
    count(unsafe {
        libc::sendto(
            fd,
            bytes.as_ptr().cast(),
            bytes.len(),
            flags,
            to.as_ptr().cast(),
            to.addr_len(),
        )
    })
}

pub fn accept(fd: Fd) -> Ret {
    // SAFETY: no address is asked for.
    status(unsafe { libc::accept(fd, std::ptr::null_mut(), std::ptr::null_mut()) })
}

pub fn accept4(fd: Fd, flags: c_int) -> Ret {
    // SAFETY: no address is asked for.
    status(unsafe { libc::accept4(fd, std::ptr::null_mut(), std::ptr::null_mut(), flags) })
}

type NameCall = unsafe extern "C" fn(Fd, *mut libc::sockaddr, *mut u32) -> c_int;

fn name(call: NameCall, fd: Fd) -> Ret<SocketAddr> {
    let (mut storage, mut len) = ([0u64; 16], 128);
    // SAFETY: `storage` holds `len` bytes.
    status(unsafe { call(fd, storage.as_mut_ptr().cast(), &mut len) })?;
    // SAFETY: the call wrote an address of `len` bytes.
    let address = unsafe { SocketAddrAny::read(storage.as_ptr().cast(), len) };
    Ok(address.try_into().expect("an IP address"))
}

pub fn getsockname(fd: Fd) -> Ret<SocketAddr> {
    name(libc::getsockname, fd)
}

pub fn getpeername(fd: Fd) -> Ret<SocketAddr> {
    name(libc::getpeername, fd)
}

pub fn setsockopt<T: Copy>(fd: Fd, level: c_int, option: c_int, value: T) -> Ret {
    // SAFETY: the pointer and length are those of `value`.
    status(unsafe {
        libc::setsockopt(
            fd,
            level,
            option,
            (&raw const value).cast(),
            size_of::<T>() as u32,
        )
    })
}

/// The option's first int.
pub fn getsockopt(fd: Fd, level: c_int, option: c_int) -> Ret {
    let (mut value, mut len): (c_int, u32) = (0, 4);
    // SAFETY: `value` holds `len` bytes.
    status(unsafe { libc::getsockopt(fd, level, option, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}
