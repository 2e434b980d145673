//! What a forked child inherits of libibverbs, which has no fork handlers of its own.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use super::gate::{Gate, Passage};
use crate::report::Reason;

/// For the calls that take the library's global locks.
static GATE: Gate = Gate::new();
/// A fork interrupted one of them, so those locks may be held for ever.
static IS_POISONED: AtomicBool = AtomicBool::new(false);
static OPEN_DEVICES: AtomicU32 = AtomicU32::new(0);

pub type Call = Passage<'static>;

/// Hold the result while loading the library, or making or destroying its objects.
pub fn begin_call() -> Result<Call, Reason> {
    match IS_POISONED.load(SeqCst) {
        true => Err(Reason::Resources),
        false => Ok(GATE.enter()),
    }
}

/// Counts a device for as long as it lives.
pub struct OpenDevice(());

impl OpenDevice {
    pub fn count() -> Self {
        OPEN_DEVICES.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        OPEN_DEVICES.fetch_sub(1, SeqCst);
    }
}

pub fn before_fork() {
    GATE.begin_fork();
}

pub fn after_fork_in_parent() {
    GATE.end_fork_in_parent();
}

pub fn after_fork_in_child() {
    if GATE.end_fork_in_child() {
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
