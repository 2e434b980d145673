//! The four messages by which two processes on one host come to share a segment.
//!
//! 1. The client, which listens, sends a nonce.
//! 2. The server, which called, answers with its proof.
//! 3. The client sends its own proof and the segment.
//! 4. The server says that it has it. Until then the client listens on: the server may have passed
//!    the socket to a child, which calls again.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::proof::{self, Claim};
use crate::report::Reason;
use crate::stream::WIRE_VERSION;
use crate::sys::tcp::Endpoints;
use crate::sys::{self, PrivateFd, diag};
use crate::transport::{End, Pipe, Segment, Side};

/// Stands for every user that our user namespace does not know.
const UNMAPPED_USER: u32 = 65534;

/// Every version begins its messages with the version.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    version: u16,
    nonce: [u8; 16],
}

/// The name under which a connection's client listens.
pub fn rendezvous(
    Endpoints {
        local: client,
        peer: server,
    }: Endpoints,
) -> SocketAddrUnix {
    let connection = format!(
        "{} {} {} {}",
        client.ip(),
        client.port(),
        server.ip(),
        server.port()
    );
    let digest = u128::from_be_bytes(
        *Sha256::digest(connection)
            .first_chunk()
            .expect("a digest is 32 bytes"),
    );
    SocketAddrUnix::new_abstract_name(format!("sdpx/meet/{digest:032x}").as_bytes())
        .expect("the name is short")
}

pub fn kernel_device(device: u64) -> u64 {
    u64::from(rustix::fs::major(device)) << 20 | u64::from(rustix::fs::minor(device))
}

/// The connection that a meeting is about. The program may close its descriptor at any time.
#[derive(Clone, Copy)]
pub struct Connection {
    fd: RawFd,
    inode: u64,
    device: u64,
    endpoints: Endpoints,
}

impl Connection {
    pub fn new(socket: BorrowedFd, endpoints: Endpoints) -> Result<Self, Errno> {
        let status = rustix::fs::fstat(socket)?;
        Ok(Self {
            fd: socket.as_raw_fd(),
            inode: status.st_ino,
            device: kernel_device(status.st_dev),
            endpoints,
        })
    }

    fn prove(&self, binding: u64) -> Result<OwnedFd, Reason> {
        // SAFETY: the number is only added to a set of ours, which is dropped unless the number
        // turns out to be this connection still.
        let socket = unsafe { BorrowedFd::borrow_raw(self.fd) };
        let proof = proof::make(socket, binding).map_err(|_| Reason::Resources)?;
        let is_same = rustix::fs::fstat(socket).is_ok_and(|status| status.st_ino == self.inode);
        is_same.then_some(proof).ok_or(Reason::NoPeer)
    }

    fn check(&self, proof: &OwnedFd, binding: u64, channel: &PrivateFd) -> Result<(), Reason> {
        let found = diag::look_up(self.endpoints.reversed()).map_err(|_| Reason::Resources)?;
        let diag::Found::Connection {
            inode: inode @ 1..,
            owner,
        } = found
        else {
            return Err(Reason::Unproven);
        };
        if sys::procfs::is_mounted() {
            let claim = Claim {
                binding,
                inode: inode.into(),
                device: self.device,
            };
            return proof::shows(proof, claim)
                .then_some(())
                .ok_or(Reason::Unproven);
        }
        // In a chroot the proof cannot be read. The socket's own user is no impostor, though.
        let is_owner =
            net::sockopt::socket_peercred(channel).is_ok_and(|peer| peer.uid.as_raw() == owner);
        (is_owner && owner != UNMAPPED_USER)
            .then_some(())
            .ok_or(Reason::NoProcfs)
    }
}

pub struct Meeting {
    channel: PrivateFd,
    awaiting: Awaiting,
}

enum Awaiting {
    Nonce,
    ServerProof { binding: u64 },
    ClientProof { binding: u64 },
    Receipt(End),
}

impl Meeting {
    pub fn as_client(channel: PrivateFd) -> Result<Self, Reason> {
        let nonce = sys::random();
        let caller = net::getpeername(&channel)
            .ok()
            .flatten()
            .ok_or(Reason::NoPeer)?;
        let meeting = Self {
            channel,
            awaiting: Awaiting::ServerProof {
                binding: binding(&nonce, caller)?,
            },
        };
        meeting.send(nonce, &[])?;
        Ok(meeting)
    }

    pub fn as_server(channel: PrivateFd) -> Self {
        Self {
            channel,
            awaiting: Awaiting::Nonce,
        }
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// Answers the next message, if it has come. Returns this side of the segment at the end.
    pub fn advance(&mut self, connection: &Connection) -> Result<Option<End>, Reason> {
        let Some((message, files)) = self.receive()? else {
            return Ok(None);
        };
        if message.version != WIRE_VERSION {
            let _ = self.send([0; 16], &[]);
            return Err(Reason::VersionMismatch);
        }
        match (&self.awaiting, files.as_slice()) {
            (Awaiting::Nonce, []) => {
                let own = net::getsockname(&self.channel).map_err(|_| Reason::Resources)?;
                let binding = binding(&message.nonce, own)?;
                self.send([0; 16], &[connection.prove(binding)?.as_fd()])?;
                self.awaiting = Awaiting::ClientProof { binding };
                Ok(None)
            }
            (&Awaiting::ServerProof { binding }, [proof]) => {
                connection.check(proof, binding, &self.channel)?;
                let (segment, file) = Segment::shared().map_err(|_| Reason::Resources)?;
                self.send([0; 16], &[connection.prove(binding)?.as_fd(), file.as_fd()])?;
                self.awaiting = Awaiting::Receipt(segment.end(Side::First));
                Ok(None)
            }
            (&Awaiting::ClientProof { binding }, [proof, file]) => {
                connection.check(proof, binding, &self.channel)?;
                let segment = Segment::open(file).map_err(|_| Reason::Resources)?;
                self.send([0; 16], &[])?;
                Ok(Some(segment.end(Side::Second)))
            }
            (Awaiting::Receipt(_), []) => Ok(self.take_offered()),
            _ => Err(Reason::Unproven),
        }
    }

    fn take_offered(&mut self) -> Option<End> {
        match std::mem::replace(&mut self.awaiting, Awaiting::Nonce) {
            Awaiting::Receipt(end) => Some(end),
            _ => None,
        }
    }

    fn send(&self, nonce: [u8; 16], files: &[BorrowedFd]) -> Result<(), Reason> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let message = Message {
            version: WIRE_VERSION,
            nonce,
        };
        net::sendmsg(
            &self.channel,
            &[IoSlice::new(message.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .map(drop)
        .map_err(|_| Reason::NoPeer)
    }

    fn receive(&self) -> Result<Option<(Message, Vec<OwnedFd>)>, Reason> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut message = Message::new_zeroed();
        let buffer = &mut [IoSliceMut::new(message.as_mut_bytes())];
        match net::recvmsg(&self.channel, buffer, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN) => return Ok(None),
            Ok(received) if received.bytes > 0 => {}
            _ => return Err(Reason::NoPeer),
        }
        let files = control.drain().filter_map(|part| match part {
            RecvAncillaryMessage::ScmRights(files) => Some(files),
            _ => None,
        });
        let files: Vec<_> = files.flatten().collect();
        // Closing a stranger's lingering socket would stop the service thread.
        files
            .iter()
            .for_each(|file| _ = net::sockopt::set_socket_linger(file, None));
        Ok(Some((message, files)))
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        if let Some(end) = self.take_offered() {
            Pipe::Shared(end).decline();
        }
    }
}

fn binding(nonce: &[u8; 16], caller: net::SocketAddrAny) -> Result<u64, Reason> {
    let caller = SocketAddrUnix::try_from(caller).map_err(|_| Reason::Unproven)?;
    Ok(proof::binding(
        nonce,
        caller.abstract_name().ok_or(Reason::Unproven)?,
    ))
}
