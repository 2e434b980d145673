//! How the program's threads and the service thread share the work of attending to links.

use std::mem::{replace, take};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::*};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use crate::sys::PrivateFd;
use crate::sys::sync::lock;

/// Names a link. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub u64);

// What the service thread's set holds besides links.
const NOTICES: u64 = u64::MAX;
const COVER: u64 = u64::MAX - 1;
const OTHER: u64 = u64::MAX - 2;
const EVENTS_AT_ONCE: usize = 64;

/// The program's threads that are asleep in a wait.
#[derive(Default)]
struct Sleepers {
    has_watcher: bool,
    bystanders: usize,
    /// Whether the service thread watches for the bystanders.
    is_covered: bool,
}

pub struct Signals {
    /// An epoll set of every link's events, for the thread that has the watch.
    all_links: PrivateFd,
    /// An epoll set of what wakes the service thread.
    service: PrivateFd,
    wake: PrivateFd,
    /// The links that the service thread should look at.
    notices: Mutex<Vec<LinkId>>,
    sleepers: Mutex<Sleepers>,
    /// Whether a thread sleeps on `all_links`, so that every link must stay armed.
    is_listening: AtomicBool,
    /// Whether the service thread will soon come to send what is held.
    is_hurrying: AtomicBool,
}

fn interest(wanted: bool) -> EventFlags {
    if wanted {
        EventFlags::IN
    } else {
        EventFlags::empty()
    }
}

/// Calls `visit` with the data of the set's ready members.
fn ready(set: &PrivateFd, visit: impl FnMut(u64)) {
    let mut events = [std::mem::MaybeUninit::<Event>::uninit(); EVENTS_AT_ONCE];
    if let Ok((events, _)) = epoll::wait(set, &mut events, Some(&Timespec::default())) {
        events.iter().map(|event| event.data.u64()).for_each(visit);
    }
}

impl Signals {
    pub fn new() -> Result<Self, Errno> {
        let set = || PrivateFd::new(epoll::create(CreateFlags::CLOEXEC)?);
        let signals = Self {
            all_links: set()?,
            service: set()?,
            wake: PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?,
            notices: Mutex::default(),
            sleepers: Mutex::default(),
            is_listening: AtomicBool::new(false),
            is_hurrying: AtomicBool::new(false),
        };
        let (service, data) = (&signals.service, EventData::new_u64);
        epoll::add(service, &signals.wake, data(NOTICES), interest(true))?;
        epoll::add(service, &signals.all_links, data(COVER), interest(false))?;
        Ok(signals)
    }

    pub fn all_links_fd(&self) -> BorrowedFd<'_> {
        self.all_links.as_fd()
    }

    pub fn service_fd(&self) -> BorrowedFd<'_> {
        self.service.as_fd()
    }

    /// Lets `fd` wake the service thread too.
    pub fn add_to_service(&self, fd: BorrowedFd) -> Result<(), Errno> {
        epoll::add(&self.service, fd, EventData::new_u64(OTHER), interest(true))
    }

    /// The service thread watches a new link.
    pub fn add_link(&self, id: LinkId, fd: BorrowedFd) -> Result<(), Errno> {
        ([&self.all_links, &self.service].into_iter())
            .try_for_each(|set| epoll::add(set, fd, EventData::new_u64(id.0), interest(true)))
    }

    /// Closing is not enough while a child that is about to exec holds a copy.
    pub fn remove_link(&self, fd: BorrowedFd) {
        for set in [&self.all_links, &self.service] {
            let _ = epoll::delete(set, fd);
        }
    }

    /// An entry without interest would still wake the service thread for each event, since a
    /// completion channel does not tell epoll what kind of event it has.
    pub fn set_watched(&self, id: LinkId, fd: BorrowedFd, watched: bool) -> Result<(), Errno> {
        match watched {
            true => epoll::add(&self.service, fd, EventData::new_u64(id.0), interest(true)),
            false => epoll::delete(&self.service, fd),
        }
    }

    pub fn ready_links(&self, mut visit: impl FnMut(LinkId)) {
        ready(&self.all_links, |id| visit(LinkId(id)));
    }

    /// Calls `visit` with the links that have an event for the service thread. Returns whether a
    /// descriptor from [`Self::add_to_service`] is readable.
    pub fn ready_for_service(&self, mut visit: impl FnMut(LinkId)) -> bool {
        let mut other = false;
        ready(&self.service, |data| match data {
            NOTICES => drop(rustix::io::read(&self.wake, &mut [0; 8])),
            COVER => self.ready_links(&mut visit),
            OTHER => other = true,
            id => visit(LinkId(id)),
        });
        other
    }

    #[cold]
    pub fn notice(&self, id: LinkId) {
        let mut notices = lock(&self.notices);
        notices.push(id);
        if notices.len() == 1 {
            drop(notices);
            self.wake_service();
        }
    }

    pub fn take_notices(&self) -> Vec<LinkId> {
        take(&mut lock(&self.notices))
    }

    /// Asks the service thread to come soon.
    #[inline]
    pub fn hurry(&self) {
        if !self.is_hurrying() && !self.is_hurrying.swap(true, SeqCst) {
            self.wake_service();
        }
    }

    #[inline]
    pub fn is_hurrying(&self) -> bool {
        self.is_hurrying.load(SeqCst)
    }

    pub fn set_hurrying(&self, hurrying: bool) {
        self.is_hurrying.store(hurrying, SeqCst);
    }

    fn wake_service(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    #[inline]
    pub fn is_listening(&self) -> bool {
        self.is_listening.load(SeqCst)
    }

    /// Returns whether this thread has the watch.
    pub fn fall_asleep(&self) -> bool {
        let mut sleepers = lock(&self.sleepers);
        let is_watcher = !replace(&mut sleepers.has_watcher, true);
        sleepers.bystanders += usize::from(!is_watcher);
        self.update(&mut sleepers);
        is_watcher
    }

    /// If the watcher leaves others asleep, the service thread covers for it.
    pub fn wake_up(&self, is_watcher: bool) {
        let mut sleepers = lock(&self.sleepers);
        sleepers.has_watcher &= !is_watcher;
        sleepers.bystanders -= usize::from(!is_watcher);
        self.update(&mut sleepers);
    }

    fn update(&self, sleepers: &mut Sleepers) {
        let cover = !sleepers.has_watcher && sleepers.bystanders > 0;
        self.is_listening
            .store(sleepers.has_watcher || cover, SeqCst);
        if replace(&mut sleepers.is_covered, cover) != cover {
            let data = EventData::new_u64(COVER);
            let _ = epoll::modify(&self.service, &self.all_links, data, interest(cover));
        }
    }
}
