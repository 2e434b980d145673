//! epoll: its modes, its sets, and sets inside other waits.

use super::prelude::*;

cases! {
    StaysFast: level, edge, edge_fires_for_new_bytes_behind_old, edge_writable_fires_once,
        edge_reports_all_current_events, one_shot, one_shot_wakes_one_thread, modify_and_delete,
        control_errors, tags_are_kept_whole, each_call_wakes, timeouts,
        mixed_with_other_descriptors, few_slots_take_turns, busy_stream_does_not_starve_a_pipe,
        one_stream_in_several_sets, duplicates_register_apart, added_by_another_thread,
        modified_by_another_thread, exclusive, duplicated_set, set_number_reused,
        level_wakes_every_thread;
    FastAgain: edge_writable_after_full;
    MayReturn: peer_half_close, edge_sees_the_end, reset, close_removes,
        registration_outlives_its_number, set_inherited_by_a_child, nested_sets,
        set_inside_poll_and_select;
    OwnStreams: registered_before_connect, event_loop_upgrades, registered_before_upgrade,
        spent_one_shot_stays_spent, first_set_of_the_program, set_for_each_wait,
        streams_come_in_order_of_arrival;
}

fn level(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    see!(epoll_wait(set, 0));
    deliver(a, b, b"ab");
    see!(
        epoll_wait(set, 0),
        epoll_wait(set, 0),
        read(b, 1),
        epoll_wait(set, -1)
    );
    see!(read(b, 1), epoll_wait(set, 0));
}

/// Redis's own tests unsubscribe on one stream and at once publish on another.
fn streams_come_in_order_of_arrival() {
    let pairs = [(); 3].map(|()| fast_pair());
    let set = epoll_of(&pairs.map(|[_, b]| (b, IN)));
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0], [0, 2, 1]] {
        see!(epoll_wait(set, 0));
        for [a, b] in order.map(|index| pairs[index]) {
            deliver(a, b, b"x");
        }
        see!(epoll_wait_in_order(set, 0), pairs.map(|[_, b]| read(b, 9)));
    }
    prove_fast(pairs.as_flattened());
}

fn edge(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | EPOLLET)]);
    for _ in 0..3 {
        deliver(a, b, b"ab");
        see!(
            epoll_wait(set, -1),
            epoll_wait(set, 0),
            read(b, 1),
            epoll_wait(set, 0),
            read(b, 9)
        );
    }
}

fn edge_fires_for_new_bytes_behind_old(a: Fd, b: Fd) {
    deliver(a, b, b"old");
    let set = epoll_of(&[(b, IN | EPOLLET)]);
    see!(epoll_wait(set, 0), epoll_wait(set, 0));
    let waiter = blocked(move || epoll_wait(set, -1));
    see!(
        waiter.still_waits(),
        write(a, b"new"),
        waiter.result(),
        recv_exactly(b, 6)
    );
}

fn edge_writable_fires_once(a: Fd, b: Fd) {
    let set = epoll_of(&[(a, OUT | EPOLLET)]);
    see!(
        epoll_wait(set, 0),
        epoll_wait(set, 0),
        write(a, b"x"),
        read(b, 1),
        epoll_wait(set, 20)
    );
    see!(
        epoll_ctl(set, EPOLL_CTL_MOD, a, OUT | EPOLLET, 1),
        epoll_wait(set, 0)
    );
}

fn edge_reports_all_current_events(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | OUT | RDHUP | EPOLLET)]);
    see!(
        epoll_wait(set, 0),
        write(a, b"x"),
        epoll_wait(set, -1),
        read(b, 1),
        epoll_wait(set, 0)
    );
}

fn edge_writable_after_full(a: Fd, b: Fd) {
    let (set, len) = (epoll_of(&[(a, OUT | EPOLLET)]), 8 * MIB);
    let reader = thread::spawn(move || recv_exactly(b, len));
    let mut sent = 0;
    while sent < len {
        match send(a, &pattern_at(sent, (len - sent).min(MIB)), MSG_DONTWAIT) {
            Err(Errno(EAGAIN)) => {
                assert_eq!(epoll_wait(set, PATIENCE_MS), Ok(vec![(0, Events(OUT))]))
            }
            more => sent += more.unwrap(),
        }
    }
    see!(reader.join().unwrap());
}

fn one_shot(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | EPOLLONESHOT)]);
    deliver(a, b, b"a");
    see!(epoll_wait(set, 0), epoll_wait(set, 0));
    deliver(a, b, b"b");
    see!(epoll_wait(set, 0), epoll_ctl(set, EPOLL_CTL_ADD, b, IN, 0));
    see!(
        epoll_ctl(set, EPOLL_CTL_MOD, b, IN | EPOLLONESHOT, 1),
        epoll_wait(set, 0),
        epoll_wait(set, 0)
    );
    see!(read(b, 9));
}

fn one_shot_wakes_one_thread(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | EPOLLONESHOT)]);
    let waiters = [(); 3].map(|()| blocked(move || epoll_wait(set, -1)));
    send_all(a, b"x");
    for left in (0..3).rev() {
        let waiting = || waiters.iter().filter(|waiter| waiter.still_waits()).count();
        until("a thread wakes", || waiting() <= left);
        see!(
            waiting(),
            epoll_ctl(set, EPOLL_CTL_MOD, b, IN | EPOLLONESHOT, 0)
        );
    }
    see!(waiters.map(Blocked::result), read(b, 1));
}

fn level_wakes_every_thread(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    let waiters = [(); 3].map(|()| blocked(move || epoll_wait(set, -1)));
    see!(write(a, b"x"), waiters.map(Blocked::result), read(b, 1));
}

fn modify_and_delete(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    deliver(a, b, b"x");
    for events in [OUT, IN | OUT, 0, libc::EPOLLRDNORM, IN] {
        see!(
            epoll_ctl(set, EPOLL_CTL_MOD, b, events, 5),
            epoll_wait(set, 0)
        );
    }
    see!(epoll_ctl(set, EPOLL_CTL_DEL, b, 0, 0), epoll_wait(set, 0));
    see!(
        epoll_ctl(set, EPOLL_CTL_ADD, b, IN, 6),
        epoll_wait(set, 0),
        read(b, 1)
    );
}

fn control_errors(a: Fd, b: Fd) {
    let set = epoll_of(&[(a, IN)]);
    see!(
        epoll_ctl(set, EPOLL_CTL_ADD, a, OUT, 0),
        epoll_ctl(set, EPOLL_CTL_MOD, b, OUT, 0)
    );
    see!(
        epoll_ctl(set, EPOLL_CTL_DEL, b, 0, 0),
        epoll_ctl(set, 99, a, OUT, 0)
    );
    see!(
        epoll_ctl(b, EPOLL_CTL_ADD, a, OUT, 0),
        epoll_ctl(99, EPOLL_CTL_ADD, a, OUT, 0)
    );
    see!(epoll_ctl(
        set,
        EPOLL_CTL_MOD,
        a,
        OUT | libc::EPOLLEXCLUSIVE,
        0
    ));
    see!(
        epoll_wait_for_most(set, 0, 0),
        epoll_wait(a, 0),
        epoll_wait(set, 0)
    );
}

fn tags_are_kept_whole(a: Fd, _: Fd) {
    let (set, [_, into]) = (epoll_create(1).unwrap(), pipe());
    for tag in [0, 1, u64::MAX, u64::MAX - 1, 1 << 63, 0xdead_beef_0000_0001] {
        for fd in [a, into] {
            epoll_ctl(set, EPOLL_CTL_ADD, fd, OUT, tag).unwrap();
        }
        see!(
            epoll_wait(set, 0),
            [a, into].map(|fd| epoll_ctl(set, EPOLL_CTL_DEL, fd, 0, 0))
        );
    }
}

const WAITS: [fn(Fd, i32) -> Tagged; 3] = [
    epoll_wait,
    |set, ms| epoll_pwait(set, ms, None),
    |set, ms| epoll_pwait2(set, ms, None),
];

fn each_call_wakes(a: Fd, b: Fd) {
    let set = epoll_of(&[(a, IN), (b, IN)]);
    for wait in WAITS {
        let waiter = blocked(move || wait(set, -1));
        see!(write(a, b"x"), waiter.result(), read(b, 1));
    }
}

fn timeouts(_: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    for wait in WAITS {
        see!(wait(set, 0), lasts(40, || wait(set, 40)));
    }
}

fn mixed_with_other_descriptors(a: Fd, b: Fd) {
    let counter = eventfd(0, 0).unwrap();
    let set = epoll_of(&[(b, IN), (counter, IN)]);
    let waiter = blocked(move || epoll_wait(set, -1));
    see!(write(counter, &1u64.to_ne_bytes()), waiter.result());
    deliver(a, b, b"x");
    see!(epoll_wait(set, 0), read(b, 1), epoll_wait(set, 0));
}

fn few_slots_take_turns(a: Fd, b: Fd) {
    let set = epoll_of(&[(a, OUT), (b, OUT), (pipe()[1], OUT)]);
    let mut seen = std::collections::BTreeSet::new();
    until("each descriptor has had its turn", || {
        let events = epoll_wait_for_most(set, 1, 0).unwrap();
        assert_eq!(events.len(), 1);
        seen.insert(events[0].0);
        seen.len() == 3
    });
    see!(seen);
}

fn busy_stream_does_not_starve_a_pipe(a: Fd, b: Fd) {
    let [out, into] = pipe();
    let set = epoll_of(&[(b, IN), (out, IN)]);
    deliver(a, b, b"x");
    for _ in 0..1000 {
        epoll_wait(set, -1).unwrap();
    }
    send_all(into, b"y");
    until("the pipe shows", || epoll_wait(set, -1).unwrap().len() == 2);
    see!(read(b, 1));
}

fn one_stream_in_several_sets(a: Fd, b: Fd) {
    let sets = [IN, IN | EPOLLET, IN | EPOLLONESHOT].map(|events| epoll_of(&[(b, events)]));
    let waiters = sets.map(|set| blocked(move || epoll_wait(set, -1)));
    see!(
        write(a, b"x"),
        waiters.map(Blocked::result),
        sets.map(|set| epoll_wait(set, 0))
    );
    see!(close(sets[1]), epoll_wait(sets[0], 0), read(b, 1));
}

fn duplicates_register_apart(a: Fd, b: Fd) {
    let copy = dup(b).unwrap();
    let set = epoll_of(&[(b, IN), (copy, IN | OUT)]);
    deliver(a, b, b"x");
    see!(
        epoll_wait(set, 0),
        epoll_ctl(set, EPOLL_CTL_DEL, b, 0, 0),
        epoll_wait(set, 0),
        read(b, 1)
    );
}

fn added_by_another_thread(a: Fd, b: Fd) {
    let set = epoll_of(&[]);
    let waiter = blocked(move || epoll_wait(set, -1));
    see!(
        epoll_ctl(set, EPOLL_CTL_ADD, b, IN, 1),
        waiter.still_waits(),
        write(a, b"x"),
        waiter.result()
    );
    let set = epoll_of(&[]);
    let waiter = blocked(move || epoll_wait(set, -1));
    see!(
        epoll_ctl(set, EPOLL_CTL_ADD, b, IN, 2),
        waiter.result(),
        read(b, 1)
    );
}

fn modified_by_another_thread(a: Fd, b: Fd) {
    let set = epoll_of(&[(a, IN), (b, IN)]);
    let waiter = blocked(move || epoll_wait(set, -1));
    see!(
        epoll_ctl(set, EPOLL_CTL_DEL, b, 0, 0),
        write(a, b"x"),
        waiter.still_waits()
    );
    see!(
        epoll_ctl(set, EPOLL_CTL_MOD, a, OUT, 7),
        waiter.result(),
        read(b, 1)
    );
}

fn exclusive(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | libc::EPOLLEXCLUSIVE)]);
    let waiter = blocked(move || epoll_wait(set, -1));
    see!(
        write(a, b"x"),
        waiter.result(),
        epoll_ctl(set, EPOLL_CTL_MOD, b, IN, 0),
        read(b, 1)
    );
}

fn nested_sets(a: Fd, b: Fd) {
    let inner = epoll_of(&[(b, IN)]);
    let outer = epoll_of(&[(epoll_of(&[(inner, IN)]), IN)]);
    for _ in 0..2 {
        let waiter = blocked(move || epoll_wait(outer, -1));
        see!(
            waiter.still_waits(),
            write(a, b"x"),
            waiter.result(),
            epoll_wait(outer, 0)
        );
        see!(
            epoll_wait(inner, 0),
            read(b, 1),
            epoll_wait(inner, 0),
            epoll_wait(outer, 0)
        );
    }
}

fn set_inside_poll_and_select(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    for wait in [poll, select] {
        let waiter = blocked(move || wait(&[(set, IN)], -1));
        see!(
            waiter.still_waits(),
            write(a, b"x"),
            waiter.result(),
            epoll_wait(set, 0)
        );
        see!(wait(&[(set, IN)], 0), read(b, 1), wait(&[(set, IN)], 0));
    }
}

fn duplicated_set(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    let copy = dup(set).unwrap();
    see!(close(set), write(a, b"x"), epoll_wait(copy, -1), read(b, 1));
}

fn set_number_reused(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    deliver(a, b, b"x");
    see!(
        epoll_wait(set, 0),
        close(set),
        epoll_wait(epoll_of(&[]), 0),
        read(b, 1)
    );
}

fn peer_half_close(a: Fd, b: Fd) {
    let (set, only_end) = (epoll_of(&[(b, IN | RDHUP)]), epoll_of(&[(b, RDHUP)]));
    let waiter = blocked(move || epoll_wait(only_end, -1));
    see!(
        write(a, b"x"),
        waiter.still_waits(),
        shutdown(a, SHUT_WR),
        waiter.result()
    );
    see!(
        epoll_wait(set, 0),
        read(b, 9),
        epoll_wait(set, 0),
        shutdown(b, SHUT_WR)
    );
    // On RDMA the FIN waits for the peer to say how much it has read.
    await_events(b, HUP);
    see!(epoll_wait(set, 0));
}

fn edge_sees_the_end(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | RDHUP | EPOLLET)]);
    see!(
        write(a, b"x"),
        epoll_wait(set, -1),
        read(b, 9),
        close(a),
        epoll_wait(set, -1),
        read(b, 9)
    );
    until("the edges stop", || epoll_wait(set, 20).unwrap().is_empty());
}

fn reset(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, 0)]);
    let waiter = blocked(move || epoll_wait(set, -1));
    set_linger(a, 0);
    see!(close(a), waiter.result(), read(b, 1), epoll_wait(set, 0));
}

fn close_removes(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN | OUT)]);
    deliver(a, b, b"x");
    see!(
        close(b),
        epoll_wait(set, 20),
        epoll_ctl(set, EPOLL_CTL_DEL, b, 0, 0)
    );
    let [c, d] = fast_pair();
    see!(
        dup2(c, b) == Ok(b),
        epoll_wait(set, 0),
        epoll_ctl(set, EPOLL_CTL_ADD, b, IN, 9)
    );
    see!(write(d, b"y"), epoll_wait(set, -1));
}

/// epoll watches the open file, not the number.
fn registration_outlives_its_number(a: Fd, b: Fd) {
    let (set, copy) = (epoll_of(&[(b, IN)]), dup(b).unwrap());
    see!(
        close(b),
        write(a, b"x"),
        epoll_wait(set, -1),
        read(copy, 1),
        epoll_wait(set, 0)
    );
}

fn set_inherited_by_a_child(a: Fd, b: Fd) {
    let set = epoll_of(&[(b, IN)]);
    deliver(a, b, b"xy");
    fork(|| see!(epoll_wait(set, PATIENCE_MS), read(b, 1))).join();
    see!(epoll_wait(set, -1), read(b, 1), epoll_wait(set, 0));
}

/// As nginx registers its upstream sockets.
fn registered_before_connect() {
    let ((listener, address), a) = (listener(), tcp_socket(libc::SOCK_NONBLOCK));
    let set = epoll_of(&[(a, IN | OUT | RDHUP | EPOLLET)]);
    see!(epoll_wait(set, 0), connect(a, address), epoll_wait(set, -1));
    let b = accept(listener).unwrap();
    upgrade(&[a, b]);
    epoll_wait(set, 0).unwrap();
    see!(write(b, b"x"));
    until("the byte shows", || {
        epoll_wait(set, PATIENCE_MS).unwrap()[0].1.any(IN)
    });
    see!(read(a, 9));
    prove_fast(&[a, b]);
}

/// Nothing asks for the upgrade: an echo server that only ever waits in epoll gets it by being busy.
fn event_loop_upgrades() {
    // Forked at once: a fork that meets the end of an RDMA link keeps the child off RDMA.
    let servers = [0, EPOLLET, EPOLLONESHOT].map(|mode| {
        connected_to_child(|fd| {
            set_nonblocking(fd);
            let set = epoll_of(&[(fd, IN | mode)]);
            loop {
                assert_eq!(epoll_wait(set, PATIENCE_MS).unwrap().len(), 1);
                while let Ok(Bytes(bytes)) = read(fd, 999) {
                    if bytes.is_empty() {
                        return;
                    }
                    send_all(fd, &bytes);
                }
                if mode == EPOLLONESHOT {
                    epoll_ctl(set, EPOLL_CTL_MOD, fd, IN | mode, 0).unwrap();
                }
            }
        })
    });
    for (fd, child) in servers {
        become_fast(&[fd]);
        see!(round_trip(fd, b"hello"), shutdown(fd, SHUT_WR));
        child.join();
    }
}

fn registered_before_upgrade() {
    let [a, b] = connected_pair();
    let set = epoll_of(&[(b, IN)]);
    see!(epoll_wait(set, 0));
    upgrade(&[a, b]);
    see!(
        epoll_wait(set, 0),
        write(a, b"x"),
        epoll_wait(set, -1),
        read(b, 1)
    );
    prove_fast(&[a, b]);
}

/// Neither an upgrade nor a return arms it again.
fn spent_one_shot_stays_spent() {
    let [a, b] = connected_pair();
    let set = epoll_of(&[(b, OUT | EPOLLONESHOT)]);
    see!(epoll_wait(set, 0));
    [a, b].into_iter().for_each(ask_for_upgrade);
    see!(epoll_wait(set, 100));
    until("a renewal lets the stream upgrade", || {
        epoll_ctl(set, EPOLL_CTL_MOD, b, OUT | EPOLLONESHOT, 0).unwrap();
        assert_eq!(epoll_wait(set, PATIENCE_MS).unwrap().len(), 1);
        exchange(a, b);
        sends_fast(b)
    });
    force_return(b);
    see!(epoll_wait(set, 20));
}

/// Nothing shows yet that the program waits through libc, so the stream may return for a while.
fn first_set_of_the_program() {
    let [a, b] = connected_pair();
    become_fast(&[a, b]);
    let set = epoll_of(&[(b, IN)]);
    see!(write(a, b"x"), epoll_wait(set, -1), read(b, 1));
    become_fast(&[a, b]);
}

/// As Python's selectors and Java's temporary selectors are often used.
fn set_for_each_wait() {
    see!(epoll_wait(epoll_of(&[]), 0));
    let [a, b] = connected_pair();
    become_fast(&[a, b]);
    for _ in 0..3 {
        let set = epoll_of(&[(b, IN)]);
        see!(write(a, b"x"), epoll_wait(set, -1), close(set), read(b, 1));
        prove_fast(&[a, b]);
    }
}
