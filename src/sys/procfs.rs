//! Which descriptors processes hold.

use std::collections::HashSet;
use std::fs;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::{Path, PathBuf};

use once_cell::race::OnceNonZeroUsize;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// The numbers that name the entries of a folder under `/proc`.
fn numbered(folder: &Path) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn own_descriptors() -> Vec<RawFd> {
    numbered(Path::new("/proc/self/fd")).collect()
}

/// Whether another process that we may inspect holds the socket. `true` when there is no telling,
/// as while a `suspect` lives that we may not inspect.
pub fn is_held_elsewhere(socket: BorrowedFd, suspect: Option<Pid>) -> bool {
    let (Ok(status), Ok(own)) = (rustix::fs::fstat(socket), fs::read_link("/proc/self")) else {
        return true;
    };
    let name = format!("socket:[{}]", status.st_ino);
    let folder = |pid: i32| PathBuf::from(format!("/proc/{pid}/fd"));
    let holds = |pid| {
        let links =
            numbered(&folder(pid)).map(|fd| fs::read_link(folder(pid).join(fd.to_string())));
        own != Path::new(&pid.to_string())
            && links.flatten().any(|target| target == Path::new(&name))
    };
    let is_hidden = |pid: Pid| {
        fs::read_dir(folder(pid.as_raw_pid())).is_err()
            && test_kill_process(pid) != Err(Errno::SRCH)
    };
    // The second round finds the child of a holder that ended during the first.
    let mut seen = HashSet::new();
    let processes = (0..2).flat_map(|_| numbered(Path::new("/proc")).collect::<Vec<_>>());
    processes.filter(|&pid| seen.insert(pid)).any(holds) || suspect.is_some_and(is_hidden)
}

/// How many threads this process has, counting a main thread that has ended.
pub fn thread_count() -> usize {
    numbered(Path::new("/proc/self/task")).count()
}

pub fn is_epoll(fd: RawFd) -> bool {
    let kind = super::contained(|| fs::read_link(format!("/proc/thread-self/fd/{fd}")));
    kind.is_some_and(|kind| kind.is_ok_and(|kind| kind == Path::new("anon_inode:[eventpoll]")))
}

pub fn is_mounted() -> bool {
    Path::new("/proc/thread-self/fd").exists()
}

/// A kernel setting that is a number, read once.
pub struct Sysctl(&'static str, OnceNonZeroUsize);

impl Sysctl {
    pub const fn new(path: &'static str) -> Self {
        Self(path, OnceNonZeroUsize::new())
    }

    pub fn get(&self) -> Option<usize> {
        let read = || std::fs::read_to_string(self.0).ok()?.trim().parse().ok();
        self.1
            .get_or_try_init(|| read().ok_or(()))
            .ok()
            .map(usize::from)
    }
}
