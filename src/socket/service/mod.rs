//! The service thread: searches for peers, and answers them while the program is busy elsewhere.
//!
//! It starts when a stream first needs it, and stops when the program needs to be alone.

mod searches;
mod status;
mod worker;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::Socket;
use crate::report::Reason;
use crate::sys::sync::lock;
use crate::sys::thread::Thread;
use crate::sys::{Critical, PerProcess, PrivateFd, contained, private_fd};
use crate::transport::bell::{Bell, Ringer, Ticket};

/// The note that says only "read the inbox".
const INBOX: u32 = u32::MAX;

/// Requests for the service thread, by socket index.
#[derive(Default)]
struct Inbox {
    look_at: Vec<u32>,
    abandon: Vec<u32>,
    timers: BTreeSet<(Instant, u32)>,
    /// The engaged sockets.
    watched: BTreeSet<u32>,
    /// The thread sleeps, at most until this time.
    asleep: Option<Option<Instant>>,
    must_stop: bool,
}

pub struct Service {
    events: PrivateFd,
    bell: Bell,
    inbox: Mutex<Inbox>,
    _ringer: Ringer,
}

struct Running {
    service: Arc<Service>,
    thread: Thread<()>,
}

static RUNNING: PerProcess<Mutex<Option<Running>>> = PerProcess::new();
/// While not zero, no stream upgrades. A child keeps only what was made permanent.
static PAUSES: PerProcess<AtomicU32> = PerProcess::new();
static ENGAGED: PerProcess<AtomicUsize> = PerProcess::new();
static IS_RETIRED: AtomicBool = AtomicBool::new(false);
/// The main thread has ended, so the service thread could be all that keeps the process alive.
static HAS_MAIN_ENDED: PerProcess<AtomicBool> = PerProcess::new();

/// How many sockets have a session.
pub(super) fn engaged_count() -> usize {
    ENGAGED.get().load(SeqCst)
}

pub fn is_paused() -> bool {
    IS_RETIRED.load(SeqCst) || PAUSES.get().load(SeqCst) != 0
}

pub fn get_or_start(critical: &Critical) -> Result<Arc<Service>, Reason> {
    let mut running = lock(RUNNING.get());
    if is_paused() {
        return Err(Reason::Sandbox);
    }
    if running.is_none() && !critical.in_signal_handler() {
        *running = contained(start).flatten();
    }
    running
        .as_ref()
        .map(|running| Arc::clone(&running.service))
        .ok_or(Reason::Resources)
}

fn start() -> Option<Running> {
    let events = epoll::create(CreateFlags::CLOEXEC)
        .and_then(PrivateFd::new)
        .ok()?;
    let service = Arc::new(Service {
        events,
        bell: Bell::new().ok()?,
        inbox: Mutex::default(),
        _ringer: Ringer::open().ok()?,
    });
    let worker = worker::Worker::new(Arc::clone(&service)).ok()?;
    let thread = Thread::spawn(move || worker.take_over()).ok()?;
    Some(Running { service, thread })
}

/// Keeps every stream from upgrading while it lives.
pub struct Pause(());

impl Pause {
    pub fn begin() -> Self {
        // Under the lock, so that no start is half done.
        let _running = lock(RUNNING.get());
        PAUSES.get().fetch_add(1, SeqCst);
        Self(())
    }

    /// Also in children.
    pub fn make_permanent(&self) {
        IS_RETIRED.store(true, SeqCst);
    }

    /// Returns every stream to TCP, ends the thread and closes every private descriptor.
    pub fn leave_program_alone(&self, reason: Reason) {
        let Some(Running { service, thread }) = lock(RUNNING.get()).take() else {
            return;
        };
        super::return_all(reason);
        service.post(|inbox| inbox.must_stop = true);
        thread.join();
        drop(service);
        private_fd::close_all();
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // A pause that spans a fork began in the parent.
        let _ = PAUSES
            .get()
            .fetch_update(SeqCst, SeqCst, |pauses| pauses.checked_sub(1));
    }
}

pub fn note_main_thread_ending() {
    HAS_MAIN_ENDED.get().store(true, SeqCst);
    if let Some(running) = &*lock(RUNNING.get()) {
        running.service.post(|_| ());
    }
}

impl Service {
    fn post(&self, request: impl FnOnce(&mut Inbox)) {
        let mut inbox = lock(&self.inbox);
        request(&mut inbox);
        if inbox.asleep.take().is_some() {
            drop(inbox);
            self.bell.ticket(INBOX).ring();
        }
    }

    /// Rings for a look at the socket, from any process.
    pub(super) fn ticket(&self, socket: &Socket) -> Ticket {
        self.bell.ticket(socket.index)
    }

    pub(super) fn look_at(&self, index: u32) {
        self.post(|inbox| inbox.look_at.push(index));
    }

    pub(super) fn abandon(&self, index: u32) {
        self.post(|inbox| inbox.abandon.push(index));
    }

    pub(super) fn schedule(&self, socket: &Socket, at: Instant) {
        let mut inbox = lock(&self.inbox);
        inbox.timers.insert((at, socket.index));
        let would_oversleep = inbox
            .asleep
            .is_some_and(|until| until.is_none_or(|until| at < until));
        drop(inbox);
        if would_oversleep {
            self.post(|_| ());
        }
    }

    fn edit_watched(&self, edit: impl FnOnce(&mut BTreeSet<u32>) -> bool) {
        let watched = &mut lock(&self.inbox).watched;
        edit(watched);
        ENGAGED.get().store(watched.len(), SeqCst);
    }

    pub(super) fn watch(&self, socket: &Socket, fd: BorrowedFd) -> Result<(), Errno> {
        self.edit_watched(|watched| watched.insert(socket.index));
        let events =
            EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI | EventFlags::ET;
        let token = u64::from(socket.life() & worker::LIFE_MASK) << 32 | u64::from(socket.index);
        epoll::add(self.events.as_fd(), fd, EventData::new_u64(token), events)
    }

    pub(super) fn unwatch(&self, socket: &Socket, fd: BorrowedFd) {
        self.edit_watched(|watched| watched.remove(&socket.index));
        let _ = epoll::delete(self.events.as_fd(), fd);
    }
}
