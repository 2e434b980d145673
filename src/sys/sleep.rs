//! The two ways in which a program's thread sleeps inside sdpx. Both end at once for a signal
//! that was put off, and both are cancellation points.

use std::ffi::c_long;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{Critical, real, signals};

/// A futex always has a time-out: only then does the kernel never restart it after a handler.
const LONGEST: Duration = Duration::from_secs(86_400);

/// Where the kernel finds the time-out, or `None` if a signal is already waiting.
fn timeout(critical: &Critical, deadline: Option<Instant>) -> Option<*mut libc::timespec> {
    let left = deadline.map_or(LONGEST, |at| {
        at.saturating_duration_since(Instant::now()).min(LONGEST)
    });
    let slot = critical.state.timeout.get();
    // SAFETY: only this thread and its signal handlers touch the slot.
    unsafe {
        slot.write_volatile(libc::timespec {
            tv_sec: left.as_secs() as _,
            tv_nsec: left.subsec_nanos().into(),
        })
    };
    (!critical.signalled()).then_some(slot)
}

/// Has no destructors, so that cancellation can unwind from any of its instructions.
#[inline(never)]
unsafe fn cancellable(number: c_long, [a, b, c, d, e]: [usize; 5]) -> c_long {
    let kind = real::set_cancel_type(real::CANCEL_ASYNCHRONOUS);
    // SAFETY: the caller vouches for the call.
    let result = unsafe { real::syscall(number, a as _, b as _, c as _, d as _, e as _, 0) };
    real::set_cancel_type(kind);
    result
}

/// Sleeps while `word` is `expected`. `INTR` means that a handler that sdpx does not wrap has run.
pub fn on_futex(
    critical: &Critical,
    word: &AtomicU32,
    expected: u32,
    deadline: Option<Instant>,
) -> Result<(), Errno> {
    let Some(timeout) = timeout(critical, deadline) else {
        return Ok(());
    };
    let arguments = [
        word.as_ptr() as usize,
        libc::FUTEX_WAIT as usize,
        expected as usize,
        timeout as usize,
        0,
    ];
    // SAFETY: the word and the time-out outlive the call.
    match real::checked(|| unsafe { cancellable(libc::SYS_futex, arguments) }) {
        Err(Errno::INTR) if !critical.signalled() => Err(Errno::INTR),
        _ => Ok(()),
    }
}

/// `ppoll`. A signal that was put off ends it, perhaps with no events.
pub fn on_descriptors(
    critical: &Critical,
    fds: &mut [libc::pollfd],
    deadline: Option<Instant>,
    mask: Option<&libc::sigset_t>,
) -> Result<usize, Errno> {
    fds.iter_mut().for_each(|fd| fd.revents = 0);
    let (first, count, start) = (fds.first().copied(), fds.len(), fds.as_mut_ptr());
    // A timer is costly, and `ppoll` is never restarted: without a deadline, a signal spoils the
    // first entry instead of the time-out.
    let (timeout, spoilable) = match deadline.is_none() && count > 0 {
        true => (
            Some(std::ptr::null_mut()),
            Some(Spoilable::new(critical, start)),
        ),
        false => (timeout(critical, deadline), None),
    };
    let mask = mask.map_or(std::ptr::null(), std::ptr::from_ref);
    let result = timeout
        .filter(|_| !critical.signalled())
        .map_or(Ok(0), |timeout| {
            let arguments = [start as usize, count, timeout as usize, mask as usize, 8];
            // SAFETY: the array, the time-out and the mask outlive the call.
            real::checked(|| unsafe { cancellable(libc::SYS_ppoll, arguments) })
        });
    drop(spoilable);
    if !critical.signalled() {
        return result;
    }
    if let Some(first) = first.filter(|first| first.fd != fds[0].fd) {
        fds[0] = first;
    }
    Ok(fds.iter().filter(|fd| fd.revents != 0).count())
}

/// Lets a signal that is put off make an entry invalid, which ends a `ppoll` before it sleeps.
struct Spoilable<'a>(&'a Critical);

impl<'a> Spoilable<'a> {
    fn new(critical: &'a Critical, entry: *mut libc::pollfd) -> Self {
        critical.state.spoilable.set(entry);
        Self(critical)
    }
}

impl Drop for Spoilable<'_> {
    fn drop(&mut self) {
        self.0.state.spoilable.set(std::ptr::null_mut());
    }
}

/// Runs the handlers that were put off in a wait, under the mask that the wait has. A signal in that
/// mask counts as having come before the wait, and does not interrupt it.
pub fn run_handlers(critical: &Critical, mask: Option<&libc::sigset_t>) -> Result<(), Errno> {
    if critical.state.deferred.get() & !mask.map_or(0, signals::bits) == 0 {
        critical.outside(|| ());
        return Ok(());
    }
    critical.outside(|| {
        if let Some(mask) = mask {
            let mut zero = libc::timespec {
                tv_sec: 0,
                tv_nsec: 0,
            };
            // SAFETY: no descriptors, and the time-out and the mask outlive the call.
            unsafe {
                real::syscall(
                    libc::SYS_ppoll,
                    0,
                    0,
                    &raw mut zero as _,
                    std::ptr::from_ref(mask) as _,
                    8,
                    0,
                )
            };
        }
    });
    Err(Errno::INTR)
}
