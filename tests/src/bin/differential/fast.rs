//! Moves streams off TCP, and proves by the kernel's counters that they are off it.

use std::ffi::c_int;
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use syscalls::{Sysno, syscall};

use crate::kit::{PATIENCE, recv_exactly, send_all};
use crate::sys::{Fd, getsockopt, setsockopt};

const SOL_SDPX: c_int = 0x5344;
const SDPX_TRANSPORT: c_int = 1;
const SDPX_RECEIVE_TRANSPORT: c_int = 2;

pub const TRANSPORT_VARIABLE: &str = "DIFFERENTIAL_TRANSPORT";
pub const ADDRESS_VARIABLE: &str = "DIFFERENTIAL_ADDRESS";

/// With the values that the socket option gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Transport {
    Tcp = 0,
    Shm = 1,
    Rdma = 2,
}

/// The transport under test. It is in the environment so that executed programs know it too.
pub static TRANSPORT: LazyLock<Transport> = LazyLock::new(|| {
    std::env::var(TRANSPORT_VARIABLE).map_or(Transport::Tcp, |name| {
        Transport::from_str(&name, true).unwrap()
    })
});

/// Where both ends of every stream are.
pub static ADDRESS: LazyLock<IpAddr> = LazyLock::new(|| {
    std::env::var(ADDRESS_VARIABLE)
        .as_deref()
        .unwrap_or("127.0.0.1")
        .parse()
        .unwrap()
});

pub fn on_kernel_tcp() -> bool {
    *TRANSPORT == Transport::Tcp
}

/// The bytes written to the kernel's socket, asked by a system call that no hook can see.
pub fn written_to_tcp(fd: Fd) -> u64 {
    // The fields' places in `struct tcp_info`, in 8-byte words. notsent_bytes is half a word.
    const NOTSENT_BYTES: usize = 18;
    const BYTES_SENT: usize = 25;
    const BYTES_RETRANS: usize = 26;
    let mut info = [0u64; 27];
    let mut len = size_of_val(&info) as u32;
    // SAFETY: `info` holds `len` bytes.
    unsafe {
        syscall!(
            Sysno::getsockopt,
            fd,
            libc::SOL_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr(),
            &raw mut len
        )
    }
    .unwrap();
    let unsent = u32::from_ne_bytes(info[NOTSENT_BYTES].to_ne_bytes()[..4].try_into().unwrap());
    info[BYTES_SENT] - info[BYTES_RETRANS] + u64::from(unsent)
}

pub fn ask_for_upgrade(fd: Fd) {
    if !on_kernel_tcp() {
        setsockopt(fd, SOL_SDPX, SDPX_TRANSPORT, 1).expect("asking for an upgrade");
    }
}

pub fn force_return(fd: Fd) {
    if !on_kernel_tcp() {
        setsockopt(fd, SOL_SDPX, SDPX_TRANSPORT, 0).expect("returning to TCP");
    }
}

fn direction_is_fast(fd: Fd, option: c_int) -> bool {
    on_kernel_tcp() || getsockopt(fd, SOL_SDPX, option) == Ok(*TRANSPORT as c_int)
}

/// Whether the library says that this end sends by the transport under test.
pub fn sends_fast(fd: Fd) -> bool {
    direction_is_fast(fd, SDPX_TRANSPORT)
}

fn is_fast(fd: Fd) -> bool {
    sends_fast(fd) && direction_is_fast(fd, SDPX_RECEIVE_TRANSPORT)
}

/// Each end sends `len` bytes that hold its vote; true if all, here and at the peers, voted yes.
fn unanimous(ends: &[Fd], len: usize, vote: impl Fn(Fd) -> bool) -> bool {
    let mut all = true;
    for &end in ends {
        let yes = vote(end);
        send_all(end, &vec![yes.into(); len]);
        all &= yes;
    }
    for &end in ends {
        let theirs = recv_exactly(end, len).0;
        assert!(
            theirs == vec![0; len] || theirs == vec![1; len],
            "foreign bytes: {theirs:?}"
        );
        all &= theirs[0] == 1;
    }
    all
}

// The functions below take the ends that this process holds, with nothing in flight. A process
// that holds another end of these streams makes the same call.

/// Proves that bytes sent now do not cross TCP.
#[track_caller]
pub fn prove_fast(ends: &[Fd]) {
    let written = || ends.iter().map(|&end| written_to_tcp(end)).sum::<u64>();
    let before = written();
    assert!(
        unanimous(ends, 100, is_fast),
        "the stream is not on {:?}",
        *TRANSPORT
    );
    let crossed = written() - before;
    let expected = if on_kernel_tcp() {
        100 * ends.len() as u64
    } else {
        0
    };
    assert_eq!(crossed, expected, "bytes of the probe that crossed TCP");
    // Keeps the peer from going on, and perhaps returning the stream, before the count is taken.
    unanimous(ends, 1, |_| true);
}

/// Keeps the streams busy until they upgrade of their own accord.
#[track_caller]
pub fn become_fast(ends: &[Fd]) {
    let start = Instant::now();
    while !unanimous(ends, 1, is_fast) {
        assert!(
            start.elapsed() < PATIENCE,
            "the stream did not move to {:?}",
            *TRANSPORT
        );
        // On one slow core, the library needs the time more than we do.
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(20)),
        );
    }
    prove_fast(ends);
}

#[track_caller]
pub fn upgrade(ends: &[Fd]) {
    unanimous(ends, 1, |_| true);
    ends.iter().copied().for_each(ask_for_upgrade);
    become_fast(ends);
}
