//! The server's first step: asks the client's host whether an sdpx process holds the other end.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::calls::{Calls, Progress};
use super::fabric::Fabric;
use super::hosts::{Hosts, Path};
use super::messages::{Query, Reply, Ticket, seal, unseal};
use super::proof::Lengths;
use super::timers::Timers;
use crate::discovery::{Finding, Search, SearchId};
use crate::report::Reason;
use crate::transport::rdma::cm::{self, EventKind, Service};

const PATIENCE: Duration = Duration::from_secs(1);
/// A look-up can come before the client listens. The pause before the next one doubles.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

enum Purpose {
    Search(SearchId, Path),
    /// Asks for port 0, where nobody can listen. The kernel's refusal tells a host that RDMA reaches
    /// from one that it does not, whatever a stopped or hostile listener there does.
    Probe(Path),
    /// Tells a client not to hold its writers back any longer.
    Withdrawal(Path, Query),
}

struct Seeker {
    search: Search,
    ticket: Ticket,
    pause: Duration,
}

#[derive(Default)]
pub struct LookUps {
    seekers: HashMap<SearchId, Seeker>,
    calls: Calls<Purpose>,
    pauses: Timers<SearchId>,
    hosts: Hosts,
    probed: HashSet<Path>,
}

fn path(search: &Search) -> Path {
    (search.endpoints.local.ip(), search.endpoints.peer.ip())
}

impl LookUps {
    pub fn start(&mut self, fabric: &mut Fabric, search: Search) {
        let seeker = Seeker {
            search,
            ticket: Ticket::default(),
            pause: SHORTEST_PAUSE,
        };
        self.seekers.insert(search.id, seeker);
        self.pauses.set(search.id, fabric.now);
    }

    pub fn withdraw(&mut self, fabric: &Fabric, search: &Search, ticket: Ticket) {
        let ends = (search.endpoints.local, search.endpoints.peer);
        let purpose = Purpose::Withdrawal(
            path(search),
            Query {
                is_withdrawn: 1,
                ..query(search, ticket)
            },
        );
        // If it cannot be sent, the client's own deadline ends its wait.
        let _ = self
            .calls
            .place(fabric, Service::LookUp, ends, PATIENCE, purpose);
    }

    /// A look-up in flight is left to end by itself.
    pub fn cancel(&mut self, id: SearchId) -> Option<Search> {
        self.pauses.cancel(id);
        self.seekers.remove(&id).map(|seeker| seeker.search)
    }

    fn fail(&mut self, fabric: &mut Fabric, id: SearchId, reason: Reason) {
        if self.cancel(id).is_some() {
            fabric.findings.push((id, Finding::Failed(reason)));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pauses
            .next()
            .into_iter()
            .chain(self.calls.deadline())
            .min()
    }

    pub fn on_time(&mut self, fabric: &mut Fabric) {
        while let Some(purpose) = self.calls.pop_overdue(fabric.now) {
            self.on_silence(fabric, purpose);
        }
        while let Some(id) = self.pauses.pop_due(fabric.now) {
            let path = path(&self.seekers[&id].search);
            if self.hosts.enter(path, id) && !self.call(fabric, id) {
                self.pass_turn(fabric, path);
            }
        }
    }

    /// Returns whether a look-up is now in flight.
    fn call(&mut self, fabric: &mut Fabric, id: SearchId) -> bool {
        let Some(Seeker { search, .. }) = self.seekers.get(&id) else {
            return false;
        };
        let (path, ends) = (
            path(search),
            (search.endpoints.local, search.endpoints.peer),
        );
        let placed = match self.hosts.is_banned(path, fabric.now) {
            true => Err(Reason::Unreachable),
            false => self.calls.place(
                fabric,
                Service::LookUp,
                ends,
                PATIENCE,
                Purpose::Search(id, path),
            ),
        };
        placed
            .inspect_err(|&reason| self.fail(fabric, id, reason))
            .is_ok()
    }

    fn pass_turn(&mut self, fabric: &mut Fabric, path: Path) {
        while self
            .hosts
            .leave(path)
            .is_some_and(|next| !self.call(fabric, next))
        {}
    }

    fn pause(&mut self, fabric: &mut Fabric, id: SearchId, reason: Reason) {
        let Some(seeker) = self.seekers.get_mut(&id) else {
            return;
        };
        if fabric.now >= seeker.search.deadline {
            return self.fail(fabric, id, reason);
        }
        self.pauses
            .set(id, seeker.search.deadline.min(fabric.now + seeker.pause));
        seeker.pause = LONGEST_PAUSE.min(2 * seeker.pause);
    }

    fn on_silence(&mut self, fabric: &mut Fabric, purpose: Purpose) {
        match purpose {
            Purpose::Withdrawal(..) => {}
            Purpose::Probe(path) => {
                self.probed.remove(&path);
                self.hosts.ban(path, fabric.now);
            }
            Purpose::Search(id, path) => {
                if let Some(Seeker { search, .. }) = self.seekers.get(&id)
                    && !self.probed.contains(&path)
                {
                    let mut nobody: SocketAddr = search.endpoints.peer;
                    nobody.set_port(0);
                    let ends = (search.endpoints.local, nobody);
                    let probe = Purpose::Probe(path);
                    if self
                        .calls
                        .place(fabric, Service::LookUp, ends, PATIENCE, probe)
                        .is_ok()
                    {
                        self.probed.insert(path);
                    }
                }
                self.pause(fabric, id, Reason::Unreachable);
                self.pass_turn(fabric, path);
            }
        }
    }

    pub fn has_call(&self, number: u32) -> bool {
        self.calls.has(number)
    }

    /// Returns a search whose client has replied, and forgets it. If it `must_dial` for a link,
    /// which is slow, one more look-up first tells the client to hold its writers back.
    pub fn on_event(
        &mut self,
        fabric: &mut Fabric,
        event: &cm::Event,
        must_dial: impl FnOnce(&Search, &Reply) -> bool,
    ) -> Option<(Search, Reply)> {
        let purpose = match self.calls.on_event(event)? {
            Progress::Ended(_, purpose) => purpose,
            Progress::Routed(id, purpose) => {
                let query = match purpose {
                    Purpose::Search(id, _) => self
                        .seekers
                        .get(id)
                        .map(|seeker| query(&seeker.search, seeker.ticket)),
                    Purpose::Withdrawal(_, query) => Some(*query),
                    Purpose::Probe(_) => None,
                };
                let data = query.as_ref().map(seal);
                if id.connect(0, &data.unwrap_or_default()).is_ok() {
                    return None;
                }
                self.calls.end(event.number)?.1
            }
        };
        let (Purpose::Search(_, path) | Purpose::Probe(path) | Purpose::Withdrawal(path, _)) =
            purpose;
        if !matches!(event.kind, EventKind::Refused) {
            self.on_silence(fabric, purpose);
            return None;
        }
        self.hosts.answered(path);
        let Purpose::Search(id, _) = purpose else {
            self.probed.remove(&path);
            return None;
        };
        self.pass_turn(fabric, path);
        match unseal::<Reply>(&event.data) {
            Ok(reply) => {
                let seeker = self.seekers.get_mut(&id)?;
                let is_first =
                    std::mem::replace(&mut seeker.ticket, reply.ticket) == Ticket::default();
                if !(is_first
                    && reply.ticket != Ticket::default()
                    && must_dial(&seeker.search, &reply))
                {
                    return Some((self.cancel(id)?, reply));
                }
                self.pauses.set(id, fabric.now);
            }
            Err(Reason::NoPeer) => self.pause(fabric, id, Reason::NoPeer),
            Err(reason) => self.fail(fabric, id, reason),
        }
        None
    }
}

fn query(search: &Search, ticket: Ticket) -> Query {
    Query {
        client_port: search.endpoints.peer.port().into(),
        server_port: search.endpoints.local.port().into(),
        lengths: Lengths::of(search),
        ticket,
        is_withdrawn: 0,
    }
}
