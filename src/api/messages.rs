//! `sendmsg`, `recvmsg` and their batch forms, and sockets that travel in messages.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, RawFd};

use libc::{mmsghdr, msghdr};

use super::{descriptors, enter, io, leave_to_kernel, lifecycle};
use crate::report::Reason;
use crate::socket::table::SOCKETS;
use crate::sys::{Buffers, Critical, real};

/// The descriptors in a message's `SCM_RIGHTS` parts.
///
/// # Safety
/// The message's control data is valid.
pub unsafe fn passed_descriptors(message: &msghdr, mut visit: impl FnMut(RawFd)) {
    // SAFETY: libc's macros stay within the control data, and so does the bound on each part.
    unsafe {
        let end = message.msg_control as usize + message.msg_controllen;
        let mut part = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = part.as_ref() {
            // The kernel refuses the whole message, and libc's macro would wrap around.
            if header.cmsg_len > end - part as usize {
                break;
            }
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let data = libc::CMSG_DATA(part);
                let length = header.cmsg_len.saturating_sub(size_of::<libc::cmsghdr>());
                (0..length / size_of::<RawFd>())
                    .for_each(|index| visit(data.cast::<RawFd>().add(index).read_unaligned()));
            }
            part = libc::CMSG_NXTHDR(message, part);
        }
    }
}

/// # Safety
/// As `sendmsg`.
unsafe fn before_sending(fd: RawFd, message: &msghdr) {
    if message.msg_controllen != 0 && !message.msg_control.is_null() && lifecycle::is_active() {
        leave_to_kernel(fd, Reason::KernelOnlyCall("sendmsg with control data"));
        // SAFETY: the caller's promise.
        unsafe { passed_descriptors(message, descriptors::pass_on) };
    }
}

/// # Safety
/// `recvmsg` has filled the message.
unsafe fn after_receiving(message: &msghdr) {
    if message.msg_controllen != 0
        && lifecycle::is_active()
        && let Some(_critical) = Critical::enter_from_program()
    {
        // SAFETY: the caller's promise.
        unsafe { passed_descriptors(message, descriptors::adopt) };
    }
}

/// Adds the `TCP_CM_INQ` part, cut short as the kernel would cut it.
///
/// # Safety
/// The message's control buffer is null or has `room` bytes.
unsafe fn put_unread_hint(message: &mut msghdr, room: usize, unread: usize) {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    const WHOLE: usize = HEADER + size_of::<c_int>();
    #[repr(C)]
    struct Part(libc::cmsghdr, c_int);

    let length = if message.msg_control.is_null() {
        0
    } else {
        room.min(WHOLE)
    };
    if length < WHOLE {
        message.msg_flags |= libc::MSG_CTRUNC;
    }
    if length >= HEADER {
        let header = libc::cmsghdr {
            cmsg_len: length,
            cmsg_level: libc::SOL_TCP,
            cmsg_type: libc::TCP_CM_INQ,
        };
        let part = Part(header, unread.try_into().unwrap_or(c_int::MAX));
        // SAFETY: the length is within both the part's fields and the caller's buffer.
        unsafe {
            message
                .msg_control
                .copy_from((&raw const part).cast(), length)
        };
        message.msg_controllen = room.min(size_of::<Part>());
    }
}

/// # Safety
/// As `sendmsg`.
#[inline]
pub unsafe fn send(
    fd: RawFd,
    message: *const msghdr,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> isize {
    // SAFETY: the caller's promise covers the message and all that it points to.
    unsafe {
        let Some(message) = message.as_ref() else {
            return own();
        };
        before_sending(fd, message);
        io::send(
            fd,
            || Buffers::vector(message.msg_iov, message.msg_iovlen),
            flags,
            own,
        )
    }
}

/// # Safety
/// As `recvmsg`.
#[inline]
pub unsafe fn receive(
    fd: RawFd,
    message: *mut msghdr,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> isize {
    if message.is_null() {
        return own();
    }
    if SOCKETS
        .get(fd)
        .is_some_and(|socket| socket.wants_timestamps())
    {
        leave_to_kernel(fd, Reason::KernelOnlyCall("recvmsg with timestamps"));
    }
    // SAFETY: the caller's promise covers the message and all that it points to.
    unsafe {
        let (result, is_kernels) = receive_and_tell(
            fd,
            || Buffers::vector((*message).msg_iov, (*message).msg_iovlen),
            flags,
            own,
        );
        let message = &mut *message;
        if result >= 0 && is_kernels {
            after_receiving(message);
        } else if result >= 0 {
            let room = std::mem::take(&mut message.msg_controllen);
            message.msg_flags = flags & libc::MSG_CMSG_CLOEXEC;
            let socket_fd = BorrowedFd::borrow_raw(fd);
            if let Some(unread) =
                enter(fd).and_then(|(_critical, socket)| socket.unread_hint(socket_fd))
            {
                put_unread_hint(message, room, unread);
            }
            if !message.msg_name.is_null() {
                message.msg_namelen = 0;
            }
        }
        result
    }
}

/// # Safety
/// As `recvfrom`.
#[inline]
pub unsafe fn receive_from(
    fd: RawFd,
    buffers: Option<Buffers>,
    flags: c_int,
    from: *mut libc::sockaddr,
    from_length: *mut libc::socklen_t,
    own: impl FnOnce() -> isize,
) -> isize {
    let (result, is_kernels) = receive_and_tell(fd, || buffers, flags, own);
    if result >= 0 && !is_kernels && !from.is_null() && !from_length.is_null() {
        // SAFETY: the caller's promise. TCP names no sender.
        unsafe { from_length.write(0) };
    }
    result
}

/// Also says whether the program's own call was made.
#[inline]
fn receive_and_tell<'a>(
    fd: RawFd,
    buffers: impl Fn() -> Option<Buffers<'a>>,
    flags: c_int,
    own: impl FnOnce() -> isize,
) -> (isize, bool) {
    let mut is_kernels = false;
    let own = || {
        is_kernels = true;
        own()
    };
    (io::receive(fd, buffers, flags, own), is_kernels)
}

/// # Safety
/// The vector holds `count` messages.
unsafe fn batch<'a>(vector: *mut mmsghdr, count: c_uint) -> &'a mut [mmsghdr] {
    if vector.is_null() {
        &mut []
    } else {
        // SAFETY: the caller's promise.
        unsafe {
            std::slice::from_raw_parts_mut(vector, count.min(libc::UIO_MAXIOV as c_uint) as usize)
        }
    }
}

/// Runs `one` on each message until it fails or says to stop, as the kernel's batch calls do.
fn each(
    fd: RawFd,
    messages: &mut [mmsghdr],
    mut one: impl FnMut(usize, &mut msghdr) -> (isize, bool),
) -> c_int {
    let (errno, count) = (real::errno(), messages.len());
    for (index, message) in messages.iter_mut().enumerate() {
        let (length, goes_on) = one(index, &mut message.msg_hdr);
        let Ok(length) = length.try_into() else {
            if index == 0 {
                return -1;
            }
            if let Some(socket) = SOCKETS.get(fd) {
                socket.keep_error(rustix::io::Errno::from_raw_os_error(real::errno()));
            }
            real::set_errno(errno);
            return index as c_int;
        };
        message.msg_len = length;
        if !goes_on {
            return index as c_int + 1;
        }
    }
    count as c_int
}

/// # Safety
/// As `sendmmsg`.
pub unsafe fn send_batch(
    fd: RawFd,
    vector: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    own: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's promise covers the messages, and the real function's signature is libc's.
    unsafe {
        let messages = batch(vector, count);
        if SOCKETS.get(fd).is_none() || messages.is_empty() {
            messages
                .iter()
                .for_each(|message| before_sending(fd, &message.msg_hdr));
            return own();
        }
        let real = crate::next_function!(sendmsg: fn(c_int, *const msghdr, c_int) -> isize);
        each(fd, messages, |_, message| {
            let sent = send(fd, message, flags, || real(fd, message, flags));
            (
                sent,
                Buffers::vector(message.msg_iov, message.msg_iovlen)
                    .is_some_and(|whole| whole.remaining() == sent as usize),
            )
        })
    }
}

/// # Safety
/// As `recvmmsg`.
pub unsafe fn receive_batch(
    fd: RawFd,
    vector: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut libc::timespec,
    own: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's promise covers the messages, and the real function's signature is libc's.
    unsafe {
        let patience = super::waits::from_timespec(timeout);
        let (Some(_), false, Ok(mut patience)) = (SOCKETS.get(fd), vector.is_null(), patience)
        else {
            let received = own();
            batch(vector, received.max(0) as c_uint)
                .iter()
                .for_each(|message| after_receiving(&message.msg_hdr));
            return received;
        };
        let real = crate::next_function!(recvmsg: fn(c_int, *mut msghdr, c_int) -> isize);
        patience.deadline();
        let received = each(fd, batch(vector, count), |index, message| {
            let waits = index == 0 || flags & libc::MSG_WAITFORONE == 0;
            let flags = flags & !libc::MSG_WAITFORONE | if waits { 0 } else { libc::MSG_DONTWAIT };
            let message = std::ptr::from_mut(message);
            (
                receive(fd, message, flags, || real(fd, message, flags)),
                !patience.has_run_out(),
            )
        });
        if let (Some(timeout), Some(left), 1..) = (timeout.as_mut(), patience.left(), received) {
            (timeout.tv_sec, timeout.tv_nsec) = (left.as_secs() as _, left.subsec_nanos().into());
        }
        received
    }
}
