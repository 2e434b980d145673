//! Answers `sdpx ls` with a line for each live stream.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::socket::table::POOL;
use crate::sys::PrivateFd;

/// How long a reader may keep the service thread from its streams.
const PATIENCE: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 8;

pub struct StatusSocket(PrivateFd);

impl StatusSocket {
    pub fn open() -> Result<Self, Errno> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = PrivateFd::new(net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            flags,
            None,
        )?)?;
        net::bind(
            &socket,
            &SocketAddrUnix::new_abstract_name(
                format!("sdpx/status/{}", std::process::id()).as_bytes(),
            )?,
        )?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    pub fn answer(&self) {
        for caller in
            (0..=BACKLOG).map_while(|_| net::accept_with(&self.0, SocketFlags::CLOEXEC).ok())
        {
            let may_ask =
                |uid: rustix::process::Uid| uid.is_root() || uid == rustix::process::geteuid();
            if net::sockopt::socket_peercred(&caller).is_ok_and(|caller| may_ask(caller.uid)) {
                let _ = write_records(UnixStream::from(caller));
            }
        }
    }
}

fn write_records(mut caller: UnixStream) -> std::io::Result<()> {
    let mut lines = Vec::new();
    for record in POOL.all().into_iter().filter_map(|socket| socket.record()) {
        serde_json::to_writer(&mut lines, &record)?;
        lines.push(b'\n');
    }
    caller.set_write_timeout(Some(PATIENCE))?;
    caller.write_all(&lines)
}

impl AsFd for StatusSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
