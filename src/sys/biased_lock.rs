//! A lock that costs its usual taker no atomic instruction.
//!
//! A mutex's two would be half the price of a small write. So a thread that takes this lock many
//! times in a row becomes its favourite, and then only notes that it is inside. Any other thread
//! first ends the favour, and pays for both with a `membarrier`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*, compiler_fence};
use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;
use rustix::thread::{MembarrierCommand, membarrier};

use super::sync::lock;
use super::{Critical, PerProcess, critical};

/// Enough turns in a row to repay the `membarrier` that will end the favour.
const STREAK: u32 = 512;

static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);
/// By the address of each thread's state. A later thread at the same address takes the mark over.
static MARKS: PerProcess<Mutex<FxHashMap<usize, &'static Mark>>> = PerProcess::new();

/// Call while the process has one thread: the kernel takes milliseconds otherwise.
pub fn enable() {
    HAS_MEMBARRIER.store(
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(),
        Relaxed,
    );
}

/// The address of the lock that a thread is inside by favour, or 0. Never freed.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Mark(AtomicUsize);

#[derive(Default)]
struct Streak {
    thread: usize,
    turns: u32,
}

#[derive(Default)]
pub struct BiasedLock<T> {
    favourite: AtomicPtr<Mark>,
    mutex: Mutex<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: one guard at a time gives access to the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

pub struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    hold: Hold<'a>,
}

enum Hold<'a> {
    Favour(&'static Mark),
    Mutex(MutexGuard<'a, Streak>),
}

impl<T> BiasedLock<T> {
    fn address(&self) -> usize {
        ptr::from_ref(self) as usize
    }

    /// For the hot path. The thread takes no other biased lock while it holds the guard.
    #[inline(always)]
    pub fn lock_often(&self, critical: &Critical) -> Guard<'_, T> {
        if let Some(mark) = critical.state.mark.get() {
            mark.0.store(self.address(), Relaxed);
            // Pairs with the `membarrier` in `lock`: we see the favour ended, or it sees our mark.
            compiler_fence(SeqCst);
            if ptr::eq(self.favourite.load(Acquire), mark) {
                return Guard {
                    value: &self.value,
                    hold: Hold::Favour(mark),
                };
            }
            mark.0.store(0, Release);
        }
        self.lock_and_earn_favour(critical)
    }

    #[inline(never)]
    fn lock_and_earn_favour(&self, critical: &Critical) -> Guard<'_, T> {
        let (mut guard, thread) = (self.lock(), ptr::from_ref(critical.state) as usize);
        if let Hold::Mutex(streak) = &mut guard.hold {
            streak.turns = if streak.thread == thread {
                streak.turns.saturating_add(1)
            } else {
                0
            };
            streak.thread = thread;
            if streak.turns >= STREAK && HAS_MEMBARRIER.load(Relaxed) {
                let new = || {
                    *lock(MARKS.get())
                        .entry(thread)
                        .or_insert_with(|| Box::leak(Box::default()))
                };
                let mark = critical.state.mark.get().unwrap_or_else(new);
                critical.state.mark.set(Some(mark));
                self.favourite
                    .store(ptr::from_ref(mark).cast_mut(), Relaxed);
            }
        }
        guard
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let mut streak = lock(&self.mutex);
        // SAFETY: the pointer is null or a mark, and marks are never freed.
        if let Some(mark) = unsafe { self.favourite.load(Relaxed).as_ref() }
            && !critical::state()
                .mark
                .get()
                .is_some_and(|own| ptr::eq(own, mark))
        {
            self.favourite.store(ptr::null_mut(), SeqCst);
            streak.turns = 0;
            membarrier(MembarrierCommand::PrivateExpedited).expect("membarrier was registered");
            while mark.0.load(Acquire) == self.address() {
                // A yield would not let a favourite of lower priority finish.
                let _ = rustix::thread::nanosleep(&rustix::thread::Timespec {
                    tv_sec: 0,
                    tv_nsec: 1000,
                });
            }
        }
        Guard {
            value: &self.value,
            hold: Hold::Mutex(streak),
        }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let Hold::Favour(mark) = self.hold {
            mark.0.store(0, Release);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard excludes every other.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard excludes every other.
        unsafe { &mut *self.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_favourite_and_an_intruder_exclude_each_other() {
        enable();
        let counter = BiasedLock::<u64>::default();
        let is_done = AtomicBool::new(false);
        let add = |mut guard: Guard<u64>| *guard = std::hint::black_box(*guard) + 1;
        let (turns, intrusions) = std::thread::scope(|scope| {
            let favourite = scope.spawn(|| {
                let critical = Critical::enter();
                (0u64..)
                    .take_while(|_| !is_done.load(Relaxed))
                    .map(|_| add(counter.lock_often(&critical)))
                    .count()
            });
            let intrusions = (0..200).map(|_| {
                while counter.favourite.load(Relaxed).is_null() {
                    std::thread::sleep(std::time::Duration::from_micros(20));
                }
                add(counter.lock());
            });
            let intrusions = intrusions.count();
            is_done.store(true, Relaxed);
            (favourite.join().unwrap(), intrusions)
        });
        assert_eq!(*counter.lock(), (turns + intrusions) as u64);
    }
}
