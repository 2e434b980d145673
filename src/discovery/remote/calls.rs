//! Outgoing requests of the connection manager, from resolving an address to the answer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::fabric::Fabric;
use super::timers::Timers;
use crate::report::Reason;
use crate::transport::rdma::cm::{self, EventKind, Service};
use crate::transport::rdma::reason_for;

/// Requests in flight, each for a purpose `P`. The kernel would wait for over a minute, or for
/// ever, so each has a deadline of ours.
pub struct Calls<P> {
    by_number: HashMap<u32, (cm::Id, P)>,
    timers: Timers<u32>,
}

impl<P> Default for Calls<P> {
    fn default() -> Self {
        Self {
            by_number: HashMap::new(),
            timers: Timers::default(),
        }
    }
}

pub enum Progress<'a, P> {
    /// The route is known: send the request.
    Routed(&'a cm::Id, &'a P),
    Ended(cm::Id, P),
}

impl<P> Calls<P> {
    pub fn place(
        &mut self,
        fabric: &Fabric,
        service: Service,
        (mut local, peer): (SocketAddr, SocketAddr),
        patience: Duration,
        purpose: P,
    ) -> Result<u32, Reason> {
        local.set_port(0);
        let id = fabric.channel.create(service).map_err(reason_for)?;
        id.resolve_address(local, peer).map_err(reason_for)?;
        let number = id.number();
        self.timers.set(number, Instant::now() + patience);
        self.by_number.insert(number, (id, purpose));
        Ok(number)
    }

    pub fn has(&self, number: u32) -> bool {
        self.by_number.contains_key(&number)
    }

    pub fn end(&mut self, number: u32) -> Option<(cm::Id, P)> {
        self.timers.cancel(number);
        self.by_number.remove(&number)
    }

    pub fn on_event(&mut self, event: &cm::Event) -> Option<Progress<'_, P>> {
        match event.kind {
            EventKind::Notice => None,
            EventKind::AddressResolved
                if self.by_number.get(&event.number)?.0.resolve_route().is_ok() =>
            {
                None
            }
            EventKind::RouteResolved => {
                let (id, purpose) = self.by_number.get(&event.number)?;
                Some(Progress::Routed(id, purpose))
            }
            _ => self
                .end(event.number)
                .map(|(id, purpose)| Progress::Ended(id, purpose)),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn pop_overdue(&mut self, now: Instant) -> Option<P> {
        let number = self.timers.pop_due(now)?;
        self.end(number).map(|(_, purpose)| purpose)
    }
}
