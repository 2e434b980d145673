//! Writes that the host program cannot notice: no hook, no errno, no signal, no lasting descriptor.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opening {
    Create,
    /// Create it, and refuse a link or a file that another user has put there.
    CreateOwn,
    Existing,
}

pub fn to_file(path: &Path, opening: Opening, line: &[u8]) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    // Without NONBLOCK, a FIFO that nobody reads would stop the program.
    let flags = flags | OFlags::NONBLOCK;
    let (creation, mode) = match opening {
        Opening::Create => (OFlags::CREATE, 0o644),
        Opening::CreateOwn => (OFlags::CREATE | OFlags::NOFOLLOW, 0o600),
        Opening::Existing => (OFlags::NOFOLLOW, 0),
    };
    let file = rustix::fs::open(path, flags | creation, Mode::from_raw_mode(mode))?;
    let outcome = check_owner(file.as_fd(), opening).and_then(|()| write(file.as_fd(), line));
    close(file);
    outcome
}

/// Dropping the descriptor would call libc's `close`, which is hooked and a cancellation point.
pub fn close(descriptor: impl std::os::fd::IntoRawFd) {
    // SAFETY: the descriptor was owned, and is not used again.
    unsafe { rustix::io::close(descriptor.into_raw_fd()) }
}

fn check_owner(file: BorrowedFd<'_>, opening: Opening) -> Result<()> {
    if opening != Opening::CreateOwn {
        return Ok(());
    }
    let status = rustix::fs::fstat(file)?;
    let own = status.st_uid == rustix::process::geteuid().as_raw() && status.st_nlink == 1;
    if own { Ok(()) } else { Err(Errno::ACCESS) }
}

/// One write, without the fatal signal that a broken pipe or a file-size limit would raise.
pub fn write(file: BorrowedFd<'_>, line: &[u8]) -> Result<()> {
    let fatal = signal_set(&[libc::SIGPIPE, libc::SIGXFSZ]);
    let (mut mask, mut pending) = (signal_set(&[]), signal_set(&[]));
    // SAFETY: all three sets are initialised.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &fatal, &mut mask);
        libc::sigpending(&mut pending);
    }
    let outcome = rustix::io::retry_on_intr(|| rustix::io::write(file, line));
    match outcome {
        Err(Errno::PIPE) => discard_signal(libc::SIGPIPE, &pending),
        Err(Errno::FBIG) => discard_signal(libc::SIGXFSZ, &pending),
        _ => {}
    }
    // SAFETY: the set is the mask that the first call gave.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) };
    outcome.map(drop)
}

/// Takes back a blocked signal, unless it was pending already and so is the program's.
fn discard_signal(signal: libc::c_int, pending_before: &libc::sigset_t) {
    const KERNEL_SET_SIZE: usize = 8;
    let set = signal_set(&[signal]);
    let now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the sets and the time-out are initialised, and errno is this thread's own.
    unsafe {
        if libc::sigismember(pending_before, signal) == 0 {
            let errno = *libc::__errno_location();
            // libc's sigtimedwait is a cancellation point.
            libc::syscall(
                libc::SYS_rt_sigtimedwait,
                &set,
                0_usize,
                &now,
                KERNEL_SET_SIZE,
            );
            *libc::__errno_location() = errno;
        }
    }
}

fn signal_set(signals: &[libc::c_int]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: all zeros is the empty set, and the signals are valid.
    unsafe {
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}
