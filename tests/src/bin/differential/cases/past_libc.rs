//! Programs that make their own system calls, as Go's do, and peers without the library.

use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, epoll};

use super::prelude::*;

cases! {
    OwnStreams: raw_reads_and_writes, raw_reads_only, raw_poll, raw_epoll, plain_peer,
        raw_writes_now_and_then, raw_edges_of_a_download;
}

const RAW_PATIENCE: Timespec = Timespec {
    tv_sec: PATIENCE.as_secs() as i64,
    tv_nsec: 0,
};

fn borrow(fd: Fd) -> BorrowedFd<'static> {
    // SAFETY: these cases never close the descriptors that they borrow.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

fn raw_read(fd: Fd) -> Vec<u8> {
    let mut buffer = [0; 999];
    let len = rustix::io::read(borrow(fd), &mut buffer).unwrap();
    buffer[..len].to_vec()
}

pub fn raw_write(fd: Fd, bytes: &[u8]) {
    assert_eq!(rustix::io::write(borrow(fd), bytes), Ok(bytes.len()));
}

/// Keeps an echoing peer busy for long enough that an upgrade would have happened.
fn see_long_echo(peer: impl FnOnce(Fd)) {
    let (fd, child) = connected_to_child(peer);
    for n in 0..300 {
        assert_eq!(round_trip(fd, &pattern_at(n, 50)).0, pattern_at(n, 50));
        thread::sleep(std::time::Duration::from_micros(500));
    }
    see!(shutdown(fd, SHUT_WR), recv_to_end(fd));
    child.join();
}

fn echo_with(mut receive: impl FnMut() -> Vec<u8>, send: impl FnMut(Vec<u8>)) {
    std::iter::repeat_with(&mut receive)
        .take_while(|bytes| !bytes.is_empty())
        .for_each(send);
}

fn raw_reads_and_writes() {
    see_long_echo(|fd| echo_with(|| raw_read(fd), |bytes| raw_write(fd, &bytes)));
}

fn raw_reads_only() {
    see_long_echo(|fd| echo_with(|| raw_read(fd), |bytes| send_all(fd, &bytes)));
}

/// Echoes without blocking, through libc, and waits for input by `wait`.
fn echo_waiting_by(fd: Fd, mut wait: impl FnMut() -> usize) {
    set_nonblocking(fd);
    let receive = || {
        assert_eq!(wait(), 1, "the raw wait saw nothing");
        read(fd, 999).unwrap().0
    };
    echo_with(receive, |bytes| send_all(fd, &bytes));
}

fn raw_poll() {
    see_long_echo(|fd| {
        let mut entry = [PollFd::from_borrowed_fd(borrow(fd), PollFlags::IN)];
        echo_waiting_by(fd, || {
            rustix::event::poll(&mut entry, Some(&RAW_PATIENCE)).unwrap()
        });
    });
}

/// Registers through libc, and waits past it.
fn raw_epoll() {
    see_long_echo(|fd| {
        let set = borrow(epoll_of(&[(fd, IN)]));
        let mut events = [epoll::Event {
            flags: epoll::EventFlags::empty(),
            data: epoll::EventData::new_u64(0),
        }];
        echo_waiting_by(fd, || {
            epoll::wait(set, &mut events, Some(&RAW_PATIENCE)).unwrap()
        });
    });
}

/// Only the writes pass the hooks, and the reader is the slower end.
fn raw_edges_of_a_download() {
    let (fd, child) = connected_to_child(|fd| {
        while !read(fd, 1 << 16).unwrap().0.is_empty() {
            thread::sleep(std::time::Duration::from_micros(500));
        }
    });
    set_nonblocking(fd);
    let set = epoll::create(epoll::CreateFlags::empty()).unwrap();
    let edges = epoll::EventFlags::OUT | epoll::EventFlags::ET;
    epoll::add(&set, borrow(fd), epoll::EventData::new_u64(0), edges).unwrap();
    let (start, mut lacks_of_room) = (std::time::Instant::now(), 0);
    while lacks_of_room < 20 {
        assert!(start.elapsed() < PATIENCE, "the stream is not fast");
        if write(fd, &pattern(1 << 16)) == Err(Errno(libc::EAGAIN)) {
            lacks_of_room += u32::from(sends_fast(fd));
            let mut events = [std::mem::MaybeUninit::uninit()];
            let (events, _) = epoll::wait(&set, &mut events, Some(&RAW_PATIENCE)).unwrap();
            assert_eq!(events.len(), 1, "the raw wait saw no room");
        }
    }
    see!(close(fd));
    child.join();
}

fn plain_peer() {
    see_long_echo(|fd| {
        panic!(
            "{:?}",
            execve_bare(&[&this_program(), "play", "echo", &fd.to_string()])
        );
    });
}

fn raw_writes_now_and_then() {
    see_long_echo(|fd| {
        let mut writers = [raw_write, send_all, send_all].into_iter().cycle();
        echo_with(
            || read(fd, 999).unwrap().0,
            |bytes| writers.next().unwrap()(fd, &bytes),
        );
    });
}
