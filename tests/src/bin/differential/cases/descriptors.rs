//! Duplicating, closing and reusing descriptors, and the library's own among the program's.

use libc::{F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, O_CLOEXEC};

use super::prelude::*;

cases! {
    StaysFast: every_duplicate, duplicate_onto_itself, failed_duplicates, lowest_number_is_free,
        closing_every_other_number, close_range_around_the_stream, closefrom_above_the_stream,
        close_range_marks_close_on_exec, high_numbers, other_descriptors_pass_through;
    FastAgain: duplicating_onto_every_number;
    MayReturn: last_duplicate_closes, dup2_closes_its_target, dup2_replaces_one_stream_by_another,
        close_range_closes, closefrom_closes, close_through_syscall, duplicate_through_syscall,
        fclose_closes, number_reused_by_a_stream, onto_standard_input, closing_what_proc_lists;
    OwnStreams: duplicate_before_connect, standard_descriptors_closed, limit_is_the_programs,
        last_numbers_are_the_programs;
}

fn every_duplicate(a: Fd, b: Fd) {
    let copies = [
        dup(a),
        dup2(a, 40),
        dup3(a, 41, O_CLOEXEC),
        fcntl(a, F_DUPFD, 50),
        fcntl(a, F_DUPFD_CLOEXEC, 50),
        fcntl64(a, F_DUPFD, 50),
    ];
    see!(&copies[1..]);
    for copy in copies.map(Result::unwrap) {
        see!(fcntl(copy, F_GETFD, 0), exchange(copy, b), close(copy));
    }
}

fn duplicate_onto_itself(a: Fd, b: Fd) {
    see!(
        dup2(a, a) == Ok(a),
        dup3(a, a, 0),
        dup2(dup(a).unwrap(), a) == Ok(a),
        exchange(a, b)
    );
}

fn failed_duplicates(a: Fd, b: Fd) {
    see!(
        dup2(99, a),
        dup2(a, -1),
        dup3(b, a, 1),
        fcntl(a, F_DUPFD, -1),
        exchange(a, b)
    );
}

fn lowest_number_is_free(_: Fd, _: Fd) {
    // Those of the stream itself depend on what the library's thread had open at that moment.
    let numbers: Vec<_> = (0..200).map(|_| fcntl(0, F_DUPFD, 6).unwrap()).collect();
    see!(numbers == (6..206).collect::<Vec<_>>());
}

fn descriptor_limit() -> Fd {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit
        .current
        .map_or(Fd::MAX, |limit| limit as Fd)
        .min(70_000)
}

fn closing_every_other_number(a: Fd, b: Fd) {
    let others = (3..descriptor_limit()).filter(|fd| ![a, b].contains(fd));
    see!(
        others.filter(|&fd| close(fd).is_ok()).count(),
        exchange(a, b)
    );
}

fn close_range_around_the_stream(a: Fd, b: Fd) {
    let [low, high] = [a.min(b) as u32, a.max(b) as u32];
    let other = dup2(0, 100).unwrap();
    see!(
        close_range(high + 1, u32::MAX, 0),
        close_range(high, low, 0),
        close(other),
        exchange(a, b)
    );
}

fn closefrom_above_the_stream(a: Fd, b: Fd) {
    let copy = dup2(a, 100).unwrap();
    closefrom(a.max(b) + 1);
    see!(write(copy, b"x"), exchange(a, b));
    see!(
        syscall(libc::SYS_close_range, [a.max(b) + 1, -1, 0]),
        exchange(a, b)
    );
}

fn close_range_marks_close_on_exec(a: Fd, b: Fd) {
    see!(
        close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC),
        fcntl(a, F_GETFD, 0),
        exchange(a, b)
    );
}

fn numbers_in_proc() -> Vec<Fd> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    entries
        .map(|entry| {
            entry
                .unwrap()
                .file_name()
                .to_str()
                .unwrap()
                .parse()
                .unwrap()
        })
        .collect()
}

/// A program may pick any number for itself, one that the library uses included.
fn duplicating_onto_every_number(a: Fd, b: Fd) {
    let [out, into] = pipe();
    let free = |fd: &Fd| *fd > 2 && *fd < descriptor_limit() && ![a, b, out, into].contains(fd);
    for number in numbers_in_proc().into_iter().filter(free) {
        assert_eq!(dup2(into, number), Ok(number));
        send_all(number, b"x");
        assert_eq!(read(out, 9).unwrap().0, b"x");
    }
    let reader = blocked(move || read(b, 1));
    see!(write(a, b"x"), reader.result(), readiness(out));
}

/// As Python's subprocess and many daemons do.
fn closing_what_proc_lists(a: Fd, b: Fd) {
    for number in numbers_in_proc()
        .into_iter()
        .filter(|fd| *fd > 2 && ![a, b].contains(fd))
    {
        let _ = close(number);
    }
    see!(exchange(a, b), write(a, b"end"), close(a), recv_to_end(b));
}

fn high_numbers(a: Fd, b: Fd) {
    limit_descriptors(4096, false);
    let copy = dup2(b, 4000).unwrap();
    deliver(a, copy, b"x");
    see!(
        select(&[(copy, IN | OUT)], -1),
        poll(&[(copy, IN)], -1),
        read(copy, 9)
    );
}

fn other_descriptors_pass_through(_: Fd, _: Fd) {
    let [left, right] = unix_pair();
    let family = if ADDRESS.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    };
    let datagrams = socket(family, libc::SOCK_DGRAM, 0).unwrap();
    bind(datagrams, (*ADDRESS, 0).into()).unwrap();
    connect(datagrams, getsockname(datagrams).unwrap()).unwrap();
    for _ in 0..100 {
        exchange(left, right);
        round_trip(datagrams, b"datagram");
    }
    see!(
        write(datagrams, b"one"),
        write(datagrams, b"two"),
        read(datagrams, 9)
    );
}

fn last_duplicate_closes(a: Fd, b: Fd) {
    let copy = dup(a).unwrap();
    see!(close(a), readiness(b), exchange(copy, b));
    prove_fast(&[copy, b]);
    see!(write(copy, b"end"), close(copy), recv_to_end(b));
}

/// After `closer` has closed `a`, the peer sees the end, and the number can be a file's.
fn see_close(a: Fd, b: Fd, closer: impl FnOnce(Fd)) {
    let (file, high) = (file_with(b"file"), dup2(a, 100).unwrap());
    close(a).unwrap();
    send_all(high, b"tail");
    closer(high);
    see!(recv_to_end(b));
    // By a route that no hook sees, as `open` is.
    // SAFETY: the call takes only numbers.
    unsafe { syscalls::syscall!(syscalls::Sysno::dup3, file, high, 0) }.unwrap();
    see!(read(high, 9), write(high, b"more"), readiness(b));
}

fn dup2_closes_its_target(a: Fd, b: Fd) {
    see_close(a, b, |fd| see!(dup2(0, fd)));
}

fn close_range_closes(a: Fd, b: Fd) {
    see_close(a, b, |fd| see!(close_range(fd as u32, fd as u32, 0)));
}

fn closefrom_closes(a: Fd, b: Fd) {
    see_close(a, b, |fd| closefrom(fd));
}

fn close_through_syscall(a: Fd, b: Fd) {
    see_close(a, b, |fd| see!(syscall(libc::SYS_close, [fd, 0, 0])));
}

fn fclose_closes(a: Fd, b: Fd) {
    see_close(a, b, |fd| see!(Stdio::fdopen(fd, c"r+").fclose()));
}

fn dup2_replaces_one_stream_by_another(a: Fd, b: Fd) {
    let [c, d] = fast_pair();
    see!(
        write(a, b"old"),
        dup2(c, a) == Ok(a),
        close(c),
        recv_to_end(b),
        exchange(a, d)
    );
    prove_fast(&[a, d]);
}

fn duplicate_through_syscall(a: Fd, b: Fd) {
    let copies = [
        syscall(libc::SYS_dup, [a, 0, 0]),
        syscall(libc::SYS_dup3, [a, 40, 0]),
        syscall(libc::SYS_fcntl, [a, F_DUPFD, 50]),
    ];
    close(a).unwrap();
    for copy in copies.map(Result::unwrap) {
        see!(exchange(copy, b), close(copy));
    }
    see!(read(b, 1));
}

fn number_reused_by_a_stream(mut a: Fd, mut b: Fd) {
    for _ in 0..5 {
        deliver(a, b, b"stale");
        see!(close(a), close(b));
        [a, b] = fast_pair();
        see!(exchange(a, b));
    }
}

fn onto_standard_input(a: Fd, b: Fd) {
    unsafe extern "C" {
        safe fn getchar() -> i32;
    }
    deliver(a, b, b"ab");
    see!(
        dup2(b, 0),
        close(b),
        getchar(),
        getchar(),
        write(a, b"c"),
        getchar(),
        close(a),
        getchar()
    );
}

fn duplicate_before_connect() {
    let ((listener, address), a) = (listener(), tcp_socket(0));
    let copy = dup(a).unwrap();
    connect(a, address).unwrap();
    let b = accept(dup(listener).unwrap()).unwrap();
    upgrade(&[a, b]);
    see!(exchange(copy, b), close(a), exchange(copy, b));
}

/// A daemon's sockets may get the numbers 0 and 2, and nothing of the library's may go there.
fn standard_descriptors_closed() {
    let (fd, child) = fast_to_child(|fd| {
        (0..3).for_each(|standard| _ = close(standard));
        let [a, b] = connected_pair();
        for _ in 0..200 {
            assert_eq!(
                exchange(a, b),
                [Bytes(b"ping".into()), Bytes(b"pong".into())]
            );
        }
        echo(fd);
    });
    see!(round_trip(fd, b"done"), close(fd));
    child.join();
}

fn limit_is_the_programs() {
    for limit in [128, 1500] {
        fork(|| {
            limit_descriptors(limit, false);
            let ends: Vec<_> = (0..20).flat_map(|_| connected_pair()).collect();
            upgrade(&ends);
            await_free_numbers(limit as usize - 3 - ends.len());
            see!(dup(0), descriptor_limit(), exchange(ends[0], ends[1]));
        })
        .join();
    }
}

#[track_caller]
fn await_free_numbers(count: usize) {
    let mut opened = 0;
    until("the numbers are free", || {
        opened += std::iter::from_fn(|| dup(0).ok()).count();
        opened >= count
    });
}

/// With no room above the soft limit, the library gives way as the program nears it.
fn last_numbers_are_the_programs() {
    limit_descriptors(1600, true);
    while dup(0).unwrap() < 1500 {}
    let ends: Vec<_> = (0..20).flat_map(|_| connected_pair()).collect();
    ends.iter().step_by(2).copied().for_each(ask_for_upgrade);
    thread::sleep(std::time::Duration::from_millis(100));
    see!(std::iter::from_fn(|| dup(0).ok()).count() > 50);
}
