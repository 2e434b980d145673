//! What the kernel can tell about a TCP socket.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::real;

/// A connection's addresses, with IPv4-mapped ones made plain so that both ends agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoints {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

pub fn local_address(fd: BorrowedFd) -> Result<SocketAddr, Errno> {
    rustix::net::getsockname(fd)?.try_into().map(canonical)
}

impl Endpoints {
    /// As the peer sees them.
    pub fn reversed(self) -> Self {
        Self {
            local: self.peer,
            peer: self.local,
        }
    }

    pub fn of(fd: BorrowedFd) -> Result<Self, Errno> {
        let peer = rustix::net::getpeername(fd)?
            .ok_or(Errno::NOTCONN)?
            .try_into()
            .map(canonical)?;
        Ok(Self {
            local: local_address(fd)?,
            peer,
        })
    }
}

pub fn is_tcp(fd: BorrowedFd) -> bool {
    option::<c_int>(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP)
        && option::<c_int>(fd, libc::SOL_SOCKET, libc::SO_TYPE) == Ok(libc::SOCK_STREAM)
        && local_address(fd).is_ok()
}

pub fn is_nonblocking(fd: BorrowedFd) -> bool {
    rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(rustix::fs::OFlags::NONBLOCK))
}

/// An option's value; what the kernel does not fill is zero.
pub fn option<T: FromBytes + IntoBytes>(
    fd: BorrowedFd,
    level: c_int,
    name: c_int,
) -> Result<T, Errno> {
    let mut value = T::new_zeroed();
    let mut length = size_of::<T>() as libc::socklen_t;
    let (place, length) = (value.as_mut_bytes().as_mut_ptr(), &raw mut length);
    // SAFETY: the kernel writes at most `length` bytes, and any bytes are a valid `T`.
    real::checked(|| unsafe {
        real::syscall(
            libc::SYS_getsockopt,
            fd.as_raw_fd().into(),
            level.into(),
            name.into(),
            place as _,
            length as _,
            0,
        )
    })?;
    Ok(value)
}

pub fn set_option<T: IntoBytes + Immutable>(
    fd: BorrowedFd,
    level: c_int,
    name: c_int,
    value: T,
) -> Result<(), Errno> {
    let bytes = value.as_bytes();
    // SAFETY: the kernel reads only the value's bytes.
    real::checked(|| unsafe {
        real::syscall(
            libc::SYS_setsockopt,
            fd.as_raw_fd().into(),
            level.into(),
            name.into(),
            bytes.as_ptr() as _,
            bytes.len() as _,
            0,
        )
    })
    .map(drop)
}

/// `struct tcp_info` of Linux 4.19, which added `bytes_sent`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Info {
    state: u8,
    _before_acknowledged: [u8; 119],
    bytes_acknowledged: u64,
    pub bytes_received: u64,
    _segments: [u32; 2],
    notsent_bytes: u32,
    _before_sent: [u8; 52],
    bytes_sent: u64,
    bytes_retransmitted: u64,
}

impl Info {
    /// What the program has handed to the socket.
    pub fn written(&self) -> u64 {
        (self.bytes_sent.saturating_add(self.notsent_bytes.into()))
            .saturating_sub(self.bytes_retransmitted)
    }
}

const _: () = assert!(std::mem::offset_of!(Info, bytes_sent) == 200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Established,
    /// Our FIN is queued or sent; the peer's has not come.
    WriteClosed,
    /// The peer's FIN has come; ours is not queued.
    ReadClosed,
    /// Both FINs, a reset, or no connection at all.
    Over,
}

/// How far the program has come in each direction, in bytes of the TCP stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Positions {
    pub phase: Phase,
    /// Exact while our FIN is not queued, unless this host has failed to transmit a segment.
    pub written: u64,
    /// The same by another count, which includes a client's SYN.
    acknowledged_or_queued: u64,
    /// Exact unless the phase is `Over`, where a FIN may or may not be counted.
    pub consumed: u64,
    pub unread: u64,
}

impl Positions {
    /// The kernel counts a segment that it could not transmit as sent, and then again.
    fn is_overcounted(&self) -> bool {
        self.written > self.acknowledged_or_queued
    }

    pub fn has_written(&self, bytes: u64) -> bool {
        self.written == bytes
            || (self.is_overcounted() && self.acknowledged_or_queued.wrapping_sub(bytes) <= 1)
    }

    pub fn exactly_written(&self, is_client: Option<bool>) -> Option<u64> {
        if self.is_overcounted() {
            Some(
                self.acknowledged_or_queued
                    .saturating_sub(is_client?.into()),
            )
        } else {
            Some(self.written)
        }
    }
}

fn unacknowledged(fd: BorrowedFd) -> Result<u64, Errno> {
    // SAFETY: SIOCOUTQ writes one int.
    let bytes = unsafe {
        rustix::ioctl::ioctl(
            fd,
            rustix::ioctl::Getter::<{ libc::TIOCOUTQ as _ }, c_int>::new(),
        )
    }?;
    Ok(bytes as u64)
}

pub fn positions(fd: BorrowedFd) -> Result<Positions, Errno> {
    let read_info = || option::<Info>(fd, libc::IPPROTO_TCP, libc::TCP_INFO);
    let mut before = read_info()?;
    loop {
        let (unread, queued) = (rustix::io::ioctl_fionread(fd)?, unacknowledged(fd)?);
        let info = read_info()?;
        if (info.bytes_received, info.bytes_acknowledged)
            != (before.bytes_received, before.bytes_acknowledged)
        {
            before = info;
            continue;
        }
        let phase = match info.state {
            1 => Phase::Established,
            2 | 3 => Phase::Connecting,
            4 | 5 => Phase::WriteClosed,
            8 => Phase::ReadClosed,
            _ => Phase::Over,
        };
        let fin = u64::from(phase == Phase::ReadClosed);
        return Ok(Positions {
            phase,
            written: info.written(),
            acknowledged_or_queued: info.bytes_acknowledged + queued,
            consumed: info.bytes_received.saturating_sub(unread + fin),
            unread,
        });
    }
}

/// The socket's `poll` events at this moment.
pub fn events(fd: BorrowedFd) -> i16 {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let mut asked = [PollFd::from_borrowed_fd(fd, PollFlags::all())];
    let _ = rustix::io::retry_on_intr(|| poll(&mut asked, Some(&Timespec::default())));
    asked[0].revents().bits() as i16
}

/// Wakes whoever waits for room, as setting this option does even if its value stays.
pub fn announce_room(fd: BorrowedFd) {
    if let Ok(mark) = option::<c_int>(fd, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT) {
        let _ = set_option(fd, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, mark);
    }
}

/// Resets the connection for the peer and for every holder of the socket.
pub fn reset(fd: BorrowedFd) {
    let _ = rustix::net::connect_unspec(fd);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_syn_nor_a_failed_transmit_counts_as_written() {
        for (written, is_client) in [(5000, false), (5000, true), (6448, false), (6448, true)] {
            let positions = Positions {
                phase: Phase::Established,
                written,
                acknowledged_or_queued: 5000 + u64::from(is_client),
                consumed: 0,
                unread: 0,
            };
            assert_eq!(positions.exactly_written(Some(is_client)), Some(5000));
            assert!(positions.has_written(5000) && !positions.has_written(4990));
        }
    }
}
