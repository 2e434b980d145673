//! poll, select and epoll in all their forms. Time-outs are in milliseconds; negative means none.

use std::ffi::{c_int, c_short};
use std::fmt;

use libc::{epoll_event, pollfd, sigset_t, timespec, timeval};

use super::{Fd, Ret, plain_calls, status};

/// Readiness. poll and epoll give these bits the same values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Events(pub c_int);

pub const IN: c_int = libc::EPOLLIN;
pub const PRI: c_int = libc::EPOLLPRI;
pub const OUT: c_int = libc::EPOLLOUT;
pub const ERR: c_int = libc::EPOLLERR;
pub const HUP: c_int = libc::EPOLLHUP;
pub const RDHUP: c_int = libc::EPOLLRDHUP;
pub const ALL: c_int = IN | PRI | OUT | RDHUP | libc::EPOLLRDNORM | libc::EPOLLWRNORM;

impl Events {
    pub fn any(self, of: c_int) -> bool {
        self.0 & of != 0
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names =
            "IN PRI OUT ERR HUP NVAL RDNORM RDBAND WRNORM WRBAND MSG 11 12 RDHUP".split(' ');
        let set = names.enumerate().filter(|(bit, _)| self.any(1 << bit));
        write!(
            f,
            "{:#x}<{}>",
            self.0,
            set.map(|(_, name)| name).collect::<Vec<_>>().join("|")
        )
    }
}

fn as_timespec(ms: c_int) -> Option<timespec> {
    let ms = i64::from(ms);
    (ms >= 0).then_some(timespec {
        tv_sec: ms / 1000,
        tv_nsec: ms % 1000 * 1_000_000,
    })
}

pub fn as_timeval(ms: c_int) -> timeval {
    let ms = i64::from(ms);
    timeval {
        tv_sec: ms / 1000,
        tv_usec: ms % 1000 * 1000,
    }
}

mod c {
    use super::*;
    unsafe extern "C" {
        pub fn ppoll(
            fds: *mut pollfd,
            len: usize,
            timeout: Option<&timespec>,
            mask: Option<&sigset_t>,
        ) -> c_int;
        pub fn __poll_chk(fds: *mut pollfd, len: usize, ms: c_int, room: usize) -> c_int;
        pub fn __ppoll_chk(
            fds: *mut pollfd,
            len: usize,
            timeout: Option<&timespec>,
            mask: Option<&sigset_t>,
            room: usize,
        ) -> c_int;
        pub fn select(
            limit: c_int,
            read: &mut Set,
            write: &mut Set,
            except: &mut Set,
            timeout: Option<&mut timeval>,
        ) -> c_int;
        pub fn pselect(
            limit: c_int,
            read: &mut Set,
            write: &mut Set,
            except: &mut Set,
            timeout: Option<&timespec>,
            mask: Option<&sigset_t>,
        ) -> c_int;
        pub fn epoll_pwait(
            set: Fd,
            events: *mut epoll_event,
            len: c_int,
            ms: c_int,
            mask: Option<&sigset_t>,
        ) -> c_int;
        pub fn epoll_pwait2(
            set: Fd,
            events: *mut epoll_event,
            len: c_int,
            timeout: Option<&timespec>,
            mask: Option<&sigset_t>,
        ) -> c_int;
    }
}

pub type Interest<'a> = &'a [(Fd, c_int)];
pub type Polled = Ret<(c_int, Vec<Events>)>;

fn poll_with(interest: Interest, call: impl FnOnce(&mut [pollfd]) -> c_int) -> Polled {
    // The call must overwrite `revents`.
    let entry = |&(fd, events): &(Fd, c_int)| pollfd {
        fd,
        events: events as c_short,
        revents: 0x3ff,
    };
    let mut fds: Vec<_> = interest.iter().map(entry).collect();
    let ready = status(call(&mut fds))?;
    Ok((
        ready,
        fds.iter().map(|fd| Events(fd.revents.into())).collect(),
    ))
}

pub fn poll(interest: Interest, ms: c_int) -> Polled {
    // SAFETY: the pointer and length are a slice's.
    poll_with(interest, |fds| unsafe {
        libc::poll(fds.as_mut_ptr(), fds.len() as u64, ms)
    })
}

pub fn ppoll(interest: Interest, ms: c_int, mask: Option<&sigset_t>) -> Polled {
    // SAFETY: the pointer and length are a slice's.
    poll_with(interest, |fds| unsafe {
        c::ppoll(fds.as_mut_ptr(), fds.len(), as_timespec(ms).as_ref(), mask)
    })
}

pub fn poll_chk(interest: Interest, ms: c_int) -> Polled {
    // SAFETY: the pointer and lengths are a slice's.
    poll_with(interest, |fds| unsafe {
        c::__poll_chk(fds.as_mut_ptr(), fds.len(), ms, size_of_val(fds))
    })
}

pub fn ppoll_chk(interest: Interest, ms: c_int) -> Polled {
    // SAFETY: the pointer and lengths are a slice's.
    poll_with(interest, |fds| unsafe {
        c::__ppoll_chk(
            fds.as_mut_ptr(),
            fds.len(),
            as_timespec(ms).as_ref(),
            None,
            size_of_val(fds),
        )
    })
}

/// Four times an `fd_set`: programs with many descriptors allocate larger ones.
type Set = [u64; 64];

/// select's three sets, shown as the IN, OUT and PRI of each descriptor asked about.
fn select_with(interest: Interest, call: impl FnOnce(c_int, &mut [Set; 3]) -> c_int) -> Polled {
    const KINDS: [c_int; 3] = [IN, OUT, PRI];
    let mut sets = [[0; 64]; 3];
    for &(fd, events) in interest {
        for (set, kind) in sets.iter_mut().zip(KINDS) {
            set[fd as usize / 64] |= u64::from(events & kind != 0) << (fd % 64);
        }
    }
    let limit = interest.iter().map(|&(fd, _)| fd + 1).max().unwrap_or(0);
    let ready = status(call(limit, &mut sets))?;
    let events = |&(fd, _): &(Fd, c_int)| {
        let member = sets
            .iter()
            .zip(KINDS)
            .filter(|(set, _)| set[fd as usize / 64] >> (fd % 64) & 1 != 0);
        Events(member.map(|(_, kind)| kind).sum())
    };
    Ok((ready, interest.iter().map(events).collect()))
}

/// select, which leaves the time that it did not use in `timeout`.
pub fn select_timed(interest: Interest, timeout: Option<&mut timeval>) -> Polled {
    // SAFETY: `select_with` indexed the sets by every descriptor below `limit`.
    select_with(interest, |limit, [r, w, e]| unsafe {
        c::select(limit, r, w, e, timeout)
    })
}

pub fn select(interest: Interest, ms: c_int) -> Polled {
    select_timed(interest, (ms >= 0).then_some(&mut as_timeval(ms)))
}

pub fn pselect(interest: Interest, ms: c_int, mask: Option<&sigset_t>) -> Polled {
    // SAFETY: `select_with` indexed the sets by every descriptor below `limit`.
    select_with(interest, |limit, [r, w, e]| unsafe {
        c::pselect(limit, r, w, e, as_timespec(ms).as_ref(), mask)
    })
}

plain_calls! {
    fn epoll_create(size: c_int);
    fn epoll_create1(flags: c_int);
}

pub fn epoll_ctl(set: Fd, operation: c_int, fd: Fd, events: c_int, tag: u64) -> Ret {
    plain_calls! { fn epoll_ctl(set: Fd, operation: c_int, fd: Fd, event: Option<&epoll_event>); }
    let event = epoll_event {
        events: events as u32,
        u64: tag,
    };
    epoll_ctl(
        set,
        operation,
        fd,
        (operation != libc::EPOLL_CTL_DEL).then_some(&event),
    )
}

/// A new epoll set in which each descriptor's tag is its place in `interest`.
pub fn epoll_of(interest: Interest) -> Fd {
    let set = epoll_create1(libc::EPOLL_CLOEXEC).unwrap();
    for (tag, &(fd, events)) in (0..).zip(interest) {
        epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, events, tag).unwrap();
    }
    set
}

/// Events by tag, sorted: epoll promises no order.
pub type Tagged = Ret<Vec<(u64, Events)>>;

fn epoll_in_order(most: c_int, call: impl FnOnce(*mut epoll_event) -> c_int) -> Tagged {
    let mut events = vec![epoll_event { events: 0, u64: 0 }; most.max(1) as usize];
    let ready = status(call(events.as_mut_ptr()))? as usize;
    let tagged = events[..ready]
        .iter()
        .map(|e| (e.u64, Events(e.events as c_int)));
    Ok(tagged.collect())
}

fn epoll_with(most: c_int, call: impl FnOnce(*mut epoll_event) -> c_int) -> Tagged {
    let mut tagged = epoll_in_order(most, call)?;
    tagged.sort_by_key(|&(tag, _)| tag);
    Ok(tagged)
}

const MOST_EVENTS: c_int = 64;

pub fn epoll_wait_for_most(set: Fd, most: c_int, ms: c_int) -> Tagged {
    // SAFETY: the buffer holds `most` events.
    epoll_with(most, |events| unsafe {
        libc::epoll_wait(set, events, most, ms)
    })
}

/// The other waits sort their events by tag.
pub fn epoll_wait_in_order(set: Fd, ms: c_int) -> Tagged {
    // SAFETY: the buffer holds that many events.
    epoll_in_order(MOST_EVENTS, |events| unsafe {
        libc::epoll_wait(set, events, MOST_EVENTS, ms)
    })
}

pub fn epoll_wait(set: Fd, ms: c_int) -> Tagged {
    epoll_wait_for_most(set, MOST_EVENTS, ms)
}

pub fn epoll_pwait(set: Fd, ms: c_int, mask: Option<&sigset_t>) -> Tagged {
    // SAFETY: the buffer holds that many events.
    epoll_with(MOST_EVENTS, |events| unsafe {
        c::epoll_pwait(set, events, MOST_EVENTS, ms, mask)
    })
}

pub fn epoll_pwait2(set: Fd, ms: c_int, mask: Option<&sigset_t>) -> Tagged {
    // SAFETY: the buffer holds that many events.
    epoll_with(MOST_EVENTS, |events| unsafe {
        c::epoll_pwait2(set, events, MOST_EVENTS, as_timespec(ms).as_ref(), mask)
    })
}
