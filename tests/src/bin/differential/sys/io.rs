//! Reading and writing one buffer or several, directly and through stdio.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::ptr::null_mut;

use super::{Bytes, Errno, Fd, Ret, count, status};

/// Fills buffers before a call, so that bytes which it leaves alone show in the transcript.
pub const UNTOUCHED: u8 = b'.';

mod c {
    use super::*;
    unsafe extern "C" {
        pub safe fn sendfile(to: Fd, from: Fd, offset: Option<&mut i64>, len: usize) -> isize;
        pub safe fn sendfile64(to: Fd, from: Fd, offset: Option<&mut i64>, len: usize) -> isize;
        pub fn __read_chk(fd: Fd, buffer: *mut c_void, len: usize, room: usize) -> isize;
        pub fn __recv_chk(
            fd: Fd,
            buffer: *mut c_void,
            len: usize,
            room: usize,
            flags: c_int,
        ) -> isize;
        pub fn __recvfrom_chk(
            fd: Fd,
            buffer: *mut c_void,
            len: usize,
            room: usize,
            flags: c_int,
            from: *mut c_void,
            from_len: *mut u32,
        ) -> isize;
        pub fn dprintf(fd: Fd, format: *const c_char, ...) -> c_int;
        pub fn __dprintf_chk(fd: Fd, level: c_int, format: *const c_char, ...) -> c_int;
    }
}

unsafe extern "C" {
    pub safe fn lseek(fd: Fd, offset: i64, whence: c_int) -> i64;
}

/// Gives `call` a buffer of `len` bytes and keeps as many as it reports.
pub fn receive_with(len: usize, call: impl FnOnce(*mut c_void) -> isize) -> Ret<Bytes> {
    let mut buffer = vec![UNTOUCHED; len];
    let received = count(call(buffer.as_mut_ptr().cast()))?;
    assert!(received <= len, "received {received} bytes into {len}");
    buffer.truncate(received);
    Ok(Bytes(buffer))
}

/// As `receive_with`, for a buffer cut into pieces of these lengths.
pub fn scatter_with(lens: &[usize], call: impl FnOnce(&mut [IoSliceMut]) -> isize) -> Ret<Bytes> {
    let mut buffers: Vec<_> = lens.iter().map(|&len| vec![UNTOUCHED; len]).collect();
    let mut slices: Vec<_> = buffers.iter_mut().map(|b| IoSliceMut::new(b)).collect();
    let received = count(call(&mut slices))?;
    Ok(Bytes(buffers.concat()[..received].to_vec()))
}

pub fn gather<'a>(pieces: &[&'a [u8]]) -> Vec<IoSlice<'a>> {
    pieces.iter().map(|piece| IoSlice::new(piece)).collect()
}

pub fn read(fd: Fd, len: usize) -> Ret<Bytes> {
    // SAFETY: the buffer holds `len` bytes.
    receive_with(len, |buffer| unsafe { libc::read(fd, buffer, len) })
}

pub fn recv(fd: Fd, len: usize, flags: c_int) -> Ret<Bytes> {
    // SAFETY: the buffer holds `len` bytes.
    receive_with(len, |buffer| unsafe { libc::recv(fd, buffer, len, flags) })
}

/// Also gives the length of the sender's address.
pub fn recvfrom(fd: Fd, len: usize, flags: c_int) -> Ret<(Bytes, u32)> {
    let (mut from, mut from_len) = ([0u64; 16], 128);
    // SAFETY: the buffer holds `len` bytes and `from` holds `from_len`.
    let bytes = receive_with(len, |buffer| unsafe {
        libc::recvfrom(
            fd,
            buffer,
            len,
            flags,
            from.as_mut_ptr().cast(),
            &mut from_len,
        )
    })?;
    Ok((bytes, from_len))
}

pub fn read_chk(fd: Fd, len: usize) -> Ret<Bytes> {
    // SAFETY: the buffer holds `len` bytes.
    receive_with(len, |buffer| unsafe { c::__read_chk(fd, buffer, len, len) })
}

/// Asks for one byte more than it says that the buffer holds, which libc must answer by aborting.
pub fn read_chk_overflowing(fd: Fd) -> Ret<Bytes> {
    // SAFETY: the buffer really holds both bytes.
    receive_with(2, |buffer| unsafe { c::__read_chk(fd, buffer, 2, 1) })
}

pub fn recv_chk(fd: Fd, len: usize, flags: c_int) -> Ret<Bytes> {
    // SAFETY: the buffer holds `len` bytes.
    receive_with(len, |buffer| unsafe {
        c::__recv_chk(fd, buffer, len, len, flags)
    })
}

pub fn recvfrom_chk(fd: Fd, len: usize, flags: c_int) -> Ret<Bytes> {
    // SAFETY: the buffer holds `len` bytes, and no address is asked for.
    receive_with(len, |buffer| unsafe {
        c::__recvfrom_chk(fd, buffer, len, len, flags, null_mut(), null_mut())
    })
}

pub fn readv(fd: Fd, lens: &[usize]) -> Ret<Bytes> {
    // SAFETY: IoSliceMut is an iovec that describes a live buffer.
    scatter_with(lens, |v| unsafe {
        libc::readv(fd, v.as_ptr().cast(), v.len() as c_int)
    })
}

pub fn preadv2(fd: Fd, lens: &[usize], offset: i64, flags: c_int) -> Ret<Bytes> {
    // SAFETY: IoSliceMut is an iovec that describes a live buffer.
    scatter_with(lens, |v| unsafe {
        libc::preadv2(fd, v.as_ptr().cast(), v.len() as c_int, offset, flags)
    })
}

pub fn write(fd: Fd, bytes: &[u8]) -> Ret<usize> {
    // SAFETY: the pointer and length are a slice's.
    count(unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) })
}

pub fn send(fd: Fd, bytes: &[u8], flags: c_int) -> Ret<usize> {
    // SAFETY: the pointer and length are a slice's.
    count(unsafe { libc::send(fd, bytes.as_ptr().cast(), bytes.len(), flags) })
}

pub fn writev(fd: Fd, pieces: &[&[u8]]) -> Ret<usize> {
    let v = gather(pieces);
    // SAFETY: IoSlice is an iovec that describes a live buffer.
    count(unsafe { libc::writev(fd, v.as_ptr().cast(), v.len() as c_int) })
}

pub fn pwritev2(fd: Fd, pieces: &[&[u8]], offset: i64, flags: c_int) -> Ret<usize> {
    let v = gather(pieces);
    // SAFETY: IoSlice is an iovec that describes a live buffer.
    count(unsafe { libc::pwritev2(fd, v.as_ptr().cast(), v.len() as c_int, offset, flags) })
}

pub fn sendfile(to: Fd, from: Fd, offset: Option<&mut i64>, len: usize) -> Ret<usize> {
    count(c::sendfile(to, from, offset, len))
}

pub fn sendfile64(to: Fd, from: Fd, offset: Option<&mut i64>, len: usize) -> Ret<usize> {
    count(c::sendfile64(to, from, offset, len))
}

pub fn splice(from: Fd, to: Fd, len: usize, flags: c_uint) -> Ret<usize> {
    // SAFETY: the offsets are null, so no memory is touched.
    count(unsafe { libc::splice(from, null_mut(), to, null_mut(), len, flags) })
}

pub fn read_by_syscall(fd: Fd, len: usize) -> Ret<Bytes> {
    // SAFETY: the buffer holds `len` bytes.
    receive_with(len, |buffer| unsafe {
        libc::syscall(libc::SYS_read, fd, buffer, len) as isize
    })
}

pub fn write_by_syscall(fd: Fd, bytes: &[u8]) -> Ret<usize> {
    // SAFETY: the pointer and length are a slice's.
    count(unsafe { libc::syscall(libc::SYS_write, fd, bytes.as_ptr(), bytes.len()) } as isize)
}

pub fn recv_into_null(fd: Fd, len: usize, flags: c_int) -> Ret<usize> {
    // SAFETY: the kernel refuses to write to a null buffer.
    count(unsafe { libc::recv(fd, null_mut(), len, flags) })
}

pub fn send_from_null(fd: Fd, len: usize) -> Ret<usize> {
    // SAFETY: the kernel refuses to read from a null buffer.
    count(unsafe { libc::send(fd, null_mut(), len, 0) })
}

pub fn send_from_unmapped(fd: Fd) -> Ret<usize> {
    // SAFETY: nothing is mapped this low, so the call or the process fails and nothing is read.
    count(unsafe { libc::send(fd, std::ptr::without_provenance(0x2000), 4, 0) })
}

pub fn dprintf(fd: Fd, number: c_int, text: &CStr) -> Ret {
    // SAFETY: the arguments match the format.
    status(unsafe { c::dprintf(fd, c"%d %s %.1f".as_ptr(), number, text.as_ptr(), 0.5) })
}

pub fn dprintf_chk(fd: Fd, number: c_int) -> Ret {
    // SAFETY: the argument matches the format.
    status(unsafe { c::__dprintf_chk(fd, 1, c"%d".as_ptr(), number) })
}

/// An open `FILE`. Dropping it leaves it open, for `exit` to flush.
pub struct Stdio(*mut libc::FILE);

impl Stdio {
    pub fn fdopen(fd: Fd, mode: &CStr) -> Self {
        // SAFETY: the mode is a C string.
        let file = unsafe { libc::fdopen(fd, mode.as_ptr()) };
        assert!(!file.is_null(), "fdopen: {:?}", Errno::last());
        Self(file)
    }

    pub fn fputs(&self, text: &CStr) -> Ret {
        // SAFETY: the file is open and the text is a C string.
        status(unsafe { libc::fputs(text.as_ptr(), self.0) })
    }

    pub fn fread(&self, len: usize) -> Ret<Bytes> {
        // SAFETY: the file is open and the buffer holds `len` bytes.
        receive_with(len, |buffer| unsafe {
            libc::fread(buffer, 1, len, self.0) as isize
        })
    }

    pub fn fflush(&self) -> Ret {
        // SAFETY: the file is open.
        status(unsafe { libc::fflush(self.0) })
    }

    pub fn fclose(self) -> Ret {
        // SAFETY: the file is open, and this consumes its only handle.
        status(unsafe { libc::fclose(self.0) })
    }
}
