//! Processes, credentials and signals.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::ptr::{null, null_mut};

use libc::{pid_t, rlimit, sigset_t};

use super::{Errno, Fd, Ret, c_array, plain_calls, status};

plain_calls! {
    fn kill(pid: pid_t, signal: c_int);
    fn raise(signal: c_int);
    fn daemon(keep_directory: c_int, keep_standard_descriptors: c_int);
    fn setuid(uid: libc::uid_t);
    fn setgid(gid: libc::gid_t);
    fn unshare(flags: c_int);
    fn getrlimit(resource: u32, limit: &mut rlimit);
    fn setrlimit(resource: u32, limit: &rlimit);
    fn pause();
}

unsafe extern "C" {
    pub safe fn getpid() -> pid_t;
    pub safe fn gettid() -> pid_t;
    pub safe fn geteuid() -> libc::uid_t;
    pub safe fn _exit(status: c_int) -> !;
}

#[derive(Clone, Copy)]
pub struct Child(pub pid_t);

/// Runs `body` in a forked child, which then calls `_exit`.
pub fn fork(body: impl FnOnce()) -> Child {
    // SAFETY: glibc keeps malloc usable in the child, and the suite's other threads hold no lock.
    match status(unsafe { libc::fork() }).unwrap() {
        0 => _exit(catch_unwind(AssertUnwindSafe(body)).is_err().into()),
        pid => Child(pid),
    }
}

impl Child {
    pub fn waitpid(self, flags: c_int) -> Ret<ExitStatus> {
        plain_calls! { fn waitpid(pid: pid_t, status: &mut c_int, flags: c_int); }
        let mut raw = 0;
        waitpid(self.0, &mut raw, flags).map(|_| ExitStatus::from_raw(raw))
    }

    /// Waits for it to succeed.
    #[track_caller]
    pub fn join(self) {
        let status = self.waitpid(0).unwrap();
        assert!(status.success(), "child: {status}");
    }

    pub fn kill(self) {
        kill(self.0, libc::SIGKILL).unwrap();
        assert_eq!(self.waitpid(0).unwrap().signal(), Some(libc::SIGKILL));
    }

    pub fn stop(self) {
        kill(self.0, libc::SIGSTOP).unwrap();
        self.waitpid(libc::WUNTRACED).unwrap();
    }

    pub fn resume(self) {
        kill(self.0, libc::SIGCONT).unwrap();
    }
}

pub fn c_strings(strings: &[&str]) -> Vec<CString> {
    strings
        .iter()
        .map(|string| CString::new(*string).unwrap())
        .collect()
}

pub fn execvp(command: &[&str]) -> Errno {
    let command = c_strings(command);
    // SAFETY: the array is null-terminated and its strings outlive the call.
    unsafe { libc::execvp(command[0].as_ptr(), c_array(&command).as_ptr()) };
    Errno::last()
}

/// Executes a program with no environment, and so without the library.
pub fn execve_bare(command: &[&str]) -> Errno {
    let command = c_strings(command);
    // SAFETY: both arrays are null-terminated and their strings outlive the call.
    unsafe {
        libc::execve(
            command[0].as_ptr(),
            c_array(&command).as_ptr(),
            [null()].as_ptr(),
        )
    };
    Errno::last()
}

/// The variadic form, which inside glibc does not go through `execve`'s symbol.
pub fn execl_shell(script: &str) -> Errno {
    let (shell, script) = (c"/bin/sh".as_ptr(), CString::new(script).unwrap());
    // SAFETY: the arguments are C strings and end with a null.
    unsafe { libc::execl(shell, shell, c"-c".as_ptr(), script.as_ptr(), null::<u8>()) };
    Errno::last()
}

/// Spawns a shell script with no environment, after a `dup2` for each pair.
pub fn posix_spawn(script: &str, duplicates: &[(Fd, Fd)]) -> Child {
    let command = c_strings(&["/bin/sh", "-c", script]);
    let (arguments, environment, mut pid) = (c_array(&command), [null_mut()], 0);
    // SAFETY: the actions are initialised before use, and both arrays are null-terminated.
    let error = unsafe {
        let mut actions = std::mem::zeroed();
        libc::posix_spawn_file_actions_init(&mut actions);
        for &(fd, onto) in duplicates {
            libc::posix_spawn_file_actions_adddup2(&mut actions, fd, onto);
        }
        libc::posix_spawn(
            &mut pid,
            arguments[0],
            &actions,
            null(),
            arguments.as_ptr().cast(),
            environment.as_ptr(),
        )
    };
    assert_eq!(error, 0);
    Child(pid)
}

pub fn system(script: &str) -> Ret {
    let script = CString::new(script).unwrap();
    // SAFETY: the script is a C string.
    status(unsafe { libc::system(script.as_ptr()) })
}

/// What the script prints.
pub fn popen(script: &str) -> Ret<super::Bytes> {
    let script = CString::new(script).unwrap();
    // SAFETY: the strings are C strings, the file is checked, and the buffer holds 64 bytes.
    super::receive_with(64, |buffer| unsafe {
        let file = libc::popen(script.as_ptr(), c"r".as_ptr());
        assert!(!file.is_null());
        let len = libc::fread(buffer, 1, 64, file);
        libc::pclose(file);
        len as isize
    })
}

pub fn chroot(path: &CStr) -> Ret {
    // SAFETY: the path is a C string.
    status(unsafe { libc::chroot(path.as_ptr()) })
}

/// Installs a seccomp filter that kills the process at any system call but these.
pub fn allow_only(calls: &[libc::c_long]) -> Ret {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(BPF_JMP | BPF_JEQ, 1, call as u32));
        steps.push(step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    }
    steps.push(step(BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS));
    let steps = steps.leak();
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: the program describes `steps`, which is never freed.
    status(unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER as usize,
            &raw const program,
        )
    })
}

pub fn signal_set(signals: &[c_int]) -> sigset_t {
    plain_calls! { fn sigaddset(set: &mut sigset_t, signal: c_int); }
    // SAFETY: all zeros is the empty set.
    let mut set = unsafe { std::mem::zeroed() };
    for &signal in signals {
        sigaddset(&mut set, signal).unwrap();
    }
    set
}

pub fn sigmask(how: c_int, signals: &[c_int]) {
    plain_calls! { fn pthread_sigmask(how: c_int, set: &sigset_t, old: Option<&mut sigset_t>); }
    assert_eq!(pthread_sigmask(how, &signal_set(signals), None), Ok(0));
}

fn sigaction(signal: c_int, handler: libc::sighandler_t, flags: c_int) {
    let action = libc::sigaction {
        sa_sigaction: handler,
        sa_mask: signal_set(&[]),
        sa_flags: flags,
        sa_restorer: None,
    };
    // SAFETY: the handler is a disposition or a function of the right type.
    status(unsafe { libc::sigaction(signal, &action, null_mut()) }).unwrap();
}

pub fn on_signal(signal: c_int, flags: c_int, handler: extern "C" fn(c_int)) {
    sigaction(signal, handler as libc::sighandler_t, flags);
}

/// Rust's runtime ignores SIGPIPE; C programs do not.
pub fn default_action(signal: c_int) {
    sigaction(signal, libc::SIG_DFL, 0);
}

pub fn signal_thread(thread: pid_t, signal: c_int) -> Ret {
    plain_calls! { fn tgkill(process: pid_t, thread: pid_t, signal: c_int); }
    tgkill(getpid(), thread, signal)
}
