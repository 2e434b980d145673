//! The stream's true ends.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::thread;
use std::time::Duration;

use sdpx_tests::wait_until;

use crate::{CLIENT, SERVER, connect_from};

/// In a read, in `poll` and in `epoll_wait`.
pub const WAYS_TO_WAIT: u16 = 3;

/// Without the library this fails, and changes nothing.
fn ask_for_upgrade(stream: &TcpStream) {
    const SOL_SDPX: i32 = 0x5344;
    const SDPX_TRANSPORT: i32 = 1;
    let fast = std::ptr::from_ref(&1).cast();
    // SAFETY: the value is an int, of that size.
    unsafe { libc::setsockopt(stream.as_raw_fd(), SOL_SDPX, SDPX_TRANSPORT, fast, 4) };
}

/// A wait for input before each read. Consecutive ports get each way of sleeping in turn.
fn waiter(stream: &TcpStream, port: u16) -> Box<dyn Fn()> {
    let fd = stream.as_raw_fd();
    match (port - CLIENT.port()) % WAYS_TO_WAIT {
        0 => Box::new(|| {}),
        1 => Box::new(move || {
            let mut entry = libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: there is one entry.
            assert_eq!(unsafe { libc::poll(&mut entry, 1, -1) }, 1);
        }),
        _ => {
            let mut event = libc::epoll_event {
                events: libc::EPOLLIN as u32,
                u64: 0,
            };
            // SAFETY: the set's descriptor is new, and the event outlives the call.
            let set = unsafe {
                let set = libc::epoll_create1(0);
                assert_eq!(libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event), 0);
                OwnedFd::from_raw_fd(set)
            };
            Box::new(move || {
                let mut event = event;
                // SAFETY: there is room for one event.
                let count = unsafe { libc::epoll_wait(set.as_raw_fd(), &mut event, 1, -1) };
                assert_eq!(count, 1);
            })
        }
    }
}

fn echo(mut stream: TcpStream) -> std::io::Result<()> {
    ask_for_upgrade(&stream);
    let wait = waiter(&stream, stream.peer_addr()?.port());
    let mut buffer = vec![0; 1 << 16];
    loop {
        wait();
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
        }
    }
}

pub fn serve() {
    for stream in TcpListener::bind(SERVER).unwrap().incoming().flatten() {
        thread::spawn(|| println!("ended: {:?}", echo(stream).map_err(|error| error.kind())));
    }
}

/// Prints how many bytes it sent.
pub fn call() {
    let mut stream = connect_from(CLIENT);
    wait_until("the file go exists", || Path::new("go").exists());
    ask_for_upgrade(&stream);
    let (mut rng, mut total) = (fastrand::Rng::with_seed(1), 0);
    let (mut sent, mut echoed) = ([0; 4096], [0; 4096]);
    while total < 1 << 20 || !Path::new("stop").exists() {
        rng.fill(&mut sent);
        stream.write_all(&sent).unwrap();
        stream.read_exact(&mut echoed).unwrap();
        assert!(sent == echoed, "wrong bytes after {total}");
        total += sent.len();
        thread::sleep(Duration::from_millis(1));
    }
    println!("{total}");
}
