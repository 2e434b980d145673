//! Echoes any number of streams on one thread.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};

/// Through libc, as a program that sdpx can accelerate waits.
struct Epoll(RawFd);

impl Epoll {
    fn new() -> Self {
        // SAFETY: no pointers.
        Self(unsafe { libc::epoll_create1(0) })
    }

    fn add(&self, fd: RawFd) {
        let mut event = libc::epoll_event {
            events: libc::EPOLLIN as u32,
            u64: fd as u64,
        };
        // SAFETY: the event outlasts the call.
        let result = unsafe { libc::epoll_ctl(self.0, libc::EPOLL_CTL_ADD, fd, &mut event) };
        assert_eq!(result, 0);
    }

    fn wait(&self) -> impl Iterator<Item = RawFd> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        // SAFETY: the array has room for as many events as we ask for.
        let count = unsafe { libc::epoll_wait(self.0, events.as_mut_ptr(), 64, -1) };
        events
            .into_iter()
            .take(count.max(0) as usize)
            .map(|event| event.u64 as RawFd)
    }
}

pub fn serve(address: SocketAddr) -> io::Result<()> {
    let (listener, epoll) = (TcpListener::bind(address)?, Epoll::new());
    epoll.add(listener.as_raw_fd());
    let (mut streams, mut buffer) = (HashMap::new(), vec![0; 128 << 10]);
    loop {
        for fd in epoll.wait() {
            if fd == listener.as_raw_fd() {
                let (stream, _) = listener.accept()?;
                stream.set_nodelay(true)?;
                epoll.add(stream.as_raw_fd());
                streams.insert(stream.as_raw_fd(), stream);
            } else if let Some(stream) = streams.get_mut(&fd) {
                let len = stream.read(&mut buffer);
                match len.and_then(|len| stream.write_all(&buffer[..len]).map(|()| len)) {
                    Ok(1..) => continue,
                    Ok(0) => {}
                    Err(error) => eprintln!("a stream failed: {:?}", error.kind()),
                }
                streams.remove(&fd);
            }
        }
    }
}
