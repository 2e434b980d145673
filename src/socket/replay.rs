//! Putting a ring's bytes into the kernel: the room for them, and what happens if we die first.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::sys::procfs::Sysctl;
use crate::sys::tcp::{self, option, set_option};

const SO_MEMINFO: c_int = 55;
const SO_BUF_LOCK: c_int = 72;
const SEND_BUFFER_IS_LOCKED: c_int = 1;

/// A process's streams divide this much between them, so that many rings neither take much memory
/// nor fall out of the cache.
const SHARED_WINDOW: usize = 16 << 20;
const LEAST_SHARE: usize = 128 << 10;

fn send_buffer(fd: BorrowedFd) -> usize {
    option::<c_int>(fd, libc::SOL_SOCKET, libc::SO_SNDBUF).map_or(0, |size| size as usize)
}

/// `net.core.wmem_max`: the kernel grants a send buffer of twice this.
fn largest_request() -> usize {
    static LARGEST: Sysctl = Sysctl::new("/proc/sys/net/core/wmem_max");
    LARGEST.get().unwrap_or(0)
}

/// How much the ring may hold while TCP's send queue is empty: what surely fits into that queue
/// without the peer reading, and no more than the program has asked to buffer.
pub fn full_window(fd: BorrowedFd) -> usize {
    let own = send_buffer(fd);
    let is_chosen = option::<c_int>(fd, libc::SOL_SOCKET, SO_BUF_LOCK)
        .is_ok_and(|locks| locks & SEND_BUFFER_IS_LOCKED != 0);
    let fits = own.max(2 * largest_request()) * 3 / 4;
    let share = (SHARED_WINDOW / super::service::engaged_count().max(1)).max(LEAST_SHARE);
    fits.min(share)
        .min(if is_chosen { own } else { usize::MAX })
}

/// As [`full_window`], while earlier bytes still take up the queue.
pub fn early_window(fd: BorrowedFd) -> usize {
    let queued =
        option::<[u32; 6]>(fd, libc::SOL_SOCKET, SO_MEMINFO).map_or(u32::MAX, |memory| memory[5]);
    full_window(fd).saturating_sub(queued as usize)
}

/// Sends what fits, stretching the send buffer if need be.
pub fn send_now(fd: BorrowedFd, bytes: &[u8]) -> Result<usize, Errno> {
    // A send would take the error that the program is owed.
    if tcp::events(fd) & libc::POLLERR != 0 {
        return Err(Errno::PIPE);
    }
    let attempt = |bytes| match send(fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        result => result,
    };
    let sent = attempt(bytes)?;
    if sent == bytes.len() {
        return Ok(sent);
    }
    Ok(sent + with_all_room(fd, || attempt(&bytes[sent..]))?)
}

fn with_all_room<R>(fd: BorrowedFd, work: impl FnOnce() -> R) -> R {
    let (size, locks) = (
        send_buffer(fd),
        option::<c_int>(fd, libc::SOL_SOCKET, SO_BUF_LOCK),
    );
    let low_water = option::<c_int>(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT).unwrap_or(0);
    let can_grow = size < 2 * largest_request();
    let _ = set_option(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, c_int::MAX);
    if can_grow {
        let _ = set_option(fd, libc::SOL_SOCKET, libc::SO_SNDBUF, c_int::MAX);
    }
    let result = work();
    let _ = set_option(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, low_water);
    // Before Linux 5.14 autotuning cannot be resumed, so the large buffer stays.
    if let (true, Ok(locks)) = (can_grow, locks) {
        let _ = set_option(fd, libc::SOL_SOCKET, libc::SO_SNDBUF, (size / 2) as c_int);
        let _ = set_option(fd, libc::SOL_SOCKET, SO_BUF_LOCK, locks);
    }
    result
}

/// Sends what Nagle's algorithm, a cork or `MSG_MORE` holds back.
pub fn push(fd: BorrowedFd) {
    let no_delay = option::<c_int>(fd, libc::IPPROTO_TCP, libc::TCP_NODELAY);
    let _ = set_option(fd, libc::IPPROTO_TCP, libc::TCP_NODELAY, 1);
    if no_delay == Ok(0) {
        let _ = set_option(fd, libc::IPPROTO_TCP, libc::TCP_NODELAY, 0);
    }
}

type Linger = [c_int; 2];

pub fn reset_on_close(fd: BorrowedFd) {
    let _ = set_option::<Linger>(fd, libc::SOL_SOCKET, libc::SO_LINGER, [1, 0]);
}

/// While raised, this process's death resets the connection, so that bytes which die with it never
/// leave the peer with a clean end of file. Holds the program's own `SO_LINGER` meanwhile.
#[derive(Default)]
pub struct Guard(Option<Linger>);

impl Guard {
    pub fn raise(&mut self, fd: BorrowedFd) {
        if self.0.is_none() {
            self.0 = option(fd, libc::SOL_SOCKET, libc::SO_LINGER).ok();
            reset_on_close(fd);
        }
    }

    pub fn lower(&mut self, fd: BorrowedFd) {
        if let Some(own @ [_, seconds]) = self.0.take() {
            // The kernel keeps the time only while lingering is on.
            let _ = set_option::<Linger>(fd, libc::SOL_SOCKET, libc::SO_LINGER, [1, seconds]);
            let _ = set_option(fd, libc::SOL_SOCKET, libc::SO_LINGER, own);
        }
    }

    /// How long the program wants `close` to wait, if it has said.
    pub fn own_seconds(&self, fd: BorrowedFd) -> Option<c_int> {
        let [is_on, seconds] = self
            .0
            .or_else(|| option(fd, libc::SOL_SOCKET, libc::SO_LINGER).ok())?;
        (is_on != 0).then_some(seconds)
    }

    pub fn lifted<R>(&mut self, fd: BorrowedFd, call: impl FnOnce() -> R) -> R {
        let was_raised = self.0.is_some();
        self.lower(fd);
        let result = call();
        if was_raised {
            self.raise(fd);
        }
        result
    }
}
