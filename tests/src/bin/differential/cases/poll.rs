//! poll and select.

use super::prelude::*;

cases! {
    StaysFast: readiness_follows_bytes, only_asked_events, mixed_with_other_descriptors,
        odd_entries, select_counts_bits, select_refuses_a_closed_number, select_updates_its_timeout,
        timeouts, each_call_wakes, kernel_descriptor_wakes, two_threads_wake,
        busy_stream_does_not_starve_a_pipe, listener_beside_a_stream, many_streams;
    FastAgain: writable_again_wakes;
    MayReturn: hangup_needs_no_asking, select_after_a_reset, end_wakes_each_call;
}

type Wait = fn(Interest, i32) -> Polled;
const WAITS: [Wait; 4] = [
    poll,
    select,
    |fds, ms| ppoll(fds, ms, None),
    |fds, ms| pselect(fds, ms, None),
];

fn readiness_follows_bytes(a: Fd, b: Fd) {
    see!(readiness(b));
    deliver(a, b, b"ab");
    see!(
        readiness(a),
        readiness(b),
        read(b, 1),
        readiness(b),
        read(b, 1),
        readiness(b)
    );
}

fn only_asked_events(a: Fd, b: Fd) {
    deliver(a, b, b"x");
    for events in [
        0,
        IN,
        OUT,
        PRI,
        RDHUP,
        libc::EPOLLRDNORM,
        libc::EPOLLWRNORM,
        libc::EPOLLWRBAND,
    ] {
        see!(poll(&[(b, events)], 0));
    }
    see!(read(b, 1));
}

fn mixed_with_other_descriptors(a: Fd, b: Fd) {
    let ([out, into], file) = (pipe(), file_with(b""));
    deliver(a, b, b"x");
    send_all(into, b"y");
    for wait in WAITS {
        see!(wait(
            &[(a, IN), (b, IN), (out, IN), (into, OUT), (file, IN)],
            -1
        ));
    }
    see!(read(b, 1));
}

fn odd_entries(a: Fd, b: Fd) {
    deliver(a, b, b"x");
    see!(
        poll(
            &[(-1, IN), (b, IN), (b, OUT), (!b, IN), (99, IN), (b, PRI)],
            -1
        ),
        read(b, 1)
    );
}

fn select_counts_bits(a: Fd, b: Fd) {
    deliver(a, b, b"x");
    see!(
        select(&[(a, IN | OUT | PRI), (b, IN | OUT | PRI)], 0),
        read(b, 1)
    );
}

fn select_refuses_a_closed_number(a: Fd, _: Fd) {
    see!(select(&[(a, OUT), (40, IN)], 0));
    see!(select_timed(
        &[(a, OUT)],
        Some(&mut libc::timeval {
            tv_sec: -1,
            tv_usec: 0
        })
    ));
}

fn select_updates_its_timeout(a: Fd, b: Fd) {
    let mut left = as_timeval(20);
    see!(
        select_timed(&[(b, IN)], Some(&mut left)),
        left.tv_sec,
        left.tv_usec
    );
    let waiter = blocked(move || {
        let mut left = as_timeval(1_000_000);
        (
            select_timed(&[(b, IN)], Some(&mut left)),
            (900..1000).contains(&left.tv_sec),
        )
    });
    see!(write(a, b"x"), waiter.result(), read(b, 1));
}

fn timeouts(_: Fd, b: Fd) {
    for wait in WAITS {
        see!(wait(&[(b, IN)], 0), lasts(40, || wait(&[(b, IN)], 40)));
    }
}

fn each_call_wakes(a: Fd, b: Fd) {
    for wait in WAITS {
        let waiter = blocked(move || wait(&[(a, IN), (b, IN)], -1));
        see!(write(a, b"x"), waiter.result(), read(b, 1));
    }
}

fn kernel_descriptor_wakes(_: Fd, b: Fd) {
    let [out, into] = pipe();
    for wait in WAITS {
        let waiter = blocked(move || wait(&[(b, IN), (out, IN)], -1));
        see!(write(into, b"x"), waiter.result(), read(out, 1));
    }
}

fn two_threads_wake(a: Fd, b: Fd) {
    let waiters = WAITS.map(|wait| blocked(move || wait(&[(b, IN)], -1)));
    see!(write(a, b"x"), waiters.map(Blocked::result), read(b, 1));
}

fn busy_stream_does_not_starve_a_pipe(a: Fd, b: Fd) {
    let [out, into] = pipe();
    deliver(a, b, b"x");
    for _ in 0..1000 {
        poll(&[(b, IN), (out, IN)], -1).unwrap();
    }
    send_all(into, b"y");
    see!(poll(&[(b, IN), (out, IN)], -1), read(b, 1));
}

fn listener_beside_a_stream(_: Fd, b: Fd) {
    let (listener, address) = listener();
    let waiter = blocked(move || poll(&[(b, IN), (listener, IN)], -1));
    connect_to(address);
    see!(waiter.result());
}

fn many_streams(_: Fd, _: Fd) {
    let ends: Vec<_> = (0..24).flat_map(|_| connected_pair()).collect();
    upgrade(&ends);
    for (wait, pair) in WAITS.into_iter().zip(ends.chunks(2).step_by(7)) {
        let interest: Vec<_> = ends.iter().map(|&end| (end, IN)).collect();
        let waiter = blocked(move || wait(&interest, -1));
        see!(write(pair[0], b"x"), waiter.result(), read(pair[1], 1));
    }
}

fn writable_again_wakes(a: Fd, b: Fd) {
    let sent = fill(a);
    let waiter = blocked(move || select(&[(a, OUT)], -1));
    see!(is_pattern(&recv_exactly(b, sent)), waiter.result());
}

fn hangup_needs_no_asking(a: Fd, b: Fd) {
    let waiter = blocked(move || poll(&[(b, 0)], -1));
    set_linger(a, 0);
    see!(
        write(a, b"x"),
        waiter.still_waits(),
        close(a),
        waiter.result()
    );
}

fn select_after_a_reset(a: Fd, b: Fd) {
    set_linger(a, 0);
    close(a).unwrap();
    await_events(b, HUP);
    see!(select(&[(b, IN | OUT | PRI)], 0));
}

fn end_wakes_each_call(a: Fd, b: Fd) {
    let waiters = WAITS.map(|wait| blocked(move || wait(&[(b, IN | RDHUP)], -1)));
    see!(shutdown(a, SHUT_WR), waiters.map(Blocked::result));
}
