//! Both ends write and read at once, while a third thread at each forces switches.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use libc::EAGAIN;

use super::Sent;
use super::calls::{Received, Waiter, length, receive_some, send_some};
use crate::fast::{ask_for_upgrade, force_return, written_to_tcp};
use crate::kit::*;
use crate::sys::*;

const BYTES_EACH_WAY: usize = 3 * MIB;

fn sometimes_pause(rng: &mut Rng) {
    if rng.u8(..8) == 0 {
        thread::sleep(Duration::from_micros(rng.u64(..1500)));
    }
}

/// Gives how many of its bytes crossed TCP before the stream began to end.
fn write_all(fd: Fd, mut rng: Rng) -> u64 {
    let (writable, before, mut sent) = (Waiter::new(fd, OUT), written_to_tcp(fd), 0);
    while sent < BYTES_EACH_WAY {
        let len = length(&mut rng).min(BYTES_EACH_WAY - sent);
        match send_some(&mut rng, fd, sent, len) {
            Err(Errno(EAGAIN)) => writable.wait(&mut rng, true),
            more => sent += more.unwrap(),
        }
        sometimes_pause(&mut rng);
    }
    let over_tcp = written_to_tcp(fd) - before;
    shutdown(fd, libc::SHUT_WR).unwrap();
    over_tcp
}

fn read_all(fd: Fd, mut rng: Rng) {
    let (readable, mut consumed) = (Waiter::new(fd, IN), 0);
    loop {
        match receive_some(&mut rng, fd, consumed) {
            Err(Errno(EAGAIN)) => readable.wait(&mut rng, true),
            Err(error) => panic!("{error:?} after {consumed} bytes"),
            Ok(Received::Consumed(len)) => consumed += len,
            Ok(Received::Peeked) => {}
            Ok(Received::End) => {
                return assert_eq!(consumed, BYTES_EACH_WAY, "an early end of file");
            }
        }
        sometimes_pause(&mut rng);
    }
}

fn drive_end(fd: Fd, mut rng: Rng) -> u64 {
    if rng.bool() {
        set_nonblocking(fd);
    }
    let (for_writer, for_reader) = (rng.fork(), rng.fork());
    let writer = thread::spawn(move || write_all(fd, for_writer));
    let reader = thread::spawn(move || read_all(fd, for_reader));
    let calm = rng.u64(500..10_000);
    while !(writer.is_finished() && reader.is_finished()) {
        thread::sleep(Duration::from_micros(rng.u64(..calm)));
        match rng.u8(..24) {
            0 => force_return(fd),
            1 => _ = close(dup(fd).unwrap()),
            _ => ask_for_upgrade(fd),
        }
    }
    reader.join().unwrap();
    close(fd).unwrap();
    writer.join().unwrap()
}

pub fn run(mut rng: Rng) -> Sent {
    let (ours, theirs) = (rng.fork(), rng.fork());
    let over_tcp = if rng.bool() {
        let (fd, child) = fast_to_child(|fd| _ = drive_end(fd, theirs));
        let over_tcp = drive_end(fd, ours);
        child.join();
        over_tcp
    } else {
        let [a, b] = fast_pair();
        thread::scope(|scope| {
            scope.spawn(|| drive_end(b, theirs));
            drive_end(a, ours)
        })
    };
    Sent {
        total: BYTES_EACH_WAY as u64,
        over_tcp,
    }
}
