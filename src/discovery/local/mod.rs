//! Finds peers on this host through abstract Unix sockets.

pub mod meeting;
pub mod proof;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};

use super::{Finder, Finding, Search, SearchId};
use crate::report::Reason;
use crate::stream::Role;
use crate::sys::{PrivateFd, diag};
use crate::transport::{End, Pipe};
use meeting::{Connection, Meeting};

/// A server's first pause between calls. Each later one is four times as long, up to the next.
const FIRST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(256);
/// How long a meeting may take.
const MEETING_PATIENCE: Duration = Duration::from_secs(2);
/// A search gets this much longer for each that is ahead of it.
const MEETING_TIME: Duration = Duration::from_millis(1);
/// Strangers cannot keep a search going: it ends after this many callers.
const MOST_CALLERS: u8 = 8;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

struct Quest {
    connection: Connection,
    rendezvous: SocketAddrUnix,
    is_client: bool,
    /// The client's, once its turn has come.
    listener: Option<PrivateFd>,
    meeting: Option<Meeting>,
    callers: u8,
    pause: Duration,
    deadline: Instant,
    /// When to look again without an event.
    due: Instant,
    failure: Reason,
}

struct LocalFinder {
    events: PrivateFd,
    quests: HashMap<SearchId, Quest>,
    timers: BTreeSet<(Instant, SearchId)>,
    /// The clients that have no listener yet, and how many have one.
    queue: BTreeSet<SearchId>,
    listeners: u64,
}

pub fn finder() -> Result<Box<dyn Finder>, Reason> {
    let events = epoll::create(CreateFlags::CLOEXEC)
        .and_then(PrivateFd::new)
        .map_err(|_| Reason::Resources)?;
    Ok(Box::new(LocalFinder {
        events,
        quests: HashMap::new(),
        timers: BTreeSet::new(),
        queue: BTreeSet::new(),
        listeners: 0,
    }))
}

fn bound_socket(name: &SocketAddrUnix) -> Result<std::os::fd::OwnedFd, Errno> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    net::bind(&socket, name)?;
    Ok(socket)
}

fn watch(events: &PrivateFd, fd: BorrowedFd, id: SearchId) -> Result<(), Errno> {
    epoll::add(events, fd, EventData::new_u64(id.0), EventFlags::IN)
}

impl Quest {
    fn listen(&mut self, id: SearchId, events: &PrivateFd) -> Result<(), Errno> {
        let listener = PrivateFd::new(bound_socket(&self.rendezvous)?)?;
        net::listen(&listener, MOST_CALLERS.into())?;
        watch(events, listener.as_fd(), id)?;
        self.listener = Some(listener);
        Ok(())
    }

    /// A new meeting, with the latest caller or by calling.
    fn meet(&mut self) -> Option<Meeting> {
        let Some(listener) = &self.listener else {
            let socket = bound_socket(&SocketAddrUnix::new_unnamed()).ok()?;
            net::connect(&socket, &self.rendezvous).ok()?;
            return PrivateFd::new(socket).ok().map(Meeting::as_server);
        };
        match net::accept_with(listener, FLAGS).and_then(PrivateFd::new) {
            Err(Errno::AGAIN) => None,
            accepted => {
                self.callers += 1;
                Meeting::as_client(accepted.ok()?).ok()
            }
        }
    }

    fn advance(
        &mut self,
        id: SearchId,
        events: &PrivateFd,
        now: Instant,
    ) -> Result<Option<End>, Reason> {
        if let Some(meeting) = &mut self.meeting {
            match meeting.advance(&self.connection) {
                Ok(None) if now < self.due => {}
                Ok(Some(end)) => return Ok(Some(end)),
                // A stranger may have called: the real server still can.
                Ok(None) | Err(Reason::NoPeer) => self.meeting = None,
                Err(Reason::Unproven) if self.listener.is_some() => {
                    (self.meeting, self.failure) = (None, Reason::Unproven)
                }
                Err(reason) => return Err(reason),
            }
        }
        if self.callers >= MOST_CALLERS || (self.meeting.is_none() && now >= self.deadline) {
            return Err(self.failure);
        }
        if (self.listener.is_some()
            || (!self.is_client && self.meeting.is_none() && now >= self.due))
            && let Some(meeting) = self.meet()
        {
            watch(events, meeting.channel(), id).map_err(|_| Reason::Resources)?;
            (self.meeting, self.due) = (Some(meeting), now + MEETING_PATIENCE);
        } else if self.meeting.is_none() && self.is_client {
            self.due = self.deadline;
        } else if self.meeting.is_none() {
            self.due = self.deadline.min(now + self.pause);
            self.pause = LONGEST_PAUSE.min(self.pause * 4);
        }
        Ok(None)
    }
}

impl LocalFinder {
    /// Listeners may take only a small share of the program's descriptors, so clients take turns.
    fn open_listeners(&mut self, findings: &mut Vec<(SearchId, Finding)>) {
        let most = || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 16;
        while let Some(&id) = self.queue.first().filter(|_| self.listeners <= most()) {
            self.queue.remove(&id);
            let Some(quest) = self.quests.get_mut(&id) else {
                continue;
            };
            match quest.listen(id, &self.events) {
                Ok(()) => self.listeners += 1,
                Err(error) => {
                    self.cancel(id);
                    let is_squatted = error == Errno::ADDRINUSE;
                    findings.push((
                        id,
                        Finding::Failed(if is_squatted {
                            Reason::Unproven
                        } else {
                            Reason::Resources
                        }),
                    ));
                }
            }
        }
    }
}

impl Finder for LocalFinder {
    fn start(&mut self, search: Search, socket: BorrowedFd, now: Instant) -> Result<(), Reason> {
        let endpoints = search.endpoints;
        let surely_here =
            endpoints.peer.ip().is_loopback() || endpoints.peer.ip() == endpoints.local.ip();
        if !surely_here
            && !matches!(
                diag::look_up(endpoints.reversed()),
                Ok(diag::Found::Connection { .. })
            )
        {
            return Err(Reason::OtherHost);
        }
        let is_client = search.role == Role::Client;
        let rendezvous = meeting::rendezvous(if is_client {
            endpoints
        } else {
            endpoints.reversed()
        });
        let quest = Quest {
            connection: Connection::new(socket, endpoints).map_err(|_| Reason::Resources)?,
            rendezvous,
            is_client,
            listener: None,
            meeting: None,
            callers: 0,
            pause: FIRST_PAUSE,
            deadline: search.deadline + MEETING_TIME * self.quests.len() as u32,
            due: now,
            failure: Reason::NoPeer,
        };
        self.timers.insert((now, search.id));
        self.quests.insert(search.id, quest);
        self.queue.extend(is_client.then_some(search.id));
        Ok(())
    }

    fn cancel(&mut self, id: SearchId) {
        if let Some(quest) = self.quests.remove(&id) {
            self.timers.remove(&(quest.due, id));
            self.queue.remove(&id);
            self.listeners -= u64::from(quest.listener.is_some());
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn advance(
        &mut self,
        now: Instant,
        findings: &mut Vec<(SearchId, Finding)>,
    ) -> Option<Instant> {
        let mut events = Vec::with_capacity(64);
        let _ = epoll::wait(
            &self.events,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Default::default()),
        );
        let due = self
            .timers
            .iter()
            .take_while(|(at, _)| *at <= now)
            .map(|&(_, id)| id);
        let ids: Vec<_> = events
            .iter()
            .map(|event| SearchId(event.data.u64()))
            .chain(due)
            .collect();
        for id in ids {
            let Some(quest) = self.quests.get_mut(&id) else {
                continue;
            };
            self.timers.remove(&(quest.due, id));
            let finding = match quest.advance(id, &self.events, now) {
                Ok(None) => {
                    self.timers.insert((quest.due, id));
                    continue;
                }
                Ok(Some(end)) => Finding::Found(Pipe::Shared(end)),
                Err(reason) => Finding::Failed(reason),
            };
            self.cancel(id);
            findings.push((id, finding));
        }
        self.open_listeners(findings);
        self.timers.first().map(|&(at, _)| at)
    }
}
