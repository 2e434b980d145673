//! Asking a process for its streams, over the abstract socket that its service thread answers.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sdpx_core::report::StreamRecord;

use super::process::Process;

const PATIENCE: Duration = Duration::from_secs(3);
const LARGEST_ANSWER: usize = 64 << 20;

pub enum Answer {
    Streams(Vec<StreamRecord>),
    NoSocket,
}

/// An error reads as the rest of a sentence about the process.
pub fn ask(process: &Process) -> io::Result<Answer> {
    let deadline = Instant::now() + PATIENCE;
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other("does not answer: is it stopped?"),
        _ => io::Error::other(format!("gave no usable answer: {error}")),
    };
    let Some(socket) = connect(process).map_err(explain)? else {
        return Ok(Answer::NoSocket);
    };
    let bytes = read_until(socket, deadline).map_err(explain)?;
    parse(&bytes, process.pid)
        .map(Answer::Streams)
        .map_err(explain)
}

/// A process in a container knows itself by another id than `pid`.
pub fn parse(answer: &[u8], pid: u32) -> io::Result<Vec<StreamRecord>> {
    serde_json::Deserializer::from_slice(answer)
        .into_iter()
        .map(|record| Ok(StreamRecord { pid, ..record? }))
        .collect()
}

fn connect(process: &Process) -> io::Result<Option<UnixStream>> {
    let name = format!("sdpx/status/{}", process.own_pid);
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    // This bounds the wait for room in a stopped process's backlog.
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
    match net::connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    ) {
        Err(Errno::CONNREFUSED) => return Ok(None),
        connected => connected?,
    }
    // Anyone can listen on a free name.
    let listener = sockopt::socket_peercred(&socket).map(|peer| peer.pid.as_raw_nonzero().get());
    Ok((listener == Ok(process.pid as i32)).then(|| socket.into()))
}

fn read_until(mut socket: UnixStream, deadline: Instant) -> io::Result<Vec<u8>> {
    let (mut bytes, mut chunk) = (Vec::new(), vec![0; 64 << 10]);
    while bytes.len() <= LARGEST_ANSWER {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        socket.set_read_timeout(Some(left))?;
        match socket.read(&mut chunk) {
            Ok(0) => return Ok(bytes),
            Ok(length) => bytes.extend_from_slice(&chunk[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // The process ended before it took the call.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(Vec::new()),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("more than 64 MiB"))
}
