//! Wraps the program's signal handlers so that they can be put off while sdpx holds a lock.
//!
//! A signal that arrives inside a [`super::Critical`] is blocked and queued again, with its
//! `siginfo`, to the same thread. Unblocking it afterwards lets the kernel deliver it for real.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use super::critical::{self, ThreadState};
use super::real;

const SIGNALS: usize = 65;

/// The program's handler and flags by signal. Fork keeps them, as it keeps the dispositions.
static HANDLERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];
static FLAGS: [AtomicI32; SIGNALS] = [const { AtomicI32::new(0) }; SIGNALS];

/// Faults cannot wait: returning from their handler would repeat them.
fn can_wait(signal: c_int) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    (1..SIGNALS as c_int).contains(&signal)
        && !matches!(
            signal,
            SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS | SIGABRT
        )
}

fn wrapper_address() -> usize {
    wrapper as *const () as usize
}

/// The handler that the program set, given one that the kernel reported.
pub fn unwrapped(signal: c_int, handler: usize) -> usize {
    if handler == wrapper_address() {
        HANDLERS[signal as usize].load(Ordering::Acquire)
    } else {
        handler
    }
}

/// `sigaction`, with the program's handler behind ours.
///
/// # Safety
/// As `sigaction`.
pub unsafe fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    if !can_wait(signal) {
        // SAFETY: the caller's own arguments.
        return unsafe { real::sigaction(signal, new, old) };
    }
    let index = signal as usize;
    let previous = (
        HANDLERS[index].load(Ordering::Acquire),
        FLAGS[index].load(Ordering::Acquire),
    );
    // SAFETY: the caller passes null or a valid action.
    let mut action = unsafe { new.as_ref() }.copied();
    if let Some(action) = &mut action
        && ![libc::SIG_DFL, libc::SIG_IGN, wrapper_address()].contains(&action.sa_sigaction)
    {
        FLAGS[index].store(action.sa_flags, Ordering::Release);
        HANDLERS[index].store(action.sa_sigaction, Ordering::Release);
        action.sa_sigaction = wrapper_address();
        action.sa_flags |= libc::SA_SIGINFO;
    }
    let new = action.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: `new` is null or our copy; `old` is the caller's.
    let result = unsafe { real::sigaction(signal, new, old) };
    // SAFETY: the caller passes null or room for an action, which the call has filled.
    if let (0, Some(old)) = (result, unsafe { old.as_mut() })
        && old.sa_sigaction == wrapper_address()
    {
        old.sa_sigaction = previous.0;
        old.sa_flags = old.sa_flags & !libc::SA_SIGINFO | previous.1 & libc::SA_SIGINFO;
    }
    result
}

/// Wraps the handler that `signal` has now, which libc set without passing our hook.
pub fn wrap_installed(signal: c_int) {
    // SAFETY: all zeroes is a valid action, and both calls get valid pointers.
    unsafe {
        let mut action = std::mem::zeroed();
        if can_wait(signal)
            && real::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
        {
            sigaction(signal, &raw const action, std::ptr::null_mut());
        }
    }
}

unsafe extern "C-unwind" fn wrapper(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    let state = critical::state();
    if state.depth.get() != 0 && !context.is_null() && !info.is_null() {
        // SAFETY: the kernel passes a `ucontext_t` to an `SA_SIGINFO` handler.
        return defer(state, signal, info, unsafe { &mut *context.cast() });
    }
    type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the wrapper is installed only after a handler is stored. One that takes a single
    // argument ignores the other two, as it does when the kernel calls it.
    let handler: Handler =
        unsafe { std::mem::transmute(HANDLERS[signal as usize].load(Ordering::Acquire)) };
    let was_in_handler = state.is_in_handler.replace(true);
    // Signals put off just before this one are for the interrupted code to deliver: our return
    // restores its mask.
    let waiting = (state.deferred.replace(0), state.to_unblock.replace(0));
    // SAFETY: the program's handler, with the kernel's arguments.
    unsafe { handler(signal, info, context) };
    state.deferred.set(waiting.0);
    state.to_unblock.set(waiting.1);
    state.is_in_handler.set(was_in_handler);
}

#[cold]
fn defer(
    state: &ThreadState,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: &mut libc::ucontext_t,
) {
    let errno = real::errno();
    let bit = 1 << (signal - 1);
    // SAFETY: every pointer is valid for its call, and the time-out and the entry are this thread's.
    unsafe {
        // Everything stays blocked until we return, so that no other signal interleaves with us.
        change_mask(libc::SIG_BLOCK, u64::MAX);
        let mut action: libc::sigaction = std::mem::zeroed();
        real::sigaction(signal, std::ptr::null(), &raw mut action);
        if action.sa_flags & libc::SA_RESETHAND != 0 && action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = wrapper_address();
            real::sigaction(signal, &raw const action, std::ptr::null_mut());
        }
        if action.sa_flags & libc::SA_RESTART == 0 {
            state.interrupts.set(true);
        }
        if libc::sigismember(&raw const context.uc_sigmask, signal) == 0 {
            libc::sigaddset(&raw mut context.uc_sigmask, signal);
            state.to_unblock.set(state.to_unblock.get() | bit);
        }
        let (pid, tid) = (
            libc::getpid(),
            rustix::thread::gettid().as_raw_nonzero().get(),
        );
        real::syscall(
            libc::SYS_rt_tgsigqueueinfo,
            pid as _,
            tid as _,
            signal as _,
            info as _,
            0,
            0,
        );
        if !state.spoilable.get().is_null() {
            (&raw mut (*state.spoilable.get()).fd).write_volatile(c_int::MAX);
        }
        state.timeout.get().write_volatile(libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        });
    }
    state.deferred.set(state.deferred.get() | bit);
    real::set_errno(errno);
}

#[cold]
pub(super) fn deliver_deferred(state: &ThreadState) {
    state.deferred.set(0);
    state.interrupts.set(false);
    let errno = real::errno();
    change_mask(libc::SIG_UNBLOCK, state.to_unblock.replace(0));
    real::set_errno(errno);
}

/// The kernel's 64 bits of a signal set.
pub(super) fn bits(set: &libc::sigset_t) -> u64 {
    // SAFETY: the set starts with them.
    unsafe { *std::ptr::from_ref(set).cast() }
}

/// Blocks a wait's mask between its sleeps too. Holds the signals that were not blocked already.
pub struct WaitMask(u64);

impl WaitMask {
    pub fn block(mask: &libc::sigset_t) -> Self {
        Self(bits(mask) & !change_mask(libc::SIG_BLOCK, bits(mask)))
    }
}

impl Drop for WaitMask {
    fn drop(&mut self) {
        if self.0 != 0 {
            change_mask(libc::SIG_UNBLOCK, self.0);
        }
    }
}

/// Returns the mask as it was.
fn change_mask(how: c_int, signals: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: the kernel reads one 8-byte mask, and writes another.
    unsafe {
        real::syscall(
            libc::SYS_rt_sigprocmask,
            how as _,
            &raw const signals as _,
            &raw mut before as _,
            8,
            0,
            0,
        )
    };
    before
}

/// Runs `work` with every signal blocked, so that a thread started by it inherits that mask.
pub fn with_all_blocked<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: all zeroes is a valid set. libc keeps its own signals, which setuid needs, unblocked.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        result
    }
}

/// The thread will not return from the handler that it is in, if any.
pub fn forget_handler() {
    critical::state().is_in_handler.set(false);
}
