//! The service thread's loop.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::searches::Searches;
use super::status::StatusSocket;
use super::{HAS_MAIN_ENDED, INBOX, Service};
use crate::socket::Socket;
use crate::socket::table::POOL;
use crate::sys::sync::lock;
use crate::sys::{Critical, contained, procfs};
use crate::transport::bell::Notes;

/// A socket's token is its life, cut to these bits, above its index. The others have the top bit.
pub const LIFE_MASK: u32 = u32::MAX >> 1;
const BELL: u64 = 1 << 63;
const STATUS: u64 = BELL + 1;
pub const FIRST_FINDER: u64 = BELL + 2;

/// How often to look whether the program's last thread has ended, once its main thread has.
const LONELINESS_CHECK: Duration = Duration::from_millis(100);

/// What the new thread starts from. Finders are made on it and stay on it.
pub struct Worker {
    service: Arc<Service>,
    status: Option<StatusSocket>,
}

impl Worker {
    pub fn new(service: Arc<Service>) -> Result<Self, Errno> {
        epoll::add(
            &service.events,
            &service.bell,
            EventData::new_u64(BELL),
            EventFlags::IN,
        )?;
        // Streams work as well without it, as when someone has taken its name.
        let status = StatusSocket::open().ok();
        if let Some(status) = &status {
            epoll::add(
                &service.events,
                status,
                EventData::new_u64(STATUS),
                EventFlags::IN | EventFlags::ET,
            )?;
        }
        Ok(Self { service, status })
    }

    pub fn take_over(self) {
        let critical = Critical::enter();
        let mut searches = Searches::new(Arc::clone(&self.service));
        while contained(|| self.turn(&mut searches)) != Some(false) {}
        contained(|| drop(searches));
        drop(self);
        // If this is the last thread, its end runs `exit`, whose hook must see the program's call.
        drop(critical);
    }

    /// Sleeps until there is work and does it. Says whether to go on.
    fn turn(&self, searches: &mut Searches) -> bool {
        let has_main_ended = HAS_MAIN_ENDED.get().load(SeqCst);
        let mut due = Vec::new();
        for event in self.sleep([
            searches.deadline(),
            has_main_ended.then(|| Instant::now() + LONELINESS_CHECK),
        ]) {
            match event.data.u64() {
                BELL => self.answer_bell(&mut due),
                STATUS => self.status.iter().for_each(StatusSocket::answer),
                token @ FIRST_FINDER.. => searches.note_readable((token - FIRST_FINDER) as usize),
                token => due.extend(notice_tcp(token, event.flags)),
            }
        }
        let now = Instant::now();
        let mut inbox = lock(&self.service.inbox);
        due.append(&mut inbox.look_at);
        while let Some(&(_, index)) = inbox.timers.first().filter(|(at, _)| *at <= now) {
            inbox.timers.pop_first();
            due.push(index);
        }
        let (abandoned, must_stop) = (std::mem::take(&mut inbox.abandon), inbox.must_stop);
        drop(inbox);
        due.sort_unstable();
        due.dedup();
        for socket in due.into_iter().filter_map(|index| POOL.get(index)) {
            searches.follow(socket, now);
        }
        abandoned
            .into_iter()
            .filter_map(|index| POOL.get(index))
            .for_each(Socket::abandon);
        searches.advance(Instant::now());
        let is_alone = has_main_ended && procfs::thread_count() <= 2;
        if is_alone {
            crate::socket::part_from_all(true);
        }
        !must_stop && !is_alone
    }

    fn sleep(&self, deadlines: [Option<Instant>; 2]) -> Vec<epoll::Event> {
        let service = &self.service;
        let mut inbox = lock(&service.inbox);
        if inbox.look_at.is_empty() && inbox.abandon.is_empty() && !inbox.must_stop {
            let until = deadlines
                .into_iter()
                .flatten()
                .chain(inbox.timers.first().map(|&(at, _)| at))
                .min();
            inbox.asleep = Some(until);
            drop(inbox);
            // `epoll_wait` counts in whole milliseconds.
            let timeout = until.and_then(|until| {
                until
                    .saturating_duration_since(Instant::now())
                    .try_into()
                    .ok()
            });
            let _ = poll(
                &mut [PollFd::from_borrowed_fd(
                    service.events.as_fd(),
                    PollFlags::IN,
                )],
                timeout.as_ref(),
            );
            inbox = lock(&service.inbox);
            inbox.asleep = None;
        }
        drop(inbox);
        let mut events = Vec::with_capacity(128);
        let _ = epoll::wait(
            &service.events,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Default::default()),
        );
        events
    }

    fn answer_bell(&self, due: &mut Vec<u32>) {
        if self
            .service
            .bell
            .drain(|note| due.extend((note != INBOX).then_some(note)))
            == Notes::MayBeLost
        {
            let watched: Vec<_> = lock(&self.service.inbox).watched.iter().copied().collect();
            let sockets = POOL.all();
            due.extend(watched.into_iter().filter(|&index| {
                sockets[index as usize]
                    .session()
                    .is_some_and(|session| session.is_stale())
            }));
        }
    }
}

/// Returns the socket's index.
fn notice_tcp(token: u64, flags: EventFlags) -> Option<u32> {
    let socket = POOL.get(token as u32)?;
    socket.update(|control| {
        if let Some(engagement) = control
            .engagement
            .as_mut()
            .filter(|_| socket.life() & LIFE_MASK == (token >> 32) as u32)
        {
            // What reached the link before TCP's news must be seen first.
            engagement
                .session
                .pipe
                .with_carrier(|carrier| carrier.poll());
            engagement.notice_tcp(flags.bits() as i16);
            engagement.session.announce();
        }
    });
    Some(socket.index)
}
