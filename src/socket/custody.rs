//! Sockets that `fork` has given to several processes.
//!
//! One of them at a time may take a socket off TCP, and only in the directions that it used last.
//! When another uses such a direction, it recalls the socket and waits until it is back. A holder
//! that never touches the socket costs nothing.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Pid, test_kill_process};
use rustix::thread::futex;

use super::returning::HANDOVER_PATIENCE;
use super::{Both, Direction, Socket};
use crate::report::Reason;
use crate::sys::PerProcess;
use crate::sys::per_process::identity;
use crate::sys::sync::lock;
use crate::transport::bell::Ticket;

/// What the holders of one socket share. All zeroes at first.
pub(super) struct Cell {
    /// The process that has a session, or 0.
    owner: AtomicU32,
    /// Rings the owner's service thread.
    ticket: AtomicU64,
    is_recalled: AtomicBool,
    /// No holder may ever take the socket off TCP again.
    is_pinned: AtomicBool,
    /// The process that last gave the socket to a new program, until a holder finds itself alone.
    lender: AtomicU32,
    /// Some holder has had a pipe to the peer.
    pub has_met_peer: AtomicBool,
    /// The directions that the owner's session may switch.
    is_taken: Both<AtomicBool>,
    last_user: Both<AtomicU32>,
    /// Threads of any holder inside a kernel call.
    pub parked: Both<AtomicU32>,
}

impl Cell {
    /// Whether the owner must return the socket.
    pub fn is_recalled(&self) -> bool {
        self.is_recalled.load(SeqCst) || self.is_pinned() || self.lender().is_some()
    }

    /// A new program, which knows nothing of the cell, is about to hold the socket.
    pub fn lend(&self) {
        let own = rustix::process::getpid();
        let earlier = self.lender.swap(own.as_raw_pid().cast_unsigned(), SeqCst);
        // Only one can be followed.
        if Pid::from_raw(earlier.cast_signed())
            .is_some_and(|earlier| earlier != own && test_kill_process(earlier) != Err(Errno::SRCH))
        {
            self.pin();
        }
    }

    pub fn lender(&self) -> Option<Pid> {
        Pid::from_raw(self.lender.load(SeqCst).cast_signed())
    }

    /// No other process held the socket at some time after `lender` was seen here.
    pub fn end_loan(&self, lender: Pid) {
        let lender = lender.as_raw_pid().cast_unsigned();
        let _ = self.lender.compare_exchange(lender, 0, SeqCst, SeqCst);
    }

    pub fn is_pinned(&self) -> bool {
        self.is_pinned.load(SeqCst)
    }

    pub fn pin(&self) {
        self.is_pinned.store(true, SeqCst);
    }

    pub fn note_use(&self, direction: Direction) {
        self.last_user[direction].store(identity(), SeqCst);
    }

    /// Whether another process used the direction last.
    pub fn is_anothers(&self, direction: Direction) -> bool {
        ![0, identity()].contains(&self.last_user[direction].load(SeqCst))
    }

    fn foreign_owner(&self) -> Option<u32> {
        Some(self.owner.load(SeqCst)).filter(|owner| ![0, identity()].contains(owner))
    }

    #[inline]
    pub fn is_taken_elsewhere(&self, direction: Direction) -> bool {
        self.is_taken[direction].load(SeqCst) && self.foreign_owner().is_some()
    }

    /// Becomes the owner, and says which directions it may switch. With `takes_all`, all of them.
    pub fn engage(&self, ticket: Ticket, takes_all: bool) -> Option<Both<bool>> {
        if self
            .owner
            .compare_exchange(0, identity(), SeqCst, SeqCst)
            .is_err_and(|owner| owner != identity())
        {
            return None;
        }
        self.ticket.store(ticket.0, SeqCst);
        Some(Both(Direction::BOTH.map(|direction| {
            let is_ours = takes_all || !self.is_anothers(direction);
            // Pairs with `Socket::park`: a thread either sees this or is seen to be parked.
            self.is_taken[direction].store(is_ours, SeqCst);
            is_ours
        })))
    }

    pub fn disengage(&self) {
        if self.owner.load(SeqCst) == identity() {
            self.clear();
        }
    }

    fn clear(&self) {
        self.is_taken
            .0
            .iter()
            .for_each(|is_taken| is_taken.store(false, SeqCst));
        self.ticket.store(0, SeqCst);
        let was_recalled = self.is_recalled.swap(false, SeqCst);
        self.owner.store(0, SeqCst);
        if was_recalled {
            let _ = futex::wake(&self.owner, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Waits until no other process has a session. `false` if one died or stopped with its own.
    pub fn recall(&self) -> bool {
        let until = Instant::now() + 2 * HANDOVER_PATIENCE;
        while let Some(owner) = self.foreign_owner() {
            self.is_recalled.store(true, SeqCst);
            let ticket = self.ticket.load(SeqCst);
            let is_lost = (ticket != 0 && !Ticket(ticket).ring()) || Instant::now() >= until;
            if is_lost && self.owner.load(SeqCst) == owner {
                self.pin();
                self.clear();
                return false;
            }
            let pause = Duration::from_millis(20).try_into().ok();
            let _ = futex::wait(&self.owner, futex::Flags::empty(), owner, pause.as_ref());
        }
        true
    }
}

/// Cells in memory that children share. Each fork makes a sheet for the sockets that have no cell.
pub(super) struct Sheet {
    cells: NonNull<Cell>,
    count: usize,
}

// SAFETY: the cells are atomics.
unsafe impl Send for Sheet {}
// SAFETY: as above.
unsafe impl Sync for Sheet {}

impl Sheet {
    pub fn new(count: usize) -> Result<Arc<Self>, Errno> {
        let (size, access) = (
            count * size_of::<Cell>(),
            ProtFlags::READ | ProtFlags::WRITE,
        );
        // SAFETY: a new mapping at an address of the kernel's choice.
        let address =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::SHARED) }?;
        let cells = NonNull::new(address.cast()).ok_or(Errno::NOMEM)?;
        Ok(Arc::new(Self { cells, count }))
    }
}

impl Drop for Sheet {
    fn drop(&mut self) {
        // SAFETY: whoever can reach a cell holds the sheet.
        let _ = unsafe { mm::munmap(self.cells.as_ptr().cast(), self.count * size_of::<Cell>()) };
    }
}

/// A socket's way to its cell.
#[derive(Default)]
pub(super) struct Custody {
    cell: AtomicPtr<Cell>,
    /// Keeps the cell until the socket has been closed, reused and shared again, by when no call
    /// on the old one is left. A recall, which can take seconds, keeps it too.
    sheet: Mutex<Option<Arc<Sheet>>>,
    /// The cell counts one thread for all that were parked before it was made.
    counts_earlier_threads: Both<AtomicBool>,
}

impl Custody {
    #[inline]
    pub fn cell(&self) -> Option<&Cell> {
        // SAFETY: the pointer is null or leads into the sheet that we keep.
        unsafe { self.cell.load(SeqCst).as_ref() }
    }

    pub fn reset(&self) {
        self.cell.store(std::ptr::null_mut(), Release);
    }

    /// No thread of this process is parked in the direction any more.
    #[inline]
    pub fn uncount_earlier_threads(&self, direction: Direction) {
        if let Some(cell) = self.cell()
            && self.counts_earlier_threads[direction].swap(false, SeqCst)
        {
            cell.parked[direction].fetch_sub(1, SeqCst);
        }
    }

    pub fn after_fork_in_child(&self) {
        self.counts_earlier_threads
            .0
            .iter()
            .for_each(|counts| counts.store(false, Relaxed));
    }
}

type KeptCell = (Arc<Sheet>, &'static Cell);

/// The sockets that a sandboxed process uses unseen. A child's copies are not its own.
static SANDBOXED: PerProcess<Mutex<Vec<KeptCell>>> = PerProcess::new();

/// The process is ending. Makes no system call.
pub fn release_sandboxed_custody() {
    if let Some(Ok(mut kept)) = SANDBOXED.peek().map(Mutex::try_lock) {
        for (sheet, cell) in kept.drain(..) {
            cell.parked
                .0
                .iter()
                .for_each(|threads| _ = threads.fetch_sub(1, SeqCst));
            std::mem::forget(sheet);
        }
    }
}

impl Socket {
    /// The socket is about to be shared for the first time.
    pub(super) fn take_cell(&self, sheet: &Arc<Sheet>, index: usize) {
        assert!(index < sheet.count);
        *lock(&self.custody.sheet) = Some(Arc::clone(sheet));
        // SAFETY: the index is within the sheet, whose zeroed memory is valid cells.
        let cell = unsafe { sheet.cells.add(index).as_ref() };
        for direction in Direction::BOTH {
            cell.parked[direction].store(1, SeqCst);
            self.custody.counts_earlier_threads[direction].store(true, SeqCst);
        }
        self.custody
            .cell
            .store(std::ptr::from_ref(cell).cast_mut(), SeqCst);
        for direction in Direction::BOTH
            .into_iter()
            .filter(|&direction| self.parked[direction].load(SeqCst) == 0)
        {
            self.custody.uncount_earlier_threads(direction);
        }
    }

    /// Comes before every read, write or wait. The caller holds no lock.
    #[inline]
    pub fn claim(&'static self, direction: Direction) {
        if let Some(cell) = self.custody.cell()
            && (cell.last_user[direction].load(Relaxed) != identity()
                || cell.is_taken_elsewhere(direction))
        {
            self.take_over(cell, direction);
        }
        if self.owes_eager_search.load(Relaxed) {
            self.resume_eager_search();
        }
    }

    /// As [`Self::claim`], for a wait for `poll` events.
    #[inline]
    pub fn claim_for(&'static self, events: i16) {
        if events & (libc::POLLIN | libc::POLLRDNORM) != 0 {
            self.claim(Direction::In);
        }
        if events & (libc::POLLOUT | libc::POLLWRNORM) != 0 {
            self.claim(Direction::Out);
        }
    }

    /// Whether `fork` has ever given the socket to another process.
    pub(super) fn is_shared(&self) -> bool {
        self.custody.cell().is_some()
    }

    #[cold]
    fn take_over(&'static self, cell: &Cell, direction: Direction) {
        cell.note_use(direction);
        if cell.is_taken_elsewhere(direction) {
            self.recall();
        }
        // What others moved is no sign of I/O past the hooks.
        let mut control = lock(&self.control);
        if control.engagement.is_none() && self.parked[direction].load(SeqCst) == 0 {
            control.rebase(self, direction);
        }
    }

    /// Comes before any other use, which another process's session would not hear of.
    #[inline]
    pub fn recall(&'static self) {
        if let Some(cell) = self
            .custody
            .cell()
            .filter(|cell| cell.foreign_owner().is_some())
        {
            let _sheet = lock(&self.custody.sheet).clone();
            if !cell.recall() {
                self.update(|control| control.abort(self, Reason::HolderDied));
            }
        }
    }

    /// The process will use the socket unseen, so it counts as parked until it ends.
    pub fn keep_custody_in_sandbox(&'static self) {
        lock(&self.control).reason = Some(Reason::Sandbox);
        if let (Some(cell), Some(sheet)) = (self.custody.cell(), lock(&self.custody.sheet).clone())
        {
            cell.parked
                .0
                .iter()
                .for_each(|threads| _ = threads.fetch_add(1, SeqCst));
            lock(SANDBOXED.get()).push((sheet, cell));
        }
        self.recall();
    }
}
