//! Asks the kernel about other processes' TCP sockets on this host.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::tcp::Endpoints;

pub const SOCK_DIAG_BY_FAMILY: u16 = 20;
pub const LISTENING: u8 = 10;
/// The attribute that holds `struct tcp_info`.
pub const INET_DIAG_INFO: u16 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub length: u32,
    pub kind: u16,
    flags: u16,
    _sequence_and_port: [u32; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SocketId {
    pub ports: [U16; 2],
    pub addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: u8,
    _padding: u8,
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Reply {
    header: Header,
    pub family: u8,
    pub state: u8,
    _timer: u16,
    pub id: SocketId,
    _expiry: u32,
    pub unread: u32,
    _unsent: u32,
    owner: u32,
    pub inode: u32,
}

/// The socket that would receive a segment for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// The inode is 0 before `accept` and after `close`, and the owner then means nothing.
    Connection {
        inode: u32,
        owner: u32,
    },
    Listener,
    Nothing,
}

impl Found {
    pub fn in_reply(bytes: &[u8]) -> Self {
        match Reply::read_from_prefix(bytes) {
            Ok((reply, _)) if reply.header.kind != SOCK_DIAG_BY_FAMILY => Self::Nothing,
            Ok((reply, _)) if reply.state == LISTENING => Self::Listener,
            Ok((Reply { inode, owner, .. }, _)) => Self::Connection { inode, owner },
            Err(_) => Self::Nothing,
        }
    }
}

/// Asks about one socket, or else about all that are in `states`, with their `tcp_info`. The answer
/// is read from the socket that this gives.
pub fn ask(family: libc::c_int, states: u32, id: Option<SocketId>) -> Result<OwnedFd, Errno> {
    let (scope, extensions) = match id {
        Some(_) => (0, 0),
        None => (libc::NLM_F_DUMP, 1 << (INET_DIAG_INFO - 1)),
    };
    let request = Request {
        header: Header {
            length: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: (libc::NLM_F_REQUEST | scope) as u16,
            _sequence_and_port: [0; 2],
        },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions,
        _padding: 0,
        states,
        id: id.unwrap_or_else(SocketId::new_zeroed),
    };
    let kernel = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    net::send(&kernel, request.as_bytes(), SendFlags::empty())?;
    Ok(kernel)
}

pub fn look_up(Endpoints { local, peer }: Endpoints) -> Result<Found, Errno> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, interface) = match local {
        SocketAddr::V4(_) => (libc::AF_INET, 0),
        SocketAddr::V6(address) => (libc::AF_INET6, address.scope_id()),
    };
    let id = SocketId {
        ports: [local.port().into(), peer.port().into()],
        addresses: [octets(local), octets(peer)],
        interface,
        cookie: [u32::MAX; 2],
    };
    let kernel = ask(family, u32::MAX, Some(id))?;
    let mut bytes = [0; 512];
    let (length, _) = net::recv(&kernel, &mut bytes, RecvFlags::DONTWAIT)?;
    Ok(Found::in_reply(&bytes[..length]))
}
