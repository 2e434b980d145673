//! Loads libibverbs beside the service thread, which other streams' look-ups need meanwhile.

use std::time::{Duration, Instant};

use crate::sys::Critical;
use crate::sys::thread::Thread;
use crate::transport::rdma::cm::Event;
use crate::transport::rdma::verbs;

const LOOK_AGAIN: Duration = Duration::from_millis(2);
/// Requests past this many are refused.
const MOST_POSTPONED: usize = 256;

#[derive(Default)]
pub struct Loader {
    thread: Option<Thread<()>>,
    postponed: Vec<Event>,
}

impl Loader {
    /// Without a thread, making the first queue pair loads the library.
    pub fn start(&mut self) {
        if self.thread.is_none() && !verbs::is_library_loaded() {
            let load = || {
                let _critical = Critical::enter();
                verbs::load_library();
            };
            self.thread = Thread::spawn(load).ok();
        }
    }

    /// Gives back an event that needs the library, unless it has to wait.
    pub fn admit(&mut self, event: Event) -> Option<Event> {
        if self.thread.is_none() {
            return Some(event);
        }
        if self.postponed.len() < MOST_POSTPONED {
            self.postponed.push(event);
        }
        None
    }

    /// The events that waited, once loading has ended. They meet any failure again, and report it.
    pub fn release(&mut self) -> Vec<Event> {
        match self.thread.take_if(|thread| thread.is_finished()) {
            Some(thread) => {
                thread.join();
                std::mem::take(&mut self.postponed)
            }
            None => Vec::new(),
        }
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.thread.as_ref().map(|_| now + LOOK_AGAIN)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.thread.take().map(Thread::join);
    }
}
