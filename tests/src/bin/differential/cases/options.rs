//! Socket options, ioctls and file flags.

use libc::{F_GETFL, F_SETFL, SO_RCVLOWAT, SO_RCVTIMEO, SO_SNDTIMEO, TCP_CORK};

use super::prelude::*;

cases! {
    StaysFast: identity, common_server_options, nonblocking_by_fcntl, nonblocking_by_ioctl,
        nonblocking_is_shared_by_duplicates, bytes_waiting, unread_hint, unused_timestamps, bytes_unsent, cork, receive_timeout,
        receive_timeout_keeps_partial, bad_options;
    MayReturn: send_timeout, low_water_mark, unread_hint_at_the_end, timestamps,
        low_water_mark_with_bytes_waiting, small_buffers,
        unsent_low_water_mark, signal_driven_io, peek_offset, upper_layer_protocol;
    OwnStreams: inherited_from_listener, flags_at_creation, buffers_set_before_connect,
        connection_refused, ipv4_client_of_dual_stack_listener, bound_client, fast_open,
        deferred_accept, set_during_an_upgrade;
}

fn identity(a: Fd, _: Fd) {
    for option in [
        libc::SO_TYPE,
        libc::SO_DOMAIN,
        libc::SO_PROTOCOL,
        libc::SO_ACCEPTCONN,
        SO_RCVLOWAT,
        libc::SO_LINGER,
    ] {
        see!(getsockopt(a, SOL_SOCKET, option));
    }
    let tcp_state = getsockopt(a, SOL_TCP, libc::TCP_INFO).map(|first| first.to_ne_bytes()[0]);
    see!(
        tcp_state,
        so_error(a),
        fcntl(a, F_GETFL, 0),
        fcntl(a, libc::F_GETFD, 0)
    );
    // What isatty asks.
    see!(ioctl(a, libc::TCGETS, 0), sockatmark(a));
}

fn common_server_options(a: Fd, b: Fd) {
    let options = [
        (SOL_TCP, libc::TCP_NODELAY, 0),
        (SOL_TCP, libc::TCP_NODELAY, 1),
        (SOL_SOCKET, libc::SO_KEEPALIVE, 1),
        (SOL_SOCKET, libc::SO_REUSEADDR, 1),
        (SOL_SOCKET, libc::SO_PRIORITY, 2),
        (SOL_TCP, libc::TCP_KEEPIDLE, 300),
        (SOL_TCP, libc::TCP_KEEPINTVL, 100),
        (SOL_TCP, libc::TCP_KEEPCNT, 3),
        (SOL_TCP, libc::TCP_USER_TIMEOUT, 60_000),
        (libc::SOL_IP, libc::IP_TOS, 0x10),
    ];
    for (level, option, value) in options {
        see!(
            setsockopt(a, level, option, value),
            getsockopt(a, level, option),
            exchange(a, b)
        );
    }
    see!(
        setsockopt(a, SOL_TCP, libc::TCP_QUICKACK, 1),
        fcntl(a, libc::F_SETFD, libc::FD_CLOEXEC)
    );
}

fn bad_options(a: Fd, b: Fd) {
    see!(
        setsockopt(a, SOL_SOCKET, SO_RCVTIMEO, 1u8),
        getsockopt(a, SOL_TCP, 9999)
    );
    let malformed = libc::timeval {
        tv_sec: 0,
        tv_usec: 2_000_000,
    };
    see!(
        setsockopt(a, SOL_SOCKET, SO_RCVTIMEO, malformed),
        shutdown(a, 7),
        exchange(a, b)
    );
}

/// Shows whether a read of the empty stream from `a` to `b` waits.
fn see_whether_read_waits(a: Fd, b: Fd) {
    let reader = blocked(move || read(b, 1));
    if reader.still_waits() {
        send_all(a, b"x");
    }
    see!(reader.result());
}

fn nonblocking_by_fcntl(a: Fd, b: Fd) {
    see!(
        fcntl(b, F_SETFL, libc::O_NONBLOCK),
        fcntl(b, F_GETFL, 0),
        read(b, 1)
    );
    see!(fcntl64(b, F_SETFL, 0));
    see_whether_read_waits(a, b);
    see!(fcntl64(b, F_SETFL, libc::O_NONBLOCK), readv(b, &[1]));
}

fn nonblocking_by_ioctl(a: Fd, b: Fd) {
    see!(
        ioctl(b, libc::FIONBIO, 1),
        fcntl(b, F_GETFL, 0),
        read(b, 1),
        ioctl(b, libc::FIONBIO, 0)
    );
    see_whether_read_waits(a, b);
}

fn nonblocking_is_shared_by_duplicates(a: Fd, b: Fd) {
    let copy = dup(b).unwrap();
    set_nonblocking(copy);
    see!(read(b, 1), fcntl(b, F_SETFL, 0));
    see_whether_read_waits(a, copy);
}

fn bytes_waiting(a: Fd, b: Fd) {
    see!(ioctl(b, FIONREAD, -1));
    deliver(a, b, &pattern(3000));
    deliver(a, b, b"tail");
    see!(
        ioctl(b, FIONREAD, -1),
        read(b, 1000),
        ioctl(b, FIONREAD, -1),
        ioctl(a, FIONREAD, -1)
    );
    see!(read(b, 9999), ioctl(b, FIONREAD, -1));
}

/// gRPC asks for it on every connection.
fn unread_hint(a: Fd, b: Fd) {
    see!(setsockopt(b, SOL_TCP, libc::TCP_INQ, 1));
    deliver(a, b, &pattern(3000));
    see!(
        recvmsg(b, &[1000], 0),
        recvmsg(b, &[5], MSG_PEEK),
        recvmmsg(b, &[5], 0),
        recvmsg(b, &[9999], 0),
        setsockopt(b, SOL_TCP, libc::TCP_INQ, 0)
    );
    deliver(a, b, b"tail");
    see!(recvmsg(b, &[9], 0));
}

fn unread_hint_at_the_end(a: Fd, b: Fd) {
    see!(setsockopt(b, SOL_TCP, libc::TCP_INQ, 1));
    deliver(a, b, b"abc");
    see!(shutdown(a, libc::SHUT_WR));
    await_events(b, RDHUP);
    see!(
        recvmsg(b, &[1], 0),
        recvmsg(b, &[9], 0),
        recvmsg(b, &[9], 0)
    );
}

/// iperf 2 asks for them, and then reads with `recv`.
fn unused_timestamps(a: Fd, b: Fd) {
    see!(
        setsockopt(b, SOL_SOCKET, libc::SO_TIMESTAMP, 1),
        exchange(a, b)
    );
}

fn timestamps(a: Fd, b: Fd) {
    unused_timestamps(a, b);
    // The kernel begins to stamp a moment after it is first asked to.
    until("a message has a timestamp", || {
        send_all(a, b"x");
        recvmsg(b, &[1], 0).unwrap().control.is_some()
    });
}

/// Programs wait for SIOCOUTQ to reach zero, which it does without the peer reading.
fn bytes_unsent(a: Fd, b: Fd) {
    deliver(a, b, b"unread");
    until("the send queue is empty", || {
        ioctl(a, libc::TIOCOUTQ, -1) == Ok(0)
    });
    see!(ioctl(a, libc::SIOCOUTQNSD, -1), read(b, 9));
}

fn cork(a: Fd, b: Fd) {
    see!(
        setsockopt(a, SOL_TCP, TCP_CORK, 1),
        getsockopt(a, SOL_TCP, TCP_CORK)
    );
    see!(
        write(a, b"head"),
        write(a, b"body"),
        setsockopt(a, SOL_TCP, TCP_CORK, 0),
        recv_exactly(b, 8)
    );
}

fn receive_timeout(a: Fd, b: Fd) {
    see!(
        setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, as_timeval(60)),
        lasts(60, || read(b, 1))
    );
    see!(setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, as_timeval(0)));
    see_whether_read_waits(a, b);
}

fn receive_timeout_keeps_partial(a: Fd, b: Fd) {
    setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, as_timeval(60)).unwrap();
    deliver(a, b, b"abc");
    see!(lasts(60, || recv(b, 9, MSG_WAITALL)));
}

fn send_timeout(a: Fd, b: Fd) {
    setsockopt(a, SOL_SOCKET, SO_SNDTIMEO, as_timeval(60)).unwrap();
    let (sent, waited) = lasts(60, || write(a, &pattern(40 * MIB)).unwrap());
    see!(
        0 < sent && sent < 40 * MIB,
        waited,
        is_pattern(&recv_exactly(b, sent))
    );
    fill(a);
    see!(lasts(60, || write(a, b"x")));
}

fn low_water_mark(a: Fd, b: Fd) {
    see!(setsockopt(b, SOL_SOCKET, SO_RCVLOWAT, 5));
    deliver(a, b, b"abc");
    see!(readiness(b));
    let waiter = blocked(move || poll(&[(b, IN)], -1));
    see!(
        waiter.still_waits(),
        write(a, b"de"),
        waiter.result(),
        read(b, 9)
    );
}

fn low_water_mark_with_bytes_waiting(a: Fd, b: Fd) {
    deliver(a, b, b"abc");
    see!(
        setsockopt(b, SOL_SOCKET, SO_RCVLOWAT, 5),
        readiness(b),
        recv(b, 9, MSG_DONTWAIT)
    );
}

fn small_buffers(a: Fd, b: Fd) {
    send_all(a, &pattern(100_000));
    see!(
        setsockopt(a, SOL_SOCKET, libc::SO_SNDBUF, 8192),
        getsockopt(a, SOL_SOCKET, libc::SO_SNDBUF)
    );
    see!(
        shutdown(a, SHUT_WR),
        getsockopt(a, SOL_SOCKET, libc::SO_SNDBUF),
        recv_to_end(b)
    );
}

fn unsent_low_water_mark(a: Fd, b: Fd) {
    send_all(a, &pattern(500_000));
    see!(
        setsockopt(a, SOL_TCP, libc::TCP_NOTSENT_LOWAT, 4096),
        close(a),
        recv_to_end(b)
    );
}

fn signal_driven_io(a: Fd, b: Fd) {
    count_signals(libc::SIGIO, libc::SA_RESTART);
    see!(
        fcntl(b, libc::F_SETOWN, getpid()),
        fcntl(b, F_SETFL, libc::O_ASYNC),
        write(a, b"x")
    );
    until("SIGIO arrives", || signals_seen() > 0);
    see!(read(b, 9));
}

fn peek_offset(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(
        setsockopt(b, SOL_SOCKET, libc::SO_PEEK_OFF, 0),
        recv(b, 2, MSG_PEEK),
        recv(b, 2, MSG_PEEK)
    );
    see!(read(b, 9));
}

/// The first step of kTLS. Where the kernel lacks it, the error must be the kernel's.
fn upper_layer_protocol(a: Fd, b: Fd) {
    deliver(a, b, b"handshake");
    see!(
        setsockopt(a, SOL_TCP, libc::TCP_ULP, *b"tls\0"),
        read(b, 99),
        exchange(a, b)
    );
}

fn inherited_from_listener() {
    let (listener, address) = listener();
    setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, as_timeval(500)).unwrap();
    let [a, b] = [connect_to(address), accept(listener).unwrap()];
    upgrade(&[a, b]);
    see!(lasts(500, || read(b, 1)));
}

fn flags_at_creation() {
    let (listener, address) = listener();
    let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
    let a = tcp_socket(flags);
    see!(
        readiness(a),
        read(a, 1),
        send(a, b"x", MSG_NOSIGNAL),
        connect(a, address)
    );
    await_events(a, OUT);
    let b = accept4(listener, flags).unwrap();
    see!(so_error(a), connect(a, address), connect(a, address));
    upgrade(&[a, b]);
    see!(read(a, 1), read(b, 1), fcntl(b, libc::F_GETFD, 0));
}

/// As iperf3 -w, PostgreSQL and many Java programs do.
fn buffers_set_before_connect() {
    let (listener, address) = listener();
    let a = tcp_socket(0);
    for option in [libc::SO_SNDBUF, libc::SO_RCVBUF] {
        setsockopt(a, SOL_SOCKET, option, 65_536).unwrap();
        setsockopt(listener, SOL_SOCKET, option, 65_536).unwrap();
    }
    connect(a, address).unwrap();
    let b = accept(listener).unwrap();
    upgrade(&[a, b]);
    let sent = fill(a);
    see!(getsockopt(a, SOL_SOCKET, libc::SO_SNDBUF), close(a));
    let (bytes, end) = recv_to_end(b);
    see!(bytes.0 == pattern(sent), end);
}

fn connection_refused() {
    let (unheard, fd) = (tcp_socket(0), tcp_socket(libc::SOCK_NONBLOCK));
    bind(unheard, (*ADDRESS, 0).into()).unwrap();
    let address = getsockname(unheard).unwrap();
    see!(connect(tcp_socket(0), address), connect(fd, address));
    await_events(fd, OUT);
    see!(
        readiness(fd),
        so_error(fd),
        so_error(fd),
        read(fd, 1),
        send(fd, b"x", MSG_NOSIGNAL)
    );
    // The same socket may try again.
    see!(
        listen(unheard, 1),
        connect(fd, address),
        connect(fd, address)
    );
    upgrade(&[fd, accept(unheard).unwrap()]);
}

/// As Java and Node listen. The server sees an IPv4 client under a mapped address.
fn ipv4_client_of_dual_stack_listener() {
    let mapped = match *ADDRESS {
        std::net::IpAddr::V4(address) => address.to_ipv6_mapped(),
        std::net::IpAddr::V6(address) => address,
    };
    let listener = socket(libc::AF_INET6, libc::SOCK_STREAM, 0).unwrap();
    bind(listener, (mapped, 0).into()).unwrap();
    listen(listener, 1).unwrap();
    let a = connect_to((*ADDRESS, getsockname(listener).unwrap().port()).into());
    let b = accept(listener).unwrap();
    upgrade(&[a, b]);
    see!(getpeername(b).map(|peer| peer.ip()), exchange(a, b));
}

/// Two streams from one local port must not be taken for each other.
fn bound_client() {
    let mut local = (*ADDRESS, 0).into();
    let [[a, b], [c, d]] = [(); 2].map(|()| {
        let ((listener, address), fd) = (listener(), tcp_socket(0));
        setsockopt(fd, SOL_SOCKET, libc::SO_REUSEADDR, 1).unwrap();
        bind(fd, local).unwrap();
        local = getsockname(fd).unwrap();
        connect(fd, address).unwrap();
        [fd, accept(listener).unwrap()]
    });
    upgrade(&[a, b, c, d]);
    see!(
        write(a, b"first"),
        write(c, b"other"),
        recv_exactly(d, 5),
        recv_exactly(b, 5)
    );
}

/// Connects without `connect`.
fn fast_open() {
    let ((listener, address), a) = (listener(), tcp_socket(0));
    see!(sendto(a, b"early", libc::MSG_FASTOPEN, address));
    let b = accept(listener).unwrap();
    see!(recv_exactly(b, 5));
    for _ in 0..200 {
        exchange(a, b);
    }
    see!(exchange(a, b));
}

/// The server hears of the connection only with its first bytes.
fn deferred_accept() {
    let (listener, address) = listener();
    setsockopt(listener, SOL_TCP, libc::TCP_DEFER_ACCEPT, 20).unwrap();
    let (a, server) = (
        connect_to(address),
        thread::spawn(move || accept(listener).unwrap()),
    );
    see!(write(a, b"request"));
    let b = server.join().unwrap();
    see!(recv_exactly(b, 7));
    upgrade(&[a, b]);
}

/// The library sets this option too, for a moment, to push its bytes out.
fn set_during_an_upgrade() {
    for delay in 0..30 {
        let [a, b] = connected_pair();
        setsockopt(a, SOL_TCP, libc::TCP_NODELAY, 0).unwrap();
        [a, b].into_iter().for_each(ask_for_upgrade);
        thread::sleep(std::time::Duration::from_micros(delay * 40));
        setsockopt(a, SOL_TCP, libc::TCP_NODELAY, 1).unwrap();
        exchange(a, b);
        see!(
            getsockopt(a, SOL_TCP, libc::TCP_NODELAY),
            close(a),
            close(b)
        );
    }
}
