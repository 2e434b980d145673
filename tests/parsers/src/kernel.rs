//! The kernel's own formats: its replies, its events, and what a program hands to it.

use std::fs::File;

use sdpx::streams::kernel::Sockets;
use sdpx_core::api::messages::passed_descriptors;
use sdpx_core::sys::diag::{Found, Reply, SOCK_DIAG_BY_FAMILY};
use sdpx_core::transport::rdma::cm::{Channel, Event, EventKind, RawEvent, address};
use sdpx_core::transport::rdma::verbs::queue_mappings;

use crate::Words;

/// A datagram from sock_diag, as the library reads one and as the command reads a dump.
pub fn sock_diag(input: &[u8]) {
    if Found::in_reply(input) != Found::Nothing {
        assert!(input.len() >= size_of::<Reply>());
        assert_eq!(input[4..6], SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    }
    let mut sockets = Sockets::default();
    if let Err(error) = sockets.add_datagram(input) {
        assert!(error.raw_os_error().is_none_or(|errno| errno > 0));
    }
    assert!(sockets.connections.len() <= input.len() / size_of::<Reply>());
}

/// An event of the connection manager, and one of its addresses.
pub fn cm_event(input: &[u8]) {
    let device = File::create("/dev/null").expect("a file that takes any command");
    let channel = Channel::over(device.into()).expect("a descriptor");
    let bytes = Words(input).next::<{ size_of::<RawEvent>() }>();
    // SAFETY: both are made of integers alone, and an address is shorter than an event.
    let (raw, raw_address) = unsafe {
        let start = bytes.as_ptr();
        (
            start.cast::<RawEvent>().read_unaligned(),
            std::ptr::read_unaligned(start.cast()),
        )
    };
    let event = Event::new(&channel, &raw);
    assert!(
        bytes
            .windows(event.data.len())
            .any(|part| part == event.data)
    );
    // Dropping a request destroys its identifier, so it must be the event's own.
    if let EventKind::Request(_, id) = &event.kind {
        assert_eq!(id.number(), event.number);
    }
    if let Some(decoded) = address::decode(&raw_address) {
        assert_eq!(address::decode(&address::encode(decoded)), Some(decoded));
    }
}

/// A program's control data for `sendmsg`, which the kernel has not checked yet.
pub fn control_data(input: &[u8]) {
    let mut words = Words(input);
    let mut aligned: Vec<_> = (0..input.len().div_ceil(8))
        .map(|_| u64::from_ne_bytes(words.next()))
        .collect();
    // SAFETY: zeroes are an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_control, message.msg_controllen) = (aligned.as_mut_ptr().cast(), input.len());
    // Each descriptor lies further on in the data, so none is invented or seen twice.
    let mut rest = input.chunks_exact(4);
    let visit = |fd: i32| assert!(rest.any(|bytes| bytes == fd.to_ne_bytes()));
    // SAFETY: the control data is valid for its length.
    unsafe { passed_descriptors(&message, visit) };
}

/// `/proc/self/maps`, from which a forked child learns what to unmap. The input is also tried as the
/// name of a file that the program has mapped, which must stay.
pub fn memory_map(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert!(queue_mappings(&text).count() <= text.matches("/dev/infiniband/uverbs").count());
    let name = text.replace('\n', r"\012");
    let maps = format!(
        "1000-2000 rw-s 00000000 08:01 12    /home/{name}\n\
         3000-4000 rw-s 00001000 00:05 345   /dev/infiniband/uverbs0\n"
    );
    assert!(queue_mappings(&maps).eq(std::iter::once(0x3000..0x4000)));
}
