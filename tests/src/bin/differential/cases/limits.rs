//! Where sdpx is known to differ from kernel TCP. Each case pins down both behaviours, and
//! `docs/compatibility.md` lists it.

use std::fmt::Debug;
use std::os::unix::process::ExitStatusExt;

use libc::{EBADF, ECONNRESET};

use super::prelude::*;

cases! {
    MayReturn: close_during_a_read, raw_write_after_an_upgrade;
    OwnStreams: child_outlives_a_killed_parent, unmapped_buffer,
        last_bytes_of_a_killed_peer_are_handed_on, unread_bytes_of_a_stopped_peer;
}

#[track_caller]
fn differs<T: PartialEq + Debug>(actual: T, on_tcp: T, when_fast: T) {
    assert_eq!(actual, if on_kernel_tcp() { on_tcp } else { when_fast });
}

/// On Linux the read holds the socket open and goes on. With sdpx it fails, as on the BSDs.
fn close_during_a_read(a: Fd, b: Fd) {
    let reader = blocked(move || read(b, 9));
    see!(close(b));
    if on_kernel_tcp() {
        send_all(a, b"late");
    }
    differs(
        reader.result(),
        Ok(Bytes(b"late".into())),
        Err(Errno(EBADF)),
    );
    see!(read(a, 1));
}

/// Only the process that took a stream off TCP can bring it back.
fn child_outlives_a_killed_parent() {
    let (forked, killed) = (Gate::new(), Gate::new());
    let (fd, parent) = fast_to_child(|fd| {
        fork(|| {
            forked.open();
            killed.pass();
            if let (bytes, Ok(())) = recv_up_to(fd, 6) {
                send_all(fd, &bytes.0);
            }
        });
        pause().unwrap();
    });
    forked.pass();
    send_all(fd, b"unread");
    parent.kill();
    killed.open();
    differs(
        recv_to_end(fd),
        (Bytes(b"unread".into()), Ok(())),
        (Bytes::default(), Err(Errno(ECONNRESET))),
    );
}

/// Its place among the bytes in the ring is unknown, so the stream cannot be made whole.
fn raw_write_after_an_upgrade(a: Fd, b: Fd) {
    super::past_libc::raw_write(a, b"raw");
    differs(read(b, 9), Ok(Bytes(b"raw".into())), Err(Errno(ECONNRESET)));
}

/// sdpx copies the bytes itself, so the fault is the program's and not the kernel's.
fn unmapped_buffer() {
    let child = fork(|| {
        default_action(libc::SIGSEGV);
        let [a, _] = fast_pair();
        assert_eq!(send_from_unmapped(a), Err(Errno(libc::EFAULT)));
    });
    differs(
        child.waitpid(0).unwrap().signal(),
        None,
        Some(libc::SIGSEGV),
    );
}

/// They are in a ring that only this process can read, and nobody is left to send them on TCP.
fn last_bytes_of_a_killed_peer_are_handed_on() {
    let (fd, peer) = fast_to_child(|fd| {
        send_all(fd, b"last words");
        pause().unwrap();
    });
    await_bytes(fd, 10);
    peer.kill();
    await_events(fd, RDHUP);
    fork(|| {
        let (bytes, end) = recv_to_end(fd);
        // On a slow machine the peer may have moved its unread bytes to TCP before it died.
        let is_whole = bytes.0 == b"last words";
        see!(is_whole || (!on_kernel_tcp() && end == Err(Errno(ECONNRESET))));
    })
    .join();
}

/// Only their sender can put them on TCP.
fn unread_bytes_of_a_stopped_peer() {
    let (fd, peer) = fast_to_child(|fd| {
        send_all(fd, b"answer");
        pause().unwrap();
    });
    await_bytes(fd, 6);
    peer.stop();
    see!(system("exit"));
    // On a slow machine the peer may have moved them to TCP before it stopped.
    let answer = read(fd, 9);
    see!(
        answer == Ok(Bytes(b"answer".into()))
            || (!on_kernel_tcp() && answer == Err(Errno(ECONNRESET)))
    );
    peer.kill();
}
