//! Programs that give up rights. For a user who is not root, the same refusals must come.

use super::prelude::*;

cases! {
    OwnStreams: setuid_after_listen, setuid_after_upgrade, chroot_before_upgrade, chroot_after_upgrade,
        new_user_namespace, new_network_namespace, seccomp_after_upgrade, seccomp_before_upgrade;
}

fn become_nobody() {
    const NOBODY: u32 = 65_534;
    let privileged = geteuid() == 0;
    assert_eq!(
        [setgid(NOBODY).is_ok(), setuid(NOBODY).is_ok()],
        [privileged; 2]
    );
}

/// nginx's workers, and most daemons.
fn setuid_after_listen() {
    let (listener, address) = listener();
    let worker = fork(|| {
        become_nobody();
        echo(accept(listener).unwrap());
    });
    let fd = connect_to(address);
    become_fast(&[fd]);
    see!(round_trip(fd, b"hello"), close(fd));
    worker.join();
}

/// Talks to an echoing child for long enough that an upgrade would be tried.
fn see_echo(fd: Fd, child: Child) {
    for n in 0..300 {
        assert_eq!(round_trip(fd, &pattern_at(n, 50)).0, pattern_at(n, 50));
    }
    see!(shutdown(fd, SHUT_WR), recv_to_end(fd), child.waitpid(0));
}

/// The child runs `confine` with bytes unread both ways on a fast stream, and then echoes.
fn see_confined_later(confine: impl FnOnce()) {
    let (fd, child) = fast_to_child(|fd| {
        await_bytes(fd, 6);
        send_all(fd, b"before ");
        confine();
        echo(fd);
    });
    send_all(fd, b"unread");
    see!(recv_exactly(fd, 13));
    see_echo(fd, child);
}

fn see_confined_at_once(confine: impl FnOnce()) {
    let (fd, child) = connected_to_child(|fd| {
        confine();
        echo(fd);
    });
    see_echo(fd, child);
}

fn setuid_after_upgrade() {
    see_confined_later(become_nobody);
}

/// Into a directory with no /proc, /dev or libraries.
fn enter_jail() {
    assert_eq!(chroot(c"/usr/share").is_ok(), geteuid() == 0);
}

fn chroot_before_upgrade() {
    see_confined_at_once(enter_jail);
}

fn chroot_after_upgrade() {
    see_confined_later(enter_jail);
}

/// The kernel allows this only to a process with one thread.
fn new_user_namespace() {
    see_confined_later(|| see!(unshare(libc::CLONE_NEWUSER)));
}

fn new_network_namespace() {
    see_confined_later(|| see!(unshare(libc::CLONE_NEWNET)));
}

/// As OpenSSH's: any call that the program itself would not make kills it.
fn enter_seccomp() {
    use libc::{SYS_brk, SYS_exit_group, SYS_madvise, SYS_mmap, SYS_munmap, SYS_read, SYS_write};
    allow_only(&[
        SYS_read,
        SYS_write,
        SYS_exit_group,
        SYS_brk,
        SYS_mmap,
        SYS_munmap,
        SYS_madvise,
    ])
    .unwrap();
}

fn seccomp_after_upgrade() {
    see_confined_later(enter_seccomp);
}

fn seccomp_before_upgrade() {
    see_confined_at_once(enter_seccomp);
}
