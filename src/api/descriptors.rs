//! Closing, duplicating and passing descriptors.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, RawFd};

use rustix::io::Errno;

use super::{enter, fail, lifecycle, processes};
use crate::config::{Policy, Role};
use crate::report::Reason;
use crate::socket::Kind;
use crate::socket::table::{self, SOCKETS};
use crate::sys::per_process::is_vfork_child;
use crate::sys::private_fd::{self, is_private};
use crate::sys::{Critical, tcp};
use crate::wait::epoll::SETS;

#[inline]
fn concerns_us(fd: RawFd) -> bool {
    SOCKETS.get(fd).is_some() || SETS.get(fd).is_some() || is_private(fd)
}

/// Whether the program has this descriptor open.
pub(super) fn is_programs(fd: RawFd) -> bool {
    // SAFETY: the number is only asked about.
    fd >= 0
        && !is_private(fd)
        && rustix::io::fcntl_getfd(unsafe { BorrowedFd::borrow_raw(fd) }).is_ok()
}

/// The kernel has given the program a number. Anything that the tables still say of it was closed
/// past the hooks.
pub(super) fn forget_stale(fd: RawFd) {
    if !concerns_us(fd) || is_vfork_child() {
        return;
    }
    if let Some(socket) = SOCKETS.remove(fd) {
        socket.lose_descriptor(fd);
    }
    if let Some(set) = SETS.remove(fd) {
        set.close_descriptor(fd);
    }
}

/// Lets go of a descriptor that the kernel is about to close.
pub(super) fn release(fd: RawFd) {
    if let Some(socket) = SOCKETS.remove(fd) {
        socket.close_descriptor(fd);
    }
    if let Some(set) = SETS.remove(fd) {
        set.close_descriptor(fd);
    }
}

/// `close`, and `fclose` of a stream on `fd`.
#[inline]
pub fn close(fd: RawFd, own: impl FnOnce() -> c_int) -> c_int {
    if concerns_us(fd)
        && let Some(_critical) = Critical::enter_from_program()
    {
        if is_private(fd) {
            return fail(Errno::BADF);
        } else if !is_vfork_child() {
            release(fd);
        }
    }
    own()
}

/// `close_range`. `own` is called for each stretch that holds no descriptor of ours.
pub fn close_range(
    mut first: c_uint,
    last: c_uint,
    flags: c_uint,
    own: impl Fn(c_uint, c_uint) -> c_int,
) -> c_int {
    let closes = first <= last && flags & !libc::CLOSE_RANGE_UNSHARE == 0 && lifecycle::is_active();
    let Some(_critical) = closes.then(Critical::enter_from_program).flatten() else {
        return own(first, last);
    };
    let range = first..=last;
    if !is_vfork_child() {
        let followed = SOCKETS
            .iter()
            .map(|(fd, _)| fd)
            .chain(SETS.iter().map(|(fd, _)| fd));
        followed
            .filter(|&fd| range.contains(&(fd as c_uint)))
            .for_each(release);
    }
    for private in private_fd::all()
        .map(|fd| fd as c_uint)
        .filter(|fd| range.contains(fd))
    {
        if first < private && own(first, private - 1) != 0 {
            return -1;
        }
        first = private + 1;
    }
    if first <= last { own(first, last) } else { 0 }
}

/// `dup` and `F_DUPFD`, or with a `target`, `dup2` and `dup3`.
pub fn duplicate(fd: RawFd, target: Option<RawFd>, own: impl FnOnce() -> c_int) -> c_int {
    let matters = lifecycle::is_active() && target != Some(fd);
    let Some(critical) = matters.then(Critical::enter_from_program).flatten() else {
        return own();
    };
    if is_private(fd) {
        return fail(Errno::BADF);
    }
    let socket = SOCKETS.get(fd);
    if (concerns_us(fd) || target.is_some_and(concerns_us)) && is_vfork_child() {
        socket
            .iter()
            .for_each(|socket| socket.hand_over_from_vfork_child());
        return own();
    }
    let _alone = target
        .filter(|&target| is_private(target))
        .map(|_| processes::be_alone(Reason::Resources));
    if let Some(target) = target.filter(|&target| concerns_us(target) && is_programs(fd)) {
        release(target);
    }
    // Closing the target may linger.
    let copy = critical.outside(own);
    if copy >= 0 {
        forget_stale(copy);
        if let Some(socket) = socket.filter(|socket| SOCKETS.holds(fd, socket)) {
            if SOCKETS.insert(copy, socket) {
                socket.add_descriptor(copy);
            } else {
                socket.pin(Reason::Resources);
            }
            // While it is there, the stream does not upgrade again.
            if copy <= libc::STDERR_FILENO {
                socket.return_now(Reason::Stdio);
            }
        } else if let Some(set) = SETS.get(fd).filter(|set| SETS.insert(copy, set)) {
            set.add_descriptor(copy);
        }
    }
    copy
}

/// The descriptor is about to be sent to another process.
pub(super) fn pass_on(fd: RawFd) {
    if let Some((_critical, socket)) = enter(fd) {
        socket.pin(Reason::HandedOver);
        socket.begin_hand_over();
    } else if let Some(set) = SETS.get(fd)
        && let Some(_critical) = Critical::enter_from_program()
    {
        set.expose();
    }
}

/// Adopts what the program was started with. Sockets past the usual limit stay on TCP.
pub(super) fn adopt_inherited() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let numbers = 0..limit.unwrap_or(u64::MAX).min(libc::FD_SETSIZE as u64) as RawFd;
    // One `poll` tells which are open, far quicker than /proc does.
    let mut probes: Vec<_> = numbers
        .map(|fd| libc::pollfd {
            fd,
            events: 0,
            revents: 0,
        })
        .collect();
    // SAFETY: the array outlives the call.
    if unsafe { libc::poll(probes.as_mut_ptr(), probes.len() as _, 0) } >= 0 {
        probes
            .iter()
            .filter(|probe| probe.revents != libc::POLLNVAL)
            .for_each(|probe| adopt(probe.fd));
    }
}

/// Starts to follow a descriptor that came from another program, if it is a TCP socket.
pub(super) fn adopt(fd: RawFd) {
    forget_stale(fd);
    // SAFETY: the program holds the descriptor.
    let socket = unsafe { BorrowedFd::borrow_raw(fd) };
    if !tcp::is_tcp(socket) {
        return;
    }
    // Two numbers for one socket must share its state.
    let inode = |fd| rustix::fs::fstat(fd).map(|status| status.st_ino).ok();
    let twin = SOCKETS.iter().find(|&(other, twin)| {
        // SAFETY: the table's descriptors are the program's.
        twin.may_have_twin() && inode(unsafe { BorrowedFd::borrow_raw(other) }) == inode(socket)
    });
    if let Some((_, twin)) = twin {
        if SOCKETS.insert(fd, twin) {
            twin.add_descriptor(fd);
        }
        return;
    }
    let kind = if tcp::option::<c_int>(socket, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Ok(1) {
        Kind::Listener(super::sockets::policy(
            Role::Server,
            tcp::local_address(socket).ok(),
        ))
    } else if tcp::Endpoints::of(socket).is_ok() {
        Kind::Stream(None, Policy::Prefer)
    } else {
        Kind::Unconnected
    };
    if let Some(adopted) = table::add(fd, kind, false) {
        adopted.note_inherited();
        if let Some(reason) = super::options::inherited_obstacle(socket) {
            adopted.pin_soon(reason);
        }
    }
}
