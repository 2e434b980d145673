//! Starting other programs, which may inherit a stream and may not have the library.

use std::ffi::c_char;

use super::prelude::*;

cases! {
    StaysFast: spawning_spares_close_on_exec_streams, vfork_child_closes_everything;
    FastAgain: system_beside_a_stream, fork_and_exec_beside_a_stream;
    MayReturn: fork_and_exec_with_the_library, fork_and_exec_without_the_library, vfork_and_exec_cat,
        posix_spawn_duplicates_the_stream, posix_spawn_inherits_the_stream, system_uses_the_stream,
        popen_uses_the_stream, failed_exec;
    OwnStreams: exec_in_place, variadic_exec, exec_closes_the_stream, new_program_upgrades_again,
        inherited_listener, inetd_service;
}

/// What this program does when a case executes it with a descriptor.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    Echo,
    AcceptAndEcho,
    Neighbour,
}

impl Role {
    pub fn play(self, fd: Fd) {
        match self {
            Role::Echo => echo(fd),
            Role::AcceptAndEcho => echo(accept(fd).unwrap()),
            Role::Neighbour => super::runtime::play_neighbour(fd),
        }
    }
}

fn exec_role(role: &str, fd: Fd) {
    panic!(
        "{:?}",
        execvp(&[&this_program(), "play", role, &fd.to_string()])
    );
}

fn vfork_and_exec(program: &std::ffi::CStr, fd: Fd) -> Child {
    #[link(name = "control_flow", kind = "static")]
    unsafe extern "C" {
        fn vfork_and_exec(program: *const c_char, fd: Fd) -> libc::pid_t;
    }
    // SAFETY: the program is a C string.
    Child(unsafe { vfork_and_exec(program.as_ptr(), fd) })
}

fn close_on_exec(fd: Fd) {
    fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC).unwrap();
}

fn onto_standard_descriptors(fd: Fd) {
    dup2(fd, 0).unwrap();
    dup2(fd, 1).unwrap();
}

fn spawning_spares_close_on_exec_streams(a: Fd, b: Fd) {
    [a, b].into_iter().for_each(close_on_exec);
    posix_spawn("exit", &[]).join();
    fork(|| panic!("{:?}", execvp(&["true"]))).join();
    see!(system("exit 3"), popen("echo hello"), exchange(a, b));
}

fn vfork_child_closes_everything(a: Fd, b: Fd) {
    [a, b].into_iter().for_each(close_on_exec);
    vfork_and_exec(c"/bin/true", -1).join();
    see!(exchange(a, b));
}

fn system_beside_a_stream(a: Fd, b: Fd) {
    deliver(a, b, b"waiting");
    see!(system("exit"), read(b, 9));
}

fn fork_and_exec_beside_a_stream(a: Fd, b: Fd) {
    deliver(a, b, b"waiting");
    fork(|| panic!("{:?}", execvp(&["true"]))).join();
    vfork_and_exec(c"/bin/true", -1).join();
    see!(read(b, 9));
}

/// Hands `b`, with bytes unread both ways, to the echoing program that `start` starts.
fn see_hand_over(a: Fd, b: Fd, start: impl FnOnce() -> Child) {
    close_on_exec(a);
    deliver(a, b, b"head body");
    see!(read(b, 5), write(b, b"before "));
    let child = start();
    see!(close(b), recv_exactly(a, 11));
    for n in 0..100 {
        assert_eq!(round_trip(a, &pattern_at(n, 100)).0, pattern_at(n, 100));
    }
    see!(shutdown(a, SHUT_WR), recv_to_end(a));
    child.join();
}

fn fork_and_exec_with_the_library(a: Fd, b: Fd) {
    see_hand_over(a, b, || fork(|| exec_role("echo", b)));
}

fn fork_and_exec_without_the_library(a: Fd, b: Fd) {
    see_hand_over(a, b, || {
        fork(|| {
            onto_standard_descriptors(b);
            panic!("{:?}", execve_bare(&["/bin/cat"]));
        })
    });
}

fn vfork_and_exec_cat(a: Fd, b: Fd) {
    close_on_exec(b);
    see_hand_over(a, b, || vfork_and_exec(c"/bin/cat", b));
}

fn posix_spawn_duplicates_the_stream(a: Fd, b: Fd) {
    close_on_exec(b);
    see_hand_over(a, b, || posix_spawn("exec /bin/cat", &[(b, 0), (b, 1)]));
}

fn posix_spawn_inherits_the_stream(a: Fd, b: Fd) {
    see_hand_over(a, b, || {
        posix_spawn(&format!("exec /bin/cat <&{b} >&{b}"), &[])
    });
}

fn system_uses_the_stream(a: Fd, b: Fd) {
    see!(
        write(a, b"one "),
        system(&format!("printf two >&{a}")),
        write(a, b" three"),
        recv_exactly(b, 13)
    );
}

fn popen_uses_the_stream(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(read(b, 1), popen(&format!("head -c 3 <&{b}")), read(b, 9));
}

fn failed_exec(a: Fd, b: Fd) {
    close_on_exec(a);
    deliver(a, b, b"abc");
    deliver(b, a, b"def");
    see!(
        execvp(&["/no/such/program"]),
        read(b, 9),
        read(a, 9),
        exchange(a, b)
    );
}

/// The process that holds the stream, with bytes unread both ways, becomes an echoing program.
fn see_exec_in_place(exec: impl FnOnce(Fd) -> Errno) {
    let (fd, child) = fast_to_child(|fd| {
        await_bytes(fd, 6);
        send_all(fd, b"before ");
        panic!("{:?}", exec(fd));
    });
    see!(
        write(fd, b"unread"),
        recv_exactly(fd, 13),
        round_trip(fd, b"more")
    );
    see!(shutdown(fd, SHUT_WR), recv_to_end(fd));
    child.join();
}

fn exec_in_place() {
    see_exec_in_place(|fd| {
        execve_bare(&["/bin/sh", "-c", &format!("exec /bin/cat <&{fd} >&{fd}")])
    });
}

fn variadic_exec() {
    see_exec_in_place(|fd| execl_shell(&format!("exec /bin/cat <&{fd} >&{fd}")));
}

fn inetd_service() {
    see_exec_in_place(|fd| {
        onto_standard_descriptors(fd);
        close(fd).unwrap();
        execvp(&["cat"])
    });
}

fn exec_closes_the_stream() {
    let (fd, child) = fast_to_child(|fd| {
        close_on_exec(fd);
        send_all(fd, &pattern(200_000));
        panic!("{:?}", execvp(&["sleep", "100"]));
    });
    see!(recv_to_end(fd));
    child.kill();
}

fn new_program_upgrades_again() {
    let (fd, child) = fast_to_child(|fd| exec_role("echo", fd));
    see!(round_trip(fd, b"hello"));
    become_fast(&[fd]);
    close(fd).unwrap();
    child.join();
}

/// Socket activation.
fn inherited_listener() {
    let (listener, address) = listener();
    let child = fork(|| exec_role("accept-and-echo", listener));
    let fd = connect_to(address);
    become_fast(&[fd]);
    see!(round_trip(fd, b"hello"), close(fd));
    child.join();
}
