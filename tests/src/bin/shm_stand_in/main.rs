//! Two ordinary programs, and stand-ins for another user or a hostile peer on their host.
//!
//! Run them in a network namespace of their own: the stream's addresses are fixed.

mod channel;
mod hostile;
mod programs;
mod stranger;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::os::fd::FromRawFd;

use clap::Parser;
use rustix::net::SocketAddrAny;

const SERVER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7000));
const CLIENT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7001));

#[derive(Parser)]
enum Role {
    /// Echo every stream, and print how each ended
    Server,
    /// Once the file `go` exists, check echoes until the file `stop` does
    Client,
    /// Take the client's name, and offer the server a segment
    Squat,
    /// Take the client's name, and speak another version
    OtherVersion,
    /// Call the client in the server's place
    CallFirst,
    /// Pass the server's proof on to the client
    Forward,
    /// Be a true client, and then publish an impossible offset
    Corrupt,
    /// Be a true client many times, and write nonsense all over each segment
    Scribble,
    /// Be a true client, wipe out the word that the server sleeps, and close
    Muffle,
}

fn connect_from(address: SocketAddr) -> TcpStream {
    let server = SocketAddrAny::from(SERVER);
    // SAFETY: the descriptor is new, and the address is valid for its length. The calls go through
    // libc, unlike rustix's, so that the library sees them.
    unsafe {
        let fd = libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0);
        assert!(fd >= 0);
        let stream = TcpStream::from_raw_fd(fd);
        rustix::net::bind(&stream, &address).unwrap();
        assert_eq!(
            libc::connect(fd, server.as_ptr().cast(), server.addr_len()),
            0
        );
        stream
    }
}

fn main() {
    match Role::parse() {
        Role::Server => programs::serve(),
        Role::Client => programs::call(),
        Role::Squat => stranger::squat(),
        Role::OtherVersion => stranger::speak_another_version(),
        Role::CallFirst => stranger::call_first(),
        Role::Forward => stranger::forward(),
        Role::Corrupt => hostile::corrupt(),
        Role::Scribble => hostile::scribble(),
        Role::Muffle => hostile::muffle(),
    }
}
