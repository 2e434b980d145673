//! What cases are built from: the transcript, connections, and waits that make TCP deterministic.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use libc::{EAGAIN, MSG_DONTWAIT, SOCK_STREAM, SOL_SOCKET};

use crate::fast::{ADDRESS, upgrade};
use crate::sys::*;

/// How long something that must happen may take, on a loaded machine or in an emulated guest.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const PATIENCE_MS: c_int = PATIENCE.as_millis() as c_int;
pub const MIB: usize = 1 << 20;

/// Writes each expression and its value to the transcript.
#[macro_export]
macro_rules! see {
    ($($value:expr),+ $(,)?) => {{$(
        $crate::kit::record(format!("{}:{}: {} = {:?}\n", file!(), line!(), stringify!($value), $value));
    )+}};
}

/// One system call, past the hooks and without a lock, so that any thread or child may use it.
pub fn record(line: String) {
    rustix::io::write(std::io::stdout(), line.as_bytes()).unwrap();
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The bytes of the test pattern from `offset` on. It has no short period, so any slip shows.
pub fn pattern_at(offset: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 65_521;
    static TABLE: [u8; PERIOD] = {
        let (mut table, mut state, mut index) = ([0; PERIOD], 1u32, 0);
        while index < PERIOD {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            table[index] = (state >> 24) as u8;
            index += 1;
        }
        table
    };
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let rest = &TABLE[(offset + bytes.len()) % PERIOD..];
        bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
    }
    bytes
}

pub fn pattern(len: usize) -> Vec<u8> {
    pattern_at(0, len)
}

pub fn is_pattern(bytes: &Bytes) -> bool {
    bytes.0 == pattern(bytes.0.len())
}

/// With Nagle's algorithm off, as in most servers, so that no case waits for a delayed ACK.
pub fn tcp_socket(flags: c_int) -> Fd {
    let family = if ADDRESS.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    };
    let fd = socket(family, SOCK_STREAM | flags, 0).unwrap();
    setsockopt(fd, libc::SOL_TCP, libc::TCP_NODELAY, 1).unwrap();
    fd
}

pub fn listener() -> (Fd, SocketAddr) {
    let fd = tcp_socket(0);
    bind(fd, (*ADDRESS, 0).into()).unwrap();
    listen(fd, 1024).unwrap();
    (fd, getsockname(fd).unwrap())
}

pub fn connect_to(address: SocketAddr) -> Fd {
    let fd = tcp_socket(0);
    connect(fd, address).unwrap();
    fd
}

/// The connecting and the accepted end of a new stream.
pub fn connected_pair() -> [Fd; 2] {
    let (listener, address) = listener();
    let ends = [connect_to(address), accept(listener).unwrap()];
    close(listener).unwrap();
    ends
}

#[track_caller]
pub fn fast_pair() -> [Fd; 2] {
    let ends = connected_pair();
    upgrade(&ends);
    ends
}

/// A stream to another process, which runs `peer` on its end.
pub fn connected_to_child(peer: impl FnOnce(Fd)) -> (Fd, Child) {
    let (listener, address) = listener();
    let child = fork(|| {
        close(listener).unwrap();
        peer(connect_to(address));
    });
    let fd = accept(listener).unwrap();
    close(listener).unwrap();
    (fd, child)
}

/// As `connected_to_child`, with the stream off TCP.
#[track_caller]
pub fn fast_to_child(peer: impl FnOnce(Fd)) -> (Fd, Child) {
    let upgraded = Gate::new();
    let (fd, child) = connected_to_child(|fd| {
        upgrade(&[fd]);
        upgraded.open();
        peer(fd);
    });
    upgrade(&[fd]);
    upgraded.pass();
    upgraded.0.into_iter().for_each(|end| _ = close(end));
    (fd, child)
}

pub fn set_nonblocking(fd: Fd) {
    fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK).unwrap();
}

pub fn so_error(fd: Fd) -> Ret {
    getsockopt(fd, SOL_SOCKET, libc::SO_ERROR)
}

pub fn set_linger(fd: Fd, seconds: c_int) {
    setsockopt(
        fd,
        SOL_SOCKET,
        libc::SO_LINGER,
        libc::linger {
            l_onoff: 1,
            l_linger: seconds,
        },
    )
    .unwrap();
}

/// The events of `fd` at this moment.
pub fn readiness(fd: Fd) -> Events {
    poll(&[(fd, ALL)], 0).unwrap().1[0]
}

/// Sleeps until poll reports one of `events`, an error or a hang-up.
#[track_caller]
pub fn await_events(fd: Fd, events: c_int) {
    assert_eq!(
        poll(&[(fd, events)], PATIENCE_MS).unwrap().0,
        1,
        "no {:?}",
        Events(events)
    );
}

#[track_caller]
pub fn await_bytes(fd: Fd, len: usize) {
    until("the bytes arrive", || {
        ioctl(fd, libc::FIONREAD, 0).unwrap() as usize >= len
    });
}

#[track_caller]
pub fn send_all(fd: Fd, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match write(fd, bytes) {
            Err(Errno(EAGAIN)) => await_events(fd, OUT),
            sent => bytes = &bytes[sent.unwrap()..],
        }
    }
}

/// Sends `bytes`, and waits until the other end could read them.
#[track_caller]
pub fn deliver(from: Fd, to: Fd, bytes: &[u8]) {
    let queued = ioctl(to, libc::FIONREAD, 0).unwrap() as usize;
    send_all(from, bytes);
    await_bytes(to, queued + bytes.len());
}

/// Up to `len` bytes, and the error if one, not the end of file, cut them short.
pub fn recv_up_to(fd: Fd, len: usize) -> (Bytes, Ret<()>) {
    let mut all = Vec::new();
    while all.len() < len {
        match read(fd, (len - all.len()).min(1 << 16)) {
            Ok(Bytes(bytes)) if bytes.is_empty() => break,
            Ok(Bytes(bytes)) => all.extend(bytes),
            Err(Errno(EAGAIN)) => await_events(fd, IN),
            Err(error) => return (Bytes(all), Err(error)),
        }
    }
    (Bytes(all), Ok(()))
}

#[track_caller]
pub fn recv_exactly(fd: Fd, len: usize) -> Bytes {
    let (bytes, end) = recv_up_to(fd, len);
    assert_eq!(
        (bytes.0.len(), end),
        (len, Ok(())),
        "the stream ended early"
    );
    bytes
}

pub fn recv_to_end(fd: Fd) -> (Bytes, Ret<()>) {
    recv_up_to(fd, usize::MAX)
}

/// Writes the pattern until the socket stays full, and gives the number of bytes written.
pub fn fill(fd: Fd) -> usize {
    let mut sent = 0;
    loop {
        match send(fd, &pattern_at(sent, 1 << 16), MSG_DONTWAIT) {
            // Longer than sdpx waits before it offers TCP's buffers in place of its own.
            Err(Errno(EAGAIN)) if poll(&[(fd, OUT)], 1500).unwrap().0 == 0 => {
                if send(fd, &pattern_at(sent, 1), MSG_DONTWAIT).is_err() {
                    return sent;
                }
                sent += 1;
            }
            Err(Errno(EAGAIN)) => {}
            result => sent += result.unwrap(),
        }
    }
}

pub fn echo(fd: Fd) {
    loop {
        match read(fd, 1 << 16).unwrap().0 {
            bytes if bytes.is_empty() => return,
            bytes => send_all(fd, &bytes),
        }
    }
}

/// What an echoing peer answers to `bytes`.
#[track_caller]
pub fn round_trip(fd: Fd, bytes: &[u8]) -> Bytes {
    send_all(fd, bytes);
    recv_exactly(fd, bytes.len())
}

/// What each end receives of a greeting from the other.
#[track_caller]
pub fn exchange(a: Fd, b: Fd) -> [Bytes; 2] {
    send_all(a, b"ping");
    send_all(b, b"pong");
    [recv_exactly(b, 4), recv_exactly(a, 4)]
}

/// Lets one process wait for another without touching a stream.
#[derive(Clone, Copy)]
pub struct Gate([Fd; 2]);

impl Gate {
    pub fn new() -> Self {
        Self(pipe())
    }

    pub fn open(self) {
        send_all(self.0[1], b"!");
    }

    #[track_caller]
    pub fn pass(self) {
        await_events(self.0[0], IN);
        recv_exactly(self.0[0], 1);
    }
}

/// Waits until the thread or process has slept for some milliseconds on end, or has ended.
pub fn await_sleep(id: libc::pid_t) {
    let mut asleep = 0;
    until("the thread sleeps", || {
        let Ok(stat) = std::fs::read_to_string(format!("/proc/{id}/task/{id}/stat")) else {
            return true;
        };
        asleep = if stat.contains(") S ") || stat.contains(") Z ") {
            asleep + 1
        } else {
            0
        };
        asleep == 5
    });
}

/// A thread that is asleep inside a call.
pub struct Blocked<T> {
    thread: JoinHandle<T>,
    id: libc::pid_t,
}

pub fn blocked<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Blocked<T> {
    let (tell, told) = mpsc::channel();
    let thread = thread::spawn(move || {
        tell.send(gettid()).unwrap();
        call()
    });
    let id = told.recv().unwrap();
    await_sleep(id);
    Blocked { thread, id }
}

impl<T> Blocked<T> {
    pub fn still_waits(&self) -> bool {
        await_sleep(self.id);
        !self.thread.is_finished()
    }

    /// Waits until it sleeps in the wait itself, and not on a lock of the library's on the way there.
    pub fn await_poll(&self) {
        let file = format!("/proc/self/task/{}/syscall", self.id);
        until("the thread is in its wait", || {
            let call = std::fs::read_to_string(&file).unwrap();
            let number = call.split(' ').next().and_then(|word| word.parse().ok());
            use libc::{SYS_epoll_pwait, SYS_epoll_pwait2, SYS_ppoll, SYS_pselect6};
            number.is_some_and(|n| {
                [SYS_ppoll, SYS_pselect6, SYS_epoll_pwait, SYS_epoll_pwait2].contains(&n)
            })
        });
    }

    /// Sends it a signal that `count_signals` handles, and waits for the handler.
    pub fn interrupt(&self, signal: c_int) {
        let before = signals_seen();
        signal_thread(self.id, signal).unwrap();
        until("the handler runs", || signals_seen() > before);
    }

    #[track_caller]
    pub fn result(self) -> T {
        until("the blocked call returns", || self.thread.is_finished());
        self.thread.join().unwrap()
    }
}

static SIGNALS: AtomicUsize = AtomicUsize::new(0);

pub fn count_signals(signal: c_int, flags: c_int) {
    extern "C" fn handler(_: c_int) {
        SIGNALS.fetch_add(1, SeqCst);
    }
    on_signal(signal, flags, handler);
}

pub fn signals_seen() -> usize {
    SIGNALS.load(SeqCst)
}

/// The result of `call`, and whether it took at least `ms`, less one tick of the slowest kernel.
pub fn lasts<T>(ms: u64, call: impl FnOnce() -> T) -> (T, bool) {
    let start = Instant::now();
    (call(), start.elapsed() >= Duration::from_millis(ms - 10))
}

/// Sets the soft limit on descriptors, and the hard one too if `hard`.
pub fn limit_descriptors(most: u64, hard: bool) {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    getrlimit(libc::RLIMIT_NOFILE, &mut limit).unwrap();
    limit.rlim_cur = most;
    limit.rlim_max = if hard { most } else { limit.rlim_max.max(most) };
    setrlimit(libc::RLIMIT_NOFILE, &limit).unwrap();
}

pub fn this_program() -> String {
    std::env::current_exe()
        .unwrap()
        .into_os_string()
        .into_string()
        .unwrap()
}
