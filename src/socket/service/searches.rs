//! Runs the sockets' searches on the finders, one transport after another.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::Service;
use super::worker::FIRST_FINDER;
use crate::discovery::{self, Finder, Finding, Search, SearchId};
use crate::report::{Reason, Transport};
use crate::socket::Socket;
use crate::sys::procfs::{self, Sysctl};

/// Each pipe is a mapping, and the program must not run out of those.
fn most_pipes() -> usize {
    static MAPPINGS: Sysctl = Sysctl::new("/proc/sys/vm/max_map_count");
    MAPPINGS.get().unwrap_or(65_530) / 2
}

struct Station {
    transport: Transport,
    finder: Option<Box<dyn Finder>>,
    /// When the finder next wants to advance.
    due: Option<Instant>,
}

struct Active {
    socket: &'static Socket,
    search: Search,
    /// The program may close it at any time; finders check what they use it for.
    fd: BorrowedFd<'static>,
    station: usize,
}

pub struct Searches {
    service: Arc<Service>,
    /// In the order of the settings.
    stations: Vec<Station>,
    active: HashMap<SearchId, Active>,
    by_socket: HashMap<u32, SearchId>,
    next_id: u64,
}

impl Searches {
    pub fn new(service: Arc<Service>) -> Self {
        let transports = crate::settings().map_or(&[][..], |settings| &settings.transports);
        let stations = transports
            .iter()
            .map(|&transport| Station {
                transport,
                finder: None,
                due: None,
            })
            .collect();
        Self {
            service,
            stations,
            active: HashMap::new(),
            by_socket: HashMap::new(),
            next_id: 0,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.stations.iter().filter_map(|station| station.due).min()
    }

    pub fn note_readable(&mut self, station: usize) {
        self.stations[station].due = Some(Instant::now());
    }

    /// Looks at a socket, and starts or cancels a search as it wishes.
    pub fn follow(&mut self, socket: &'static Socket, now: Instant) {
        self.next_id += 1;
        let (old, new) = (
            self.by_socket.get(&socket.index).copied(),
            SearchId(self.next_id),
        );
        let wishes = socket.update(|control| {
            if let Some(engagement) = &mut control.engagement {
                engagement.scheduled.take_if(|at| *at <= now);
            }
            let is_stale = old.filter(|&id| !control.courtship.is_searching(id));
            (
                is_stale,
                control.wanted_search(socket, new, now),
                socket.custody.cell().and_then(|cell| cell.lender()),
                control.may_be_held_elsewhere,
            )
        });
        let Some((stale, wanted, lender, was_handed_over)) = wishes else {
            return;
        };
        if let Some(active) = stale.and_then(|id| self.forget(id)) {
            let station = &mut self.stations[active.station];
            station
                .finder
                .iter_mut()
                .for_each(|finder| finder.cancel(active.search.id));
            station.due = Some(now);
        }
        if let Some((search, fd)) = wanted {
            let obstacle = if self.active.len() + super::engaged_count() >= most_pipes() {
                Some(Reason::Resources)
            } else {
                let may_be_held = was_handed_over || lender.is_some();
                (may_be_held && procfs::is_held_elsewhere(fd, lender))
                    .then_some(Reason::SharedByProcesses)
            };
            if let Some(reason) = obstacle {
                return self.deliver(socket, search.id, Finding::Failed(reason), now);
            }
            if let Some(lender) = lender {
                socket.update(|control| {
                    // Otherwise the scan may have been for another socket, or older than a loan.
                    let is_current = control.courtship.is_searching(search.id);
                    let cell = socket.custody.cell().filter(|_| is_current);
                    cell.into_iter().for_each(|cell| cell.end_loan(lender));
                });
            }
            self.start(
                Active {
                    socket,
                    search,
                    fd,
                    station: 0,
                },
                Reason::Settings,
                now,
            );
        }
    }

    fn forget(&mut self, id: SearchId) -> Option<Active> {
        let active = self.active.remove(&id)?;
        self.by_socket.remove(&active.socket.index);
        Some(active)
    }

    /// Tries the stations from `active.station` on. `failure` is why the one before failed.
    fn start(&mut self, mut active: Active, mut failure: Reason, now: Instant) {
        while active.station < self.stations.len() {
            match self
                .finder(active.station)
                .and_then(|finder| finder.start(active.search, active.fd, now))
            {
                Ok(()) => {
                    self.stations[active.station].due = Some(now);
                    self.by_socket.insert(active.socket.index, active.search.id);
                    self.active.insert(active.search.id, active);
                    return;
                }
                // The first transport that could have served the peer has the reason that matters.
                Err(reason) if matches!(failure, Reason::Settings | Reason::OtherHost) => {
                    failure = reason
                }
                Err(_) => {}
            }
            active.station += 1;
        }
        self.deliver(
            active.socket,
            active.search.id,
            Finding::Failed(failure),
            now,
        );
    }

    fn finder(&mut self, index: usize) -> Result<&mut Box<dyn Finder>, Reason> {
        let station = &mut self.stations[index];
        let finder = match (station.finder.take(), station.transport) {
            (Some(finder), _) => return Ok(station.finder.insert(finder)),
            (None, Transport::Shm) => discovery::local::finder()?,
            (None, Transport::Rdma) => discovery::remote::finder()?,
            (None, Transport::Tcp) => return Err(Reason::Settings),
        };
        let token = EventData::new_u64(FIRST_FINDER + index as u64);
        epoll::add(&self.service.events, finder.fd(), token, EventFlags::IN)
            .map_err(|_| Reason::Resources)?;
        Ok(station.finder.insert(finder))
    }

    pub fn advance(&mut self, now: Instant) {
        let mut findings = Vec::new();
        for station in self
            .stations
            .iter_mut()
            .filter(|station| station.due.is_some_and(|due| due <= now))
        {
            // Cleared first, so that a finder that panics does not make the thread spin.
            station.due = None;
            station.due = station
                .finder
                .as_mut()
                .and_then(|finder| finder.advance(now, &mut findings));
        }
        for (id, finding) in findings {
            match (finding, self.active.get(&id).map(|active| active.socket)) {
                (Finding::Found(pipe), None) => pipe.decline(),
                (_, None) => {}
                (Finding::PeerSeen, Some(socket)) => {
                    self.deliver(socket, id, Finding::PeerSeen, now)
                }
                (finding, Some(socket)) => match (self.forget(id), finding) {
                    (Some(active), Finding::Failed(reason)) if reason != Reason::NoPeer => {
                        self.start(
                            Active {
                                station: active.station + 1,
                                ..active
                            },
                            reason,
                            now,
                        );
                    }
                    (_, finding) => self.deliver(socket, id, finding, now),
                },
            }
        }
    }

    fn deliver(&self, socket: &'static Socket, id: SearchId, finding: Finding, now: Instant) {
        socket.update(|control| match finding {
            finding if control.courtship.is_searching(id) => {
                control.take_finding(socket, &self.service, finding, now)
            }
            Finding::Found(pipe) => pipe.decline(),
            _ => {}
        });
    }
}
