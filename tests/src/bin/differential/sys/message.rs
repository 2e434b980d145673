//! The calls that take a `msghdr`, descriptor passing among them.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};

use libc::{cmsghdr, iovec, mmsghdr, msghdr};

use super::{Bytes, Fd, Ret, UNTOUCHED, count, gather, scatter_with, status};

/// A control message that carries one int.
#[repr(C)]
struct Control {
    header: cmsghdr,
    value: c_int,
}

impl Control {
    fn new(level: c_int, kind: c_int, value: c_int) -> Self {
        let cmsg_len = size_of::<cmsghdr>() + size_of::<c_int>();
        let header = cmsghdr {
            cmsg_len,
            cmsg_level: level,
            cmsg_type: kind,
        };
        Self { header, value }
    }
}

fn header(pieces: *const iovec, len: usize, control: Option<&mut Control>) -> msghdr {
    // SAFETY: all zeros is an empty msghdr.
    let mut header: msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (pieces.cast_mut(), len);
    if let Some(control) = control {
        header.msg_control = std::ptr::from_mut(control).cast();
        header.msg_controllen = size_of::<Control>();
    }
    header
}

fn send_message(
    fd: Fd,
    pieces: &[&[u8]],
    control: Option<&mut Control>,
    flags: c_int,
) -> Ret<usize> {
    let pieces = gather(pieces);
    let header = header(pieces.as_ptr().cast(), pieces.len(), control);
    // SAFETY: all that the header points to outlives the call.
    count(unsafe { libc::sendmsg(fd, &header, flags) })
}

pub fn sendmsg(fd: Fd, pieces: &[&[u8]], flags: c_int) -> Ret<usize> {
    send_message(fd, pieces, None, flags)
}

/// Sends `bytes` with a socket-level control message.
pub fn sendmsg_with_control(fd: Fd, bytes: &[u8], kind: c_int, value: c_int) -> Ret<usize> {
    send_message(
        fd,
        &[bytes],
        Some(&mut Control::new(libc::SOL_SOCKET, kind, value)),
        0,
    )
}

pub fn send_descriptor(over: Fd, fd: Fd) -> Ret<usize> {
    sendmsg_with_control(over, b"d", libc::SCM_RIGHTS, fd)
}

#[derive(Debug)]
pub struct Message {
    pub bytes: Bytes,
    pub control: Option<c_int>,
    #[expect(dead_code, reason = "shown in transcripts")]
    name_len_and_flags: (u32, c_int),
}

pub fn recvmsg(fd: Fd, lens: &[usize], flags: c_int) -> Ret<Message> {
    let (mut control, mut name) = (Control::new(0, 0, 0), [0u64; 16]);
    let mut header = header(std::ptr::null(), 0, Some(&mut control));
    (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), 128);
    // The call must overwrite this.
    header.msg_flags = libc::MSG_EOR;
    let bytes = scatter_with(lens, |pieces| {
        (header.msg_iov, header.msg_iovlen) = (pieces.as_mut_ptr().cast(), pieces.len());
        // SAFETY: all that the header points to outlives the call.
        unsafe { libc::recvmsg(fd, &mut header, flags) }
    })?;
    Ok(Message {
        bytes,
        control: (header.msg_controllen > 0).then_some(control.value),
        name_len_and_flags: (header.msg_namelen, header.msg_flags),
    })
}

pub fn receive_descriptor(over: Fd) -> Fd {
    recvmsg(over, &[1], 0).unwrap().control.unwrap()
}

fn one_piece_message(piece: *const iovec) -> mmsghdr {
    mmsghdr {
        msg_hdr: header(piece, 1, None),
        msg_len: 0,
    }
}

/// Gives the bytes sent of each message that was sent.
pub fn sendmmsg(fd: Fd, messages: &[&[u8]], flags: c_int) -> Ret<Vec<usize>> {
    let pieces = gather(messages);
    let message = |piece: &IoSlice| one_piece_message(std::ptr::from_ref(piece).cast());
    let mut headers: Vec<_> = pieces.iter().map(message).collect();
    // SAFETY: all that the headers point to outlives the call.
    let sent =
        status(unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), headers.len() as u32, flags) })?;
    Ok(headers[..sent as usize]
        .iter()
        .map(|h| h.msg_len as usize)
        .collect())
}

pub fn recvmmsg(fd: Fd, lens: &[usize], flags: c_int) -> Ret<Vec<Bytes>> {
    let mut buffers: Vec<_> = lens.iter().map(|&len| vec![UNTOUCHED; len]).collect();
    let pieces: Vec<_> = buffers.iter_mut().map(|b| IoSliceMut::new(b)).collect();
    let message = |piece: &IoSliceMut| one_piece_message(std::ptr::from_ref(piece).cast());
    let mut headers: Vec<_> = pieces.iter().map(message).collect();
    // SAFETY: all that the headers point to outlives the call.
    let received = status(unsafe {
        libc::recvmmsg(
            fd,
            headers.as_mut_ptr(),
            headers.len() as u32,
            flags,
            std::ptr::null_mut(),
        )
    })?;
    let filled = headers.iter().zip(&buffers).take(received as usize);
    Ok(filled
        .map(|(h, buffer)| Bytes(buffer[..h.msg_len as usize].to_vec()))
        .collect())
}
