//! One process's end of the link, and the threads that attend to it, under virtual time.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use sdpx_core::transport::rdma::verbs::Shape;
use sdpx_core::transport::rdma::verbs::simulated::Simulated;
use sdpx_core::transport::rdma::{Failure, Keeper, LinkId, News, Opening, Roster, Trust};

/// How long a link outlives its stream.
const PATIENCE: Duration = Duration::from_secs(2);
/// Only the sweep lies further ahead, and it repeats for as long as a ring holds bytes.
const HORIZON: Duration = Duration::from_millis(500);

thread_local! {
    /// A keeper wants a roster that lasts for ever, so each is used again.
    static SPARE_ROSTERS: RefCell<Vec<&'static Roster<Simulated>>> = RefCell::default();
}

pub struct Host {
    roster: &'static Roster<Simulated>,
    /// Ends the sleep of a waiting thread, which has had an event or not.
    wake: Option<Box<dyn FnOnce(bool)>>,
    keeper: Keeper<Simulated>,
    link: LinkId,
    now: Instant,
}

impl Host {
    pub fn new(queue: Simulated, shape: Shape, trust: Trust) -> (Self, Opening<Simulated>) {
        let spare = SPARE_ROSTERS.with_borrow_mut(Vec::pop);
        let roster = spare.unwrap_or_else(|| Box::leak(Box::default()));
        let mut keeper = Keeper::new(roster).expect("descriptors for a keeper");
        let link = keeper.add(queue, shape, PATIENCE).expect("a link");
        let host = Self {
            roster,
            wake: None,
            keeper,
            link: link.id(),
            now: Instant::now(),
        };
        (host, Opening::new(&link, trust).expect("a channel"))
    }

    pub fn is_up(&self) -> bool {
        self.keeper.count() > 0
    }

    pub fn is_service_called(&self) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.keeper.fd(), PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }

    pub fn has_timer(&self) -> bool {
        self.keeper.deadline().is_some()
    }

    pub fn near_timer(&self) -> Option<Instant> {
        (self.keeper.deadline()).filter(|&deadline| deadline < self.now + HORIZON)
    }

    pub fn await_timer(&mut self) {
        self.now = self.now.max(self.keeper.deadline().unwrap_or(self.now));
    }

    /// The service thread's turn. Returns why the link has ended, if it has.
    pub fn serve(&mut self) -> Option<Failure> {
        self.keeper.advance(self.now);
        (self.keeper.take_news().into_iter()).find_map(|news| match news {
            News::Closed(_, failure) => Some(failure),
            News::Message(..) => None,
        })
    }

    pub fn disconnect(&mut self) {
        self.keeper.close(self.link, Failure::Disconnected);
    }

    pub fn spin(&self) {
        self.roster.poll();
    }

    pub fn is_asleep(&self) -> bool {
        self.wake.is_some()
    }

    pub fn doze(&mut self, has_event: bool) {
        if let Some(wake) = self.wake.take() {
            wake(has_event);
        } else if let Some(sleep) = self.roster.before_sleep() {
            self.wake = Some(Box::new(|has_event| sleep.after_sleep(has_event)));
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        SPARE_ROSTERS.with_borrow_mut(|spare| spare.push(self.roster));
    }
}
