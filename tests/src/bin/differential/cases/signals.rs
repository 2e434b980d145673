//! Signals that arrive during calls, and calls made by their handlers.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};

use libc::{SA_RESTART, SIG_BLOCK};

use super::prelude::*;

cases! {
    StaysFast: read_is_interrupted, read_restarts, restart_is_per_signal, timeout_forbids_restart,
        partial_read_is_returned, waits_never_restart, ignored_signal_interrupts_nothing,
        wait_unblocks_a_pending_signal, wait_blocks_a_signal, process_signal_finds_the_program,
        handler_writes_to_the_stream;
    FastAgain: partial_write_is_returned, signal_storm, handler_interrupts_a_write;
    MayReturn: handler_closes_the_stream;
    OwnStreams: stop_and_continue;
}

fn read_is_interrupted(a: Fd, b: Fd) {
    count_signals(SIGUSR1, 0);
    let reader = blocked(move || read(b, 1));
    reader.interrupt(SIGUSR1);
    see!(reader.result(), exchange(a, b));
}

fn read_restarts(a: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    let reader = blocked(move || read(b, 1));
    reader.interrupt(SIGUSR1);
    see!(reader.still_waits(), write(a, b"x"), reader.result());
}

fn restart_is_per_signal(_: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    count_signals(libc::SIGUSR2, 0);
    let reader = blocked(move || read(b, 1));
    reader.interrupt(SIGUSR1);
    see!(reader.still_waits());
    reader.interrupt(libc::SIGUSR2);
    see!(reader.result());
}

fn timeout_forbids_restart(_: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    setsockopt(b, SOL_SOCKET, libc::SO_RCVTIMEO, as_timeval(100_000)).unwrap();
    let reader = blocked(move || read(b, 1));
    reader.interrupt(SIGUSR1);
    see!(reader.result());
}

fn partial_read_is_returned(a: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    deliver(a, b, b"abc");
    let reader = blocked(move || recv(b, 9, MSG_WAITALL));
    reader.interrupt(SIGUSR1);
    see!(reader.result());
}

fn partial_write_is_returned(a: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    let bytes = pattern(40 * MIB);
    let writer = blocked(move || write(a, &bytes));
    await_bytes(b, 1);
    see!(writer.still_waits());
    writer.interrupt(SIGUSR1);
    let sent = writer.result().unwrap();
    see!(
        sent < 40 * MIB,
        is_pattern(&recv_exactly(b, sent)),
        readiness(b)
    );
}

/// Waits for input on a descriptor under a signal mask, and gives the number of events.
type MaskedWait = fn(Fd, i32, Option<&libc::sigset_t>) -> Ret<usize>;

const MASKED_WAITS: [MaskedWait; 4] = [
    |fd, ms, mask| ppoll(&[(fd, IN)], ms, mask).map(|(ready, _)| ready as usize),
    |fd, ms, mask| pselect(&[(fd, IN)], ms, mask).map(|(ready, _)| ready as usize),
    |fd, ms, mask| epoll_pwait(epoll_of(&[(fd, IN)]), ms, mask).map(|events| events.len()),
    |fd, ms, mask| epoll_pwait2(epoll_of(&[(fd, IN)]), ms, mask).map(|events| events.len()),
];

fn waits_never_restart(_: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    let unmasked: [MaskedWait; 3] = [
        |fd, ms, _| poll(&[(fd, IN)], ms).map(|_| 0),
        |fd, ms, _| select(&[(fd, IN)], ms).map(|_| 0),
        |fd, ms, _| epoll_wait(epoll_of(&[(fd, IN)]), ms).map(|_| 0),
    ];
    for wait in MASKED_WAITS.into_iter().chain(unmasked) {
        let waiter = blocked(move || wait(b, -1, None));
        waiter.interrupt(SIGUSR1);
        see!(waiter.result());
    }
}

fn ignored_signal_interrupts_nothing(a: Fd, b: Fd) {
    let reader = blocked(move || read(b, 1));
    see!(
        kill(getpid(), libc::SIGWINCH),
        reader.still_waits(),
        write(a, b"x"),
        reader.result()
    );
}

fn wait_unblocks_a_pending_signal(_: Fd, b: Fd) {
    count_signals(SIGUSR1, 0);
    sigmask(SIG_BLOCK, &[SIGUSR1]);
    for wait in MASKED_WAITS {
        see!(
            raise(SIGUSR1),
            signals_seen(),
            wait(b, -1, Some(&signal_set(&[]))),
            signals_seen()
        );
    }
}

fn wait_blocks_a_signal(a: Fd, b: Fd) {
    count_signals(SIGUSR1, 0);
    // The waiting thread alone takes the signal, and only once its call is over.
    sigmask(SIG_BLOCK, &[SIGUSR1]);
    for wait in MASKED_WAITS {
        let waiter = blocked(move || {
            sigmask(libc::SIG_UNBLOCK, &[SIGUSR1]);
            wait(b, -1, Some(&signal_set(&[SIGUSR1])))
        });
        waiter.await_poll();
        see!(
            kill(getpid(), SIGUSR1),
            waiter.still_waits(),
            signals_seen()
        );
        see!(write(a, b"x"), waiter.result(), signals_seen(), read(b, 1));
    }
}

/// A program that blocks a signal to collect it later must not lose it to the library's thread.
fn process_signal_finds_the_program(_: Fd, _: Fd) {
    plain_calls! { fn sigwait(set: &libc::sigset_t, signal: &mut i32); }
    sigmask(SIG_BLOCK, &[libc::SIGTERM]);
    let mut signal = 0;
    see!(
        kill(getpid(), libc::SIGTERM),
        sigwait(&signal_set(&[libc::SIGTERM]), &mut signal),
        signal
    );
}

static HANDLER_FD: AtomicI32 = AtomicI32::new(-1);
static HANDLER_WRITES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn write_from_handler(_: i32) {
    assert_eq!(write(HANDLER_FD.load(SeqCst), b"!"), Ok(1));
    HANDLER_WRITES.fetch_add(1, SeqCst);
}

fn handler_writes_to_the_stream(a: Fd, b: Fd) {
    HANDLER_FD.store(b, SeqCst);
    on_signal(SIGUSR1, SA_RESTART, write_from_handler);
    let reader = blocked(move || read(b, 1));
    sigmask(SIG_BLOCK, &[SIGUSR1]);
    see!(
        kill(getpid(), SIGUSR1),
        read(a, 1),
        write(a, b"x"),
        reader.result()
    );
}

/// Runs `work` while another thread keeps sending this one SIGUSR1.
fn under_signals(work: impl FnOnce()) {
    static DONE: AtomicBool = AtomicBool::new(false);
    let target = gettid();
    let storm = thread::spawn(move || {
        while !DONE.load(SeqCst) {
            signal_thread(target, SIGUSR1).unwrap();
            thread::sleep(std::time::Duration::from_micros(50));
        }
    });
    work();
    sigmask(SIG_BLOCK, &[SIGUSR1]);
    DONE.store(true, SeqCst);
    storm.join().unwrap();
}

fn signal_storm(a: Fd, b: Fd) {
    count_signals(SIGUSR1, SA_RESTART);
    let writer =
        thread::spawn(move || (0..2000).for_each(|n| send_all(a, &pattern_at(n * 999, 999))));
    under_signals(|| see!(recv_exactly(b, 2000 * 999)));
    writer.join().unwrap();
}

/// The handler runs in the middle of the library's own code for the same stream.
fn handler_interrupts_a_write(a: Fd, b: Fd) {
    HANDLER_FD.store(a, SeqCst);
    on_signal(SIGUSR1, SA_RESTART, write_from_handler);
    let (mut written, mut all) = (0, Vec::new());
    under_signals(|| {
        while HANDLER_WRITES.load(SeqCst) < 200 {
            written += write(a, &[b'.'; 500]).unwrap();
            all.extend(recv_exactly(b, 500).0);
        }
    });
    let from_handler = HANDLER_WRITES.load(SeqCst);
    all.extend(recv_exactly(b, from_handler).0);
    see!(
        all.len() == written + from_handler,
        all.iter().filter(|&&byte| byte == b'!').count() == from_handler
    );
}

fn handler_closes_the_stream(a: Fd, b: Fd) {
    extern "C" fn close_from_handler(_: i32) {
        write_from_handler(0);
        close(HANDLER_FD.load(SeqCst)).unwrap();
    }
    HANDLER_FD.store(b, SeqCst);
    on_signal(SIGUSR1, 0, close_from_handler);
    let reader = blocked(move || read(b, 1));
    sigmask(SIG_BLOCK, &[SIGUSR1]);
    see!(kill(getpid(), SIGUSR1), reader.result(), recv_to_end(a));
}

/// Ctrl-Z and `fg`, or a debugger: the read goes on.
fn stop_and_continue() {
    let (fd, child) = fast_to_child(echo);
    await_sleep(child.0);
    child.stop();
    child.resume();
    see!(round_trip(fd, b"hello"));
    prove_fast(&[fd]);
    close(fd).unwrap();
    child.join();
}
