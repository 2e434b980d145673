//! What both roles share: the connection manager, the links, and the findings so far.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::{Step, Terms, Ticket};
use super::proof::{Binding, LinkEnd};
use crate::discovery::{Finding, SearchId};
use crate::report::Reason;
use crate::stream::Role;
use crate::transport::rdma::verbs::{Queue, Shape};
use crate::transport::rdma::{self, Adapters, Failure, Keeper, Link, LinkId, cm, reason_for};

/// How long a search that has seen its peer may take. Loading the libraries is part of it.
pub const SETUP: Duration = Duration::from_secs(15);
/// How long a link may have no stream. The server gives up first, as only it knows that no offer
/// is on its way.
const SERVER_PATIENCE: Duration = Duration::from_secs(3);
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
/// After this host has failed to make a queue pair, searches fail at once for this long.
const REST: Duration = Duration::from_secs(2);

pub struct Connection {
    pub link: Arc<Link<Queue>>,
    pub binding: Binding,
    id: cm::Id,
}

impl Connection {
    pub fn say(&self, ticket: Ticket, step: Step) {
        self.link
            .with(|multiplexer| multiplexer.send_control(&step.encode(ticket)));
    }
}

pub struct Fabric {
    pub keeper: Keeper<Queue>,
    connections: HashMap<LinkId, Connection>,
    by_number: HashMap<u32, LinkId>,
    adapters: Adapters,
    pub channel: Arc<cm::Channel>,
    trouble: Option<(Reason, Instant)>,
    pub findings: Vec<(SearchId, Finding)>,
    pub now: Instant,
}

fn link_end(gid: [u8; 16], qp_number: u32) -> LinkEnd {
    let mut end = LinkEnd::default();
    end[..16].copy_from_slice(&gid);
    end[16..].copy_from_slice(&qp_number.to_le_bytes());
    end
}

impl Fabric {
    pub fn open() -> Result<Self, Reason> {
        let channel = cm::Channel::open().map_err(reason_for)?;
        let keeper = rdma::keeper().map_err(reason_for)?;
        keeper.also_wake_for(channel.as_fd()).map_err(reason_for)?;
        Ok(Self {
            keeper,
            connections: HashMap::new(),
            by_number: HashMap::new(),
            adapters: Adapters::default(),
            channel,
            trouble: None,
            findings: Vec::new(),
            now: Instant::now(),
        })
    }

    /// Whether a search could succeed, so that no peer holds its writers back in vain.
    pub fn check(&self) -> Result<(), Reason> {
        match self.trouble {
            Some((reason, until)) if self.now < until && self.keeper.count() == 0 => Err(reason),
            _ => rdma::next_shape(0).map(drop),
        }
    }

    /// A queue pair for `id`, no larger than the peer's. `pending` counts those made before it that
    /// are not links yet.
    pub fn create_queue(
        &mut self,
        id: &cm::Id,
        peer: Option<Shape>,
        pending: usize,
    ) -> Result<(Queue, Shape), Reason> {
        let ours = rdma::next_shape(self.keeper.count() + pending)?;
        let shape = peer.filter(|peer| peer.ring < ours.ring).unwrap_or(ours);
        let created = self.adapters.create_queue(id, shape);
        created.inspect_err(|&reason| self.trouble = Some((reason, Instant::now() + REST)))
    }

    /// Connects `queue` to the peer that `terms` describe. `agree` then tells that peer.
    pub fn connect(
        &mut self,
        role: Role,
        id: cm::Id,
        (mut queue, shape): (Queue, Shape),
        terms: &Terms,
        agree: impl FnOnce(&cm::Id, &Queue) -> rustix::io::Result<()>,
    ) -> Result<LinkId, Reason> {
        let route = id.route().map_err(reason_for)?;
        let peer = queue.connect(&id, terms.ring()).map_err(reason_for)?;
        let near = link_end(route.local_gid, queue.number());
        let far = link_end(route.peer_gid, peer);
        let (binding, patience) = match role {
            Role::Server => ([near, far], SERVER_PATIENCE),
            Role::Client => ([far, near], CLIENT_PATIENCE),
        };
        agree(&id, &queue).map_err(|_| Reason::LinkFailed)?;
        let link = self
            .keeper
            .add(queue, shape, patience)
            .map_err(reason_for)?;
        let name = link.id();
        log::debug!(
            "RDMA link {} is up, with {} KiB rings",
            name.0,
            shape.ring >> 10
        );
        self.by_number.insert(id.number(), name);
        self.connections
            .insert(name, Connection { link, binding, id });
        Ok(name)
    }

    pub fn connection(&self, link: LinkId) -> Option<&Connection> {
        self.connections.get(&link)
    }

    /// Returns whether the event was for a link.
    pub fn on_event(&mut self, event: &cm::Event) -> bool {
        let Some(&link) = self.by_number.get(&event.number) else {
            return false;
        };
        match event.kind {
            cm::EventKind::Notice => {}
            cm::EventKind::DeviceRemoved => self.keeper.close(link, Failure::DeviceRemoved),
            _ => self.keeper.close(link, Failure::Disconnected),
        }
        true
    }

    /// Disconnects a link that the keeper has closed.
    pub fn forget(&mut self, link: LinkId, failure: Failure) {
        let level = match failure {
            Failure::Idle | Failure::Disconnected => log::Level::Debug,
            _ => log::Level::Warn,
        };
        log::log!(level, "RDMA link {} is down: {failure}", link.0);
        if let Some(connection) = self.connections.remove(&link) {
            self.by_number.remove(&connection.id.number());
        }
    }
}
