//! What a forked child inherits of libibverbs, which has no fork handlers of its own.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::report::Reason;

/// The calls in progress that take the library's global locks.
static CALLS: AtomicU32 = AtomicU32::new(0);
/// A fork interrupted one of them, so those locks may be held for ever.
static IS_POISONED: AtomicBool = AtomicBool::new(false);
static OPEN_DEVICES: AtomicU32 = AtomicU32::new(0);

/// Counts for as long as it lives.
pub struct Count(&'static AtomicU32);

impl Count {
    fn new(counter: &'static AtomicU32) -> Self {
        counter.fetch_add(1, SeqCst);
        Self(counter)
    }

    /// Hold this while loading the library, or making or destroying its objects.
    pub fn call() -> Result<Self, Reason> {
        match IS_POISONED.load(SeqCst) {
            true => Err(Reason::Resources),
            false => Ok(Self::new(&CALLS)),
        }
    }

    pub fn open_device() -> Self {
        Self::new(&OPEN_DEVICES)
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Gives such calls 3 s to end. Waiting for certain could deadlock with the loader's lock,
/// which the forking thread may hold.
pub fn before_fork() {
    const MILLISECOND: rustix::thread::Timespec = rustix::thread::Timespec {
        tv_sec: 0,
        tv_nsec: 1_000_000,
    };
    for _ in (0..3000).take_while(|_| CALLS.load(SeqCst) != 0) {
        let _ = rustix::thread::nanosleep(&MILLISECOND);
    }
}

pub fn after_fork_in_child() {
    if CALLS.swap(0, SeqCst) != 0 {
        IS_POISONED.store(true, SeqCst);
    }
    if OPEN_DEVICES.swap(0, SeqCst) != 0 {
        unmap_queues();
    }
}

/// Some providers map their queues from the device file. A child that kept those mappings would
/// keep its parent's context open, and with it block the device's removal.
fn unmap_queues() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    for range in queue_mappings(&maps) {
        // SAFETY: the mapping belongs to a verbs context of the parent, which no child may use.
        let _ = unsafe {
            rustix::mm::munmap(std::ptr::without_provenance_mut(range.start), range.len())
        };
    }
}

/// The addresses at which a process's `maps` shows a verbs device.
pub fn queue_mappings(maps: &str) -> impl Iterator<Item = std::ops::Range<usize>> {
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let address = |digits| usize::from_str_radix(digits, 16).ok();
        Some(address(start)?..address(end)?)
    };
    let is_queue = |line: &&str| {
        let path = line.split_ascii_whitespace().nth(5);
        path.is_some_and(|path| path.starts_with("/dev/infiniband/uverbs"))
    };
    maps.lines().filter(is_queue).filter_map(range)
}
