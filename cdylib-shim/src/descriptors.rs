//! Closing, duplicating and controlling descriptors.

use std::ffi::{c_int, c_uint, c_ulong, c_void};

use sdpx_core::api::{descriptors, options};

hooks! {
    fn [close | __close](fd: c_int) -> c_int = |own, _| descriptors::close(fd, own);
    fn [fclose](stream: *mut libc::FILE) -> c_int = |own, _| {
        let fd = sdpx_core::sys::real::checked(|| libc::fileno(stream)).map_or(-1, |fd| fd as c_int);
        descriptors::close(fd, own)
    };
    fn [close_range](first: c_uint, last: c_uint, flags: c_int) -> c_int =
        |_, next| descriptors::close_range(first, last, flags as c_uint, |first, last| next(first, last, flags));
    fn [closefrom](first: c_int) -> () = |_, next| {
        descriptors::close_range(first.max(0) as c_uint, c_uint::MAX, 0, |first, last| {
            if last == c_uint::MAX {
                next(first as c_int);
            } else {
                for fd in first..=last {
                    sdpx_core::sys::real::syscall(libc::SYS_close, fd.into(), 0, 0, 0, 0, 0);
                }
            }
            0
        });
    };

    fn [dup](fd: c_int) -> c_int = |own, _| descriptors::duplicate(fd, None, own);
    fn [dup2 | __dup2](fd: c_int, target: c_int) -> c_int = |own, _| descriptors::duplicate(fd, Some(target), own);
    fn [dup3](fd: c_int, target: c_int, flags: c_int) -> c_int =
        |own, _| if flags & !libc::O_CLOEXEC == 0 { descriptors::duplicate(fd, Some(target), own) } else { own() };

    fn [fcntl | fcntl64 | __fcntl](fd: c_int, command: c_int, argument: usize) -> c_int =
        |own, _| options::fcntl(fd, command, argument, own);
    fn [ioctl](fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |own, _| options::ioctl(fd, request, argument, own);
}
