//! Locks and atomics.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// Locks past poisoning: a panic resets its own streams, and the others must go on.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
