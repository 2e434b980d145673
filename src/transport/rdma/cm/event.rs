//! The connection manager's events, typed.

use std::sync::Arc;

use super::bindings::rdma_ucm_event_resp;
use super::{Channel, Id, Service};

// The kernel's `enum rdma_cm_event_type`, which its exported headers leave out.
const ADDR_RESOLVED: u32 = 0;
const ROUTE_RESOLVED: u32 = 2;
const CONNECT_REQUEST: u32 = 4;
const CONNECT_RESPONSE: u32 = 5;
const UNREACHABLE: u32 = 7;
const REJECTED: u32 = 8;
const ESTABLISHED: u32 = 9;
const DISCONNECTED: u32 = 10;
const DEVICE_REMOVAL: u32 = 11;
const TIMEWAIT_EXIT: u32 = 15;

/// The reject reason for a queue pair number that the peer believes to be still connected.
const STALE_CONNECTION: i32 = 10;

/// What the peer sent along, padded with zeros.
pub type PrivateData = [u8; 256];

pub struct Event {
    /// The [`Id::number`] that it concerns.
    pub number: u32,
    pub kind: EventKind,
    pub data: PrivateData,
}

pub enum EventKind {
    AddressResolved,
    RouteResolved,
    Request(Service, Id),
    Accepted,
    /// The peer's host answered: nobody listens, or the listener refused and `data` says why.
    Refused,
    Stale,
    Disconnected,
    DeviceRemoved,
    Failed,
    /// Needs no action.
    Notice,
}

impl Event {
    pub fn new(channel: &Arc<Channel>, raw: &rdma_ucm_event_resp) -> Self {
        // SAFETY: both members of the union are plain integers, and all of it is initialised.
        let (service, data) = unsafe {
            if raw.uid == Service::LookUp as u64 {
                (Service::LookUp, raw.param.ud.private_data)
            } else {
                (Service::Link, raw.param.conn.private_data)
            }
        };
        let status = raw.status as i32;
        let kind = match (raw.event, service) {
            (ADDR_RESOLVED, _) => EventKind::AddressResolved,
            (ROUTE_RESOLVED, _) => EventKind::RouteResolved,
            (CONNECT_REQUEST, _) => EventKind::Request(service, channel.adopt(raw.id)),
            (CONNECT_RESPONSE, _) => EventKind::Accepted,
            (REJECTED, _) if status == STALE_CONNECTION => EventKind::Stale,
            // A positive status comes from the peer; a time-out is a negative errno.
            (UNREACHABLE, Service::LookUp) if status > 0 => EventKind::Refused,
            (REJECTED, _) | (ESTABLISHED, Service::LookUp) => EventKind::Refused,
            (DISCONNECTED, _) => EventKind::Disconnected,
            (DEVICE_REMOVAL, _) => EventKind::DeviceRemoved,
            (ESTABLISHED | TIMEWAIT_EXIT, _) => EventKind::Notice,
            _ => EventKind::Failed,
        };
        Self {
            number: raw.id,
            kind,
            data,
        }
    }
}
