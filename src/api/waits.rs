//! `poll`, `select` and `epoll`.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{epoll_event, pollfd, sigset_t};
use rustix::io::Errno;

use super::{descriptors, finish, lifecycle};
use crate::socket::table::SOCKETS;
use crate::sys::per_process::is_vfork_child;
use crate::sys::{Critical, real};
use crate::wait::epoll::{Change, EpollSet, SETS};
use crate::wait::{FdSets, Patience};

pub fn from_milliseconds(timeout: c_int) -> Result<Patience, Errno> {
    Ok(Patience::new(
        u64::try_from(timeout).ok().map(Duration::from_millis),
    ))
}

/// # Safety
/// `timeout` is null or valid.
pub unsafe fn from_timespec(timeout: *const libc::timespec) -> Result<Patience, Errno> {
    // SAFETY: the caller's promise.
    match unsafe { timeout.as_ref() }.map(|timeout| (timeout.tv_sec, timeout.tv_nsec)) {
        None => Ok(Patience::Endless),
        Some((seconds @ 0.., nanos @ 0..1_000_000_000)) => Ok(Patience::new(Some(Duration::new(
            seconds as u64,
            nanos as u32,
        )))),
        Some(_) => Err(Errno::INVAL),
    }
}

#[inline]
fn is_followed(fd: RawFd) -> bool {
    SOCKETS.get(fd).is_some() || SETS.get(fd).is_some()
}

/// Whether a `poll` concerns sdpx.
///
/// # Safety
/// As `poll`.
#[inline]
pub unsafe fn polls_ours(fds: *const pollfd, count: libc::nfds_t) -> bool {
    !fds.is_null()
        && count <= crate::sys::MAX_DESCRIPTORS as libc::nfds_t
        && lifecycle::is_active()
        // SAFETY: the caller's promise.
        && (0..count as usize).any(|index| is_followed(unsafe { (*fds.add(index)).fd }))
}

/// # Safety
/// As `ppoll`, and [`polls_ours`] has said yes.
#[inline]
pub unsafe fn poll(
    fds: *mut pollfd,
    count: libc::nfds_t,
    patience: Result<Patience, Errno>,
    mask: *const sigset_t,
    own: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let (fds, mask) = unsafe {
        (
            std::slice::from_raw_parts_mut(fds, count as usize),
            mask.as_ref(),
        )
    };
    if let Ok(mut patience) = patience
        && let Some(critical) = Critical::enter_from_program()
    {
        real::test_cancel();
        let result = crate::wait::poll(&critical, fds, &mut patience, mask);
        return finish(critical, result) as c_int;
    }
    own()
}

/// Programs pass their descriptor limit with sets of the usual size. They get away with it because
/// the kernel reads no further than its table goes, and our descriptors make that table longer.
fn bounded(count: c_int) -> c_int {
    const USUAL: c_int = libc::FD_SETSIZE as c_int;
    if count <= USUAL || !lifecycle::is_active() || descriptors::is_programs(count - 1) {
        return count;
    }
    let _critical = Critical::enter();
    let open = crate::sys::contained(crate::sys::procfs::own_descriptors).unwrap_or_default();
    let highest = open
        .into_iter()
        .filter(|&fd| fd >= USUAL && descriptors::is_programs(fd))
        .max();
    count.min(highest.map_or(USUAL, |fd| fd + 1))
}

/// # Safety
/// As `select`.
pub unsafe fn select(
    count: c_int,
    sets: [*mut libc::fd_set; 3],
    timeout: *mut libc::timeval,
    own: impl FnOnce(c_int) -> c_int,
) -> c_int {
    let count = bounded(count);
    let own = || own(count);
    // SAFETY: the caller's promise.
    let mut patience =
        match unsafe { timeout.as_ref() }.map(|timeout| (timeout.tv_sec, timeout.tv_usec)) {
            None => Patience::Endless,
            Some((seconds @ 0.., micros @ 0..)) => Patience::new(Some(
                Duration::from_secs(seconds as u64)
                    .saturating_add(Duration::from_micros(micros as u64)),
            )),
            Some(_) => return own(),
        };
    // SAFETY: the caller's promise.
    let Some(result) = (unsafe { select_if_ours(count, sets, &mut patience, std::ptr::null()) })
    else {
        return own();
    };
    // SAFETY: the caller's promise. Linux leaves the time that was not used.
    if let (Some(timeout), Patience::Until(_)) = (unsafe { timeout.as_mut() }, patience) {
        let left = patience.left().unwrap_or_default();
        (timeout.tv_sec, timeout.tv_usec) = (left.as_secs() as _, left.subsec_micros().into());
    }
    result
}

/// # Safety
/// As `pselect`.
pub unsafe fn pselect(
    count: c_int,
    sets: [*mut libc::fd_set; 3],
    timeout: *const libc::timespec,
    mask: *const sigset_t,
    own: impl FnOnce(c_int) -> c_int,
) -> c_int {
    let count = bounded(count);
    let own = || own(count);
    // SAFETY: the caller's promise.
    unsafe {
        from_timespec(timeout)
            .ok()
            .and_then(|mut patience| select_if_ours(count, sets, &mut patience, mask))
    }
    .unwrap_or_else(own)
}

/// # Safety
/// As `pselect`.
unsafe fn select_if_ours(
    count: c_int,
    sets: [*mut libc::fd_set; 3],
    patience: &mut Patience,
    mask: *const sigset_t,
) -> Option<c_int> {
    if !lifecycle::is_active() {
        return None;
    }
    let count = usize::try_from(count).ok()?;
    // SAFETY: the caller's promise.
    let (sets, mask) = unsafe { (FdSets::new(count, sets), mask.as_ref()) };
    sets.entries().find(|entry| is_followed(entry.fd))?;
    let critical = Critical::enter_from_program()?;
    real::test_cancel();
    let result = crate::wait::select(&critical, &sets, patience, mask);
    Some(finish(critical, result) as c_int)
}

/// `epoll_create` has returned `fd`.
pub fn epoll_created(fd: RawFd) -> RawFd {
    if fd >= 0
        && lifecycle::is_active()
        && let Some(_critical) = Critical::enter_from_program()
        && !is_vfork_child()
    {
        descriptors::forget_stale(fd);
        EpollSet::add(fd);
    }
    fd
}

/// # Safety
/// As `epoll_ctl`.
#[inline]
pub unsafe fn epoll_control(
    set_fd: RawFd,
    operation: c_int,
    fd: RawFd,
    event: *mut epoll_event,
    own: impl FnOnce() -> c_int,
) -> c_int {
    let Some(critical) = is_followed(fd).then(Critical::enter_from_program).flatten() else {
        return own();
    };
    // SAFETY: the caller's promise; the kernel too ignores the event of a deletion.
    let event = || unsafe { event.as_ref() }.copied();
    let change = match operation {
        libc::EPOLL_CTL_DEL => Some(Change::Delete),
        libc::EPOLL_CTL_ADD => event().map(Change::Add),
        libc::EPOLL_CTL_MOD => event().map(Change::Modify),
        _ => None,
    };
    if let (Some(inner), Some(Change::Add(_))) = (SETS.get(fd), change) {
        inner.expose();
    }
    let set = || {
        SETS.get(set_fd)
            .or_else(|| crate::sys::procfs::is_epoll(set_fd).then(|| EpollSet::add(set_fd))?)
    };
    if let (Some(socket), Some(change)) = (SOCKETS.get(fd), change)
        && let Some(set) = set()
    {
        let result = set.control(fd, socket, change);
        return finish(critical, result.map(|()| 0)) as c_int;
    }
    drop(critical);
    let result = own();
    if result == 0 {
        super::leave_to_kernel(fd, crate::report::Reason::WaitsPastLibc);
    }
    result
}

/// # Safety
/// As `epoll_pwait`.
#[inline]
pub unsafe fn epoll_wait(
    fd: RawFd,
    events: *mut epoll_event,
    count: c_int,
    patience: Result<Patience, Errno>,
    mask: *const sigset_t,
    own: impl FnOnce() -> c_int,
) -> c_int {
    if let (Some(set), Ok(patience), 1.., false) = (SETS.get(fd), patience, count, events.is_null())
        && let Some(critical) = Critical::enter_from_program()
    {
        // SAFETY: the caller's promise.
        let (events, mask) = unsafe {
            (
                std::slice::from_raw_parts_mut(events.cast(), count as usize),
                mask.as_ref(),
            )
        };
        let result = set.wait(&critical, fd, events, patience, mask, || real::checked(own));
        return finish(critical, result) as c_int;
    }
    own()
}
