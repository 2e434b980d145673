//! The options that make `recvmsg` give control messages.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Socket;
use crate::sys::tcp;

#[derive(Default)]
pub(super) struct Ancillary {
    unread_hint: AtomicBool,
    timestamps: AtomicBool,
}

impl Ancillary {
    pub fn reset(&self) {
        self.unread_hint.store(false, Relaxed);
        self.timestamps.store(false, Relaxed);
    }
}

impl Socket {
    pub fn read_ancillary_options(&self, fd: BorrowedFd) {
        let is_on = |level, name| tcp::option::<c_int>(fd, level, name) == Ok(1);
        let timestamps = [libc::SO_TIMESTAMP, libc::SO_TIMESTAMPNS]
            .into_iter()
            .any(|name| is_on(libc::SOL_SOCKET, name));
        self.ancillary.timestamps.store(timestamps, Relaxed);
        (self.ancillary.unread_hint).store(is_on(libc::SOL_TCP, libc::TCP_INQ), Relaxed);
    }

    #[inline]
    pub fn wants_timestamps(&self) -> bool {
        self.ancillary.timestamps.load(Relaxed)
    }

    /// What a program that has set `TCP_INQ` is told. The stream's end counts as a byte.
    #[inline]
    pub fn unread_hint(&'static self, fd: BorrowedFd) -> Option<usize> {
        if !self.ancillary.unread_hint.load(Relaxed) {
            return None;
        }
        if let Some(session) = self.session()
            && session.is_reading_ring()
            && session.is_reading_steadily()
        {
            let end = session.end();
            return Some(end.arrived().saturating_sub(end.consumed()) as usize);
        }
        let in_kernel = || Some(rustix::io::ioctl_fionread(fd).ok()? as usize);
        let has_ended = tcp::events(fd) & libc::POLLRDHUP != 0;
        Some(self.unread().or_else(in_kernel)? + usize::from(has_ended))
    }
}
