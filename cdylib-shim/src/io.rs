//! Reading and writing.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use sdpx_core::api::{io, leave_to_kernel, messages};
use sdpx_core::report::Reason;
use sdpx_core::sys::Buffers;

/// `read` and `readv` of nothing return at once, which `recv` does not.
pub fn unless_empty(buffers: Option<Buffers>) -> Option<Buffers> {
    buffers.filter(|buffers| buffers.remaining() > 0)
}

fn kernel_only<R>(name: &'static str, fds: &[c_int], own: impl FnOnce() -> R) -> R {
    fds.iter()
        .for_each(|&fd| leave_to_kernel(fd, Reason::KernelOnlyCall(name)));
    own()
}

socket_hooks! {
    fn [read | __read](fd: c_int, start: *mut c_void, length: usize) -> isize =
        |own| io::receive(fd, || unless_empty(Buffers::single(start, length)), 0, own);
    fn [readv](fd: c_int, vector: *const iovec, count: c_int) -> isize =
        |own| io::receive(fd, || unless_empty(Buffers::vector(vector, count as usize)), 0, own);
    fn [recv | __recv](fd: c_int, start: *mut c_void, length: usize, flags: c_int) -> isize =
        |own| io::receive(fd, || Buffers::single(start, length), flags, own);
    fn [recvfrom](fd: c_int, start: *mut c_void, length: usize, flags: c_int, from: *mut sockaddr, from_length: *mut socklen_t) -> isize =
        |own| messages::receive_from(fd, Buffers::single(start, length), flags, from, from_length, own);
    // A buffer that is too small goes to libc, which ends the program.
    fn [__read_chk](fd: c_int, start: *mut c_void, length: usize, room: usize) -> isize =
        |own| io::receive(fd, || unless_empty(Buffers::single(start, length)).filter(|_| length <= room), 0, own);
    fn [__recv_chk](fd: c_int, start: *mut c_void, length: usize, room: usize, flags: c_int) -> isize =
        |own| io::receive(fd, || Buffers::single(start, length).filter(|_| length <= room), flags, own);
    fn [__recvfrom_chk](fd: c_int, start: *mut c_void, length: usize, room: usize, flags: c_int, from: *mut sockaddr, from_length: *mut socklen_t) -> isize =
        |own| messages::receive_from(fd, Buffers::single(start, length).filter(|_| length <= room), flags, from, from_length, own);
    fn [write | __write](fd: c_int, start: *const c_void, length: usize) -> isize =
        |own| io::send(fd, || Buffers::single(start, length), 0, own);
    fn [writev](fd: c_int, vector: *const iovec, count: c_int) -> isize =
        |own| io::send(fd, || unless_empty(Buffers::vector(vector, count as usize)), 0, own);
    fn [send | __send](fd: c_int, start: *const c_void, length: usize, flags: c_int) -> isize =
        |own| io::send(fd, || Buffers::single(start, length), flags, own);
    fn [sendto](fd: c_int, start: *const c_void, length: usize, flags: c_int, to: *const sockaddr, to_length: socklen_t) -> isize =
        |own| io::send(fd, || Buffers::single(start, length), flags, own);
}

hooks! {
    fn [recvmsg](fd: c_int, message: *mut msghdr, flags: c_int) -> isize =
        |own, _| messages::receive(fd, message, flags, own);
    fn [recvmmsg](fd: c_int, vector: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int =
        |own, _| messages::receive_batch(fd, vector, count, flags, timeout, own);
    fn [sendmsg](fd: c_int, message: *const msghdr, flags: c_int) -> isize =
        |own, _| messages::send(fd, message, flags, own);
    fn [sendmmsg](fd: c_int, vector: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int =
        |own, _| messages::send_batch(fd, vector, count, flags, own);
    fn [sendfile | sendfile64](fd: c_int, file: c_int, offset: *mut off_t, count: usize) -> isize =
        |own, _| io::send_file(fd, file, offset, count, own);

    fn [splice](from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, length: usize, flags: c_uint) -> isize =
        |own, _| kernel_only("splice", &[from, to], own);
    fn [preadv2 | preadv64v2 | pwritev2 | pwritev64v2](fd: c_int, vector: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize =
        |own, _| kernel_only("preadv2 or pwritev2", &[fd], own);
    fn [aio_read | aio_read64 | aio_write | aio_write64](request: *mut libc::aiocb) -> c_int =
        |own, _| kernel_only("asynchronous I/O", &[(*request).aio_fildes], own);
    fn [lio_listio | lio_listio64](mode: c_int, requests: *const *mut libc::aiocb, count: c_int, event: *mut c_void) -> c_int = |own, _| {
        let requests = (0..count.max(0) as usize).filter_map(|index| requests.add(index).read().as_ref());
        requests.for_each(|request| kernel_only("asynchronous I/O", &[request.aio_fildes], || ()));
        own()
    };

    fn [fdopen](fd: c_int, mode: *const c_char) -> *mut libc::FILE = |own, _| {
        leave_to_kernel(fd, Reason::Stdio);
        own()
    };
}

variadic_hooks!(dprintf | vdprintf | __dprintf_chk | __vdprintf_chk => |fd, _| leave_to_kernel(fd, Reason::Stdio));
