//! One random choice among the equivalent ways to send, receive and wait.

use std::ffi::c_int;

use fastrand::Rng;
use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLONESHOT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC,
    MSG_WAITALL,
};

use crate::kit::{PATIENCE_MS, pattern_at};
use crate::sys::*;

/// From 1 byte to 512 KiB, each power of two as likely as another.
pub fn length(rng: &mut Rng) -> usize {
    let bits = rng.usize(..20);
    rng.usize(1..=1 << bits)
}

/// Sends some of the `len` bytes of the pattern at `offset`.
pub fn send_some(rng: &mut Rng, fd: Fd, offset: usize, len: usize) -> Ret<usize> {
    let bytes = pattern_at(offset, len);
    let (head, tail) = bytes.split_at(rng.usize(..=len));
    match rng.u8(..7) {
        0 => send(fd, &bytes, MSG_NOSIGNAL),
        1 => writev(fd, &[head, &[], tail]),
        2 => sendmsg(fd, &[head, tail], 0),
        3 => sendmmsg(fd, &[head, tail], 0).map(|sent| sent.iter().sum()),
        4 => {
            let file = file_with(&bytes);
            let sent = sendfile(fd, file, None, len);
            close(file).unwrap();
            sent
        }
        _ => write(fd, &bytes),
    }
}

#[derive(Debug, PartialEq)]
pub enum Received {
    Consumed(usize),
    Peeked,
    End,
}

/// Receives, and checks that what came is the pattern at `offset`.
pub fn receive_some(rng: &mut Rng, fd: Fd, offset: usize) -> Ret<Received> {
    let len = length(rng);
    let head = rng.usize(1..=len);
    let (call, pieces) = (rng.u8(..9), [head, len - head]);
    let Bytes(bytes) = match call {
        0 => recv(fd, len, MSG_PEEK),
        1 => {
            recv(fd, len, MSG_TRUNC).map(|Bytes(dropped)| Bytes(pattern_at(offset, dropped.len())))
        }
        2 => recv(fd, len, MSG_WAITALL),
        3 => readv(fd, &pieces),
        4 => recvmsg(fd, &pieces, 0).map(|message| message.bytes),
        5 => recvmmsg(fd, &[head, len], libc::MSG_WAITFORONE)
            .map(|parts| Bytes(parts.into_iter().flat_map(|part| part.0).collect())),
        6 => recvfrom(fd, len, 0).map(|(bytes, _)| bytes),
        _ => read(fd, len),
    }?;
    assert!(
        bytes == pattern_at(offset, bytes.len()),
        "call {call} got {} wrong bytes at {offset}",
        bytes.len()
    );
    Ok(match bytes.len() {
        0 => Received::End,
        _ if call == 0 => Received::Peeked,
        len => Received::Consumed(len),
    })
}

/// Waits for one event of one descriptor, whose epoll sets last across every switch.
pub struct Waiter {
    fd: Fd,
    event: c_int,
    level: Fd,
    edge: Fd,
    one_shot: Fd,
}

impl Waiter {
    pub fn new(fd: Fd, event: c_int) -> Self {
        let [level, edge] = [0, EPOLLET].map(|mode| epoll_of(&[(fd, event | mode)]));
        let one_shot = epoll_of(&[]);
        Self {
            fd,
            event,
            level,
            edge,
            one_shot,
        }
    }

    /// Whether the event holds within `ms`, and the way in which that was asked.
    pub fn is_ready(&self, rng: &mut Rng, ms: c_int) -> (bool, &'static str) {
        let interest = [(self.fd, self.event)];
        match rng.u8(..5) {
            0 => (poll(&interest, ms).unwrap().0 == 1, "poll"),
            1 => (select(&interest, ms).unwrap().0 == 1, "select"),
            2 => (ppoll(&interest, ms, None).unwrap().0 == 1, "ppoll"),
            3 => (
                epoll_wait(self.level, ms).unwrap().len() == 1,
                "level-triggered epoll",
            ),
            _ => {
                // An entry left behind would keep the stream on TCP until it is renewed.
                let control = |operation| {
                    epoll_ctl(
                        self.one_shot,
                        operation,
                        self.fd,
                        self.event | EPOLLONESHOT,
                        0,
                    )
                    .unwrap()
                };
                control(EPOLL_CTL_ADD);
                let events = epoll_wait(self.one_shot, ms).unwrap();
                control(EPOLL_CTL_DEL);
                (events.len() == 1, "one-shot epoll")
            }
        }
    }

    /// Waits for an event that must come. With `edge_owed`, it must come as an edge too.
    pub fn wait(&self, rng: &mut Rng, edge_owed: bool) {
        let (ready, how) = match rng.u8(..3) {
            0 if edge_owed => (
                epoll_wait(self.edge, PATIENCE_MS).unwrap().len() == 1,
                "edge-triggered epoll",
            ),
            _ => self.is_ready(rng, PATIENCE_MS),
        };
        assert!(ready, "{how} missed {:?}", Events(self.event));
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        for set in [self.level, self.edge, self.one_shot] {
            close(set).unwrap();
        }
    }
}
