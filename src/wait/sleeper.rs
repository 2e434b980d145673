//! One sleep in `ppoll`, with the RDMA links watched if nobody else does.

use std::cell::RefCell;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Instant;

use libc::pollfd;
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::socket::Session;
use crate::sys::{Critical, contained, sleep};
use crate::transport::bell::{Bell, Ticket};
use crate::transport::doorbell::{Doorbell, Interest, ONCE_PER_SLEEP, Slot};
use crate::transport::rdma::{self, Watch};

pub type PollFds = SmallVec<[pollfd; 16]>;

pub fn readable(fd: RawFd) -> pollfd {
    pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    }
}

/// A thread that is about to arm its doorbells and sleep.
pub struct Sleeper {
    watch: Option<Watch>,
    is_link_readable: bool,
}

impl Sleeper {
    /// Comes before arming, since it may apply news that would ring the doorbells.
    pub fn new() -> Self {
        Self {
            watch: rdma::is_in_use()
                .then(|| contained(Watch::before_sleep))
                .flatten()
                .flatten(),
            is_link_readable: false,
        }
    }

    pub fn watches_links(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.fd() >= 0)
    }

    pub fn sleep(
        &mut self,
        critical: &Critical,
        fds: &mut PollFds,
        deadline: Option<Instant>,
        mask: Option<&libc::sigset_t>,
    ) -> Result<(), Errno> {
        fds.extend(self.watch.iter().map(|watch| readable(watch.fd())));
        let result = sleep::on_descriptors(critical, fds, deadline, mask);
        self.is_link_readable =
            self.watch.is_some() && fds.pop().is_some_and(|link| link.revents != 0);
        result.map(drop)
    }
}

/// Comes after disarming, for the same reason.
impl Drop for Sleeper {
    fn drop(&mut self) {
        if let Some(watch) = self.watch.take() {
            contained(|| watch.after_sleep(self.is_link_readable));
        }
    }
}

#[derive(Default)]
struct ThreadBell {
    bell: Option<Rc<Bell>>,
    sleeps: u32,
}

thread_local! {
    static THREAD_BELL: RefCell<ThreadBell> = RefCell::default();
}

impl Drop for ThreadBell {
    fn drop(&mut self) {
        // The allocator's lock must not meet a signal handler.
        let _critical = Critical::enter();
        self.bell = None;
    }
}

/// This thread's bell, left in sessions' doorbells until dropped.
pub struct Armed<'a> {
    bell: Rc<Bell>,
    ticket: Ticket,
    slots: SmallVec<[(&'a Session, Slot); 8]>,
}

impl<'a> Armed<'a> {
    /// `None` without a bell, or without a free slot in some doorbell.
    pub fn new(waits: impl Iterator<Item = (&'a Session, Interest)>) -> Option<Self> {
        let prepare = |own: &RefCell<ThreadBell>| {
            let mut own = own.borrow_mut();
            if !own.bell.as_ref().is_some_and(|bell| bell.is_open()) {
                own.bell = contained(Bell::new)?.ok().map(Rc::new);
            }
            own.sleeps = own.sleeps.wrapping_add(1);
            let bell = own.bell.clone()?;
            Some(Self {
                ticket: bell.ticket(own.sleeps | ONCE_PER_SLEEP),
                bell,
                slots: SmallVec::new(),
            })
        };
        let mut armed = THREAD_BELL.try_with(prepare).ok()??;
        for (session, interest) in waits {
            let slot = session.take_slot()?;
            armed.slots.push((session, slot));
            session.arm(slot, interest, armed.ticket);
        }
        Doorbell::fence_after_arming();
        Some(armed)
    }

    /// Sleeps until the bell rings or one of `fds` is ready.
    pub fn sleep(
        &self,
        sleeper: &mut Sleeper,
        critical: &Critical,
        fds: &mut PollFds,
        deadline: Option<Instant>,
        mask: Option<&libc::sigset_t>,
    ) -> Result<(), Errno> {
        fds.push(readable(self.bell.as_raw_fd()));
        let result = sleeper.sleep(critical, fds, deadline, mask);
        if fds.pop().is_some_and(|bell| bell.revents != 0) && self.bell.is_open() {
            let _ = self.bell.drain(drop);
        }
        result
    }
}

impl Drop for Armed<'_> {
    fn drop(&mut self) {
        self.slots
            .iter()
            .for_each(|(session, slot)| session.give_back(*slot));
    }
}
