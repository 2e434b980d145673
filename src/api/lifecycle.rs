//! Starting sdpx in a program, and its say over the program's signal handlers.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU8, Ordering};

use super::descriptors;
use crate::config::Settings;
use crate::report;
use crate::sys::{Critical, contained, per_process, real, signals};

/// The library has not started, or the program is not listed: every call passes through.
const DORMANT: u8 = 0;
const ACTIVE: u8 = 1;
/// The program is in a sandbox: every call passes through again.
const RETIRED: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(DORMANT);

#[inline]
pub fn is_active() -> bool {
    STATE.load(Ordering::Relaxed) == ACTIVE
}

pub(super) fn retire() {
    STATE.store(RETIRED, Ordering::Relaxed);
}

/// The library's constructor.
pub fn start() {
    let _critical = Critical::enter();
    real::look_up_all();
    contained(|| {
        // The default hook writes to descriptor 2, which may be one of the program's sockets.
        std::panic::set_hook(Box::new(|panic| log::error!("internal error: {panic}")));
        let settings = crate::SETTINGS.get_or_init(|| Box::new(Settings::from_environment()));
        report::init(settings);
        if settings.listed {
            activate();
            crate::sys::biased_lock::enable();
            descriptors::adopt_inherited();
        }
    });
}

/// For a listed program, or at an unlisted one's first explicit socket.
pub(super) fn activate() {
    if STATE.load(Ordering::Relaxed) != DORMANT {
        return;
    }
    per_process::begin();
    if STATE
        .compare_exchange(DORMANT, ACTIVE, Ordering::AcqRel, Ordering::Relaxed)
        .is_ok()
    {
        (1..=libc::SIGRTMAX()).for_each(signals::wrap_installed);
    }
}

/// # Safety
/// As `sigaction`.
pub unsafe fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        // A `vfork` child has dispositions of its own, but our table of handlers is its parent's.
        let sets_handler = new
            .as_ref()
            .is_some_and(|new| ![libc::SIG_DFL, libc::SIG_IGN].contains(&new.sa_sigaction));
        if STATE.load(Ordering::Relaxed) == DORMANT
            || (sets_handler && is_active() && per_process::is_vfork_child())
        {
            return real::sigaction(signal, new, old);
        }
        signals::sigaction(signal, new, old)
    }
}

/// `signal` and its kin, which libc carries out without passing the `sigaction` hook.
pub fn signal(signal: c_int, own: impl FnOnce() -> libc::sighandler_t) -> libc::sighandler_t {
    let previous = signals::unwrapped(signal, own());
    if is_active() && !per_process::is_vfork_child() {
        signals::wrap_installed(signal);
    }
    previous
}

/// Comes before `longjmp` and its kin, which may be leaving a signal handler.
pub fn before_long_jump() {
    signals::forget_handler();
}
