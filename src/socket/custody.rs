//! Which process may take a socket off TCP, once `fork` has given it to several.
//!
//! The first to use it may. When a second one uses it, the first returns it to TCP, for good. A
//! holder that never touches the socket costs nothing.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::futex;

use super::Socket;
use super::closing::HANDOVER_PATIENCE;
use crate::report::Reason;
use crate::sys::PerProcess;
use crate::sys::sync::lock;
use crate::transport::bell::Ticket;

const CONTESTED: u32 = 1 << 31;
const ENGAGED: u32 = 1 << 30;
const USER: u32 = ENGAGED - 1;

#[repr(C)]
struct Cell {
    /// The user's identity and the two flags.
    state: AtomicU32,
    /// Rings the user's service thread while the socket is engaged.
    ticket: AtomicU64,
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
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let address = unsafe {
            mm::mmap_anonymous(
                std::ptr::null_mut(),
                count * size_of::<Cell>(),
                access,
                MapFlags::SHARED,
            )
        }?;
        Ok(Arc::new(Self {
            cells: NonNull::new(address.cast()).ok_or(Errno::NOMEM)?,
            count,
        }))
    }

    pub fn custodies(self: &Arc<Self>) -> impl Iterator<Item = Custody> {
        (0..self.count).map(|index| Custody {
            sheet: Arc::clone(self),
            index,
        })
    }
}

impl Drop for Sheet {
    fn drop(&mut self) {
        // SAFETY: every `Custody` holds the sheet, so none is left.
        let _ = unsafe { mm::munmap(self.cells.as_ptr().cast(), self.count * size_of::<Cell>()) };
    }
}

#[derive(Clone)]
pub(super) struct Custody {
    sheet: Arc<Sheet>,
    index: usize,
}

/// What a process learns when it says that it uses a socket.
enum Claim {
    Granted,
    /// Another process uses it too, and it is on TCP.
    Shared,
    /// The process that took it off TCP has not brought it back.
    Lost,
}

impl Custody {
    fn cell(&self) -> &Cell {
        // SAFETY: the index is within the sheet, whose zeroed memory is valid cells.
        unsafe { self.sheet.cells.add(self.index).as_ref() }
    }

    pub fn is_contested(&self) -> bool {
        self.cell().state.load(SeqCst) & CONTESTED != 0
    }

    /// Becomes the user, unless there is another.
    pub fn try_claim(&self) -> bool {
        let me = crate::sys::per_process::identity() & USER;
        let claim = |state: u32| {
            (state & CONTESTED == 0 && [0, me].contains(&(state & USER))).then_some(state | me)
        };
        self.cell()
            .state
            .fetch_update(SeqCst, SeqCst, claim)
            .is_ok()
    }

    /// Whether this process may take the socket off TCP.
    pub fn engage(&self, ticket: Ticket) -> bool {
        if !self.try_claim() {
            return false;
        }
        self.cell().ticket.store(ticket.0, SeqCst);
        self.cell().state.fetch_or(ENGAGED, SeqCst) & CONTESTED == 0
    }

    fn clear_own(&self, bits: u32) -> Result<u32, u32> {
        let me = crate::sys::per_process::identity() & USER;
        self.cell().state.fetch_update(SeqCst, SeqCst, |state| {
            (state & USER == me).then_some(state & !bits)
        })
    }

    pub fn disengage(&self) {
        if self
            .clear_own(ENGAGED)
            .is_ok_and(|state| state & CONTESTED != 0)
        {
            let _ = futex::wake(&self.cell().state, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// This process has done with the socket, so another may become its user.
    pub fn release(&self) {
        let _ = self.clear_own(USER);
    }

    /// Keeps the socket on TCP for good, and waits until it is there.
    fn contest(&self) -> Claim {
        let (cell, until) = (self.cell(), Instant::now() + 2 * HANDOVER_PATIENCE);
        cell.state.fetch_or(CONTESTED, SeqCst);
        loop {
            let state = cell.state.load(SeqCst);
            if state & ENGAGED == 0 {
                return Claim::Shared;
            }
            let is_alive = Ticket(cell.ticket.load(SeqCst)).ring();
            if (!is_alive || Instant::now() >= until)
                && cell.state.fetch_and(!ENGAGED, SeqCst) & ENGAGED != 0
            {
                return Claim::Lost;
            }
            let pause = Duration::from_millis(20).try_into().ok();
            let _ = futex::wait(&cell.state, futex::Flags::empty(), state, pause.as_ref());
        }
    }
}

/// What a sandboxed process has claimed and no longer follows. A child's copies are not its own.
static SANDBOXED: PerProcess<Mutex<Vec<Custody>>> = PerProcess::new();

/// The process is ending. Makes no system call.
pub fn release_sandboxed_custody() {
    if let Some(Ok(kept)) = SANDBOXED.peek().map(Mutex::try_lock) {
        kept.iter().for_each(Custody::release);
    }
}

impl Socket {
    /// The process will use the socket unseen, so no other may take it off TCP until it ends.
    pub fn keep_custody_in_sandbox(&'static self) {
        self.claim();
        let mut control = lock(&self.control);
        control.pin(Reason::Sandbox);
        let custody = control.custody.take();
        drop(control);
        lock(SANDBOXED.get()).extend(custody);
    }

    /// Comes before every use of the socket. The caller holds no lock.
    #[inline]
    pub fn claim(&'static self) {
        if self.must_claim.load(Acquire) {
            self.claim_after_fork(false);
        }
    }

    /// Keeps the socket on TCP for every holder, without a call on any descriptor.
    pub(super) fn contest_custody(&self) {
        let custody = lock(&self.control).custody.clone();
        if let Some(custody) = custody {
            custody.contest();
        }
    }

    /// With `for_good`, no holder may ever take the socket off TCP again.
    #[cold]
    pub(super) fn claim_after_fork(&'static self, for_good: bool) {
        let Some(custody) = lock(&self.control).custody.clone() else {
            return;
        };
        let claim = if !for_good && custody.try_claim() {
            Claim::Granted
        } else {
            custody.contest()
        };
        self.update(|control| {
            match claim {
                Claim::Granted if self.must_claim.load(Acquire) => control.rebase(self),
                Claim::Granted => {}
                Claim::Shared => control.pin(if for_good {
                    Reason::HandedOver
                } else {
                    Reason::SharedByProcesses
                }),
                Claim::Lost => control.abort(self, Reason::HolderDied),
            }
            self.must_claim.store(false, Release);
        });
    }
}
