//! Finds peers on other hosts through rdma_cm. `docs/rdma.md` describes the exchange.

mod calls;
mod client;
mod fabric;
mod hosts;
mod loader;
mod look_ups;
pub mod messages;
pub mod proof;
mod server;
mod timers;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use self::client::Client;
use self::fabric::Fabric;
use self::loader::Loader;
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
        loader: Loader::default(),
    }))
}

struct Remote {
    client: Client,
    look_ups: LookUps,
    server: Server,
    fabric: Fabric,
    loader: Loader,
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

    fn take_in(&mut self, event: Event) {
        let needs_library = matches!(event.kind, EventKind::Request(Service::Link, _))
            || self.server.has_call(event.number);
        let event = match needs_library {
            true => self.loader.admit(event),
            false => Some(event),
        };
        let earlier = self.fabric.findings.len();
        event.into_iter().for_each(|event| self.on_event(event));
        // Both hosts see each other at about this moment, and so load at the same time.
        let new = &self.fabric.findings[earlier..];
        if new.iter().any(|it| matches!(it, (_, Finding::PeerSeen))) {
            self.loader.start();
        }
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
        for event in self.loader.release() {
            self.on_event(event);
        }
        let has_events = self.fabric.keeper.advance(now);
        self.on_news();
        let began = Instant::now();
        while has_events
            && began.elapsed() < TURN
            && let Some(event) = self.fabric.channel.next_event()
        {
            self.take_in(event);
        }
        self.on_news();
        self.client.on_time(&mut self.fabric);
        self.look_ups.on_time(&mut self.fabric);
        self.server.on_time(&mut self.fabric);
        for (search, ticket) in self.server.take_withdrawals() {
            self.look_ups.withdraw(&self.fabric, &search, ticket);
        }
        findings.append(&mut self.fabric.findings);
        let deadlines = [
            self.loader.deadline(now),
            self.fabric.keeper.deadline(),
            self.client.deadline(),
            self.look_ups.deadline(),
            self.server.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }
}
