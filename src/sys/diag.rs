//! Asks the kernel about other processes' TCP sockets on this host.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::tcp::Endpoints;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LISTENING: u8 = 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    _sequence_and_port: [u32; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    _extensions: u16,
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    header: Header,
    _family: u8,
    state: u8,
    _timer: u16,
    _id: SocketId,
    _expiry_and_queues: [u32; 3],
    owner: u32,
    inode: u32,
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

pub fn look_up(Endpoints { local, peer }: Endpoints) -> Result<Found, Errno> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, interface) = match local {
        SocketAddr::V4(_) => (libc::AF_INET, 0),
        SocketAddr::V6(address) => (libc::AF_INET6, address.scope_id()),
    };
    let request = Request {
        header: Header {
            length: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            _sequence_and_port: [0; 2],
        },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        _extensions: 0,
        states: u32::MAX,
        id: SocketId {
            ports: [local.port().into(), peer.port().into()],
            addresses: [octets(local), octets(peer)],
            interface,
            cookie: [u32::MAX; 2],
        },
    };
    let kernel = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    net::send(&kernel, request.as_bytes(), SendFlags::empty())?;
    let mut bytes = [0; 512];
    let (length, _) = net::recv(&kernel, &mut bytes, RecvFlags::DONTWAIT)?;
    Ok(match Reply::read_from_prefix(&bytes[..length]) {
        Ok((reply, _)) if reply.header.kind != SOCK_DIAG_BY_FAMILY => Found::Nothing,
        Ok((
            Reply {
                state: LISTENING, ..
            },
            _,
        )) => Found::Listener,
        Ok((Reply { inode, owner, .. }, _)) => Found::Connection { inode, owner },
        Err(_) => Found::Nothing,
    })
}
