//! A program's buffers, and how far a call has come in them.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::iovec;
use rustix::io::Errno;

use super::real;

/// The most that the kernel moves in one call.
pub const MOST_PER_CALL: usize = 0x7fff_f000;

#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    current: iovec,
    rest: &'a [iovec],
    remaining: usize,
}

impl<'a> Buffers<'a> {
    /// `None` where the kernel would refuse the buffer.
    ///
    /// # Safety
    /// `start` is null or valid, for the call's purpose, for `length` bytes.
    #[inline]
    pub unsafe fn single(start: *const std::ffi::c_void, length: usize) -> Option<Self> {
        let current = iovec {
            iov_base: start.cast_mut(),
            iov_len: length,
        };
        is_plausible(&current).then_some(Self {
            current,
            rest: &[],
            remaining: length.min(MOST_PER_CALL),
        })
    }

    /// `None` where the kernel would refuse the vector.
    ///
    /// # Safety
    /// `vector` is null or holds `count` entries, each of them fit for [`Self::single`].
    #[inline]
    pub unsafe fn vector(vector: *const iovec, count: usize) -> Option<Self> {
        if count > libc::UIO_MAXIOV as usize || (vector.is_null() && count != 0) {
            return None;
        }
        let rest = if count == 0 {
            &[]
        } else {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(vector, count) }
        };
        let total = rest.iter().try_fold(0usize, |sum, part| {
            is_plausible(part).then(|| sum.saturating_add(part.iov_len))
        })?;
        let current = iovec {
            iov_base: std::ptr::null_mut(),
            iov_len: 0,
        };
        Some(Self {
            current,
            rest,
            remaining: total.min(MOST_PER_CALL),
        })
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Steps over `count` of the remaining bytes, showing each stretch of them to `visit`.
    #[inline(always)]
    pub fn take(&mut self, mut count: usize, mut visit: impl FnMut(*mut u8, usize)) {
        self.remaining -= count;
        while count > 0 {
            if self.current.iov_len == 0 {
                (self.current, self.rest) = (self.rest[0], &self.rest[1..]);
                continue;
            }
            let length = count.min(self.current.iov_len);
            visit(self.current.iov_base.cast(), length);
            self.current.iov_base = self.current.iov_base.wrapping_byte_add(length);
            self.current.iov_len -= length;
            count -= length;
        }
    }

    /// As [`Self::take`], for bytes that the program or the kernel has written.
    #[inline(always)]
    pub fn read(&mut self, count: usize, mut visit: impl FnMut(&[u8])) {
        self.take(count, |start, length| {
            // SAFETY: the constructors' callers vouch for the stretches.
            visit(unsafe { std::slice::from_raw_parts(start, length) })
        });
    }

    /// `SYS_sendmsg` or `SYS_recvmsg` on at most `most` bytes, without waiting or stepping.
    pub fn try_tcp(
        mut self,
        call: std::ffi::c_long,
        fd: BorrowedFd,
        most: usize,
        flags: c_int,
    ) -> Result<usize, Errno> {
        let mut parts = smallvec::SmallVec::<[iovec; 8]>::new();
        self.take(most.min(self.remaining), |start, iov_len| {
            parts.push(iovec {
                iov_base: start.cast(),
                iov_len,
            })
        });
        // SAFETY: all zeroes is an empty message.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len());
        let (fd, flags) = (
            fd.as_raw_fd(),
            flags & !libc::MSG_WAITALL | libc::MSG_DONTWAIT,
        );
        // SAFETY: the constructors' callers vouch for the stretches.
        real::checked(|| unsafe {
            real::syscall(
                call,
                fd.into(),
                &raw mut message as _,
                flags.into(),
                0,
                0,
                0,
            )
        })
    }
}

/// Nothing is ever mapped in the first page.
#[inline]
fn is_plausible(part: &iovec) -> bool {
    part.iov_len == 0 || (part.iov_base as isize >= 4096 && isize::try_from(part.iov_len).is_ok())
}
