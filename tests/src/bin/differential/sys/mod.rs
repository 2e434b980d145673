//! libc's calls under their own names, with slices for buffers and errno in the result.
//!
//! Descriptors are plain numbers: cases close, reuse and misuse them on purpose.

mod io;
mod message;
mod process;
mod socket;
mod wait;

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fmt;
use std::hash::{DefaultHasher, Hasher};

pub use io::*;
pub use message::*;
pub use process::*;
pub use socket::*;
pub use wait::*;

pub type Fd = c_int;
pub type Ret<T = c_int> = Result<T, Errno>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub c_int);

impl Errno {
    pub fn last() -> Self {
        Self(std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", std::io::Error::from_raw_os_error(self.0))
    }
}

pub fn status(result: c_int) -> Ret {
    if result < 0 {
        Err(Errno::last())
    } else {
        Ok(result)
    }
}

pub fn count(result: isize) -> Ret<usize> {
    usize::try_from(result).map_err(|_| Errno::last())
}

/// Received bytes, which a transcript shows whole when they are few and as a digest otherwise.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.len() <= 64 {
            return write!(f, "\"{}\"", self.0.escape_ascii());
        }
        let mut digest = DefaultHasher::new();
        digest.write(&self.0);
        write!(f, "{} bytes, digest {:x}", self.0.len(), digest.finish())
    }
}

/// Wraps calls whose arguments are all numbers or references, so that none can be misused.
macro_rules! plain_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        pub fn $name($($argument: $type),*) -> $crate::sys::Ret {
            unsafe extern "C" {
                safe fn $name($($argument: $type),*) -> std::ffi::c_int;
            }
            $crate::sys::status($name($($argument),*))
        }
    )*};
}
pub(crate) use plain_calls;

plain_calls! {
    fn close(fd: Fd);
    fn close_range(first: c_uint, last: c_uint, flags: c_uint);
    fn dup(fd: Fd);
    fn dup2(fd: Fd, onto: Fd);
    fn dup3(fd: Fd, onto: Fd, flags: c_int);
    fn eventfd(initial: c_uint, flags: c_int);
}

unsafe extern "C" {
    pub safe fn closefrom(first: Fd);
    pub safe fn __errno_location() -> *mut c_int;
}

pub fn pipe() -> [Fd; 2] {
    plain_calls! { fn pipe2(ends: &mut [Fd; 2], flags: c_int); }
    let mut ends = [0; 2];
    pipe2(&mut ends, libc::O_CLOEXEC).unwrap();
    ends
}

/// An anonymous file that holds `contents`, positioned at its start.
pub fn file_with(contents: &[u8]) -> Fd {
    // SAFETY: the name is a C string.
    let file = status(unsafe { libc::memfd_create(c"file".as_ptr(), libc::MFD_CLOEXEC) }).unwrap();
    assert_eq!(write(file, contents), Ok(contents.len()));
    lseek(file, 0, libc::SEEK_SET);
    file
}

/// For the commands that take a number.
pub fn fcntl(fd: Fd, command: c_int, argument: c_int) -> Ret {
    // SAFETY: the argument is a number, and the kernel checks it if it takes it for an address.
    status(unsafe { libc::fcntl(fd, command, argument) })
}

pub fn fcntl64(fd: Fd, command: c_int, argument: c_int) -> Ret {
    unsafe extern "C" {
        fn fcntl64(fd: Fd, command: c_int, ...) -> c_int;
    }
    // SAFETY: as for `fcntl`.
    status(unsafe { fcntl64(fd, command, argument) })
}

/// For the requests that read or write one int; gives its value afterwards.
pub fn ioctl(fd: Fd, request: libc::Ioctl, mut value: c_int) -> Ret {
    // SAFETY: the pointer is to a live int, which is all that these requests touch.
    status(unsafe { libc::ioctl(fd, request, &raw mut value) }).map(|_| value)
}

/// libc's `syscall()`, for calls that take only numbers.
pub fn syscall(number: libc::c_long, [first, second, third]: [c_int; 3]) -> Ret {
    let wide = libc::c_long::from;
    // SAFETY: no argument is the address of anything that Rust owns.
    status(unsafe { libc::syscall(number, wide(first), wide(second), wide(third)) } as c_int)
}

/// A null-terminated array of C strings, valid while they are.
fn c_array(strings: &[impl AsRef<CStr>]) -> Vec<*const c_char> {
    let pointers = strings.iter().map(|string| string.as_ref().as_ptr());
    pointers.chain([std::ptr::null()]).collect()
}
