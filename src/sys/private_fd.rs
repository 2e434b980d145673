//! sdpx's own descriptors: moved out of the program's way, and proof against its `close`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{FdMap, PerProcess, sync::lock};

/// The serial of the [`PrivateFd`] that owns each number, or 0. A child closes them all.
static OWNERS: FdMap<AtomicU32> = FdMap::new();
static SERIAL: AtomicU32 = AtomicU32::new(0);
/// Held while the descriptor limit is raised.
static LIMIT: PerProcess<Mutex<()>> = PerProcess::new();

/// `select` needs the numbers below this one.
const FLOOR: u64 = 1024;
/// The kernel's table grows to the highest number in use, and `fork` copies it.
const HIGHEST_START: u64 = 65_536;

/// A close-on-exec descriptor that the program cannot close.
///
/// [`close_all`] closes it behind its owner's back, once no stream is off TCP. An owner that
/// outlives the service thread checks [`Self::is_open`] before use.
#[derive(Debug)]
pub struct PrivateFd {
    fd: RawFd,
    serial: u32,
}

impl PrivateFd {
    /// Moves `fd` to a number that the program is unlikely to want.
    pub fn new(fd: OwnedFd) -> Result<Self, Errno> {
        Self::duplicate(fd.as_fd())
    }

    pub fn duplicate(fd: BorrowedFd) -> Result<Self, Errno> {
        let moved = duplicate_high(fd)?;
        let owner = OWNERS.get_or_make(moved.as_raw_fd()).ok_or(Errno::MFILE)?;
        let serial = SERIAL.fetch_add(2, Ordering::Relaxed) | 1;
        owner.store(serial, Ordering::Release);
        Ok(Self {
            fd: moved.into_raw_fd(),
            serial,
        })
    }

    pub fn is_open(&self) -> bool {
        OWNERS
            .get(self.fd)
            .is_some_and(|owner| owner.load(Ordering::Acquire) == self.serial)
    }

    /// Unprotects the number and leaves closing it to the caller, such as a C library.
    pub fn release(self) -> RawFd {
        self.disown();
        self.fd
    }

    fn disown(&self) -> bool {
        OWNERS.get(self.fd).is_some_and(|owner| {
            owner
                .compare_exchange(self.serial, 0, Ordering::AcqRel, Ordering::Relaxed)
                .is_ok()
        })
    }
}

/// Above the soft limit where the hard one allows, so that the program keeps all of its own.
fn duplicate_high(fd: BorrowedFd) -> Result<OwnedFd, Errno> {
    let _raising = lock(LIMIT.get());
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    if soft <= HIGHEST_START
        && limit.maximum != limit.current
        && setrlimit(
            Resource::Nofile,
            Rlimit {
                current: limit.maximum,
                ..limit
            },
        )
        .is_ok()
    {
        let moved = fcntl_dupfd_cloexec(fd, soft as RawFd);
        setrlimit(Resource::Nofile, limit)?;
        return moved;
    }
    let moved = fcntl_dupfd_cloexec(fd, FLOOR.min(soft - soft / 4) as RawFd)?;
    // A program that is nearing its limit needs the last numbers more than we do.
    if moved.as_raw_fd() as u64 >= soft - soft / 16 {
        return Err(Errno::MFILE);
    }
    Ok(moved)
}

/// Keeps [`duplicate_high`] from showing a raised limit to the caller, or undoing its change.
pub fn with_limit_steady<R>(work: impl FnOnce() -> R) -> R {
    let _steady = lock(LIMIT.get());
    work()
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: we own the number until drop; see the type's note on `close_all`.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl AsRawFd for PrivateFd {
    fn as_raw_fd(&self) -> RawFd {
        self.fd
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if self.disown() {
            // SAFETY: the number was ours until just now.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}

#[inline]
pub fn is_private(fd: RawFd) -> bool {
    OWNERS
        .get(fd)
        .is_some_and(|owner| owner.load(Ordering::Relaxed) != 0)
}

/// The private descriptors, in rising order.
pub fn all() -> impl Iterator<Item = RawFd> {
    OWNERS
        .iter()
        .filter(|(_, owner)| owner.load(Ordering::Relaxed) != 0)
        .map(|(fd, _)| fd)
}

pub fn close_all() {
    for (fd, owner) in OWNERS.iter() {
        if owner.load(Ordering::Relaxed) != 0 && owner.swap(0, Ordering::AcqRel) != 0 {
            // SAFETY: the number was ours, and its `PrivateFd` will no longer close it.
            unsafe { rustix::io::close(fd) };
        }
    }
}
