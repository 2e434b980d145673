//! Opening sockets, and asking what carries their bytes.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use libc::c_int;
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, Type};

use crate::{Job, Upgraded, Work, checked};

const SOL_SDPX: c_int = 0x5344;
const SDPX_TRANSPORT: c_int = 1;
const SDPX_RECEIVE_TRANSPORT: c_int = 2;
const SDPX_SHM: c_int = 1;
const SDPX_RDMA: c_int = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Endpoint {
    /// A server may ask for port 0.
    Tcp(SocketAddr),
    /// A name in the abstract namespace.
    Unix(String),
}

impl Endpoint {
    fn open(&self) -> io::Result<(Socket, SockAddr)> {
        let address = match self {
            Self::Tcp(address) => SockAddr::from(*address),
            Self::Unix(name) => SockAddr::unix(format!("\0{name}"))?,
        };
        Ok((
            Socket::new_raw(address.domain(), Type::STREAM, None)?,
            address,
        ))
    }

    fn failed(&self, action: &str, error: io::Error) -> io::Error {
        let place = match self {
            Self::Tcp(address) => address.to_string(),
            Self::Unix(name) => format!("@{name}"),
        };
        io::Error::other(format!("cannot {action} {place}: {error}"))
    }

    /// Returns the listener and where it really listens.
    pub(crate) fn listen(&self) -> io::Result<(Socket, Self)> {
        let (listener, address) = self.open()?;
        listener.set_reuse_address(true)?;
        listener
            .bind(&address)
            .map_err(|error| self.failed("listen on", error))?;
        listener.listen(128)?;
        let bound = listener.local_addr()?.as_socket();
        Ok((listener, bound.map_or_else(|| self.clone(), Self::Tcp)))
    }

    pub(crate) fn connect(&self, job: &Job) -> io::Result<Socket> {
        let (socket, address) = self.open()?;
        socket
            .connect(&address)
            .map_err(|error| self.failed("connect to", error))?;
        self.tune(socket, job)
    }

    pub(crate) fn accept(&self, listener: &Socket, job: &Job) -> io::Result<Socket> {
        self.tune(listener.accept_raw()?.0, job)
    }

    /// Gives TCP its best setting for the work: Nagle's algorithm on for a flow, off for round trips.
    fn tune(&self, socket: Socket, job: &Job) -> io::Result<Socket> {
        if matches!(self, Self::Tcp(_)) && job.work == Work::RoundTrips {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(socket)
    }
}

fn option<T: Copy, const N: usize>(
    fd: RawFd,
    level: c_int,
    name: c_int,
    mut value: [T; N],
) -> io::Result<[T; N]> {
    let mut length = size_of_val(&value) as libc::socklen_t;
    // SAFETY: `value` has room for `length` bytes, and the callers' `T` are integers.
    checked(unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut length) })?;
    Ok(value)
}

/// The bytes that the kernel's TCP has carried on this socket, both ways. A socket that has no
/// `TCP_INFO`, such as a Unix socket or an rsocket, is not the kernel's TCP.
pub fn tcp_bytes(socket: &Socket) -> u64 {
    // `struct tcp_info` as 64-bit words; glibc's own stops short of these two fields.
    const BYTES_ACKED: usize = 15;
    const BYTES_RECEIVED: usize = 16;
    option(
        socket.as_raw_fd(),
        libc::IPPROTO_TCP,
        libc::TCP_INFO,
        [0u64; BYTES_RECEIVED + 1],
    )
    .map_or(0, |info| info[BYTES_ACKED] + info[BYTES_RECEIVED])
}

/// Counts the sockets that receive on each fast transport. `None` when sdpx does not serve them.
pub fn upgraded(sockets: impl IntoIterator<Item = RawFd>) -> Option<Upgraded> {
    let mut counts = Upgraded::default();
    for fd in sockets {
        let [transport] = option(fd, SOL_SDPX, SDPX_RECEIVE_TRANSPORT, [0 as c_int]).ok()?;
        counts.shm += usize::from(transport == SDPX_SHM);
        counts.rdma += usize::from(transport == SDPX_RDMA);
    }
    Some(counts)
}

/// Starts an upgrade without traffic. Without sdpx this fails, and the stream stays as it is.
pub fn ask_for_upgrade(socket: &Socket) {
    let on: c_int = 1;
    let length = size_of_val(&on) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `on`.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            SOL_SDPX,
            SDPX_TRANSPORT,
            (&raw const on).cast(),
            length,
        )
    };
}
