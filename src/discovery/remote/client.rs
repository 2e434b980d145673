//! The client's part: listens under its own end's address, takes links, and answers offers.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::fabric::{Connection, Fabric, SETUP};
use super::messages::{Answer, Door, Offer, Query, Reply, Step, Terms, Ticket, seal, unseal};
use super::proof::{Agreement, Lengths, Proof};
use super::timers::Timers;
use crate::discovery::{Finding, Search, SearchId};
use crate::report::Reason;
use crate::stream::Role;
use crate::sys::random;
use crate::transport::rdma::cm::{self, Service};
use crate::transport::rdma::verbs::Queue;
use crate::transport::rdma::{ChannelId, LinkId, Opening, reason_for};

/// Bounds the queue pairs that callers can make us hold.
const MOST_LINKS: u8 = 3;
/// The pause between tries for a port that another identifier holds.
const BIND_AGAIN: Duration = Duration::from_millis(50);

/// A connection as a look-up names it: our address, and the server's address and port.
type Name = (IpAddr, u16, IpAddr, u16);

fn name(search: &Search) -> Name {
    let (local, peer) = (search.endpoints.local, search.endpoints.peer);
    (local.ip(), local.port(), peer.ip(), peer.port())
}

struct Attempt {
    link: LinkId,
    opening: Opening<Queue>,
    agreement: Agreement,
}

struct Wait {
    search: Search,
    ticket: Ticket,
    is_listening: bool,
    is_called: bool,
    has_seen_peer: bool,

    links: u8,
    attempt: Option<Attempt>,
    /// What to report if the time runs out.
    reason: Reason,
}

struct Listener {
    id: cm::Id,
    door: Door,
    users: usize,
}

/// Listeners, each shared by all who need its address.
#[derive(Default)]
struct Listeners(HashMap<(Service, IpAddr, u16), Listener>);

impl Listeners {
    fn hold(
        &mut self,
        fabric: &Fabric,
        service: Service,
        address: SocketAddr,
    ) -> Result<(), Errno> {
        let key = (service, address.ip(), address.port());
        if let Some(listener) = self.0.get_mut(&key) {
            listener.users += 1;
            return Ok(());
        }
        let id = fabric.channel.create(service)?;
        id.listen(address)?;
        let port = match address.port() {
            0 => id.route()?.local.ok_or(Errno::INVAL)?.port(),
            port => port,
        };
        let door = Door {
            port: port.into(),
            incarnation: random(),
        };
        self.0.insert(key, Listener { id, door, users: 1 });
        Ok(())
    }

    fn release(&mut self, service: Service, ip: IpAddr, port: u16) {
        if let Some(listener) = self.0.get_mut(&(service, ip, port)) {
            listener.users -= 1;
            if listener.users == 0 {
                self.0.remove(&(service, ip, port));
            }
        }
    }
}

#[derive(Default)]
pub struct Client {
    waits: HashMap<SearchId, Wait>,
    by_name: HashMap<Name, SearchId>,
    by_ticket: HashMap<Ticket, SearchId>,
    listeners: Listeners,
    /// Each link keeps its door open, so that the server can tell that it already has one.
    links: HashMap<LinkId, IpAddr>,
    timers: Timers<SearchId>,
}

fn any_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

impl Client {
    pub fn start(&mut self, fabric: &mut Fabric, search: Search) -> Result<(), Reason> {
        let door = any_port(search.endpoints.local);
        self.listeners
            .hold(fabric, Service::Link, door)
            .map_err(reason_for)?;
        let wait = Wait {
            search,
            ticket: random(),
            is_listening: false,
            is_called: false,
            has_seen_peer: false,

            links: 0,
            attempt: None,
            reason: Reason::NoPeer,
        };
        self.by_name.insert(name(&search), search.id);
        self.by_ticket.insert(wait.ticket, search.id);
        self.waits.insert(search.id, wait);
        self.listen(fabric, search.id);
        Ok(())
    }

    fn listen(&mut self, fabric: &mut Fabric, id: SearchId) {
        let Some(wait) = self.waits.get_mut(&id) else {
            return;
        };
        match self
            .listeners
            .hold(fabric, Service::LookUp, wait.search.endpoints.local)
        {
            Ok(()) => {
                wait.is_listening = true;
                self.timers.set(id, wait.search.deadline);
            }
            Err(Errno::ADDRINUSE) => self.timers.set(id, fabric.now + BIND_AGAIN),
            Err(errno) => self.end(fabric, id, Finding::Failed(reason_for(errno))),
        }
    }

    pub fn cancel(&mut self, id: SearchId) {
        let Some(wait) = self.waits.remove(&id) else {
            return;
        };
        let local = wait.search.endpoints.local;
        if self.by_name.get(&name(&wait.search)) == Some(&id) {
            self.by_name.remove(&name(&wait.search));
        }
        self.by_ticket.remove(&wait.ticket);
        self.timers.cancel(id);
        self.listeners.release(Service::Link, local.ip(), 0);
        if wait.is_listening {
            self.listeners
                .release(Service::LookUp, local.ip(), local.port());
        }
    }

    fn end(&mut self, fabric: &mut Fabric, id: SearchId, finding: Finding) {
        self.cancel(id);
        fabric.findings.push((id, finding));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn on_time(&mut self, fabric: &mut Fabric) {
        while let Some(id) = self.timers.pop_due(fabric.now) {
            match &self.waits[&id] {
                wait if !wait.is_listening && fabric.now < wait.search.deadline => {
                    self.listen(fabric, id);
                }
                wait => self.end(fabric, id, Finding::Failed(wait.reason)),
            }
        }
    }

    /// The kernel has closed a listener, which it does when the device goes.
    pub fn on_listener_lost(&mut self, fabric: &mut Fabric, number: u32) {
        let mut listeners = self.listeners.0.iter();
        let Some((&(_, ip, _), _)) = listeners.find(|(_, it)| it.id.number() == number) else {
            return;
        };
        self.fail_where(fabric, Reason::NoRdmaDevice, |wait| {
            wait.search.endpoints.local.ip() == ip
        });
    }

    /// Dropping `request` refuses it, just as the kernel does where nobody listens.
    pub fn on_look_up(&mut self, fabric: &mut Fabric, request: cm::Id, data: &[u8]) -> Option<()> {
        let route = request.route().ok()?;
        let (local, peer) = (route.local?, route.peer?);
        let query = match unseal::<Query>(data) {
            Err(Reason::VersionMismatch) => {
                let is_called = |wait: &&mut Wait| wait.search.endpoints.local == local;
                for wait in self.waits.values_mut().filter(is_called) {
                    wait.reason = Reason::VersionMismatch;
                }
                return request.reject(&seal(&())).ok();
            }
            query => query.ok()?,
        };
        let name = (
            local.ip(),
            query.client_port.get(),
            peer.ip(),
            query.server_port.get(),
        );
        let id = *self.by_name.get(&name)?;
        let wait = self.waits.get_mut(&id)?;
        if query.is_withdrawn != 0 {
            if query.ticket == wait.ticket {
                self.end(fabric, id, Finding::Failed(Reason::PeerDeclined));
            }
            return None;
        }
        let lengths = Lengths::of(&wait.search);
        let reply = Reply {
            door: self.listeners.0.get(&(Service::Link, local.ip(), 0))?.door,
            ticket: wait.ticket,
            lengths,
        };
        request.reject(&seal(&reply)).ok()?;
        if lengths.trust_in(query.lengths).is_none() {
            // A later search will have longer samples.
            self.end(fabric, id, Finding::Failed(Reason::Unproven));
            return None;
        }
        if !std::mem::replace(&mut wait.is_called, true) {
            wait.reason = Reason::LinkFailed;
            self.timers
                .set(id, wait.search.deadline.max(fabric.now + SETUP));
        }
        // Not sooner: over a path that is cut one way, look-ups arrive but no link will follow.
        if query.ticket == wait.ticket && !std::mem::replace(&mut wait.has_seen_peer, true) {
            fabric.findings.push((id, Finding::PeerSeen));
        }
        Some(())
    }

    pub fn on_link_request(
        &mut self,
        fabric: &mut Fabric,
        request: cm::Id,
        data: &[u8],
    ) -> Option<()> {
        let terms = unseal::<Terms>(data).ok()?;
        let id = *self.by_ticket.get(&terms.ticket)?;
        let wait = self
            .waits
            .get_mut(&id)
            .filter(|wait| wait.links < MOST_LINKS)?;
        wait.links += 1;
        let local = wait.search.endpoints.local;
        let (queue, shape) = match fabric.create_queue(&request, Some(terms.shape().ok()?), 0) {
            Ok(created) => created,
            Err(reason) => {
                self.end(fabric, id, Finding::Failed(reason));
                return None;
            }
        };
        let accept = |request: &cm::Id, queue: &Queue| {
            request.accept(
                queue.number(),
                &seal(&Terms::new(terms.ticket, queue, shape)),
            )
        };
        let link = fabric
            .connect(Role::Client, request, (queue, shape), &terms, accept)
            .ok()?;
        self.listeners
            .hold(fabric, Service::Link, any_port(local))
            .ok()?;
        self.links.insert(link, local.ip());
        Some(())
    }

    pub fn has_link(&self, link: LinkId) -> bool {
        self.links.contains_key(&link)
    }

    pub fn on_link_closed(&mut self, fabric: &mut Fabric, link: LinkId) {
        if let Some(ip) = self.links.remove(&link) {
            self.listeners.release(Service::Link, ip, 0);
            self.fail_where(fabric, Reason::LinkFailed, |wait| {
                wait.attempt
                    .as_ref()
                    .is_some_and(|attempt| attempt.link == link)
            });
        }
    }

    fn fail_where(&mut self, fabric: &mut Fabric, reason: Reason, is_lost: impl Fn(&Wait) -> bool) {
        let lost = self.waits.values().filter(|wait| is_lost(wait));
        for id in lost.map(|wait| wait.search.id).collect::<Vec<_>>() {
            self.end(fabric, id, Finding::Failed(reason));
        }
    }

    /// One guess ends the search either way, so that the stream's writers need not wait for it.
    pub fn on_step(&mut self, fabric: &mut Fabric, link: LinkId, ticket: Ticket, step: Step) {
        let Some(connection) = fabric.connection(link) else {
            return;
        };
        let Some(wait) = self
            .by_ticket
            .get(&ticket)
            .and_then(|id| self.waits.get_mut(id))
        else {
            if let Step::Offer(_) = step {
                connection.say(ticket, Step::Withdraw);
            }
            return;
        };
        let id = wait.search.id;
        let attempt = wait.attempt.take_if(|attempt| attempt.link == link);
        let outcome = match (step, attempt) {
            // Whoever came second must not spoil the first one's attempt.
            (Step::Offer(_), _) if wait.attempt.is_some() => {
                return connection.say(ticket, Step::Withdraw);
            }
            (Step::Offer(offer), None) => match wait.answer(connection, &offer) {
                Ok(answer) => return connection.say(ticket, Step::Answer(answer)),
                Err(reason) => {
                    let is_unproven = reason == Reason::Unproven;
                    connection.say(
                        ticket,
                        if is_unproven {
                            Step::Refuse
                        } else {
                            Step::Withdraw
                        },
                    );
                    Err(reason)
                }
            },
            (_, None) => return,
            (
                Step::Confirm(confirmation),
                Some(Attempt {
                    opening, agreement, ..
                }),
            ) => {
                let key = agreement.verify(&confirmation).ok_or(Reason::Unproven);
                key.map(|key| opening.into_pipe(key))
            }
            (Step::Withdraw, _) => Err(Reason::PeerDeclined),
            _ => Err(Reason::Unproven),
        };
        self.end(
            fabric,
            id,
            outcome.map_or_else(Finding::Failed, Finding::Found),
        );
    }
}

impl Wait {
    fn answer(&mut self, connection: &Connection, offer: &Offer) -> Result<Answer, Reason> {
        let trust = Lengths::of(&self.search)
            .trust_in(offer.lengths)
            .ok_or(Reason::Unproven)?;
        let proof = Proof::start(&self.search, offer.lengths, &connection.binding);
        let share = proof.share();
        let agreement = proof.finish(&offer.share).ok_or(Reason::Unproven)?;
        // Opened now, because the server's first status comes right behind its confirmation.
        let opening = Opening::new(&connection.link, trust)?;
        opening.pair(ChannelId(offer.channel.get()));
        let answer = Answer {
            channel: opening.id().0.into(),
            share,
            confirmation: agreement.confirmation(),
        };
        self.attempt = Some(Attempt {
            link: connection.link.id(),
            opening,
            agreement,
        });
        Ok(answer)
    }
}
