//! sdpx's own threads, which take none of the program's signals and leave no trace.

use std::thread::JoinHandle;

use super::{real, signals};

pub struct Thread<R>(JoinHandle<(i32, R)>);

impl<R: Send + 'static> Thread<R> {
    pub fn spawn(work: impl FnOnce() -> R + Send + 'static) -> std::io::Result<Self> {
        let builder = std::thread::Builder::new()
            .name("sdpx".into())
            .stack_size(1 << 20);
        let run = || (rustix::thread::gettid().as_raw_nonzero().get(), work());
        signals::with_all_blocked(|| builder.spawn(run)).map(Self)
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// `None` if it panicked.
    pub fn join(self) -> Option<R> {
        let (id, result) = self.0.join().ok()?;
        let process = std::process::id().into();
        // A joined thread still counts against `unshare` until the kernel has released it.
        // SAFETY: signal 0 only asks whether the thread exists.
        while unsafe { real::syscall(libc::SYS_tgkill, process, id.into(), 0, 0, 0, 0) } == 0 {
            rustix::thread::sched_yield();
        }
        Some(result)
    }
}
