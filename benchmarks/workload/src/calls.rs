//! One send or receive of the pattern, through each family of calls.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::{mem, ptr};

use libc::{iovec, mmsghdr, msghdr};

use crate::pattern::{Pattern, Position};
use crate::{Call, checked};

pub struct Calls {
    call: Call,
    pub pattern: Pattern,
    /// The pattern again, for sendfile.
    file: Option<File>,
}

impl Calls {
    pub fn new(call: Call, longest: usize) -> io::Result<Self> {
        let pattern = Pattern::new(longest);
        let file = (call == Call::Sendfile)
            .then(|| memory_file(pattern.bytes()))
            .transpose()?;
        Ok(Self {
            call,
            pattern,
            file,
        })
    }

    #[inline(always)]
    pub fn send(&self, fd: RawFd, position: Position, length: usize) -> io::Result<usize> {
        let start = self.pattern.at(position, length).as_ptr();
        // SAFETY: every pointer passed describes the `length` bytes at `start`, which are only
        // read, or a local that outlives the call.
        unsafe {
            match self.call {
                Call::ReadWrite => checked(libc::write(fd, start.cast(), length)),
                Call::SendRecv => checked(libc::send(fd, start.cast(), length, 0)),
                Call::Vectored => checked(libc::writev(fd, halves(start, length).as_ptr(), 2)),
                Call::Msg => checked(libc::sendmsg(fd, &message(&mut halves(start, length)), 0)),
                Call::Mmsg => {
                    let mut parts = halves(start, length);
                    let (mut batch, count) = batch(&mut parts);
                    let sent = checked(libc::sendmmsg(fd, batch.as_mut_ptr(), count, 0))?;
                    Ok(batch[..sent]
                        .iter()
                        .map(|entry| entry.msg_len as usize)
                        .sum())
                }
                Call::Sendfile => {
                    let file = self.file.as_ref().map_or(-1, File::as_raw_fd);
                    let mut offset = position.offset() as libc::off_t;
                    checked(libc::sendfile(fd, file, &mut offset, length))
                }
            }
        }
    }

    #[inline(always)]
    pub fn receive(&self, fd: RawFd, buffer: &mut [u8]) -> io::Result<usize> {
        let (start, length) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: every pointer passed describes `buffer` or a local that outlives the call.
        unsafe {
            match self.call {
                Call::ReadWrite | Call::Sendfile => checked(libc::read(fd, start.cast(), length)),
                Call::SendRecv => checked(libc::recv(fd, start.cast(), length, 0)),
                Call::Vectored => checked(libc::readv(fd, halves(start, length).as_ptr(), 2)),
                Call::Msg => checked(libc::recvmsg(
                    fd,
                    &mut message(&mut halves(start, length)),
                    0,
                )),
                Call::Mmsg => {
                    let mut parts = halves(start, length);
                    let (mut batch, count) = batch(&mut parts);
                    let flags = libc::MSG_WAITFORONE;
                    checked(libc::recvmmsg(
                        fd,
                        batch.as_mut_ptr(),
                        count,
                        flags,
                        ptr::null_mut(),
                    ))?;
                    let [first, second] = batch.map(|entry| entry.msg_len as usize);
                    let middle = parts[0].iov_len;
                    // More can arrive between a short first message and the second.
                    if first < middle {
                        buffer.copy_within(middle..middle + second, first);
                    }
                    Ok(first + second)
                }
            }
        }
    }
}

fn halves(start: *const u8, length: usize) -> [iovec; 2] {
    let middle = length.div_ceil(2);
    [(0, middle), (middle, length - middle)].map(|(offset, iov_len)| iovec {
        iov_base: start.wrapping_add(offset).cast_mut().cast(),
        iov_len,
    })
}

fn message(parts: &mut [iovec]) -> msghdr {
    // SAFETY: zeros make a valid, empty msghdr.
    let empty = unsafe { mem::zeroed() };
    msghdr {
        msg_iov: parts.as_mut_ptr(),
        msg_iovlen: parts.len(),
        ..empty
    }
}

/// A message for each part, and how many of them are not empty.
fn batch(parts: &mut [iovec; 2]) -> ([mmsghdr; 2], u32) {
    let count = 1 + u32::from(parts[1].iov_len > 0);
    let entry = |part| mmsghdr {
        msg_hdr: message(std::slice::from_mut(part)),
        msg_len: 0,
    };
    (parts.each_mut().map(entry), count)
}

fn memory_file(content: &[u8]) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let fd = checked(unsafe { libc::memfd_create(c"pattern".as_ptr(), 0) })?;
    // SAFETY: the descriptor is new and has no other owner.
    let mut file = unsafe { File::from_raw_fd(fd as RawFd) };
    file.write_all(content)?;
    Ok(file)
}
