//! Stretches of sdpx's own code on a program's thread.
//!
//! Inside one, the hooks pass straight through and the program's signal handlers are put off, so
//! a handler never meets a lock that its own thread holds, and `siglongjmp` skips no clean-up.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{Ordering, compiler_fence};

use super::biased_lock::Mark;
use super::{real, signals};

/// Shared only between a thread and its own signal handlers.
pub(super) struct ThreadState {
    pub depth: Cell<u32>,
    /// Signals put off, bit `n - 1` for signal `n`.
    pub deferred: Cell<u64>,
    /// Those of them that the program had not blocked itself.
    pub to_unblock: Cell<u64>,
    /// Whether one of their handlers lacks `SA_RESTART`.
    pub interrupts: Cell<bool>,
    /// One of the program's handlers is running.
    pub is_in_handler: Cell<bool>,
    /// Made when a lock first favours this thread.
    pub mark: Cell<Option<&'static Mark>>,
    stamps: Cell<u64>,
    /// Null, or the first entry of a `ppoll` that has no time-out to zero.
    pub spoilable: Cell<*mut libc::pollfd>,
    /// The next sleep's time-out. Putting off a signal zeroes it, so that no sleep can start late.
    pub timeout: UnsafeCell<libc::timespec>,
}

// `thread_local!` would call `__tls_get_addr`, which takes time and, after a `dlopen`, can allocate
// inside a signal handler. Stable Rust has no other way to ask for the initial-exec model.
std::arch::global_asm!(
    ".pushsection .tbss.sdpx_thread_state, \"awT\", @nobits",
    ".globl sdpx_thread_state",
    ".hidden sdpx_thread_state",
    ".balign 64",
    "sdpx_thread_state: .zero {size}",
    ".popsection",
    size = const size_of::<ThreadState>(),
);

#[inline]
pub(super) fn state() -> &'static ThreadState {
    let state: *const ThreadState;
    // SAFETY: this is the ABI's way to the thread's copy. All zeroes is a valid state, it lasts as
    // long as the thread, and it is not `Sync`, so the reference cannot leave the thread.
    unsafe {
        std::arch::asm!(
            "mov {state}, fs:0",
            "add {state}, [rip + sdpx_thread_state@GOTTPOFF]",
            state = out(reg) state,
            options(pure, nomem, nostack),
        );
        &*state
    }
}

/// Proof that this thread is inside sdpx. Dropping the outermost one runs the handlers put off.
pub struct Critical {
    pub(super) state: &'static ThreadState,
    this_thread_only: PhantomData<*const ()>,
}

impl Critical {
    #[inline]
    pub fn enter() -> Self {
        let state = state();
        state.depth.set(state.depth.get() + 1);
        compiler_fence(Ordering::SeqCst);
        Self {
            state,
            this_thread_only: PhantomData,
        }
    }

    /// `None` when sdpx itself, or a library that it called, is the caller.
    #[inline]
    pub fn enter_from_program() -> Option<Self> {
        let critical = Self::enter();
        (critical.state.depth.get() == 1).then_some(critical)
    }

    /// Whether a signal handler is waiting for this stretch to end.
    #[inline]
    pub fn signalled(&self) -> bool {
        compiler_fence(Ordering::SeqCst);
        self.state.deferred.get() != 0
    }

    /// Higher than any that this thread has had.
    #[inline]
    pub fn next_stamp(&self) -> u64 {
        self.state.stamps.update(|last| last + 1);
        self.state.stamps.get()
    }

    /// Whether the waiting handlers let a call without a time-out go on afterwards.
    pub fn restarts(&self) -> bool {
        !self.state.interrupts.get()
    }

    /// Whether the program called from a signal handler, where starting a thread could deadlock.
    pub fn in_signal_handler(&self) -> bool {
        self.state.is_in_handler.get()
    }

    /// Steps out for a call that may block in the kernel or run the program's handlers.
    #[inline(always)]
    pub fn outside<R>(&self, call: impl FnOnce() -> R) -> R {
        struct Reenter(&'static ThreadState);
        impl Drop for Reenter {
            #[inline]
            fn drop(&mut self) {
                self.0.depth.set(self.0.depth.get() + 1);
                compiler_fence(Ordering::SeqCst);
            }
        }
        let _reenter = Reenter(self.state);
        self.leave();
        call()
    }

    #[inline]
    fn leave(&self) {
        compiler_fence(Ordering::SeqCst);
        let depth = self.state.depth.get() - 1;
        self.state.depth.set(depth);
        compiler_fence(Ordering::SeqCst);
        if self.state.deferred.get() != 0 && depth == 0 {
            signals::deliver_deferred(self.state);
        }
    }
}

impl Drop for Critical {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}

/// Runs `work`, which must not wait for the program, so that neither a panic in it nor
/// `pthread_cancel` unwinds out of it, and `errno` is kept. `None` means that it panicked.
pub fn contained<R>(work: impl FnOnce() -> R) -> Option<R> {
    let errno = real::errno();
    let cancel_state = real::set_cancel_state(real::CANCEL_DISABLE);
    let result = catch_unwind(AssertUnwindSafe(work));
    real::set_cancel_state(cancel_state);
    real::set_errno(errno);
    result.ok()
}
