//! fork, with either or both sides going on, and descriptors passed to other processes.

use super::prelude::*;

cases! {
    StaysFast: idle_child_costs_nothing, child_closes_its_copies, child_exits_normally,
        child_makes_its_own_streams, fork_beside_a_blocked_thread;
    FastAgain: fork_beside_busy_threads;
    MayReturn: child_writes, child_reads_waiting_bytes, both_take_turns, child_shuts_down,
        child_changes_blocking, child_keeps_the_stream_open, parent_closes_and_child_goes_on,
        grandchild_writes, passed_within_the_process;
    OwnStreams: fork_per_connection, preforked_workers, reader_and_writer_processes, daemonize,
        child_writes_while_the_peer_sleeps, passed_to_a_worker, passed_and_kept, passed_before_use,
        passed_listener, short_requests_to_a_forking_server, parent_waits_while_its_child_writes;
}

/// A Redis snapshot.
fn idle_child_costs_nothing(a: Fd, b: Fd) {
    let gate = Gate::new();
    deliver(a, b, b"waiting");
    let child = fork(|| gate.pass());
    see!(read(b, 9), exchange(a, b));
    gate.open();
    child.join();
}

fn child_closes_its_copies(a: Fd, b: Fd) {
    deliver(a, b, b"waiting");
    fork(|| see!(close(a), close(b))).join();
    see!(read(b, 9), readiness(a), readiness(b));
}

fn child_exits_normally(a: Fd, b: Fd) {
    deliver(a, b, b"waiting");
    fork(|| std::process::exit(0)).join();
    see!(read(b, 9), readiness(a), readiness(b));
}

fn child_makes_its_own_streams(_: Fd, _: Fd) {
    fork(|| {
        let [c, d] = fast_pair();
        see!(exchange(c, d));
    })
    .join();
}

fn fork_beside_a_blocked_thread(a: Fd, b: Fd) {
    let reader = blocked(move || read(b, 1));
    fork(|| see!(close(b))).join();
    see!(write(a, b"x"), reader.result());
}

/// No lock that another thread holds at the fork may hang the child.
fn fork_beside_busy_threads(a: Fd, b: Fd) {
    let (stop, gate) = (pipe(), Gate::new());
    let busy = thread::spawn(move || {
        let set = epoll_of(&[(b, IN), (stop[0], IN)]);
        gate.open();
        while epoll_wait(set, 0).unwrap().is_empty() {
            exchange(a, b);
        }
    });
    gate.pass();
    for _ in 0..20 {
        fork(|| {
            let [c, d] = connected_pair();
            exchange(c, d);
            closefrom(3);
        })
        .join();
    }
    see!(write(stop[1], b"x"), busy.join().unwrap());
}

fn child_writes(a: Fd, b: Fd) {
    send_all(a, b"parent ");
    fork(|| see!(write(a, b"child "))).join();
    see!(write(a, b"parent"), recv_exactly(b, 19), exchange(a, b));
}

fn child_reads_waiting_bytes(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(read(b, 1));
    fork(|| {
        see!(
            readiness(b),
            ioctl(b, FIONREAD, 0),
            recv(b, 2, MSG_DONTWAIT)
        )
    })
    .join();
    see!(read(b, 9), exchange(a, b));
}

fn both_take_turns(a: Fd, b: Fd) {
    let (childs_turn, parents_turn) = (Gate::new(), Gate::new());
    let take_turn = || (0..50).for_each(|_| drop(exchange(a, b)));
    let child = fork(|| {
        for _ in 0..4 {
            childs_turn.pass();
            take_turn();
            see!(exchange(a, b));
            parents_turn.open();
        }
    });
    for _ in 0..4 {
        take_turn();
        childs_turn.open();
        parents_turn.pass();
    }
    child.join();
}

fn child_shuts_down(a: Fd, b: Fd) {
    send_all(a, b"before");
    fork(|| see!(shutdown(a, SHUT_WR))).join();
    see!(send(a, b"x", MSG_NOSIGNAL), recv_to_end(b));
}

fn child_changes_blocking(_: Fd, b: Fd) {
    fork(|| set_nonblocking(b)).join();
    see!(blocked(move || read(b, 1)).result());
}

fn child_keeps_the_stream_open(a: Fd, b: Fd) {
    let gate = Gate::new();
    let child = fork(|| gate.pass());
    see!(
        write(a, b"bye"),
        close(a),
        recv_exactly(b, 3),
        poll(&[(b, IN)], 50)
    );
    gate.open();
    see!(read(b, 1));
    child.join();
}

fn parent_closes_and_child_goes_on(a: Fd, b: Fd) {
    let gate = Gate::new();
    deliver(a, b, b"unread");
    let child = fork(|| {
        gate.pass();
        echo(b);
    });
    close(b).unwrap();
    gate.open();
    see!(
        recv_exactly(a, 6),
        round_trip(a, b"more"),
        shutdown(a, SHUT_WR),
        recv_to_end(a)
    );
    child.join();
}

fn grandchild_writes(a: Fd, b: Fd) {
    send_all(a, b"one ");
    fork(|| fork(|| send_all(a, b"two ")).join()).join();
    see!(write(a, b"three"), recv_exactly(b, 13));
}

fn fork_per_connection() {
    let (listener, address) = listener();
    let server = fork(|| {
        let serve = |_| {
            let fd = accept(listener).unwrap();
            let handler = fork(|| echo(fd));
            close(fd).unwrap();
            handler
        };
        [0; 3].map(serve).into_iter().for_each(Child::join);
    });
    see_echo_clients(address);
    server.join();
}

/// Three clients at once, which must all become fast with no one asking.
fn see_echo_clients(address: std::net::SocketAddr) {
    let clients = [address; 3].map(connect_to);
    become_fast(&clients);
    see!(clients.map(|fd| (
        round_trip(fd, b"hello"),
        shutdown(fd, SHUT_WR),
        recv_to_end(fd)
    )));
}

fn preforked_workers() {
    let (listener, address) = listener();
    let workers = [(); 3].map(|()| fork(|| echo(accept(listener).unwrap())));
    see_echo_clients(address);
    workers.into_iter().for_each(Child::join);
}

/// As rsync's receiver and generator, and telnet of old.
fn reader_and_writer_processes() {
    let (fd, peer) = fast_to_child(echo);
    let writer = fork(|| {
        (0..300).for_each(|n| send_all(fd, &pattern_at(n * 5000, 5000)));
        shutdown(fd, SHUT_WR).unwrap();
    });
    see!(recv_to_end(fd));
    writer.join();
    peer.join();
}

fn daemonize() {
    let (fd, child) = fast_to_child(|fd| {
        await_bytes(fd, 6);
        send_all(fd, b"parent ");
        daemon(1, 1).unwrap();
        echo(fd);
    });
    send_all(fd, b"unread");
    child.join();
    see!(
        recv_exactly(fd, 13),
        round_trip(fd, b"more"),
        shutdown(fd, SHUT_WR),
        recv_to_end(fd)
    );
}

/// Neither the owner nor the peer is inside a call on the stream.
fn child_writes_while_the_peer_sleeps() {
    let gate = Gate::new();
    let (fd, peer) = fast_to_child(|fd| {
        send_all(fd, b"for the child");
        gate.pass();
        see!(recv_to_end(fd));
    });
    send_all(fd, b"parent ");
    fork(|| see!(recv_exactly(fd, 13), write(fd, b"child"))).join();
    close(fd).unwrap();
    gate.open();
    peer.join();
}

fn passed_within_the_process(a: Fd, b: Fd) {
    let [left, right] = unix_pair();
    deliver(a, b, b"abcdef");
    see!(send_descriptor(left, b));
    let copy = receive_descriptor(right);
    see!(
        read(b, 2),
        read(copy, 2),
        close(b),
        read(copy, 9),
        exchange(a, copy)
    );
}

/// A process that runs `work` on the descriptor that it is sent over the returned socket.
fn worker(work: impl FnOnce(Fd)) -> (Fd, Child) {
    let [ours, theirs] = unix_pair();
    (ours, fork(|| work(receive_descriptor(theirs))))
}

/// A process that is given a stream tells the server's end by the listener on its address.
fn pair_of_a_live_listener() -> [Fd; 2] {
    let (listener, address) = listener();
    [connect_to(address), accept(listener).unwrap()]
}

fn passed_to_a_worker() {
    let (channel, worker) = worker(echo);
    let [a, b] = pair_of_a_live_listener();
    upgrade(&[a, b]);
    deliver(a, b, b"head body");
    see!(
        read(b, 5),
        send_descriptor(channel, b),
        close(b),
        recv_exactly(a, 4)
    );
    become_fast(&[a]);
    see!(shutdown(a, SHUT_WR), recv_to_end(a));
    worker.join();
}

fn passed_and_kept() {
    let gate = Gate::new();
    let (channel, worker) = worker(|fd| {
        (0..300).for_each(|_| send_all(fd, &recv_exactly(fd, 4).0));
        gate.open();
        recv_exactly(fd, 1);
    });
    let [a, b] = fast_pair();
    send_descriptor(channel, b).unwrap();
    (0..300).for_each(|_| drop(round_trip(a, b"ping")));
    gate.pass();
    see!(write(b, b"kept"), recv_exactly(a, 4), write(a, b"x"));
    worker.join();
    see!(exchange(a, b));
}

/// As Node's cluster module hands out connections.
fn passed_before_use() {
    let (channel, worker) = worker(echo);
    let [a, b] = pair_of_a_live_listener();
    see!(send_descriptor(channel, b), close(b));
    become_fast(&[a]);
    see!(round_trip(a, b"hello"), close(a));
    worker.join();
}

fn passed_listener() {
    let (channel, worker) = worker(|listener| echo(accept(listener).unwrap()));
    let (listener, address) = listener();
    see!(send_descriptor(channel, listener), close(listener));
    let fd = connect_to(address);
    become_fast(&[fd]);
    see!(round_trip(fd, b"hello"), close(fd));
    worker.join();
}

/// The parent closes each socket while, under `eager`, its upgrade is still on the way.
fn short_requests_to_a_forking_server() {
    let (listener, address) = listener();
    let server = fork(|| {
        for _ in 0..4 {
            let fd = accept(listener).unwrap();
            let handler = fork(|| send_all(fd, &recv_exactly(fd, 5).0));
            close(fd).unwrap();
            handler.join();
        }
    });
    for fd in (0..4).map(|_| connect_to(address)) {
        see!(write(fd, b"hello"), recv_to_end(fd), close(fd));
    }
    server.join();
}

fn parent_waits_while_its_child_writes() {
    let (fd, peer) = connected_to_child(|fd| {
        recv_exactly(fd, 400 * 100);
        send_all(fd, b"done");
        recv_exactly(fd, 1);
    });
    let (set, gate) = (epoll_of(&[(fd, IN)]), Gate::new());
    see!(epoll_wait(set, 0));
    let writer = fork(|| {
        for _ in 0..400 {
            send_all(fd, &[0; 100]);
            thread::sleep(std::time::Duration::from_micros(200));
        }
        gate.pass();
    });
    see!(
        epoll_wait(set, PATIENCE_MS),
        recv_exactly(fd, 4),
        write(fd, b"x")
    );
    gate.open();
    [writer, peer].into_iter().for_each(Child::join);
}
