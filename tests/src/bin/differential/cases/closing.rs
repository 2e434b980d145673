//! How streams end: close, half-close, linger, resets and SIGPIPE.

use super::prelude::*;

cases! {
    MayReturn: close_ends_the_stream, close_delivers_the_tail, close_delivers_a_full_socket,
        close_wakes_a_reader, close_after_partial_read, half_close, half_close_with_unread_bytes,
        half_close_keeps_the_other_way_fast, both_half_close, shutdown_reading, shutdown_both,
        shutdown_wakes_own_reader, shutdown_wakes_own_writer, shutdown_covers_duplicates,
        close_with_unread_bytes_resets, reset_wakes_a_reader, reset_wakes_a_writer,
        linger_zero_resets, linger_zero_after_bytes_arrived, linger_waits, reset_shows_in_so_error,
        write_to_a_closed_peer, sigpipe, reply_then_close, disconnect_and_reuse;
    OwnStreams: sigpipe_kills, port_is_free_after_close, both_shutdowns_behind_a_backlog;
}

fn close_ends_the_stream(a: Fd, b: Fd) {
    see!(
        close(a),
        read(b, 1),
        read(b, 1),
        readiness(b),
        so_error(b),
        ioctl(b, FIONREAD, -1)
    );
    see!(read(a, 1), write(a, b"x"), close(a), close(b));
}

fn close_delivers_the_tail(a: Fd, b: Fd) {
    see!(write(a, b"last words"), close(a));
    await_events(b, RDHUP);
    see!(
        readiness(b),
        ioctl(b, FIONREAD, -1),
        recv(b, 4, MSG_PEEK),
        read(b, 99),
        read(b, 99)
    );
}

fn close_delivers_a_full_socket(a: Fd, b: Fd) {
    set_nonblocking(a);
    let mut sent = 0;
    while let Ok(more) = write(a, &pattern_at(sent, 50_000)) {
        sent += more;
    }
    see!(close(a));
    let (bytes, end) = recv_to_end(b);
    see!(bytes.0 == pattern(sent), end);
}

fn close_wakes_a_reader(a: Fd, b: Fd) {
    let reader = blocked(move || read(b, 1));
    see!(close(a), reader.result());
}

fn close_after_partial_read(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(read(b, 2), close(a), recv_to_end(b));
}

fn half_close(a: Fd, b: Fd) {
    see!(
        write(a, b"request"),
        shutdown(a, SHUT_WR),
        recv_to_end(b),
        readiness(a),
        readiness(b)
    );
    see!(
        send(a, b"x", MSG_NOSIGNAL),
        send(a, b"", MSG_NOSIGNAL),
        shutdown(a, SHUT_WR)
    );
    see!(
        write(b, b"reply"),
        close(b),
        recv_to_end(a),
        readiness(a),
        so_error(a)
    );
}

fn half_close_with_unread_bytes(a: Fd, b: Fd) {
    deliver(b, a, b"unread");
    see!(
        write(a, &pattern(300_000)),
        shutdown(a, SHUT_WR),
        recv_to_end(b),
        read(a, 9)
    );
}

/// A download after `shutdown`, as nc and socat make.
fn half_close_keeps_the_other_way_fast(a: Fd, b: Fd) {
    see!(shutdown(a, SHUT_WR), read(b, 1));
    let before = written_to_tcp(b);
    see!(write(b, &pattern(3000)), recv_exactly(a, 3000));
    assert!(
        on_kernel_tcp() || written_to_tcp(b) - before < 3000,
        "the reply crossed TCP"
    );
}

fn both_half_close(a: Fd, b: Fd) {
    see!(
        write(a, b"ab"),
        write(b, b"cd"),
        shutdown(a, SHUT_WR),
        shutdown(b, SHUT_WR)
    );
    await_events(a, HUP);
    await_events(b, HUP);
    see!(readiness(a), recv_to_end(a), recv_to_end(b), readiness(b));
}

fn shutdown_reading(a: Fd, b: Fd) {
    deliver(a, b, b"abc");
    see!(
        shutdown(b, SHUT_RD),
        readiness(b),
        read(b, 9),
        read(b, 9),
        readiness(a)
    );
    // Linux goes on delivering.
    deliver(a, b, b"def");
    see!(read(b, 9), write(b, b"x"), read(a, 9));
}

fn shutdown_both(a: Fd, b: Fd) {
    deliver(b, a, b"unread");
    see!(
        write(a, b"bye"),
        shutdown(a, SHUT_RDWR),
        readiness(a),
        read(a, 9),
        read(a, 9)
    );
    see!(send(a, b"x", MSG_NOSIGNAL), recv_to_end(b));
}

fn shutdown_wakes_own_reader(a: Fd, b: Fd) {
    let (reader, poller) = (
        blocked(move || read(a, 1)),
        blocked(move || poll(&[(b, IN)], -1)),
    );
    see!(
        shutdown(a, SHUT_RD),
        reader.result(),
        shutdown(b, SHUT_RD),
        poller.result()
    );
}

fn shutdown_wakes_own_writer(a: Fd, b: Fd) {
    let sent = fill(a);
    let writer = blocked(move || send(a, b"x", MSG_NOSIGNAL));
    see!(
        shutdown(a, SHUT_WR),
        writer.result(),
        recv_to_end(b).0.0 == pattern(sent)
    );
}

fn shutdown_covers_duplicates(a: Fd, b: Fd) {
    see!(
        shutdown(dup(a).unwrap(), SHUT_WR),
        send(a, b"x", MSG_NOSIGNAL),
        read(b, 1)
    );
}

fn close_with_unread_bytes_resets(a: Fd, b: Fd) {
    deliver(b, a, b"unread");
    see!(close(a));
    await_events(b, HUP);
    see!(
        readiness(b),
        read(b, 1),
        readiness(b),
        read(b, 1),
        send(b, b"x", MSG_NOSIGNAL)
    );
}

fn reset_wakes_a_reader(a: Fd, b: Fd) {
    deliver(b, a, b"unread");
    let reader = blocked(move || read(b, 1));
    see!(close(a), reader.result());
}

fn reset_wakes_a_writer(a: Fd, b: Fd) {
    let writer = blocked(move || send(b, &pattern(40 * MIB), MSG_NOSIGNAL));
    await_bytes(a, 1);
    see!(
        close(a),
        writer.result().map(|sent| sent < 40 * MIB),
        send(b, b"x", MSG_NOSIGNAL).is_err()
    );
}

fn linger_zero_resets(a: Fd, b: Fd) {
    set_linger(a, 0);
    see!(close(a));
    await_events(b, HUP);
    see!(
        send(b, b"x", MSG_NOSIGNAL),
        send(b, b"x", MSG_NOSIGNAL),
        read(b, 1),
        getpeername(b)
    );
}

fn linger_zero_after_bytes_arrived(a: Fd, b: Fd) {
    deliver(a, b, b"arrived");
    set_linger(a, 0);
    see!(close(a));
    await_events(b, HUP);
    see!(readiness(b), read(b, 99), read(b, 99), read(b, 99));
}

fn linger_waits(a: Fd, b: Fd) {
    set_linger(a, 20);
    let reader = thread::spawn(move || recv_to_end(b));
    see!(write(a, &pattern(MIB)), close(a), reader.join().unwrap());
}

fn reset_shows_in_so_error(a: Fd, b: Fd) {
    set_linger(a, 0);
    close(a).unwrap();
    await_events(b, HUP);
    see!(
        so_error(b),
        so_error(b),
        readiness(b),
        read(b, 1),
        shutdown(b, SHUT_WR)
    );
}

fn write_to_a_closed_peer(a: Fd, b: Fd) {
    see!(close(a), read(b, 1), send(b, b"lost", MSG_NOSIGNAL));
    await_events(b, HUP);
    see!(readiness(b), send(b, b"x", MSG_NOSIGNAL), read(b, 1));
}

fn sigpipe(a: Fd, _: Fd) {
    count_signals(libc::SIGPIPE, 0);
    shutdown(a, SHUT_WR).unwrap();
    see!(
        send(a, b"x", MSG_NOSIGNAL),
        sendmsg(a, &[b"x"], MSG_NOSIGNAL),
        signals_seen()
    );
    see!(
        write(a, b"x"),
        signals_seen(),
        writev(a, &[b"x"]),
        signals_seen()
    );
    see!(sendfile(a, file_with(b"x"), None, 1), signals_seen());
}

/// A writer that never reads or waits must still learn that its peer has gone.
fn sigpipe_kills() {
    let gate = Gate::new();
    let (fd, child) = fast_to_child(|fd| {
        default_action(libc::SIGPIPE);
        gate.pass();
        until("SIGPIPE", || write(fd, b"x") == Ok(0));
    });
    close(fd).unwrap();
    gate.open();
    see!(child.waitpid(0));
}

fn reply_then_close(a: Fd, b: Fd) {
    see!(
        write(a, b"GET"),
        recv_exactly(b, 3),
        write(b, &pattern(700_000)),
        close(b)
    );
    see!(recv_to_end(a), close(a));
}

fn disconnect_and_reuse(a: Fd, b: Fd) {
    see!(disconnect(a), read(b, 1));
    let (listener, address) = listener();
    see!(connect(a, address), exchange(a, accept(listener).unwrap()));
}

/// The library keeps no hidden hold on a server's port.
fn port_is_free_after_close() {
    let (listener, address) = listener();
    let [a, b] = [connect_to(address), accept(listener).unwrap()];
    upgrade(&[a, b]);
    see!(close(listener), close(a), read(b, 1), close(b));
    let again = tcp_socket(0);
    until("the port is free", || bind(again, address).is_ok());
}

/// The second call must not lose the FIN that the first still owes.
fn both_shutdowns_behind_a_backlog() {
    let (listener, address) = listener();
    setsockopt(listener, SOL_SOCKET, libc::SO_RCVBUF, 4096).unwrap();
    let [a, b] = [connect_to(address), accept(listener).unwrap()];
    upgrade(&[a, b]);
    let sent = send(a, &pattern(MIB), MSG_DONTWAIT).unwrap();
    see!(shutdown(a, SHUT_WR), shutdown(a, SHUT_RD));
    let (bytes, end) = recv_to_end(b);
    see!(bytes.0 == pattern(sent), end);
}
