//! The messages of a meeting, with no rule about who sends which.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use sdpx_core::discovery::local::{meeting::rendezvous, proof};
use sdpx_core::sys::tcp::Endpoints;
use sdpx_tests::wait_until;

use crate::SERVER;

pub type Nonce = [u8; 16];

pub struct Channel {
    socket: OwnedFd,
    /// The address of the side that called.
    caller: SocketAddrUnix,
}

fn name(client: SocketAddr) -> SocketAddrUnix {
    rendezvous(Endpoints {
        local: client,
        peer: SERVER,
    })
}

fn bound(address: &SocketAddrUnix) -> OwnedFd {
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::bind(&socket, address).unwrap();
    socket
}

/// Listens under the name of the connection from `client`.
pub fn listen(client: SocketAddr) -> OwnedFd {
    let listener = bound(&name(client));
    net::listen(&listener, 8).unwrap();
    println!("listening");
    listener
}

impl Channel {
    pub fn accept(listener: &OwnedFd) -> Self {
        let (socket, caller) = net::acceptfrom(listener).unwrap();
        let caller = caller.unwrap().try_into().unwrap();
        Self { socket, caller }
    }

    pub fn call(client: SocketAddr) -> Self {
        let socket = bound(&SocketAddrUnix::new_unnamed());
        wait_until("the client listens", || {
            net::connect(&socket, &name(client)).is_ok()
        });
        let caller = net::getsockname(&socket).unwrap().try_into().unwrap();
        Self { socket, caller }
    }

    /// A proof for this meeting that we hold `socket`.
    pub fn prove(&self, socket: BorrowedFd, nonce: &Nonce) -> OwnedFd {
        let binding = proof::binding(nonce, self.caller.abstract_name().unwrap());
        proof::make(socket, binding).unwrap()
    }

    pub fn send(&self, version: u16, nonce: Nonce, files: &[BorrowedFd]) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(files)));
        let parts = [&version.to_ne_bytes()[..], &nonce].concat();
        let parts = [IoSlice::new(&parts)];
        net::sendmsg(&self.socket, &parts, &mut control, SendFlags::NOSIGNAL).unwrap();
    }

    /// `None` once the other side has hung up.
    pub fn receive(&self) -> Option<(Nonce, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (mut version, mut nonce) = ([0; 2], [0; 16]);
        let parts = &mut [IoSliceMut::new(&mut version), IoSliceMut::new(&mut nonce)];
        let received = net::recvmsg(&self.socket, parts, &mut control, RecvFlags::empty());
        received.ok().filter(|received| received.bytes > 0)?;
        let mut files = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = part {
                files.extend(rights);
            }
        }
        Some((nonce, files))
    }
}
