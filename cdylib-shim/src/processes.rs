//! Processes, programs, identities and signal handlers.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use libc::sighandler_t;
use sdpx_core::api::{lifecycle, processes};

/// Ours must be the first, so that they run closest to the fork: other libraries' handlers use
/// the hooks, and take locks that their threads hold while they use them.
pub fn register_fork_handlers() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Ordering::Relaxed) {
        // SAFETY: called once, with functions of a library that is never unloaded. The allocator's
        // come first since the others allocate.
        unsafe {
            dlmalloc::enable_alloc_after_fork();
            libc::pthread_atfork(
                Some(processes::before_fork),
                Some(processes::after_fork_in_parent),
                Some(processes::after_fork_in_child),
            );
        }
    }
}

/// A thread, or a `vfork` child, shares our tables. Any other clone would take them for its own.
pub fn before_clone(flags: c_int) {
    if flags & libc::CLONE_VM == 0 {
        processes::retire();
    }
}

pub fn prctl_call<R>(operation: c_int, own: impl FnOnce() -> R) -> R {
    match operation {
        libc::PR_SET_SECCOMP => processes::retire(),
        // These change one thread's rights, and ours must not keep what the program gives up.
        libc::PR_SET_KEEPCAPS
        | libc::PR_CAPBSET_DROP
        | libc::PR_SET_SECUREBITS
        | libc::PR_CAP_AMBIENT => return processes::alone(own),
        _ => {}
    }
    own()
}

variadic_hooks!(execl | execle | execlp | execv | execve | execvp | execvpe | fexecve | execveat => |_, _| processes::before_exec());
variadic_hooks!(system | popen | posix_spawn | posix_spawnp | pidfd_spawn | pidfd_spawnp => |_, _| processes::before_spawn());
variadic_hooks!(_exit | _Exit | quick_exit => |_, _| processes::before_exit());
variadic_hooks!(pthread_exit => |_, _| processes::before_thread_exit());
variadic_hooks!(pthread_cancel => |_, _| sdpx_core::sys::real::note_cancellation());
variadic_hooks!(clone | __clone => |_, flags| before_clone(flags));
variadic_hooks!(__register_atfork => |_, _| register_fork_handlers());
variadic_hooks!(longjmp | _longjmp | siglongjmp | __longjmp_chk => |_, _| lifecycle::before_long_jump());
variadic_hooks!(fork | __fork | forkpty => |_, _| processes::before_fork_handlers());
variadic_hooks!(_Fork => |_, _| processes::retire());

hooks! {
    fn [posix_spawn_file_actions_adddup2](actions: *mut c_void, fd: c_int, target: c_int) -> c_int = |own, _| {
        processes::before_spawn_duplicate(fd);
        own()
    };
    fn [daemon](keeps_folder: c_int, keeps_stdio: c_int) -> c_int = |own, _| processes::daemon(own);

    fn [setuid | setgid | seteuid | setegid | setfsuid | setfsgid | unshare](first: c_int) -> c_int = |own, _| processes::alone(own);
    fn [setreuid | setregid | setns](first: c_int, second: c_int) -> c_int = |own, _| processes::alone(own);
    fn [setresuid | setresgid](real: c_int, effective: c_int, saved: c_int) -> c_int = |own, _| processes::alone(own);
    fn [setgroups](count: usize, groups: *const c_void) -> c_int = |own, _| processes::alone(own);
    fn [initgroups](user: *const c_char, group: c_int) -> c_int = |own, _| processes::alone(own);
    fn [capset](header: *mut c_void, data: *const c_void) -> c_int = |own, _| processes::alone(own);
    fn [prctl](operation: c_int, a: c_ulong, b: c_ulong, c: c_ulong, d: c_ulong) -> c_int = |own, _| prctl_call(operation, own);

    fn [getrlimit | getrlimit64 | setrlimit | setrlimit64](resource: c_int, limit: *mut c_void) -> c_int =
        |own, _| processes::with_own_limits(own);
    fn [prlimit | prlimit64](pid: c_int, resource: c_int, new: *const c_void, old: *mut c_void) -> c_int =
        |own, _| processes::with_own_limits(own);

    fn [sigaction | __sigaction](signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =
        |_, _| lifecycle::sigaction(signal, new, old);
    fn [signal | bsd_signal | ssignal | sysv_signal | __sysv_signal | sigset](number: c_int, handler: sighandler_t) -> sighandler_t =
        |own, _| lifecycle::signal(number, own);
}
