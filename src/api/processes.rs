//! New processes, new programs, and changes of identity.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, RawFd};

use rustix::io::{FdFlags, fcntl_getfd};

use super::{descriptors, enter, lifecycle};
use crate::report::Reason;
use crate::socket::service::Pause;
use crate::socket::table::SOCKETS;
use crate::socket::{self, Socket};
use crate::sys::per_process::{self, is_vfork_child};
use crate::sys::{Critical, private_fd, signals};
use crate::wait::epoll::{self, SETS};

fn enter_if_active() -> Option<Critical> {
    lifecycle::is_active()
        .then(Critical::enter_from_program)
        .flatten()
}

/// Fields drop in this order: the locks, then the stretch that puts off signals.
struct Forking {
    sockets: socket::ForkLocks,
    sets: epoll::ForkLocks,
    critical: Critical,
}

thread_local! {
    /// Holds a value only between the fork handlers. Has no destructor to register.
    static FORKING: Cell<Option<std::mem::ManuallyDrop<Forking>>> = const { Cell::new(None) };
}

/// Comes before any handler has taken the locks of the program's allocator.
pub fn before_fork_handlers() {
    crate::transport::rdma::before_fork();
}

pub extern "C" fn before_fork() {
    let critical = Critical::enter();
    let sets = epoll::ForkLocks::take();
    FORKING.set(Some(std::mem::ManuallyDrop::new(Forking {
        sockets: socket::ForkLocks::take(),
        sets,
        critical,
    })));
}

pub extern "C" fn after_fork_in_parent() {
    crate::transport::rdma::after_fork_in_parent();
    drop(FORKING.take().map(std::mem::ManuallyDrop::into_inner));
}

pub extern "C" fn after_fork_in_child() {
    per_process::after_fork_in_child();
    signals::forget_handler();
    // Or the parent's peers would not see it die while we live.
    private_fd::close_all();
    crate::sys::contained(crate::transport::rdma::after_fork_in_child);
    if let Some(Forking {
        sockets,
        sets,
        critical,
    }) = FORKING.take().map(std::mem::ManuallyDrop::into_inner)
    {
        sockets.release_in_child();
        sets.release_in_child();
        drop(critical);
    }
}

fn is_inheritable(fd: RawFd) -> bool {
    // SAFETY: the number is only asked about.
    fcntl_getfd(unsafe { BorrowedFd::borrow_raw(fd) })
        .is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Returns to TCP every stream that a new program would inherit.
fn hand_over_inheritable() {
    let sockets: Vec<&Socket> = SOCKETS
        .iter()
        .filter(|&(fd, _)| is_inheritable(fd))
        .map(|(_, socket)| socket)
        .collect();
    if is_vfork_child() {
        return sockets
            .iter()
            .for_each(|socket| socket.hand_over_from_vfork_child());
    }
    sockets.iter().for_each(|socket| socket.begin_hand_over());
    socket::settle(&sockets);
}

/// Comes before any `exec`. If that fails, the program goes on with its streams on TCP.
pub fn before_exec() {
    let Some(_critical) = enter_if_active() else {
        return;
    };
    if is_vfork_child() {
        return hand_over_inheritable();
    }
    let _pause = Pause::begin();
    hand_over_inheritable();
    socket::part_from_all(false);
}

/// `posix_spawn`, `system` and `popen`, which run no fork handlers and pass no hooks.
pub fn before_spawn() {
    if let Some(_critical) = enter_if_active() {
        hand_over_inheritable();
    }
}

/// `posix_spawn_file_actions_adddup2` makes `fd` inheritable out of our sight.
pub fn before_spawn_duplicate(fd: RawFd) {
    if let Some((_critical, socket)) = enter(fd) {
        socket.pin(Reason::HandedOver);
        socket.begin_hand_over();
    }
}

/// Comes before the process ends.
pub fn before_exit() {
    socket::release_sandboxed_custody();
    if let Some(_critical) = enter_if_active().filter(|_| !is_vfork_child()) {
        Pause::begin().make_permanent();
        socket::part_from_all(true);
    }
}

pub fn before_thread_exit() {
    if let Some(_critical) =
        enter_if_active().filter(|_| rustix::thread::gettid() == rustix::process::getpid())
    {
        socket::service::note_main_thread_ending();
    }
}

/// Leaves the process with no stream off TCP, and no thread or descriptor of ours.
pub(super) fn be_alone(reason: Reason) -> Pause {
    let pause = Pause::begin();
    pause.leave_program_alone(reason);
    pause
}

/// Runs a change of credentials or namespaces, which a second thread or an open RDMA
/// device would get in the way of. Streams may upgrade again afterwards.
pub fn alone<R>(own: impl FnOnce() -> R) -> R {
    let Some(critical) = enter_if_active().filter(|_| !is_vfork_child()) else {
        return own();
    };
    let _alone = be_alone(Reason::Sandbox);
    critical.outside(own)
}

/// Comes before a seccomp filter, under which any system call of ours could be fatal, or a new
/// process that runs no fork handlers. From then on sdpx only passes calls through.
pub fn retire() {
    let Some(_critical) = enter_if_active().filter(|_| !is_vfork_child()) else {
        return;
    };
    be_alone(Reason::Sandbox).make_permanent();
    for (fd, socket) in SOCKETS.iter() {
        socket.keep_custody_in_sandbox();
        descriptors::release(fd);
    }
    SETS.iter().for_each(|(fd, _)| descriptors::release(fd));
    lifecycle::retire();
}

/// Whether `io_uring_setup` may go ahead. libuv would send its `epoll_ctl` calls through the ring,
/// and does without one where the kernel has none. Other programs get theirs, and stay on TCP.
pub fn allows_io_uring() -> bool {
    let Some(_critical) = enter_if_active() else {
        return true;
    };
    // SAFETY: the name is a C string.
    let is_libuv = !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"uv_loop_init".as_ptr()) }.is_null();
    if !is_libuv {
        be_alone(Reason::IoPastLibc).make_permanent();
    }
    !is_libuv
}

/// A call that reads or changes the descriptor limit.
pub fn with_own_limits<R>(own: impl FnOnce() -> R) -> R {
    match enter_if_active() {
        Some(_critical) => private_fd::with_limit_steady(own),
        None => own(),
    }
}

/// `daemon`, whose parent ends without passing a hook.
pub fn daemon<R>(own: impl FnOnce() -> R) -> R {
    let result = alone(own);
    // It has also put /dev/null on the standard descriptors, unless told not to.
    if let Some(_critical) = enter_if_active() {
        // SAFETY: the numbers are only asked about.
        let is_replaced =
            |&fd: &RawFd| !crate::sys::tcp::is_tcp(unsafe { BorrowedFd::borrow_raw(fd) });
        (0..=libc::STDERR_FILENO)
            .filter(|&fd| SOCKETS.get(fd).is_some())
            .filter(is_replaced)
            .for_each(descriptors::forget_stale);
    }
    result
}
