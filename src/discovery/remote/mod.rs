//! Finds peers on other hosts through rdma_cm. `docs/rdma.md` describes the exchange.

mod calls;
mod client;
mod fabric;
mod hosts;
mod look_ups;
pub mod messages;
pub mod proof;
mod server;
mod timers;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use self::client::Client;
use self::fabric::Fabric;
use self::look_ups::LookUps;
use self::messages::Step;
use self::server::Server;
use super::{Finder, Finding, Search, SearchId};
use crate::report::Reason;
use crate::stream::Role;
use crate::transport::rdma::cm::{Event, EventKind, Service};
use crate::transport::rdma::{self, News};

/// Events get this long before the service thread's other work has a turn.
const TURN: Duration = Duration::from_millis(2);

/// The finder also does the links' background work: flushes, deadlines and closing idle ones.
pub fn finder() -> Result<Box<dyn Finder>, Reason> {
    rdma::check_host()?;
    rdma::next_shape(0)?;
    Ok(Box::new(Remote {
        client: Client::default(),
        look_ups: LookUps::default(),
        server: Server::default(),
        fabric: Fabric::open()?,
        wants_library: false,
    }))
}

struct Remote {
    client: Client,
    look_ups: LookUps,
    server: Server,
    fabric: Fabric,
    /// A peer has been seen, so both hosts can do the slow loading at the same time.
    wants_library: bool,
}

impl Remote {
    fn on_event(&mut self, event: Event) {
        let fabric = &mut self.fabric;
        if let EventKind::Request(service, request) = event.kind {
            match service {
                Service::LookUp => self.client.on_look_up(fabric, request, &event.data),
                Service::Link => self.client.on_link_request(fabric, request, &event.data),
            };
        } else if self.look_ups.has_call(event.number) {
            let must_dial = |search: &_, reply: &_| self.server.must_dial(search, reply);
            if let Some((search, reply)) = self.look_ups.on_event(fabric, &event, must_dial) {
                self.server.start(fabric, search, reply);
            }
        } else if self.server.has_call(event.number) {
            self.server.on_event(fabric, &event);
        } else if !fabric.on_event(&event) {
            self.client.on_listener_lost(fabric, event.number);
        }
    }

    fn on_news(&mut self) {
        let fabric = &mut self.fabric;
        for news in fabric.keeper.take_news() {
            match news {
                News::Message(link, message) => match Step::decode(&message) {
                    Some((ticket, step)) if self.client.has_link(link) => {
                        self.client.on_step(fabric, link, ticket, step);
                    }
                    Some((ticket, step)) => drop(self.server.on_step(fabric, link, ticket, step)),
                    None => log::debug!("RDMA link {} carried an unknown message", link.0),
                },
                News::Closed(link, failure) => {
                    fabric.forget(link, failure);
                    self.client.on_link_closed(fabric, link);
                    self.server.on_link_closed(fabric, link);
                }
            }
        }
    }

    fn has_seen_first_peer(&self) -> bool {
        self.fabric.keeper.count() == 0
            && (self.fabric.findings.iter())
                .any(|(_, finding)| matches!(finding, Finding::PeerSeen))
    }
}

impl Finder for Remote {
    fn start(&mut self, search: Search, _socket: BorrowedFd, now: Instant) -> Result<(), Reason> {
        // The connection manager would take a loopback address to mean every device.
        if search.endpoints.local.ip().is_loopback() || search.endpoints.peer.ip().is_loopback() {
            return Err(Reason::NoRdmaDevice);
        }
        self.fabric.now = now;
        self.fabric.check()?;
        match search.role {
            Role::Client => self.client.start(&mut self.fabric, search)?,
            Role::Server => self.look_ups.start(&mut self.fabric, search),
        }
        Ok(())
    }

    fn cancel(&mut self, id: SearchId) {
        self.client.cancel(id);
        self.look_ups.cancel(id);
        self.server.cancel(&self.fabric, id);
        self.fabric.findings.retain(|(other, _)| *other != id);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fabric.keeper.fd()
    }

    fn advance(
        &mut self,
        now: Instant,
        findings: &mut Vec<(SearchId, Finding)>,
    ) -> Option<Instant> {
        self.fabric.now = now;
        if std::mem::take(&mut self.wants_library) {
            // Making the first queue pair reports a failure.
            let _ = self.fabric.load_library();
        }
        let has_events = self.fabric.keeper.advance(now);
        self.on_news();
        let mut is_drained = !has_events;
        let began = Instant::now();
        // The streams must hear of a first peer before the slow work on its link begins.
        while !is_drained && began.elapsed() < TURN && !self.has_seen_first_peer() {
            match self.fabric.channel.next_event() {
                Some(event) => self.on_event(event),
                None => is_drained = true,
            }
        }
        self.on_news();
        // Loading comes next, and would make new look-ups late.
        if is_drained || !self.has_seen_first_peer() {
            self.client.on_time(&mut self.fabric);
            self.look_ups.on_time(&mut self.fabric);
            self.server.on_time(&mut self.fabric);
        }

        for (search, ticket) in self.server.take_withdrawals() {
            self.look_ups.withdraw(&self.fabric, &search, ticket);
        }

        self.wants_library = self.has_seen_first_peer();
        findings.append(&mut self.fabric.findings);
        let deadlines = [
            self.wants_library.then_some(now),
            self.fabric.keeper.deadline(),
            self.client.deadline(),
            self.look_ups.deadline(),
            self.server.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}
