//! What the library costs a program that it cannot help.

use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rustix::event::epoll;

use crate::host::{limited, without_settings};
use crate::row::{Sample, median};
use crate::setup::{Setup, Stack};
use crate::words;

const BATCHES: usize = 400;
const CALLS_A_BATCH: u32 = 200;

#[derive(Clone, Copy, ValueEnum)]
pub enum ForeignCall {
    Read,
    Write,
    Poll,
    EpollWait,
}

impl ForeignCall {
    pub fn name(self) -> String {
        self.to_possible_value()
            .expect("none is skipped")
            .get_name()
            .into()
    }

    pub fn sample(self, setup: &Setup, stack: Stack) -> Result<Sample> {
        let command = setup.on(stack, [setup.own("overhead"), words![self.name()]].concat());
        Ok(setup
            .client
            .start(&limited(setup.time_limit(), command))?
            .answer::<f64>()?
            .into())
    }
}

/// Answers with the nanoseconds that the exported name costs more than libc's own function.
///
/// A system call's time varies by more than that between processes, so one process times both, in
/// alternate batches.
pub fn print_added(call: ForeignCall) -> Result<()> {
    type Transfer = unsafe extern "C" fn(c_int, *mut c_void, usize) -> isize;
    type Poll = unsafe extern "C" fn(*mut libc::pollfd, libc::nfds_t, c_int) -> c_int;
    type EpollWait = unsafe extern "C" fn(c_int, *mut libc::epoll_event, c_int, c_int) -> c_int;

    let _busy = busy_stream()?;
    let device = File::options().read(true).write(true).open("/dev/zero")?;
    let set = epoll::create(epoll::CreateFlags::empty())?;
    let (fd, mut byte) = (device.as_raw_fd(), 0u8);
    let mut entry = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    let mut event = libc::epoll_event { events: 0, u64: 0 };
    // SAFETY: each type is that of the function named, and each pointer is to one live local.
    let added = unsafe {
        match call {
            ForeignCall::Read => added(c"read", |read: Transfer| {
                read(fd, (&raw mut byte).cast(), 1) == 1
            }),
            ForeignCall::Write => added(c"write", |write: Transfer| {
                write(fd, (&raw mut byte).cast(), 1) == 1
            }),
            ForeignCall::Poll => added(c"poll", |poll: Poll| poll(&mut entry, 1, 0) == 1),
            ForeignCall::EpollWait => added(c"epoll_wait", |wait: EpollWait| {
                wait(set.as_raw_fd(), &mut event, 1, 0) == 0
            }),
        }
    }?;
    Ok(sdpx_workload::answer(&added)?)
}

/// # Safety
/// `F` must be the type of a pointer to the libc function `name`.
unsafe fn added<F: Copy>(name: &CStr, mut call: impl FnMut(F) -> bool) -> Result<f64> {
    // SAFETY: the names are C strings, libc is loaded already, and the caller vouches for `F`.
    let [exported, own] = unsafe {
        let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let addresses = [libc::RTLD_DEFAULT, libc].map(|scope| libc::dlsym(scope, name.as_ptr()));
        ensure!(
            !libc.is_null() && !addresses[1].is_null(),
            "cannot find libc's {name:?}"
        );
        addresses.map(|address| std::mem::transmute_copy::<_, F>(&address))
    };
    let mut differences = Vec::new();
    for _ in 0..BATCHES {
        differences.push(batch(exported, &mut call)? - batch(own, &mut call)?);
    }
    Ok(median(&mut differences))
}

/// Nanoseconds a call. Never inlined, so that both functions are called from the same code.
#[inline(never)]
fn batch<F: Copy>(function: F, call: &mut impl FnMut(F) -> bool) -> Result<f64> {
    let start = Instant::now();
    ensure!(
        (0..CALLS_A_BATCH).all(|_| call(function)),
        "the call gave an unexpected result"
    );
    Ok(start.elapsed().as_nanos() as f64 / f64::from(CALLS_A_BATCH))
}

/// Puts the library to work, since one that has seen no stream could take a short cut.
fn busy_stream() -> Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut ends = [
        TcpStream::connect(listener.local_addr()?)?,
        listener.accept()?.0,
    ];
    let on_tcp = |ends: &[TcpStream; 2]| {
        sdpx_workload::upgraded(ends.iter().map(TcpStream::as_raw_fd))
            .is_some_and(|upgraded| upgraded.total() < 2)
    };
    let deadline = Instant::now() + Duration::from_secs(1);
    while on_tcp(&ends) && Instant::now() < deadline {
        ends[0].write_all(b"x")?;
        ends[1].read_exact(&mut [0])?;
        ends.swap(0, 1);
    }
    Ok(ends)
}

/// The median microseconds from starting a program that does nothing to its exit.
pub fn start_up(setup: &Setup, stack: Stack) -> Result<Sample> {
    let mut command = Command::new("/bin/true");
    without_settings(&mut command);
    command.envs(
        setup
            .environment(stack)
            .iter()
            .filter_map(|setting| setting.split_once('=')),
    );
    let mut times = Vec::new();
    let began = Instant::now();
    while times.is_empty() || began.elapsed() < setup.time {
        let start = Instant::now();
        ensure!(command.status()?.success(), "/bin/true failed");
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(&mut times).into())
}
