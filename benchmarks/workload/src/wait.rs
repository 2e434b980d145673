//! Finding the next stream that is ready, through each family of waiting calls.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{io, mem, ptr};

use libc::{EPOLLET, EPOLLIN, EPOLLOUT, POLLIN, POLLOUT, c_int, epoll_event, pollfd};

use crate::{Wait, checked};

const IDLE_TOKEN: usize = usize::MAX;
const EVENTS_A_CALL: usize = 256;

pub struct Waiter {
    method: Method,
    /// Each stream's descriptor, and what it waits for.
    interests: Vec<pollfd>,
    ready: Vec<usize>,
}

enum Method {
    Poll,
    Select,
    Level(Epoll),
    Edge {
        epoll: Epoll,
        /// Streams that have not met EAGAIN since their last event, so that none will follow.
        unfinished: Vec<usize>,
        blocked: Vec<bool>,
    },
}

impl Waiter {
    /// `None` for blocking calls, which need no waiter.
    pub fn new(
        wait: Wait,
        streams: &[RawFd],
        sending: bool,
        idle: &[RawFd],
    ) -> io::Result<Option<Self>> {
        let epoll = |events| {
            let epoll = Epoll::new()?;
            for (index, fd) in streams.iter().enumerate() {
                epoll.control(libc::EPOLL_CTL_ADD, *fd, events, index)?;
            }
            for fd in idle {
                epoll.control(libc::EPOLL_CTL_ADD, *fd, EPOLLIN, IDLE_TOKEN)?;
            }
            io::Result::Ok(epoll)
        };
        let events = interest(sending);
        let method = match wait {
            Wait::Blocking => return Ok(None),
            Wait::Poll => Method::Poll,
            Wait::Select if streams.iter().all(|fd| (*fd as usize) < libc::FD_SETSIZE) => {
                Method::Select
            }
            Wait::Select => return Err(io::Error::other("a descriptor is too high for select")),
            Wait::EpollLevel => Method::Level(epoll(events.into())?),
            Wait::EpollEdge => Method::Edge {
                epoll: epoll(EPOLLIN | EPOLLOUT | EPOLLET)?,
                unfinished: Vec::new(),
                blocked: vec![true; streams.len()],
            },
        };
        let interests = streams
            .iter()
            .map(|&fd| pollfd {
                fd,
                events,
                revents: 0,
            })
            .collect();
        Ok(Some(Self {
            method,
            interests,
            ready: Vec::new(),
        }))
    }

    #[inline]
    pub fn next_ready(&mut self) -> io::Result<usize> {
        loop {
            match self.ready.pop() {
                // Nothing is sent on an idle stream, so the peer has closed it.
                Some(IDLE_TOKEN) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(index) => return Ok(index),
                None => match self.wait() {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                    _ => {}
                },
            }
        }
    }

    /// Takes back the stream that [`Self::next_ready`] gave.
    #[inline]
    pub fn served(&mut self, index: usize, sending: bool, would_block: bool) -> io::Result<()> {
        let entry = &mut self.interests[index];
        let changed = mem::replace(&mut entry.events, interest(sending)) != entry.events;
        match &mut self.method {
            Method::Level(epoll) if changed => {
                epoll.control(libc::EPOLL_CTL_MOD, entry.fd, entry.events.into(), index)?;
            }
            Method::Edge { blocked, .. } if would_block => blocked[index] = true,
            Method::Edge { unfinished, .. } => unfinished.push(index),
            _ => {}
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        let Self {
            method,
            interests,
            ready,
        } = self;
        match method {
            Method::Poll => {
                // SAFETY: the pointer and the length describe `interests`.
                checked(unsafe { libc::poll(interests.as_mut_ptr(), interests.len() as _, -1) })?;
                ready.extend((0..interests.len()).filter(|index| interests[*index].revents != 0));
            }
            Method::Select => select(interests, ready)?,
            Method::Level(epoll) => ready.extend(epoll.wait(-1)?),
            Method::Edge {
                epoll,
                unfinished,
                blocked,
            } => {
                mem::swap(ready, unfinished);
                if ready.len() < interests.len() {
                    let events = epoll.wait(if ready.is_empty() { -1 } else { 0 })?;
                    ready.extend(
                        events.filter(|index| blocked.get_mut(*index).is_none_or(mem::take)),
                    );
                }
            }
        }
        Ok(())
    }
}

/// The same bits mean the same to poll and to epoll.
fn interest(sending: bool) -> i16 {
    if sending { POLLOUT } else { POLLIN }
}

fn select(interests: &[pollfd], ready: &mut Vec<usize>) -> io::Result<()> {
    let side = |entry: &pollfd| usize::from(entry.events == POLLOUT);
    // SAFETY: zeros make empty sets, which outlive the calls, and `Waiter::new` has checked that
    // every descriptor fits in one.
    unsafe {
        let mut sets: [libc::fd_set; 2] = mem::zeroed();
        let mut limit = 0;
        for entry in interests {
            libc::FD_SET(entry.fd, &mut sets[side(entry)]);
            limit = limit.max(entry.fd + 1);
        }
        let [readable, writable] = &mut sets;
        checked(libc::select(
            limit,
            readable,
            writable,
            ptr::null_mut(),
            ptr::null_mut(),
        ))?;
        let is_set = |entry: &pollfd| libc::FD_ISSET(entry.fd, &sets[side(entry)]);
        ready.extend((0..interests.len()).filter(|index| is_set(&interests[*index])));
    }
    Ok(())
}

struct Epoll {
    fd: OwnedFd,
    events: Box<[epoll_event; EVENTS_A_CALL]>,
}

impl Epoll {
    fn new() -> io::Result<Self> {
        // SAFETY: the descriptor is new and has no other owner.
        let fd = unsafe { OwnedFd::from_raw_fd(checked(libc::epoll_create1(0))? as RawFd) };
        Ok(Self {
            fd,
            events: Box::new([epoll_event { events: 0, u64: 0 }; EVENTS_A_CALL]),
        })
    }

    fn control(&self, operation: c_int, fd: RawFd, events: c_int, token: usize) -> io::Result<()> {
        let mut event = epoll_event {
            events: events as u32,
            u64: token as u64,
        };
        // SAFETY: `event` outlives the call.
        checked(unsafe { libc::epoll_ctl(self.fd.as_raw_fd(), operation, fd, &mut event) })
            .map(drop)
    }

    fn wait(&mut self, timeout: c_int) -> io::Result<impl Iterator<Item = usize>> {
        let (fd, events) = (self.fd.as_raw_fd(), self.events.as_mut_ptr());
        // SAFETY: `events` has room for `EVENTS_A_CALL` entries.
        let count =
            checked(unsafe { libc::epoll_wait(fd, events, EVENTS_A_CALL as c_int, timeout) })?;
        Ok(self.events[..count].iter().map(|event| event.u64 as usize))
    }
}
