//! Cancellation, jumps, threads' ends, and the times before `main` and after it.

use std::ffi::{CStr, c_int};

use super::prelude::*;

cases! {
    StaysFast: cancel_blocked_calls, jump_out_of_blocked_calls, short_lived_threads, small_stack;
    MayReturn: cancel_a_writer, jump_out_of_a_write, close_after_a_jump;
    OwnStreams: exit_handlers_use_the_stream, exit_while_a_thread_reads, last_thread_ends_the_process,
        library_loaded_before, library_loaded_after;
}

#[repr(C)]
#[derive(Clone, Copy)]
enum Call {
    Read,
    Poll,
    Select,
    Epoll,
    Write,
}

#[link(name = "control_flow", kind = "static")]
unsafe extern "C" {
    safe fn block_until_jump(call: Call, fd: Fd) -> c_int;
    safe fn cancel_blocked_thread(call: Call, fd: Fd, await_sleep: extern "C" fn(c_int)) -> c_int;
}

fn cancel(call: Call, fd: Fd) -> c_int {
    extern "C" fn await_thread(id: c_int) {
        await_sleep(id);
    }
    cancel_blocked_thread(call, fd, await_thread)
}

fn jump_out_of(call: Call, fd: Fd) -> c_int {
    let target = gettid();
    let signaller = thread::spawn(move || {
        await_sleep(target);
        signal_thread(target, libc::SIGUSR2).unwrap();
    });
    let jumped = block_until_jump(call, fd);
    signaller.join().unwrap();
    jumped
}

fn see_each_wait_left(a: Fd, b: Fd, leave: fn(Call, Fd) -> c_int) {
    let set = epoll_of(&[(b, IN)]);
    for (call, fd) in [
        (Call::Read, b),
        (Call::Poll, b),
        (Call::Select, b),
        (Call::Epoll, set),
    ] {
        see!(leave(call, fd), exchange(a, b));
        let waiter = blocked(move || epoll_wait(set, -1));
        see!(write(a, b"x"), waiter.result(), read(b, 1));
    }
}

fn cancel_blocked_calls(a: Fd, b: Fd) {
    see_each_wait_left(a, b, cancel);
}

fn jump_out_of_blocked_calls(a: Fd, b: Fd) {
    see_each_wait_left(a, b, jump_out_of);
}

fn see_write_left(a: Fd, b: Fd, leave: fn(Call, Fd) -> c_int) {
    see!(leave(Call::Write, a));
    let reader = thread::spawn(move || recv_to_end(b));
    see!(write(a, b"end"), close(a));
    let (Bytes(bytes), end) = reader.join().unwrap();
    see!(
        Bytes(bytes.into_iter().skip_while(|&byte| byte == 0).collect()),
        end
    );
}

fn cancel_a_writer(a: Fd, b: Fd) {
    see_write_left(a, b, cancel);
}

fn jump_out_of_a_write(a: Fd, b: Fd) {
    see_write_left(a, b, jump_out_of);
}

/// The old way to time out a read: alarm, jump, close.
fn close_after_a_jump(a: Fd, b: Fd) {
    see!(
        jump_out_of(Call::Read, b),
        write(b, b"timed out"),
        close(b),
        recv_to_end(a)
    );
}

fn short_lived_threads(a: Fd, b: Fd) {
    let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = open();
    for _ in 0..40 {
        let reader = blocked(move || read(b, 1));
        send_all(a, b"x");
        reader.result().unwrap();
    }
    see!(open() < before + 10);
}

fn small_stack(a: Fd, b: Fd) {
    let work = move || {
        let sent = sendfile(a, file_with(b"file"), None, 4);
        (
            sent,
            select(&[(b, IN)], -1),
            epoll_wait(epoll_of(&[(b, IN)]), -1),
            recv_exactly(b, 4),
        )
    };
    see!(
        thread::Builder::new()
            .stack_size(32 << 10)
            .spawn(work)
            .unwrap()
            .join()
            .unwrap()
    );
}

fn exit_handlers_use_the_stream() {
    plain_calls! { fn atexit(handler: extern "C" fn()); }
    extern "C" fn say_goodbye() {
        let answer = round_trip(100, b"goodbye");
        send_all(100, &answer.0);
    }
    let (fd, child) = connected_to_child(|fd| {
        // Before the library's own handlers, if it has any, and so run after them.
        atexit(say_goodbye).unwrap();
        upgrade(&[dup2(fd, 100).unwrap()]);
        std::process::exit(0);
    });
    upgrade(&[fd]);
    see!(recv_exactly(fd, 7), write(fd, b"so long"), recv_to_end(fd));
    child.join();
}

fn exit_while_a_thread_reads() {
    let (fd, child) = fast_to_child(|fd| {
        let _reader = blocked(move || read(fd, 1));
        send_all(fd, b"bye");
        std::process::exit(0);
    });
    see!(recv_to_end(fd));
    child.join();
}

fn last_thread_ends_the_process() {
    let (fd, child) = connected_to_child(|fd| {
        panic!(
            "{:?}",
            execvp(&[concat!(env!("OUT_DIR"), "/last_thread"), &fd.to_string()])
        );
    });
    become_fast(&[fd]);
    see!(write(fd, b"q"), recv_to_end(fd));
    child.join();
}

fn see_neighbour(preload: impl FnOnce(&str, &str) -> String) {
    let neighbour = concat!(env!("OUT_DIR"), "/libneighbour.so");
    let preload = format!(
        "LD_PRELOAD={}",
        preload(neighbour, &std::env::var("LD_PRELOAD").unwrap_or_default())
    );
    let (fd, child) = connected_to_child(|fd| {
        panic!(
            "{:?}",
            execvp(&[
                "env",
                &preload,
                &this_program(),
                "play",
                "neighbour",
                &fd.to_string()
            ])
        );
    });
    upgrade(&[fd]);
    see!(recv_exactly(fd, 8), write(fd, b"y"), recv_to_end(fd));
    child.join();
}

fn library_loaded_before() {
    see_neighbour(|neighbour, ours| format!("{neighbour} {ours}"));
}

fn library_loaded_after() {
    see_neighbour(|neighbour, ours| format!("{ours} {neighbour}"));
}

/// The program that `see_neighbour` executes.
pub fn play_neighbour(fd: Fd) {
    let variable = |name: &CStr| {
        // SAFETY: the name is a C string.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        std::ptr::NonNull::new(address).expect("the neighbour is loaded")
    };
    // SAFETY: these are the variables' types in neighbour.c, and no other thread writes them.
    let ([a, b], calls) = unsafe {
        variable(c"neighbour_farewell_fd").cast().write(fd);
        (
            variable(c"neighbour_early_ends").cast::<[Fd; 2]>().read(),
            variable(c"neighbour_calls").cast::<c_int>().read(),
        )
    };
    see!(calls, read(b, 9), exchange(a, b));
    upgrade(&[fd]);
}
