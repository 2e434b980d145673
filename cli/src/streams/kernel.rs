//! Every TCP socket of this network namespace, from sock_diag(7).

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::ControlFlow;

use rustix::net::{self, RecvFlags};
use sdpx_core::sys::diag::{self, Header, INET_DIAG_INFO, LISTENING, Reply, SOCK_DIAG_BY_FAMILY};
use sdpx_core::sys::tcp;
use zerocopy::FromBytes;

/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT, LAST_ACK, LISTEN and CLOSING.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << LISTENING | 1 << 11;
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
        let socket = diag::ask(family, STATES, None)?;
        let mut buffer = vec![0; 64 << 10];
        loop {
            let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
            if self.add_datagram(&buffer[..length])?.is_break() {
                return Ok(());
            }
        }
    }

    /// Breaks at the end of the dump.
    pub fn add_datagram(&mut self, mut rest: &[u8]) -> io::Result<ControlFlow<()>> {
        while let Ok((header, _)) = Header::read_from_prefix(rest) {
            let message = take(&mut rest, 0, header.length as usize)
                .filter(|message| message.len() >= size_of::<Header>())
                .ok_or(io::ErrorKind::InvalidData)?;
            if header.kind != SOCK_DIAG_BY_FAMILY {
                // NLMSG_DONE and NLMSG_ERROR both start with zero or a negated errno.
                return match i32::read_from_prefix(&message[size_of::<Header>()..]) {
                    Ok((code @ ..0, _)) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    _ => Ok(ControlFlow::Break(())),
                };
            }
            self.add(message);
        }
        Ok(ControlFlow::Continue(()))
    }

    fn add(&mut self, message: &[u8]) -> Option<()> {
        let (reply, mut attributes) = Reply::read_from_prefix(message).ok()?;
        let [local, peer] = [0, 1].map(|end| {
            let bytes @ [a, b, c, d, ..] = reply.id.addresses[end];
            let address = match libc::c_int::from(reply.family) {
                libc::AF_INET => IpAddr::from([a, b, c, d]),
                _ => IpAddr::from(bytes),
            };
            SocketAddr::new(address, reply.id.ports[end].get())
        });
        if reply.state == LISTENING {
            self.listeners.insert(local);
            return Some(());
        }
        let info = loop {
            let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
            let value = take(&mut attributes, size_of::<[u16; 2]>(), length.into())?;
            if kind == INET_DIAG_INFO {
                break tcp::Info::read_from_prefix(value).ok()?.0;
            }
        };
        // Where the FIN is counted as unread, it is also counted as received.
        let fin = u32::from(FIN_RECEIVED.contains(&reply.state));
        let connection = Connection {
            local,
            peer,
            sent: info.written(),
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
