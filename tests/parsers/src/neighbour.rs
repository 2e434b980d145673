//! What any process on the host can send to the library's sockets.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;

use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use sdpx_core::discovery::local::meeting::{Connection, Meeting};
use sdpx_core::discovery::local::proof;
use sdpx_core::sys::PrivateFd;
use sdpx_core::sys::tcp::Endpoints;
use sdpx_core::transport::Segment;
use sdpx_core::transport::bell::{Bell, Notes, Ticket};

use crate::Words;

/// Datagrams to a bell. No ticket among them is missed, and none stays to wake the owner again.
pub fn bell_notes(input: &[u8]) {
    let bell = Bell::new().expect("a bell");
    let address = net::getsockname(&bell).expect("a name");
    let ringer = net::socket(AddressFamily::UNIX, SocketType::DGRAM, None).expect("a socket");
    let (mut words, mut sent, mut is_full) = (Words(input), Vec::new(), false);
    while !words.0.is_empty() && !is_full {
        let bytes = words.datagram();
        is_full = net::sendto(&ringer, bytes, SendFlags::DONTWAIT, &address).is_err();
        if let (false, Ok(ticket)) = (is_full, bytes.try_into()) {
            sent.push(Ticket(u64::from_ne_bytes(ticket)).note());
        }
    }
    let mut heard = Vec::new();
    let notes = bell.drain(|note| heard.push(note));
    assert!(sent.iter().all(|note| heard.contains(note)));
    assert!(!is_full || notes == Notes::MayBeLost);
    assert_eq!(bell.drain(|_| panic!("a note was left")), Notes::Complete);
}

/// Both ends of a connection, and a socket that is neither.
static SOCKETS: LazyLock<(TcpStream, TcpStream, TcpListener)> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let near = listener.local_addr().and_then(TcpStream::connect);
    let near = near.expect("a connection");
    (near, listener.accept().expect("its other end").0, listener)
});

/// Anything that a stranger could pass, who does not hold the connection's other end.
fn offered_file(words: &mut Words) -> OwnedFd {
    let (near, _, other) = &*SOCKETS;
    match words.byte() % 4 {
        0 => proof::make(other.as_fd(), words.offset()),
        1 => proof::make(near.as_fd(), words.offset()),
        2 => Segment::shared().map(|(_, file)| file),
        _ => rustix::io::dup(other),
    }
    .expect("a descriptor")
}

/// A stranger's messages in a meeting, to a client or to a server. It ends in no pipe, and soon.
pub fn meeting(input: &[u8]) {
    let (near, far, _) = &*SOCKETS;
    let [local, peer] = [near, far].map(|end| end.local_addr().expect("an address"));
    let connection = Connection::new(near.as_fd(), Endpoints { local, peer }).expect("a socket");
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let pair = net::socketpair(family, kind, SocketFlags::NONBLOCK, None);
    let (channel, stranger) = pair.expect("two sockets");
    for socket in [&channel, &stranger] {
        net::bind(socket, &SocketAddrUnix::new_unnamed()).expect("a name");
    }
    let (mut words, channel) = (Words(input), PrivateFd::new(channel).expect("a descriptor"));
    let (mut meeting, patience) = match words.byte() % 2 {
        0 => (Meeting::as_client(channel).expect("a first message"), 0),
        _ => (Meeting::as_server(channel), 1),
    };
    for answered in 0.. {
        let files: Vec<_> = (0..words.byte() % 4)
            .map(|_| offered_file(&mut words))
            .collect();
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        let message = [IoSlice::new(words.datagram())];
        net::sendmsg(&stranger, &message, &mut control, SendFlags::empty()).expect("room");
        let Ok(pipe) = meeting.advance(&connection) else {
            return;
        };
        // Only the nonce needs no proof.
        assert!(pipe.is_none() && answered < patience);
    }
}
