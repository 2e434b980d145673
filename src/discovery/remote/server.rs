//! The server's part once a client has replied: gets a link to its process, and proves the stream.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Instant;

use super::calls::{Calls, Progress};
use super::fabric::{Fabric, SETUP};
use super::messages::{Answer, Door, Offer, Reply, Step, Terms, Ticket, seal, unseal};
use super::proof::{Lengths, Proof};
use super::timers::Timers;
use crate::discovery::{Finding, Search, SearchId};
use crate::report::Reason;
use crate::stream::Role;
use crate::transport::rdma::cm::{self, EventKind, Service};
use crate::transport::rdma::verbs::{Queue, Shape};
use crate::transport::rdma::{ChannelId, LinkId, Opening, Trust, reason_for};

/// How many queue pairs to try while the peer rejects their numbers as still in use.
const MOST_STALE_QUEUES: usize = 3;

/// A client process: our address, its host's, and its door.
type Process = (IpAddr, IpAddr, Door);

struct Suit {
    search: Search,
    reply: Reply,
    trust: Trust,
    offered: Option<(LinkId, Opening<Queue>, Proof)>,
}

fn process(search: &Search, reply: &Reply) -> Process {
    (
        search.endpoints.local.ip(),
        search.endpoints.peer.ip(),
        reply.door,
    )
}

/// A link on its way.
#[derive(Default)]
struct Dial {
    /// The first one's ticket is in the request.
    waiting: VecDeque<SearchId>,
    ticket: Ticket,
    queue: Option<(Queue, Shape)>,
    /// Kept so that the next queue pair gets another number.
    stale: Vec<Queue>,
}

#[derive(Default)]
pub struct Server {
    suits: HashMap<SearchId, Suit>,
    offers: HashMap<(LinkId, Ticket), SearchId>,
    links: HashMap<Process, LinkId>,
    dials: HashMap<Process, Dial>,
    calls: Calls<Process>,
    timers: Timers<SearchId>,
    withdrawals: Vec<(Search, Ticket)>,
}

impl Server {
    pub fn must_dial(&self, search: &Search, reply: &Reply) -> bool {
        Lengths::of(search).trust_in(reply.lengths).is_some()
            && !self.links.contains_key(&process(search, reply))
    }

    pub fn start(&mut self, fabric: &mut Fabric, search: Search, reply: Reply) {
        let Some(trust) = Lengths::of(&search).trust_in(reply.lengths) else {
            return fabric
                .findings
                .push((search.id, Finding::Failed(Reason::Unproven)));
        };
        fabric.findings.push((search.id, Finding::PeerSeen));
        let suit = Suit {
            search,
            reply,
            trust,
            offered: None,
        };
        let process = process(&search, &reply);
        self.suits.insert(search.id, suit);
        self.timers.set(search.id, fabric.now + SETUP);
        if let Some(&link) = self.links.get(&process) {
            self.offer(fabric, search.id, link);
        } else if let Some(dial) = self.dials.get_mut(&process) {
            dial.waiting.push_back(search.id);
        } else {
            let waiting = VecDeque::from([search.id]);
            self.dial(
                fabric,
                process,
                Dial {
                    waiting,
                    ..Dial::default()
                },
            );
        }
    }

    pub fn cancel(&mut self, fabric: &Fabric, id: SearchId) {
        let Some(Suit {
            search,
            reply,
            offered,
            ..
        }) = self.remove(id)
        else {
            return;
        };
        match offered.and_then(|(link, ..)| fabric.connection(link)) {
            Some(connection) => connection.say(reply.ticket, Step::Withdraw),
            None => self.withdrawals.push((search, reply.ticket)),
        }
    }

    /// The searches that were given up while no link could tell their clients.
    pub fn take_withdrawals(&mut self) -> Vec<(Search, Ticket)> {
        std::mem::take(&mut self.withdrawals)
    }

    fn remove(&mut self, id: SearchId) -> Option<Suit> {
        self.timers.cancel(id);
        let suit = self.suits.remove(&id)?;
        if let Some((link, ..)) = suit.offered {
            self.offers.remove(&(link, suit.reply.ticket));
        }
        Some(suit)
    }

    fn fail(&mut self, fabric: &mut Fabric, id: SearchId, reason: Reason) {
        if self.suits.contains_key(&id) {
            self.cancel(fabric, id);
            fabric.findings.push((id, Finding::Failed(reason)));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers
            .next()
            .into_iter()
            .chain(self.calls.deadline())
            .min()
    }

    pub fn on_time(&mut self, fabric: &mut Fabric) {
        while let Some(process) = self.calls.pop_overdue(fabric.now) {
            self.give_up(fabric, process, Reason::Unreachable);
        }
        while let Some(id) = self.timers.pop_due(fabric.now) {
            self.fail(fabric, id, Reason::NoPeer);
        }
    }

    /// Asks for a link on behalf of the first search that still waits.
    fn dial(&mut self, fabric: &mut Fabric, process: Process, mut dial: Dial) {
        dial.waiting.retain(|id| self.suits.contains_key(id));
        let Some(suit) = dial.waiting.front().map(|id| &self.suits[id]) else {
            return;
        };
        let mut ends = (suit.search.endpoints.local, suit.search.endpoints.peer);
        ends.1.set_port(suit.reply.door.port.get());
        dial.ticket = suit.reply.ticket;
        self.dials.insert(process, dial);
        if let Err(reason) = self
            .calls
            .place(fabric, Service::Link, ends, SETUP, process)
        {
            self.give_up(fabric, process, reason);
        }
    }

    fn give_up(&mut self, fabric: &mut Fabric, process: Process, reason: Reason) {
        for id in self.dials.remove(&process).unwrap_or_default().waiting {
            self.fail(fabric, id, reason);
        }
    }

    pub fn has_call(&self, number: u32) -> bool {
        self.calls.has(number)
    }

    pub fn on_event(&mut self, fabric: &mut Fabric, event: &cm::Event) -> Option<()> {
        let pending = self
            .dials
            .values()
            .filter(|dial| dial.queue.is_some())
            .count();
        let (id, process) = match self.calls.on_event(event)? {
            Progress::Ended(id, process) => (id, process),
            Progress::Routed(id, &process) => {
                let dial = self.dials.get_mut(&process)?;
                let sent = fabric
                    .create_queue(id, None, pending)
                    .and_then(|(queue, shape)| {
                        let terms = seal(&Terms::new(dial.ticket, &queue, shape));
                        id.connect(queue.number(), &terms).map_err(reason_for)?;
                        dial.queue = Some((queue, shape));
                        Ok(())
                    });
                let reason = sent.err()?;
                self.calls.end(event.number);
                self.give_up(fabric, process, reason);
                return None;
            }
        };
        let mut dial = self.dials.remove(&process)?;
        match (&event.kind, dial.queue.take()) {
            (EventKind::Accepted, Some(queue)) => {
                let link = establish(fabric, id, queue, &event.data);
                self.links.extend(link.map(|link| (process, link)));
                for id in dial.waiting {
                    match link {
                        Ok(link) => self.offer(fabric, id, link),
                        Err(reason) => self.fail(fabric, id, reason),
                    }
                }
            }
            (EventKind::Stale, Some((queue, _))) if dial.stale.len() < MOST_STALE_QUEUES => {
                dial.stale.push(queue);
                self.dial(fabric, process, dial);
            }
            // The client may only have given up the search whose ticket we showed.
            (EventKind::Refused, _) => {
                self.fail(fabric, dial.waiting.pop_front()?, Reason::PeerDeclined);
                self.dial(fabric, process, dial);
            }
            _ => dial
                .waiting
                .into_iter()
                .for_each(|id| self.fail(fabric, id, Reason::LinkFailed)),
        }
        Some(())
    }

    fn offer(&mut self, fabric: &mut Fabric, id: SearchId, link: LinkId) {
        if let Err(reason) = self.try_offer(fabric, id, link) {
            self.fail(fabric, id, reason);
        }
    }

    fn try_offer(&mut self, fabric: &Fabric, id: SearchId, link: LinkId) -> Result<(), Reason> {
        let suit = self.suits.get_mut(&id).ok_or(Reason::NoPeer)?;
        let connection = fabric.connection(link).ok_or(Reason::LinkFailed)?;
        if self.offers.contains_key(&(link, suit.reply.ticket)) {
            return Err(Reason::ProtocolViolation);
        }
        let opening = Opening::new(&connection.link, suit.trust)?;
        let proof = Proof::start(&suit.search, suit.reply.lengths, &connection.binding);
        let offer = Offer {
            channel: opening.id().0.into(),
            lengths: Lengths::of(&suit.search),
            share: proof.share(),
        };
        connection.say(suit.reply.ticket, Step::Offer(offer));
        suit.offered = Some((link, opening, proof));
        self.offers.insert((link, suit.reply.ticket), id);
        Ok(())
    }

    pub fn on_step(
        &mut self,
        fabric: &mut Fabric,
        link: LinkId,
        ticket: Ticket,
        step: Step,
    ) -> Option<()> {
        let id = *self.offers.get(&(link, ticket))?;
        let (_, opening, proof) = self.remove(id)?.offered?;
        let connection = fabric.connection(link);
        let say = |step| connection.inspect(|connection| connection.say(ticket, step));
        let finding = match step {
            Step::Answer(Answer {
                channel,
                share,
                confirmation,
            }) => {
                let agreement = proof.finish(&share);
                match agreement.and_then(|it| Some((it.verify(&confirmation)?, it.confirmation())))
                {
                    Some((key, ours)) => {
                        opening.pair(ChannelId(channel.get()));
                        say(Step::Confirm(ours));
                        Finding::Found(opening.into_pipe(key))
                    }
                    None => {
                        say(Step::Refuse);
                        Finding::Failed(Reason::Unproven)
                    }
                }
            }
            Step::Refuse => Finding::Failed(Reason::Unproven),
            Step::Withdraw => Finding::Failed(Reason::PeerDeclined),
            Step::Offer(_) | Step::Confirm(_) => Finding::Failed(Reason::ProtocolViolation),
        };
        fabric.findings.push((id, finding));
        Some(())
    }

    pub fn on_link_closed(&mut self, fabric: &mut Fabric, link: LinkId) {
        self.links.retain(|_, other| *other != link);
        let lost: Vec<_> = self
            .offers
            .extract_if(|&(other, _), _| other == link)
            .collect();
        for (_, id) in lost {
            self.fail(fabric, id, Reason::LinkFailed);
        }
    }
}

fn establish(
    fabric: &mut Fabric,
    id: cm::Id,
    (queue, ours): (Queue, Shape),
    data: &[u8],
) -> Result<LinkId, Reason> {
    let terms = unseal::<Terms>(data)?;
    let shape = terms.shape()?;
    if shape.ring > ours.ring {
        return Err(Reason::ProtocolViolation);
    }
    fabric.connect(Role::Server, id, (queue, shape), &terms, |id, _| {
        id.establish()
    })
}
