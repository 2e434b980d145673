//! Keeps forks and libibverbs' calls apart, without ever making either wait for certain.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// The state counts the calls in progress below this, and the forks in multiples of it.
const FORK: u32 = 1 << 16;

pub struct Gate(AtomicU32);

/// A call in progress.
pub struct Passage<'a>(&'a Gate);

impl Drop for Passage<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}

fn wait_until(milliseconds: u32, is_done: impl Fn() -> bool) -> bool {
    const MILLISECOND: rustix::thread::Timespec = rustix::thread::Timespec {
        tv_sec: 0,
        tv_nsec: 1_000_000,
    };
    (0..milliseconds).any(|_| {
        is_done() || {
            let _ = rustix::thread::nanosleep(&MILLISECOND);
            false
        }
    })
}

impl Gate {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// A fork that is still waiting for a call lets others by, since they may be part of that one.
    fn try_enter(&self) -> bool {
        let admit = |state| (state == 0 || state % FORK != 0).then_some(state + 1);
        self.0.try_update(SeqCst, SeqCst, admit).is_ok()
    }

    /// Gives forks 1 s to end, and then forgets them: `forkpty` can fail without a word.
    pub fn enter(&self) -> Passage<'_> {
        if !wait_until(1000, || self.try_enter()) {
            self.0.update(SeqCst, SeqCst, |state| state % FORK + 1);
        }
        Passage(self)
    }

    /// Gives calls 3 s to end: one may need the loader's lock, which the forking thread may hold.
    pub fn begin_fork(&self) {
        self.0.fetch_add(FORK, SeqCst);
        wait_until(3000, || self.0.load(SeqCst).is_multiple_of(FORK));
    }

    pub fn end_fork_in_parent(&self) {
        let _ = (self.0).try_update(SeqCst, SeqCst, |state| state.checked_sub(FORK));
    }

    /// Says whether the fork interrupted a call.
    pub fn end_fork_in_child(&self) -> bool {
        !self.0.swap(0, SeqCst).is_multiple_of(FORK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_call_begins_between_a_forks_wait_and_its_end() {
        let gate = Gate::new();
        gate.begin_fork();
        gate.begin_fork();
        gate.end_fork_in_parent();
        assert!(!gate.try_enter());
        gate.end_fork_in_parent();
        assert!(gate.try_enter());
    }

    #[test]
    fn a_fork_waits_for_a_call_and_for_those_within_it() {
        let gate = Gate::new();
        let outer = gate.enter();
        std::thread::scope(|scope| {
            let fork = scope.spawn(|| {
                gate.begin_fork();
                gate.end_fork_in_child()
            });
            while gate.0.load(SeqCst) < FORK {}
            assert!(gate.try_enter());
            drop((Passage(&gate), outer));
            assert!(!fork.join().unwrap(), "the fork interrupted a call");
        });
    }

    #[test]
    fn a_fork_that_never_ends_delays_one_call_and_is_known_to_interrupt_it() {
        let gate = Gate::new();
        gate.begin_fork();
        drop(gate.enter());
        assert!(gate.try_enter());
        assert!(gate.end_fork_in_child());
    }
}
