//! Globals that a forked child must not inherit.

use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between the program's start and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process whose descriptors the tables describe.
static PID: AtomicU32 = AtomicU32::new(0);
static IDENTITY: AtomicU32 = AtomicU32::new(1);

pub fn begin() {
    let pid = rustix::process::getpid().as_raw_nonzero().get() as u32;
    PID.store(pid, Ordering::Relaxed);
    // Relatives in different pid namespaces can share a pid, but hardly a depth as well.
    IDENTITY.store(
        pid | (GENERATION.load(Ordering::Relaxed) & 0xff) << 22,
        Ordering::Relaxed,
    );
}

pub fn after_fork_in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    begin();
}

/// Tells this process from the others that inherited its sockets: not zero, and below 2^30.
pub fn identity() -> u32 {
    IDENTITY.load(Ordering::Relaxed)
}

/// Whether the caller shares our memory but not our descriptors, and so may change no table.
pub fn is_vfork_child() -> bool {
    rustix::process::getpid().as_raw_nonzero().get() as u32 != PID.load(Ordering::Relaxed)
}

/// A value made on first use in each process. A child leaks its parent's without reading it or
/// running its destructor, so its locks may have been held at the fork.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only statics hold one")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// The value, if this process has made one.
    #[inline]
    pub fn peek(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or a leaked box.
        let (generation, value) = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        (*generation == GENERATION.load(Ordering::Relaxed)).then_some(value)
    }

    pub fn get(&self) -> &'static T {
        loop {
            let stale = self.0.load(Ordering::Acquire);
            if let Some(value) = self.peek() {
                return value;
            }
            let fresh = Box::into_raw(Box::new((GENERATION.load(Ordering::Relaxed), T::default())));
            if self
                .0
                .compare_exchange(stale, fresh, Ordering::AcqRel, Ordering::Acquire)
                .is_err()
            {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
