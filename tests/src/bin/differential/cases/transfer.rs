//! Every way to send and receive, with each flag.

use libc::{MSG_MORE, MSG_OOB, MSG_TRUNC};

use super::prelude::*;

cases! {
    StaysFast: read_and_write, writes_merge_and_split, vectored, vectored_limits, messages,
        many_messages, addresses_are_ignored, fortified_calls, peek, wait_for_all, dont_wait,
        discard, more, zero_length, error_queue_is_empty, sendfile_offsets, errno_survives_success;
    FastAgain: every_size, huge_buffers, huge_sendfile, both_write_before_reading,
        full_socket_drains, threads_share_a_writer, threads_share_a_reader;
    MayReturn: wait_for_all_meets_the_end, splice_in_and_out, sendfile_from_socket, urgent_data,
        urgent_data_inline, stdio_both_ways, stdio_flushes_at_exit, formatted_output,
        calls_through_syscall, fortified_overflow_aborts, control_messages, zero_copy_flag,
        positioned_calls, peek_waits_for_all, null_buffers, discard_into_null, sendfile_errors;
}

fn read_and_write(a: Fd, b: Fd) {
    see!(write(a, b"hello"), recv_exactly(b, 5));
    see!(send(b, b"world", 0), recv_exactly(a, 5));
}

fn writes_merge_and_split(a: Fd, b: Fd) {
    for piece in ["one", "two", "three"] {
        deliver(a, b, piece.as_bytes());
    }
    see!(read(b, 1), read(b, 4), read(b, 100));
}

fn vectored(a: Fd, b: Fd) {
    see!(writev(a, &[b"ab", b"", b"cde", b"fghij"]));
    await_bytes(b, 10);
    see!(readv(b, &[1, 0, 3]), readv(b, &[2, 100, 5]));
}

fn vectored_limits(a: Fd, b: Fd) {
    let pieces = [&b"x"[..]; 1025];
    see!(
        writev(a, &pieces),
        sendmsg(a, &pieces, 0),
        writev(a, &pieces[..1024])
    );
    await_bytes(b, 1024);
    see!(
        readv(b, &[1; 1025]),
        recvmsg(b, &[1; 1025], 0),
        readv(b, &[1; 1024])
    );
}

fn messages(a: Fd, b: Fd) {
    see!(sendmsg(
        a,
        &[b"head", b"body"],
        MSG_NOSIGNAL | libc::MSG_EOR
    ));
    await_bytes(b, 8);
    see!(recvmsg(b, &[2, 1], MSG_PEEK), recvmsg(b, &[2, 1], 0));
    see!(recvmsg(b, &[100], libc::MSG_CMSG_CLOEXEC).map(|message| message.bytes));
}

fn many_messages(a: Fd, b: Fd) {
    see!(
        sendmmsg(a, &[b"one", b"", b"two", b"three"], 0),
        sendmmsg(a, &[], 0)
    );
    await_bytes(b, 11);
    see!(
        recvmmsg(b, &[2, 2], 0),
        recvmmsg(b, &[4, 4, 4], libc::MSG_WAITFORONE)
    );
    see!(recvmmsg(b, &[4, 4], MSG_DONTWAIT));
}

fn addresses_are_ignored(a: Fd, b: Fd) {
    see!(sendto(a, b"hello", 0, getsockname(a).unwrap()));
    await_bytes(b, 5);
    see!(recvfrom(b, 100, 0));
    see!(
        getpeername(a) == getsockname(b),
        getpeername(b) == getsockname(a)
    );
    see!(connect(a, getsockname(b).unwrap()), listen(a, 1), accept(a));
}

fn positioned_calls(a: Fd, b: Fd) {
    see!(
        pwritev2(a, &[b"ab", b"cd"], -1, 0),
        pwritev2(a, &[b"ef"], 0, 0)
    );
    await_bytes(b, 4);
    see!(
        preadv2(b, &[4], 0, 0),
        preadv2(b, &[1, 9], -1, 0),
        preadv2(b, &[4], -1, libc::RWF_NOWAIT)
    );
}

fn fortified_calls(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(poll_chk(&[(b, IN)], -1), ppoll_chk(&[(b, IN)], -1));
    see!(
        read_chk(b, 2),
        recv_chk(b, 2, MSG_PEEK),
        recv_chk(b, 2, 0),
        recvfrom_chk(b, 9, 0)
    );
}

fn fortified_overflow_aborts(a: Fd, b: Fd) {
    deliver(a, b, b"abcdef");
    see!(
        fork(|| see!(read_chk_overflowing(b)))
            .waitpid(0)
            .map(|status| status.code())
    );
    see!(read(b, 9));
}

fn peek(a: Fd, b: Fd) {
    deliver(a, b, b"abc");
    see!(recv(b, 2, MSG_PEEK), recv(b, 9, MSG_PEEK));
    deliver(a, b, b"def");
    see!(
        read(b, 1),
        recv(b, 9, MSG_PEEK),
        ioctl(b, FIONREAD, 0),
        readiness(b),
        read(b, 9)
    );
    let peeker = blocked(move || recv(b, 1, MSG_PEEK));
    see!(write(a, b"g"), peeker.result(), read(b, 9));
}

fn peek_waits_for_all(a: Fd, b: Fd) {
    deliver(a, b, b"abc");
    let peeker = blocked(move || recv(b, 6, MSG_PEEK | MSG_WAITALL));
    see!(
        peeker.still_waits(),
        write(a, b"def"),
        peeker.result(),
        read(b, 9)
    );
}

fn wait_for_all(a: Fd, b: Fd) {
    let reader = blocked(move || recv(b, 6, MSG_WAITALL));
    see!(
        write(a, b"abc"),
        reader.still_waits(),
        write(a, b"defg"),
        reader.result()
    );
    await_bytes(b, 1);
    see!(recv(b, 6, MSG_WAITALL | MSG_DONTWAIT));
}

fn wait_for_all_meets_the_end(a: Fd, b: Fd) {
    let reader = blocked(move || recv(b, 6, MSG_WAITALL));
    see!(
        write(a, b"abc"),
        reader.still_waits(),
        close(a),
        reader.result(),
        read(b, 1)
    );
}

fn dont_wait(a: Fd, b: Fd) {
    see!(
        recv(b, 9, MSG_DONTWAIT),
        recv(b, 9, MSG_DONTWAIT | MSG_PEEK)
    );
    see!(
        recvmsg(b, &[9], MSG_DONTWAIT),
        send(a, b"x", MSG_DONTWAIT),
        read(b, 9)
    );
}

fn discard(a: Fd, b: Fd) {
    deliver(a, b, b"abcdefgh");
    see!(recv(b, 2, MSG_TRUNC), recv(b, 2, MSG_TRUNC | MSG_PEEK));
    see!(read(b, 9));
}

fn discard_into_null(a: Fd, b: Fd) {
    deliver(a, b, b"abcdefgh");
    see!(recv_into_null(b, 3, MSG_TRUNC | MSG_DONTWAIT), read(b, 9));
}

fn more(a: Fd, b: Fd) {
    see!(
        send(a, b"head", MSG_MORE),
        send(a, b"body", 0),
        recv_exactly(b, 8)
    );
    see!(send(a, b"alone", MSG_MORE), recv_exactly(b, 5));
}

fn zero_length(a: Fd, b: Fd) {
    see!(
        write(a, b""),
        send(a, b"", 0),
        writev(a, &[]),
        sendmsg(a, &[b""], 0),
        readiness(b)
    );
    see!(
        read(b, 0),
        readv(b, &[]),
        readv(b, &[0]),
        recv(b, 0, MSG_DONTWAIT)
    );
    deliver(a, b, b"x");
    see!(read(b, 0), recv(b, 0, 0), recvmsg(b, &[], 0), read(b, 1));
}

fn null_buffers(a: Fd, b: Fd) {
    see!(send_from_null(a, 0), send_from_null(a, 4));
    deliver(a, b, b"kept");
    see!(recv_into_null(b, 0, 0), recv_into_null(b, 4, 0), read(b, 9));
}

fn error_queue_is_empty(a: Fd, b: Fd) {
    deliver(a, b, b"x");
    see!(recvmsg(b, &[9], libc::MSG_ERRQUEUE), read(b, 9));
}

fn errno_survives_success(a: Fd, b: Fd) {
    let reader = blocked(move || (close(-1), read(b, 1), Errno::last()));
    see!(close(-1), write(a, b"x"), Errno::last(), reader.result());
    see!(close(-1), poll(&[(a, IN)], 5), Errno::last());
}

fn sendfile_offsets(a: Fd, b: Fd) {
    let (file, mut offset) = (file_with(b"0123456789"), 2);
    see!(
        sendfile(a, file, Some(&mut offset), 3),
        offset,
        lseek(file, 0, libc::SEEK_CUR)
    );
    see!(sendfile(a, file, None, 4), lseek(file, 0, libc::SEEK_CUR));
    see!(sendfile64(a, file, Some(&mut offset), 100), offset);
    see!(
        sendfile(a, file, Some(&mut offset), 100),
        sendfile(a, file, None, 0)
    );
    see!(recv_exactly(b, 12));
}

fn sendfile_errors(a: Fd, _: Fd) {
    see!(
        sendfile(a, 999, None, 1),
        sendfile(a, file_with(b"x"), Some(&mut -1), 1)
    );
}

/// As nginx does it: without blocking, and on from where the last call ended.
fn huge_sendfile(a: Fd, b: Fd) {
    let (file, len) = (file_with(&pattern(5 * MIB)), 5 * MIB);
    let reader = thread::spawn(move || recv_exactly(b, len));
    set_nonblocking(a);
    let mut left = len;
    while left > 0 {
        match sendfile(a, file, None, left) {
            Err(Errno(EAGAIN)) => await_events(a, OUT),
            sent => left -= sent.unwrap(),
        }
        assert_eq!(lseek(file, 0, libc::SEEK_CUR) as usize, len - left);
    }
    see!(reader.join().unwrap());
}

fn every_size(a: Fd, b: Fd) {
    let sizes = (0..=17).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    for len in sizes.chain(1..130) {
        send_all(a, &pattern_at(len, len));
        assert!(
            recv_exactly(b, len).0 == pattern_at(len, len),
            "{len} bytes"
        );
    }
    see!(readiness(b));
}

fn huge_buffers(a: Fd, b: Fd) {
    let reader = thread::spawn(move || recv(b, 9 * MIB + 1, MSG_WAITALL));
    see!(write(a, &pattern(9 * MIB + 1)), reader.join().unwrap());
}

/// Would deadlock but for TCP's buffers, which hold more than a ring.
fn both_write_before_reading(a: Fd, b: Fd) {
    let len = 3 * MIB / 2;
    see!(write(a, &pattern(len)), write(b, &pattern(len)));
    see!(recv_exactly(a, len), recv_exactly(b, len));
}

fn full_socket_drains(a: Fd, b: Fd) {
    let sent = fill(a);
    see!(
        sent > MIB,
        readiness(a),
        readiness(b),
        is_pattern(&recv_exactly(b, sent))
    );
    await_events(a, OUT);
    see!(readiness(a), readiness(b));
}

/// Small writes of several threads never interleave.
fn threads_share_a_writer(a: Fd, b: Fd) {
    let write_records = |id| thread::spawn(move || (0..200).for_each(|_| send_all(a, &[id; 16])));
    let writers: Vec<_> = (0..4).map(write_records).collect();
    let mut records = [0; 4];
    for record in recv_exactly(b, 4 * 200 * 16).0.chunks(16) {
        assert_eq!(record, [record[0]; 16]);
        records[usize::from(record[0])] += 1;
    }
    writers
        .into_iter()
        .for_each(|writer| writer.join().unwrap());
    see!(records);
}

fn threads_share_a_reader(a: Fd, b: Fd) {
    let read_bytes = |_| {
        blocked(move || {
            (0..50)
                .flat_map(|_| read(b, 1).unwrap().0)
                .collect::<Vec<_>>()
        })
    };
    let readers: Vec<_> = (0..4).map(read_bytes).collect();
    (0..200).for_each(|byte| send_all(a, &[byte]));
    let mut all: Vec<_> = readers.into_iter().flat_map(Blocked::result).collect();
    all.sort();
    see!(Bytes(all));
}

fn splice_in_and_out(a: Fd, b: Fd) {
    let [out, into] = pipe();
    deliver(a, b, b"first ");
    send_all(into, b"spliced");
    see!(splice(out, a, 100, 0), write(a, b" last"));
    await_bytes(b, 18);
    see!(
        read(b, 2),
        splice(b, into, 8, 0),
        read(out, 100),
        read(b, 100)
    );
}

fn sendfile_from_socket(a: Fd, b: Fd) {
    let [out, into] = pipe();
    deliver(a, b, b"abcdef");
    see!(sendfile(into, b, None, 4), read(out, 9), read(b, 9));
}

fn urgent_data(a: Fd, b: Fd) {
    see!(
        recv(b, 1, MSG_OOB),
        write(a, b"before"),
        send(a, b"!", MSG_OOB),
        write(a, b"after")
    );
    await_events(b, PRI);
    see!(select(&[(b, PRI)], 0), sockatmark(b), recv(b, 1, MSG_OOB));
    see!(
        recv_exactly(b, 6),
        sockatmark(b),
        recv_exactly(b, 5),
        exchange(a, b)
    );
}

fn urgent_data_inline(a: Fd, b: Fd) {
    see!(
        setsockopt(b, SOL_SOCKET, libc::SO_OOBINLINE, 1),
        write(a, b"ab"),
        send(a, b"c!", MSG_OOB)
    );
    await_bytes(b, 4);
    see!(read(b, 9), sockatmark(b), read(b, 9));
}

fn stdio_both_ways(a: Fd, b: Fd) {
    deliver(a, b, b"early ");
    let (writer, reader) = (Stdio::fdopen(a, c"w"), Stdio::fdopen(b, c"r"));
    see!(writer.fputs(c"late"), writer.fflush(), reader.fread(10));
    // Long enough for an upgrade, which must not happen under stdio.
    for _ in 0..200 {
        exchange(a, b);
    }
    see!(
        writer.fputs(c"last"),
        writer.fclose(),
        reader.fread(10),
        reader.fclose()
    );
}

fn stdio_flushes_at_exit(_: Fd, _: Fd) {
    let (fd, child) = fast_to_child(|fd| {
        send_all(fd, b"direct ");
        Stdio::fdopen(fd, c"w").fputs(c"buffered").unwrap();
        std::process::exit(0);
    });
    see!(recv_to_end(fd));
    child.join();
}

fn formatted_output(a: Fd, b: Fd) {
    see!(
        write(a, b"<"),
        dprintf(a, 42, c"text"),
        dprintf_chk(a, 7),
        write(a, b">")
    );
    see!(recv_exactly(b, 14));
}

fn calls_through_syscall(a: Fd, b: Fd) {
    see!(
        write(a, b"one"),
        write_by_syscall(a, b"two"),
        write(a, b"three")
    );
    await_bytes(b, 11);
    see!(read(b, 2), read_by_syscall(b, 5), read(b, 9));
}

fn control_messages(a: Fd, b: Fd) {
    const TCP_INQ: i32 = 36;
    see!(
        sendmsg_with_control(a, b"bad", 9999, 0),
        write(a, b"abcdef")
    );
    await_bytes(b, 6);
    see!(setsockopt(b, SOL_TCP, TCP_INQ, 1), recvmsg(b, &[2], 0));
}

fn zero_copy_flag(a: Fd, b: Fd) {
    const SO_ZEROCOPY: i32 = 60;
    let bytes = pattern(4096);
    see!(
        setsockopt(a, SOL_SOCKET, SO_ZEROCOPY, 1),
        send(a, &bytes, libc::MSG_ZEROCOPY)
    );
    see!(recv_exactly(b, 4096));
    await_events(a, ERR);
    see!(readiness(a));
}
