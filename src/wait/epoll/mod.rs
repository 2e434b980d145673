//! The program's epoll sets.
//!
//! The set stays the kernel's. An engaged socket's entry is taken out of it and *managed* here,
//! and one bell of ours goes in. Managed entries that had news lately are *hot*, and every wait
//! looks at them; the rest are *cold*, and ring the bell. So a wait costs what is active.

mod control;
mod entry;
mod ledger;
mod waiting;
mod warmth;

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};

pub use control::Change;

use crate::report::Reason;
use crate::socket::{Socket, Watcher};
use crate::sys::pool::Shelves;
use crate::sys::sync::lock;
use crate::sys::{FdTable, Pool};
use ledger::Ledger;

pub static SETS: FdTable<EpollSet> = FdTable::new();
static POOL: Pool<EpollSet> = Pool::new();
/// The program has waited on some set through the hooks, so it will on a new one. A child runs the
/// same program.
static ANY_IN_USE: AtomicBool = AtomicBool::new(false);

/// The data of our bell's events, which the program never sees.
const BELL_DATA: u64 = u64::from_be_bytes(*b"sdpxbell");

const NESTED: Reason = Reason::KernelOnlyCall("a wait on the epoll descriptor itself");

/// Sets are reused but never freed, as sockets are.
#[derive(Default)]
pub struct EpollSet {
    ledger: Mutex<Ledger>,
    has_managed: AtomicBool,
    /// Threads in `epoll_wait`.
    waiters: AtomicU32,
    /// The set has been waited on through the hooks in this process.
    is_in_use: AtomicBool,
    /// Something waits for the set's own descriptor, so only the kernel may answer for its entries.
    is_exposed: AtomicBool,
}

impl EpollSet {
    /// Starts to follow a descriptor that the table does not hold.
    pub fn add(fd: RawFd) -> Option<&'static Self> {
        let set = POOL.take(|set| set.waiters.load(SeqCst) == 0, |_| Self::default());
        set.is_in_use.store(false, SeqCst);
        set.is_exposed.store(false, SeqCst);
        set.add_descriptor(fd);
        SETS.insert(fd, set).then_some(set)
    }

    pub fn add_descriptor(&self, fd: RawFd) {
        lock(&self.ledger).fds.push(fd);
    }

    /// The descriptor has left the table.
    pub fn close_descriptor(&'static self, fd: RawFd) {
        let mut ledger = lock(&self.ledger);
        ledger.fds.retain(|&other| other != fd);
        if !ledger.fds.is_empty() {
            return;
        }
        let sockets = ledger.sockets();
        for &(fd, socket) in &sockets {
            socket.unregister(self, fd);
        }
        *ledger = Ledger::default();
        self.has_managed.store(false, SeqCst);
        drop(ledger);
        POOL.give_back(self);
        sockets
            .iter()
            .filter(|(_, socket)| socket.is_engaged())
            .for_each(|(_, socket)| socket.advance());
    }

    pub fn expose(&'static self) {
        if !self.is_exposed.swap(true, SeqCst) {
            self.take_up_inheritance();
            let sockets = lock(&self.ledger).sockets();
            sockets
                .into_iter()
                .for_each(|(_, socket)| socket.pin(NESTED));
        }
    }

    /// A child's first use of its parent's set is a use of every socket in it.
    fn take_up_inheritance(&'static self) {
        let mut ledger = lock(&self.ledger);
        if !std::mem::take(&mut ledger.is_inherited) {
            return;
        }
        ledger.remove_closed();
        let sockets = ledger.sockets();
        drop(ledger);
        for (fd, socket) in sockets {
            socket.recall();
            lock(&self.ledger).reinstate(self, fd);
            self.resync(fd);
        }
    }

    /// Runs `change` on the ledger, and afterwards, without the lock, what it asks for.
    fn edit<R>(&'static self, change: impl FnOnce(&mut Ledger) -> R) -> R {
        let mut ledger = lock(&self.ledger);
        let result = change(&mut ledger);
        // Pairs with the waiter's count: either it sees this flag, or we see it and ring.
        self.has_managed.store(ledger.managed > 0, SeqCst);
        if std::mem::take(&mut ledger.has_new_heat) && self.waiters.load(SeqCst) > 0 {
            ledger.ring();
        }
        let unmanageable = ledger.unmanageable.take();
        drop(ledger);
        match unmanageable {
            Some((socket, Reason::WaitsPastLibc)) => socket.return_soon(Reason::WaitsPastLibc),
            Some((socket, reason)) => socket.pin_soon(reason),
            None => {}
        }
        result
    }

    /// A program that waits with system calls of its own would never hear of a managed entry.
    fn may_manage(&self, socket: &Socket) -> bool {
        !self.is_exposed.load(SeqCst)
            && (self.is_in_use.load(SeqCst) || ANY_IN_USE.load(SeqCst) || socket.is_eager())
    }
}

impl Watcher for EpollSet {
    fn resync(&'static self, fd: RawFd) {
        self.edit(|ledger| ledger.follow_session(self, fd));
    }

    fn forget(&'static self, fd: RawFd, socket: &Socket, outlives_close: bool) {
        self.edit(|ledger| {
            if ledger.remove(fd).is_some_and(|entry| entry.is_in_kernel()) && outlives_close {
                let _ = ledger.tell_kernel(libc::EPOLL_CTL_DEL, fd, entry::NO_EVENT);
            }
            socket.unregister(self, fd);
        });
    }
}

/// Every set's lock, so that the child inherits no change half made.
pub struct ForkLocks {
    sets: Vec<(&'static EpollSet, MutexGuard<'static, Ledger>)>,
    _pool: MutexGuard<'static, Shelves<EpollSet>>,
}

impl ForkLocks {
    pub fn take() -> Self {
        let pool = POOL.lock();
        Self {
            sets: pool
                .all
                .iter()
                .map(|&set| (set, lock(&set.ledger)))
                .collect(),
            _pool: pool,
        }
    }

    pub fn release_in_child(self) {
        for (set, mut ledger) in self.sets {
            ledger.after_fork_in_child();
            set.has_managed.store(false, SeqCst);
            set.waiters.store(0, SeqCst);
            set.is_in_use.store(false, SeqCst);
        }
    }
}
