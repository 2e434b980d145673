//! Standing between a program and its parent without changing its signals or its status.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{self, DumpableBehavior, Signal};

/// Job control acts on the whole process group, this process included.
const JOB_CONTROL: [libc::c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Runs before Rust's runtime overwrites the disposition.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed.
        let inherited = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        INHERITED_SIGPIPE.store(inherited, Ordering::Relaxed);
    }
    note
};

/// systemd starts services with SIGPIPE ignored, and some lean on that. std would reset it.
pub fn keep_inherited_sigpipe(command: &mut Command) {
    let inherited = INHERITED_SIGPIPE.load(Ordering::Relaxed);
    // SAFETY: `signal` is async-signal-safe, and a disposition inherited over exec is no handler.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGPIPE, inherited);
            Ok(())
        });
    }
}

/// Runs the program to its end, and passes on to it the signals that this process gets.
pub fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    let (mut passed, mut inherited_mask) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
    // SAFETY: the calls initialise both sets. No handler is installed.
    let (passed, inherited_mask, inherited_sigchld) = unsafe {
        libc::sigfillset(passed.as_mut_ptr());
        for signal in JOB_CONTROL {
            libc::sigdelset(passed.as_mut_ptr(), signal);
        }
        libc::sigprocmask(
            libc::SIG_BLOCK,
            passed.as_ptr(),
            inherited_mask.as_mut_ptr(),
        );
        // While SIGCHLD is ignored, the kernel keeps no exit status.
        let sigchld = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        (passed.assume_init(), inherited_mask.assume_init(), sigchld)
    };
    // SAFETY: the closure makes only async-signal-safe calls, with values that it owns.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGCHLD, inherited_sigchld);
            libc::sigprocmask(libc::SIG_SETMASK, &inherited_mask, ptr::null_mut());
            // SIGKILL cannot be caught and passed on.
            Ok(process::set_parent_process_death_signal(Some(
                Signal::KILL,
            ))?)
        });
    }
    let mut child = command.spawn()?;
    let leads_session = process::getsid(None) == Ok(process::getpid());
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: the set is initialised, and so is `info`, if only with zeros.
        let (signal, info) = unsafe {
            let signal = libc::sigwaitinfo(&passed, info.as_mut_ptr());
            (signal, info.assume_init())
        };
        // The terminal has signalled the program too, save that a hang-up goes to the leader alone.
        let from_terminal = info.si_code == libc::SI_KERNEL
            && match signal {
                libc::SIGHUP | libc::SIGCONT => !leads_session,
                _ => [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH].contains(&signal),
            };
        if signal > 0 && signal != libc::SIGCHLD && !from_terminal {
            // SAFETY: the child has not been waited for, so the id is still its own.
            unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        }
    }
}

/// Dies of the signal that the program died of, or else gives its exit code.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // A core of this process would overwrite the program's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set. No handler is installed.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, set.as_ptr(), ptr::null_mut());
    }
    // A container's first process cannot be killed by its own signal.
    ExitCode::from(128 + signal as u8)
}
