//! Every TCP socket of this network namespace, from sock_diag(7).

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::byteorder::network_endian;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const TCP_LISTEN: u8 = 10;
/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT, LAST_ACK, LISTEN and CLOSING.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << TCP_LISTEN | 1 << 11;
/// The states in which the peer's FIN has arrived: CLOSE_WAIT, LAST_ACK and CLOSING.
const FIN_RECEIVED: [u8; 3] = [8, 9, 11];

pub struct Connection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub sent: u64,
    pub received: u64,
}

#[derive(Default)]
pub struct Sockets {
    /// By inode.
    pub connections: HashMap<u32, Connection>,
    listeners: HashSet<SocketAddr>,
}

/// `struct nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

/// `struct inet_diag_req_v2`, behind its header.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    any_socket: [u8; 48],
}

/// `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    family: u8,
    state: u8,
    _timer: [u8; 2],
    ports: [network_endian::U16; 2],
    addresses: [[u8; 16]; 2],
    _interface_cookie_and_expiry: [u32; 4],
    unread: u32,
    _unsent_and_owner: [u32; 2],
    inode: u32,
}

/// The start of `struct tcp_info`.
#[derive(FromBytes)]
#[repr(C)]
struct TcpInfo {
    _before: [u8; 128],
    bytes_received: u64,
    _segments: [u32; 2],
    notsent_bytes: u32,
    _between: [u8; 52],
    bytes_sent: u64,
    bytes_retrans: u64,
}

impl Sockets {
    pub fn dump() -> io::Result<Self> {
        let mut sockets = Self::default();
        sockets.add_family(libc::AF_INET)?;
        match sockets.add_family(libc::AF_INET6) {
            // A kernel without IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(sockets),
            outcome => outcome.map(|()| sockets),
        }
    }

    /// The bound address of the listener that accepted a connection at `local`, if one did.
    pub fn listener_for(&self, local: SocketAddr) -> Option<SocketAddr> {
        let any = match local {
            SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let candidates = [local, SocketAddr::new(any, local.port())];
        (candidates.into_iter()).find(|bound| self.listeners.contains(bound))
    }

    fn add_family(&mut self, family: libc::c_int) -> io::Result<()> {
        let (kind, protocol) = (SocketType::DGRAM, Some(netlink::SOCK_DIAG));
        let socket =
            net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?;
        let mut request = Request::new_zeroed();
        request.header.length = size_of::<Request>() as u32;
        request.header.kind = SOCK_DIAG_BY_FAMILY;
        request.header.flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
        request.family = family as u8;
        request.protocol = libc::IPPROTO_TCP as u8;
        request.extensions = 1 << (INET_DIAG_INFO - 1);
        request.states = STATES;
        net::send(&socket, request.as_bytes(), SendFlags::empty())?;

        let mut buffer = vec![0; 64 << 10];
        loop {
            let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..length];
            while let Ok((header, _)) = Header::read_from_prefix(rest) {
                let body = take(&mut rest, size_of::<Header>(), header.length as usize)
                    .ok_or(io::ErrorKind::InvalidData)?;
                if header.kind != SOCK_DIAG_BY_FAMILY {
                    // NLMSG_DONE and NLMSG_ERROR both start with zero or a negated errno.
                    return match i32::read_from_prefix(body) {
                        Ok((code @ ..0, _)) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(()),
                    };
                }
                self.add(body);
            }
        }
    }

    fn add(&mut self, body: &[u8]) -> Option<()> {
        let (reply, mut attributes) = Reply::read_from_prefix(body).ok()?;
        let [local, peer] = [0, 1].map(|end| {
            let bytes @ [a, b, c, d, ..] = reply.addresses[end];
            let address = match libc::c_int::from(reply.family) {
                libc::AF_INET => IpAddr::from([a, b, c, d]),
                _ => IpAddr::from(bytes),
            };
            SocketAddr::new(address, reply.ports[end].get())
        });
        if reply.state == TCP_LISTEN {
            self.listeners.insert(local);
            return Some(());
        }
        let info = loop {
            let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
            let value = take(&mut attributes, size_of::<[u16; 2]>(), length.into())?;
            if kind == INET_DIAG_INFO {
                break TcpInfo::read_from_prefix(value).ok()?.0;
            }
        };
        // Where the FIN is counted as unread, it is also counted as received.
        let fin = u32::from(FIN_RECEIVED.contains(&reply.state));
        let connection = Connection {
            local,
            peer,
            sent: (info.bytes_sent + u64::from(info.notsent_bytes))
                .saturating_sub(info.bytes_retrans),
            received: (info.bytes_received).saturating_sub(reply.unread.max(fin).into()),
        };
        self.connections.insert(reply.inode, connection);
        Some(())
    }
}

/// Takes a message or an attribute off the front of `bytes`, and gives what follows its header.
fn take<'a>(bytes: &mut &'a [u8], header: usize, length: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header..length)?;
    *bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}

/// A connection's identity, however its addresses are spelled.
pub fn ends(local: SocketAddr, peer: SocketAddr) -> [SocketAddr; 2] {
    [local, peer].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn counts_what_the_program_wrote_and_read() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let bound = listener.local_addr().unwrap();
        let mut client = TcpStream::connect(bound).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        client.write_all(&[0; 100]).unwrap();
        server.read_exact(&mut [0; 60]).unwrap();

        let sockets = Sockets::dump().unwrap();
        let find =
            |socket| &sockets.connections[&(rustix::fs::fstat(socket).unwrap().st_ino as u32)];
        let (client, server) = (find(&client), find(&server));
        assert_eq!((client.peer, client.sent, client.received), (bound, 100, 0));
        assert_eq!((server.local, server.sent, server.received), (bound, 0, 60));
        assert_eq!(sockets.listener_for(server.local), Some(bound));
        assert_eq!(sockets.listener_for(client.local), None);
    }
}
