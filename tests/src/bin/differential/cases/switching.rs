//! Moving between TCP and a fast transport, which the program must not notice.

use super::prelude::*;

cases! {
    FastAgain: unread_bytes_wait;
    MayReturn: return_by_the_writer, return_by_the_reader, return_by_both,
        return_under_blocked_calls, return_shows_no_event, return_with_much_unread,
        upgrade_after_a_return;
    OwnStreams: busy_stream_upgrades, one_way_stream_upgrades, download_upgrades, sendfile_both_ways_upgrades,
        upgrade_with_bytes_in_flight,
        upgrade_under_blocked_calls, close_during_an_upgrade, late_accept, upgrade_inside_one_send,
        upgrade_inside_one_sendfile, signal_ends_a_long_send,
        server_speaks_first_after_a_late_accept;
}

/// Longer than the library leaves bytes unread in a ring.
fn unread_bytes_wait(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(
        read(b, 2),
        poll(&[(a, IN)], 2500),
        ioctl(b, FIONREAD, 0),
        read(b, 9),
        readiness(b)
    );
}

fn see_return(a: Fd, b: Fd, returning: &[Fd]) {
    deliver(a, b, b"abcdef");
    deliver(b, a, b"uvwxyz");
    see!(read(b, 2));
    returning.iter().copied().for_each(force_return);
    // What had arrived cannot go missing, even for a moment.
    see!(
        readiness(a),
        readiness(b),
        ioctl(b, FIONREAD, 0),
        recv(b, 1, MSG_DONTWAIT)
    );
    see!(
        write(a, b"gh"),
        recv_exactly(b, 5),
        recv_exactly(a, 6),
        exchange(a, b)
    );
    let before = written_to_tcp(a);
    see!(
        write(a, b"on tcp"),
        written_to_tcp(a) - before,
        close(a),
        recv_to_end(b)
    );
}

fn return_by_the_writer(a: Fd, b: Fd) {
    see_return(a, b, &[a]);
}

fn return_by_the_reader(a: Fd, b: Fd) {
    see_return(a, b, &[b]);
}

fn return_by_both(a: Fd, b: Fd) {
    see_return(a, b, &[a, b]);
}

/// Has a thread asleep in each kind of wait on `b` while `switch` runs.
fn see_blocked_calls_survive(a: Fd, b: Fd, switch: impl FnOnce()) {
    let set = epoll_of(&[(b, IN)]);
    let peeker = blocked(move || recv(b, 1, MSG_PEEK));
    let pollers = [poll, select].map(|wait| blocked(move || wait(&[(b, IN)], -1)));
    let waiter = blocked(move || epoll_wait(set, -1));
    switch();
    see!(
        peeker.still_waits(),
        pollers.each_ref().map(Blocked::still_waits),
        waiter.still_waits()
    );
    see!(
        write(a, b"x"),
        peeker.result(),
        pollers.map(Blocked::result),
        waiter.result(),
        read(b, 9)
    );
}

fn return_under_blocked_calls(a: Fd, b: Fd) {
    see_blocked_calls_survive(a, b, || force_return(a));
    let [a, b] = fast_pair();
    see_blocked_calls_survive(a, b, || force_return(b));
}

fn upgrade_under_blocked_calls() {
    let [a, b] = connected_pair();
    exchange(a, b);
    see_blocked_calls_survive(a, b, || {
        ask_for_upgrade(a);
        ask_for_upgrade(b);
        thread::sleep(std::time::Duration::from_millis(100));
    });
    become_fast(&[a, b]);
}

fn return_shows_no_event(a: Fd, b: Fd) {
    let set = epoll_of(&[(a, IN), (b, IN | EPOLLET)]);
    force_return(a);
    see!(
        epoll_wait(set, 50),
        readiness(a),
        readiness(b),
        recv(b, 1, MSG_DONTWAIT),
        ioctl(a, FIONREAD, 0)
    );
}

fn return_with_much_unread(a: Fd, b: Fd) {
    see!(
        write(a, &pattern(900_000)),
        write(b, &pattern(900_000)),
        recv_exactly(b, 1234)
    );
    force_return(b);
    see!(
        write(a, b"tail"),
        recv_exactly(b, 900_000 - 1234 + 4),
        recv_exactly(a, 900_000)
    );
}

fn upgrade_after_a_return(a: Fd, b: Fd) {
    for end in [a, b, a] {
        deliver(a, b, b"kept");
        force_return(end);
        see!(read(b, 9));
        upgrade(&[a, b]);
    }
}

fn busy_stream_upgrades() {
    let (fd, child) = connected_to_child(echo);
    become_fast(&[fd]);
    see!(round_trip(fd, b"hello"), close(fd));
    child.join();
}

fn one_way_stream_upgrades() {
    let (fd, child) = connected_to_child(|fd| {
        let (bytes, end) = recv_to_end(fd);
        see!(is_pattern(&bytes), end);
    });
    let mut sent = 0;
    until("a write leaves TCP", || {
        let before = written_to_tcp(fd);
        send_all(fd, &pattern_at(sent, 8192));
        sent += 8192;
        on_kernel_tcp() || written_to_tcp(fd) == before
    });
    close(fd).unwrap();
    child.join();
}

/// Across hosts the ends must agree on first bytes that no buffer of the sender's held.
fn sendfile_both_ways_upgrades() {
    let [a, b] = connected_pair();
    for (from, to) in [(a, b), (b, a)] {
        see!(
            sendfile(from, file_with(&pattern(99)), None, 99),
            recv_exactly(to, 99)
        );
    }
    become_fast(&[a, b]);
}

/// As Apache serves one: the request is there at once, and a quick reader leaves no cause to wait.
fn download_upgrades() {
    let (fd, child) = connected_to_child(|fd| {
        send_all(fd, b"GET");
        let (bytes, end) = recv_to_end(fd);
        see!(is_pattern(&bytes), end);
    });
    see!(recv_exactly(fd, 3), ioctl(fd, libc::FIONBIO, 1));
    let mut sent = 0;
    until("a write leaves TCP", || {
        let before = written_to_tcp(fd);
        let length = write(fd, &pattern_at(sent, 8192)).unwrap_or(0);
        sent += length;
        on_kernel_tcp() || (length > 0 && written_to_tcp(fd) == before)
    });
    close(fd).unwrap();
    child.join();
}

/// One call on each end carries the whole stream. The reader takes its time until that is fast.
fn upgrade_inside(one_call: impl FnOnce(Fd, &[u8]) -> Ret<usize>) {
    const LEN: usize = 24 << 20;
    let (fd, child) = connected_to_child(|fd| {
        let mut got = 0;
        until("the reader leaves TCP", || {
            assert_eq!(recv_exactly(fd, 32 << 10).0, pattern_at(got, 32 << 10));
            got += 32 << 10;
            thread::sleep(std::time::Duration::from_millis(if got > 512 << 10 {
                20
            } else {
                0
            }));
            on_kernel_tcp() || sends_fast(fd)
        });
        see!(recv(fd, LEN, MSG_WAITALL).map(|rest| rest.0 == pattern_at(got, LEN - got)));
    });
    see!(one_call(fd, &pattern(LEN)));
    assert!(on_kernel_tcp() || written_to_tcp(fd) < LEN as u64 / 2);
    close(fd).unwrap();
    child.join();
}

fn upgrade_inside_one_send() {
    upgrade_inside(write);
}

fn upgrade_inside_one_sendfile() {
    upgrade_inside(|fd, bytes| sendfile(fd, file_with(bytes), Some(&mut 0), bytes.len() + 1));
}

fn signal_ends_a_long_send() {
    let [a, _unread] = connected_pair();
    count_signals(SIGUSR1, libc::SA_RESTART);
    let writer = blocked(move || write(a, &vec![0; 64 << 20]));
    until("the write has begun", || written_to_tcp(a) > 0);
    writer.interrupt(SIGUSR1);
    see!(writer.result().map(|sent| sent < 64 << 20), signals_seen());
}

fn upgrade_with_bytes_in_flight() {
    let [a, b] = connected_pair();
    exchange(a, b);
    deliver(a, b, b"on tcp, ");
    ask_for_upgrade(a);
    ask_for_upgrade(b);
    thread::sleep(std::time::Duration::from_millis(100));
    deliver(a, b, b"perhaps not");
    see!(ioctl(b, FIONREAD, 0), recv(b, 99, MSG_PEEK), read(b, 99));
    become_fast(&[a, b]);
}

fn close_during_an_upgrade() {
    for delay in 0..20 {
        let [a, b] = connected_pair();
        exchange(a, b);
        ask_for_upgrade(a);
        ask_for_upgrade(b);
        let [closer, other] = if delay % 2 == 0 { [a, b] } else { [b, a] };
        thread::sleep(std::time::Duration::from_micros(delay * delay * 20));
        see!(
            write(closer, b"bye"),
            close(closer),
            recv_to_end(other),
            close(other)
        );
    }
}

/// The client is busy, and gone, before the server accepts.
fn late_accept() {
    let (listener, address) = listener();
    let a = connect_to(address);
    (0..100).for_each(|n| send_all(a, &pattern_at(n * 100, 100)));
    see!(close(a), recv_to_end(accept(listener).unwrap()));
}

/// Later than an eager client waits for its peer.
fn server_speaks_first_after_a_late_accept() {
    let (listener, address) = listener();
    let a = connect_to(address);
    see!(poll(&[(a, IN)], 700));
    let b = accept(listener).unwrap();
    see!(write(b, b"hello"), recv_exactly(a, 5));
    become_fast(&[a, b]);
}
