//! Peers that exit, die or stop, and resources that run out.

use super::prelude::*;

cases! {
    OwnStreams: exit_delivers_everything, quick_exit_delivers_everything, exit_with_unread_bytes,
        killed_while_idle, killed_under_each_wait, killed_with_unread_bytes, killed_after_writing,
        killed_in_mid_transfer, killed_under_a_blocked_writer, stopped_peer_catches_up,
        close_while_the_peer_is_stopped, exit_while_the_peer_is_stopped, read_from_a_stopped_peer,
        input_stays_readable_during_a_return, close_after_reading_during_a_return,
        no_descriptors_before_upgrade, no_descriptors_after_upgrade, no_address_space,
        file_size_limit;
}

fn wait_to_be_killed(_: Fd) {
    pause().unwrap();
}

/// The writer is gone before its peer reads the first byte.
fn see_all_arrive_after(exit: fn(i32) -> !) {
    let (fd, child) = fast_to_child(|fd| {
        send_all(fd, &pattern(800_000));
        exit(0);
    });
    child.join();
    see!(recv_to_end(fd));
}

fn exit_delivers_everything() {
    see_all_arrive_after(std::process::exit);
}

fn quick_exit_delivers_everything() {
    see_all_arrive_after(|status| _exit(status));
}

fn exit_with_unread_bytes() {
    let (fd, child) = fast_to_child(|fd| await_bytes(fd, 6));
    send_all(fd, b"unread");
    child.join();
    see!(read(fd, 1), read(fd, 1), send(fd, b"x", MSG_NOSIGNAL));
}

/// Across hosts, nothing says that a killed peer had sent all that it wrote, so the end is a reset.
fn end_after_kill(end: Ret<()>) -> Ret<()> {
    match (*TRANSPORT, end) {
        (Transport::Rdma, Err(Errno(libc::ECONNRESET))) => Ok(()),
        _ => end,
    }
}

fn killed_while_idle() {
    let (fd, child) = fast_to_child(wait_to_be_killed);
    child.kill();
    let (bytes, end) = recv_to_end(fd);
    see!(bytes, end_after_kill(end));
    until("writes fail", || send(fd, b"x", MSG_NOSIGNAL).is_err());
}

fn killed_under_each_wait() {
    let (fd, child) = fast_to_child(wait_to_be_killed);
    let set = epoll_of(&[(fd, IN | EPOLLET)]);
    let reader = blocked(move || read(fd, 1).map(|bytes| assert!(bytes.0.is_empty())));
    let poller = blocked(move || poll(&[(fd, IN)], -1).unwrap().1[0].any(IN));
    let waiter = blocked(move || epoll_wait(set, -1).unwrap()[0].1.any(IN));
    child.kill();
    see!(
        end_after_kill(reader.result()),
        poller.result(),
        waiter.result()
    );
}

fn killed_with_unread_bytes() {
    let gate = Gate::new();
    let (fd, child) = fast_to_child(|fd| {
        await_bytes(fd, 6);
        gate.open();
        wait_to_be_killed(fd);
    });
    send_all(fd, b"unread");
    gate.pass();
    child.kill();
    see!(read(fd, 1), send(fd, b"x", MSG_NOSIGNAL));
}

/// Either every byte arrives or the end is a reset.
fn killed_after_writing() {
    let (fd, child) = fast_to_child(|fd| {
        send_all(fd, &pattern(500_000));
        raise(libc::SIGKILL).unwrap();
    });
    see!(child.waitpid(0));
    let (bytes, end) = recv_to_end(fd);
    see!(
        is_pattern(&bytes),
        end.is_err() || bytes.0.len() == 500_000,
        end_after_kill(end)
    );
}

fn killed_in_mid_transfer() {
    const CHUNK: usize = 30_000;
    let [tally, tallier] = pipe();
    let (fd, child) = fast_to_child(|fd| {
        for chunk in 0.. {
            send_all(fd, &pattern_at(chunk * CHUNK, CHUNK));
            send_all(tallier, b"+");
        }
    });
    let mut bytes = recv_exactly(fd, 2 * MIB);
    child.kill();
    close(tallier).unwrap();
    let ((rest, end), written) = (recv_to_end(fd), recv_to_end(tally).0.0.len() * CHUNK);
    bytes.0.extend(rest.0);
    see!(
        is_pattern(&bytes),
        end == Err(Errno(libc::ECONNRESET)) || bytes.0.len() >= written
    );
}

fn killed_under_a_blocked_writer() {
    let (fd, child) = fast_to_child(wait_to_be_killed);
    let bytes = pattern(40 * MIB);
    let writer = blocked(move || send(fd, &bytes, MSG_NOSIGNAL));
    child.kill();
    see!(
        writer.result().map(|sent| sent < 40 * MIB),
        send(fd, b"x", MSG_NOSIGNAL).is_err()
    );
}

fn stopped_peer_catches_up() {
    let (fd, child) = fast_to_child(|fd| see!(recv_to_end(fd)));
    child.stop();
    see!(write(fd, &pattern(3 * MIB / 2)), shutdown(fd, SHUT_WR));
    child.resume();
    child.join();
}

fn close_while_the_peer_is_stopped() {
    let (fd, child) = fast_to_child(|fd| see!(recv_to_end(fd)));
    child.stop();
    see!(write(fd, &pattern(100_000)), close(fd));
    child.resume();
    child.join();
}

/// The peer has written 300 bytes. It is stopped and reads nothing, so the stream starts a return
/// for which it cannot replay them.
fn stuck_in_a_return(then: impl FnOnce(Fd)) -> (Fd, Child, Gate) {
    let gate = Gate::new();
    let (fd, child) = fast_to_child(|fd| {
        send_all(fd, &pattern(300));
        gate.pass();
        then(fd);
    });
    await_bytes(fd, 300);
    child.stop();
    send_all(fd, b"unread");
    until("the return has begun", || {
        on_kernel_tcp() || !sends_fast(fd)
    });
    (fd, child, gate)
}

fn input_stays_readable_during_a_return() {
    let (fd, child, gate) = stuck_in_a_return(|fd| {
        see!(recv_exactly(fd, 6));
        send_all(fd, &pattern_at(300, 100));
    });
    see!(poll(&[(fd, IN)], 0), epoll_wait(epoll_of(&[(fd, IN)]), 0));
    await_bytes(fd, 300);
    see!(
        recv(fd, 500, MSG_PEEK | MSG_DONTWAIT),
        recv(fd, 100, MSG_DONTWAIT),
        read(fd, 50),
        poll(&[(fd, IN)], 0)
    );
    gate.open();
    child.resume();
    child.join();
    see!(recv_to_end(fd));
}

fn close_after_reading_during_a_return() {
    let (fd, child, gate) = stuck_in_a_return(|fd| see!(recv_to_end(fd)));
    see!(
        recv(fd, 500, MSG_DONTWAIT),
        recv(fd, 1, MSG_DONTWAIT),
        poll(&[(fd, IN)], 0),
        close(fd)
    );
    gate.open();
    child.resume();
    child.join();
}

fn exit_while_the_peer_is_stopped() {
    let (listener, address) = listener();
    let gate = Gate::new();
    let reader = fork(|| {
        let fd = accept(listener).unwrap();
        upgrade(&[fd]);
        raise(libc::SIGSTOP).unwrap();
        see!(recv_to_end(fd));
    });
    let writer = fork(|| {
        let fd = connect_to(address);
        upgrade(&[fd]);
        gate.pass();
        send_all(fd, &pattern(100_000));
        std::process::exit(0);
    });
    reader.waitpid(libc::WUNTRACED).unwrap();
    gate.open();
    writer.join();
    reader.resume();
    reader.join();
}

fn read_from_a_stopped_peer() {
    let (fd, child) = fast_to_child(|fd| {
        send_all(fd, b"last words");
        wait_to_be_killed(fd);
    });
    await_bytes(fd, 10);
    child.stop();
    see!(
        read(fd, 4),
        poll(&[(fd, RDHUP)], 100),
        read(fd, 99),
        close(fd)
    );
    child.kill();
}

fn use_up_descriptors() {
    limit_descriptors(64, true);
    while dup(0).is_ok() {}
}

/// A busy stream with calls of each kind, and its end.
fn see_stream_work(a: Fd, b: Fd) {
    for n in 0..300 {
        send_all(a, &pattern_at(n, 3000));
        await_events(b, IN);
        assert_eq!(recv_exactly(b, 3000).0, pattern_at(n, 3000));
    }
    see!(
        poll(&[(b, IN)], 20),
        exchange(a, b),
        write(a, b"end"),
        close(a),
        recv_to_end(b)
    );
}

fn no_descriptors_before_upgrade() {
    let [a, b] = connected_pair();
    use_up_descriptors();
    see_stream_work(a, b);
}

fn no_descriptors_after_upgrade() {
    let [a, b] = fast_pair();
    use_up_descriptors();
    let reader = thread::spawn(move || read(b, 1));
    see!(poll(&[(a, IN)], 50), write(a, b"x"), reader.join().unwrap());
    see_stream_work(a, b);
}

fn limit(resource: u32, most: u64) {
    setrlimit(
        resource,
        &libc::rlimit {
            rlim_cur: most,
            rlim_max: most,
        },
    )
    .unwrap();
}

fn no_address_space() {
    let [a, b] = connected_pair();
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
    limit(
        libc::RLIMIT_AS,
        pages * rustix::param::page_size() as u64 + 600_000,
    );
    see_stream_work(a, b);
}

/// `ulimit -f` covers shared memory too, and its signal kills.
fn file_size_limit() {
    let [a, b] = connected_pair();
    limit(libc::RLIMIT_FSIZE, 4096);
    see_stream_work(a, b);
}
