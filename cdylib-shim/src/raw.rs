//! libc's `syscall`, by which programs make the same calls under their numbers.

use std::ffi::{c_int, c_long, c_uint};
use std::ptr::null;

use libc::*;
use sdpx_core::api::waits::{from_milliseconds, from_timespec};
use sdpx_core::api::{
    descriptors, io, leave_to_kernel, lifecycle, messages, options, processes, sockets, waits,
};
use sdpx_core::report::Reason;
use sdpx_core::sys::{Buffers, Critical, real};

use crate::io::unless_empty;
use crate::processes::{before_clone, prctl_call};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    // SAFETY: the program vouches for the arguments as it would to libc.
    unsafe {
        if number == SYS_futex
            || !lifecycle::is_active()
            || Critical::enter_from_program().is_none()
        {
            return real::syscall(number, a, b, c, d, e, f);
        }
        dispatch(number, [a, b, c, d, e, f])
    }
}

/// # Safety
/// As the system call.
#[expect(non_upper_case_globals, reason = "the kernel's names")]
unsafe fn dispatch(number: c_long, [a, b, c, d, e, f]: [c_long; 6]) -> c_long {
    let fd = a as c_int;
    // SAFETY: each arm passes the program's own arguments to the function for that call.
    unsafe {
        let with = |a, b| real::syscall(number, a, b, c, d, e, f);
        let (int, size) = (|| with(a, b) as c_int, || with(a, b) as isize);
        let with_first = |first: c_int| with(first.into(), b) as c_int;
        let single = || Buffers::single(b as _, c as usize);
        let vector = || unless_empty(Buffers::vector(b as _, c as usize));
        let after = |before: &dyn Fn()| {
            before();
            with(a, b)
        };
        match number {
            SYS_read => io::receive(fd, || unless_empty(single()), 0, size) as _,
            SYS_readv => io::receive(fd, vector, 0, size) as _,
            SYS_recvfrom => messages::receive_from(fd, single(), d as _, e as _, f as _, size) as _,
            SYS_recvmsg => messages::receive(fd, b as _, c as _, size) as _,
            SYS_recvmmsg => messages::receive_batch(fd, b as _, c as _, d as _, e as _, int).into(),
            SYS_write => io::send(fd, single, 0, size) as _,
            SYS_writev => io::send(fd, vector, 0, size) as _,
            SYS_sendto => io::send(fd, single, d as _, size) as _,
            SYS_sendmsg => messages::send(fd, b as _, c as _, size) as _,
            SYS_sendmmsg => messages::send_batch(fd, b as _, c as _, d as _, int).into(),
            SYS_sendfile => io::send_file(fd, b as _, c as _, d as _, size) as _,
            SYS_splice => after(&|| {
                [fd, c as c_int]
                    .into_iter()
                    .for_each(|fd| leave_to_kernel(fd, Reason::KernelOnlyCall("splice")))
            }),
            SYS_preadv2 | SYS_pwritev2 => {
                after(&|| leave_to_kernel(fd, Reason::KernelOnlyCall("preadv2 or pwritev2")))
            }

            SYS_close => descriptors::close(fd, int).into(),
            SYS_close_range => {
                descriptors::close_range(a as c_uint, b as c_uint, c as c_uint, |first, last| {
                    with(first.into(), last.into()) as c_int
                })
                .into()
            }
            SYS_dup => descriptors::duplicate(fd, None, int).into(),
            SYS_dup2 | SYS_dup3 => descriptors::duplicate(fd, Some(b as _), int).into(),
            SYS_fcntl => options::fcntl(fd, b as _, c as _, int).into(),
            SYS_ioctl => options::ioctl(fd, b as _, c as _, int).into(),

            SYS_socket => sockets::socket(a as _, b as _, c as _, with_first).into(),
            SYS_listen => sockets::listen(fd, int).into(),
            SYS_accept | SYS_accept4 => sockets::accepted(fd, int()).into(),
            SYS_connect => sockets::connect(fd, b as _, c as _, int).into(),
            SYS_shutdown => sockets::shutdown(fd, b as _, int).into(),
            SYS_setsockopt => options::set(fd, b as _, c as _, d as _, e as _, int).into(),
            SYS_getsockopt => options::get(fd, b as _, c as _, d as _, e as _, int).into(),

            SYS_poll if waits::polls_ours(a as _, b as _) => {
                waits::poll(a as _, b as _, from_milliseconds(c as _), null(), int).into()
            }
            SYS_ppoll if waits::polls_ours(a as _, b as _) => {
                waits::poll(a as _, b as _, from_timespec(c as _), d as _, int).into()
            }
            SYS_select => waits::select(fd, [b as _, c as _, d as _], e as _, with_first).into(),
            SYS_pselect6 => {
                let mask = (f as *const *const sigset_t)
                    .as_ref()
                    .map_or(null(), |mask| *mask);
                waits::pselect(fd, [b as _, c as _, d as _], e as _, mask, with_first).into()
            }
            SYS_epoll_create | SYS_epoll_create1 => waits::epoll_created(int()).into(),
            SYS_epoll_ctl => waits::epoll_control(fd, b as _, c as _, d as _, int).into(),
            SYS_epoll_wait => {
                waits::epoll_wait(fd, b as _, c as _, from_milliseconds(d as _), null(), int).into()
            }
            SYS_epoll_pwait => {
                waits::epoll_wait(fd, b as _, c as _, from_milliseconds(d as _), e as _, int).into()
            }
            SYS_epoll_pwait2 => {
                waits::epoll_wait(fd, b as _, c as _, from_timespec(d as _), e as _, int).into()
            }

            SYS_execve | SYS_execveat => after(&processes::before_exec),
            SYS_exit_group => after(&processes::before_exit),
            SYS_fork => after(&|| before_clone(0)),
            SYS_clone => after(&|| before_clone(a as c_int)),
            SYS_clone3 => after(&|| {
                before_clone(
                    (a as *const c_int)
                        .as_ref()
                        .map_or(CLONE_VM, |flags| *flags),
                )
            }),
            SYS_seccomp
                if matches!(
                    a as c_uint,
                    SECCOMP_SET_MODE_STRICT | SECCOMP_SET_MODE_FILTER
                ) =>
            {
                after(&processes::retire)
            }
            SYS_prctl => prctl_call(a as c_int, || with(a, b)),
            SYS_setuid
            | SYS_setgid
            | SYS_setreuid
            | SYS_setregid
            | SYS_setresuid
            | SYS_setresgid
            | SYS_setgroups
            | SYS_capset
            | SYS_unshare
            | SYS_setns
            | SYS_landlock_restrict_self => processes::alone(|| with(a, b)),
            SYS_io_uring_setup if !processes::allows_io_uring() => {
                real::set_errno(ENOSYS);
                -1
            }
            _ => with(a, b),
        }
    }
}
