//! The kernel's RDMA connection manager, spoken to directly.
//!
//! librdmacm keeps device contexts for the life of the process. They are dead after fork or setuid,
//! and they block a device's removal. The kernel's interface has no such cache, and a look-up
//! through it loads no library.

pub mod address;
mod bindings;
mod event;

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use self::bindings::*;
pub use self::bindings::{
    ib_uverbs_ah_attr as PathAttributes, ib_uverbs_qp_attr as QpAttributes,
    rdma_ucm_event_resp as RawEvent,
};
pub use self::event::{Event, EventKind, PrivateData};
use crate::sys::{PrivateFd, real};

/// The kernel's own limit on resolving. Callers keep shorter deadlines.
const RESOLVE_MS: u32 = 5000;
const BACKLOG: u32 = 128;
/// The largest value of both retry counters. The link's watchdog decides when a path is dead.
const RETRIES: u8 = 7;

/// Each has a port space of its own, apart from TCP's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Service {
    /// One datagram each way, with no queue pair.
    LookUp = RDMA_PS_UDP,
    /// A reliable connection.
    Link = RDMA_PS_TCP,
}

/// Names an adapter. Kernels before 5.9 give no index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceName {
    pub guid: u64,
    pub index: Option<u32>,
}

pub struct Route {
    pub device: DeviceName,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub local_gid: [u8; 16],
    pub peer_gid: [u8; 16],
}

/// Carries commands and events. It serves only the process and the credentials that opened it.
pub struct Channel(PrivateFd);

impl Channel {
    pub fn open() -> Result<Arc<Self>> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Self::over(rustix::fs::open(
            c"/dev/infiniband/rdma_cm",
            flags,
            Mode::empty(),
        )?)
    }

    pub fn over(fd: OwnedFd) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(PrivateFd::new(fd)?)))
    }

    pub fn create(self: &Arc<Self>, service: Service) -> Result<Id> {
        let created: rdma_ucm_create_id_resp =
            self.ask(RDMA_USER_CM_CMD_CREATE_ID, |response| rdma_ucm_create_id {
                // Connection requests carry their listener's tag, and so tell their service.
                uid: service as u64,
                response,
                ps: service as u16,
                ..Default::default()
            })?;
        Ok(self.adopt(created.id))
    }

    pub fn next_event(self: &Arc<Self>) -> Option<Event> {
        let command = |response| rdma_ucm_get_event { response };
        let raw = self.ask(RDMA_USER_CM_CMD_GET_EVENT, command).ok()?;
        Some(Event::new(self, &raw))
    }

    fn adopt(self: &Arc<Self>, number: u32) -> Id {
        Id {
            channel: Arc::clone(self),
            number,
        }
    }

    /// Runs a command whose response goes to the address that `command` is given.
    fn ask<C, R: Default>(&self, code: u32, command: impl FnOnce(u64) -> C) -> Result<R> {
        let mut response = R::default();
        self.ask_into(code, command, &mut response)?;
        Ok(response)
    }

    fn ask_into<C, R>(&self, code: u32, command: impl FnOnce(u64) -> C, to: &mut R) -> Result<()> {
        let address = std::ptr::from_mut(to).expose_provenance();
        self.write(code, command(address as u64), size_of::<R>())
    }

    fn tell<C>(&self, code: u32, command: C) -> Result<()> {
        self.write(code, command, 0)
    }

    fn write<C>(&self, code: u32, command: C, response_len: usize) -> Result<()> {
        #[repr(C)]
        struct Message<C>(rdma_ucm_cmd_hdr, C);
        let header = rdma_ucm_cmd_hdr {
            cmd: code,
            in_: size_of::<C>() as u16,
            out: response_len as u16,
        };
        let message = Message(header, command);
        let (fd, start) = (self.as_fd().as_raw_fd(), &raw const message);
        // Not rustix's `write`, which tells the compiler that no memory changes: the kernel answers
        // through an address in the command.
        // SAFETY: the message outlives the call, and so does the response that it names.
        real::checked(|| unsafe {
            real::syscall(
                libc::SYS_write,
                fd.into(),
                start as _,
                size_of_val(&message) as _,
                0,
                0,
                0,
            )
        })
        .map(drop)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A listener, a look-up or a connection. Dropping it refuses or disconnects the peer, and discards
/// its unread events.
pub struct Id {
    channel: Arc<Channel>,
    number: u32,
}

impl Id {
    /// What this identifier's events carry.
    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn listen(&self, local: SocketAddr) -> Result<()> {
        let bind = rdma_ucm_bind_ip {
            response: 0,
            addr: address::encode(local),
            id: self.number,
        };
        self.channel.tell(RDMA_USER_CM_CMD_BIND_IP, bind)?;
        let listen = rdma_ucm_listen {
            id: self.number,
            backlog: BACKLOG,
        };
        self.channel.tell(RDMA_USER_CM_CMD_LISTEN, listen)
    }

    pub fn resolve_address(&self, local: SocketAddr, peer: SocketAddr) -> Result<()> {
        let command = rdma_ucm_resolve_ip {
            src_addr: address::encode(local),
            dst_addr: address::encode(peer),
            id: self.number,
            timeout_ms: RESOLVE_MS,
        };
        self.channel.tell(RDMA_USER_CM_CMD_RESOLVE_IP, command)
    }

    pub fn resolve_route(&self) -> Result<()> {
        let command = rdma_ucm_resolve_route {
            id: self.number,
            timeout_ms: RESOLVE_MS,
        };
        self.channel.tell(RDMA_USER_CM_CMD_RESOLVE_ROUTE, command)
    }

    pub fn route(&self) -> Result<Route> {
        let mut route = rdma_ucm_query_route_resp {
            ibdev_index: u32::MAX,
            ..Default::default()
        };
        let command = |response| rdma_ucm_query {
            response,
            id: self.number,
            option: 0,
        };
        (self.channel).ask_into(RDMA_USER_CM_CMD_QUERY_ROUTE, command, &mut route)?;
        Ok(Route {
            device: DeviceName {
                guid: route.node_guid,
                index: Some(route.ibdev_index).filter(|&index| index != u32::MAX),
            },
            local: address::decode(&route.src_addr),
            peer: address::decode(&route.dst_addr),
            local_gid: route.ib_route[0].sgid,
            peer_gid: route.ib_route[0].dgid,
        })
    }

    /// The attributes that move a queue pair to `state` on this connection's path.
    pub fn qp_attributes(&self, state: u32) -> Result<QpAttributes> {
        let command = |response| rdma_ucm_init_qp_attr {
            response,
            id: self.number,
            qp_state: state,
        };
        self.channel.ask(RDMA_USER_CM_CMD_INIT_QP_ATTR, command)
    }

    /// Sends a request. A look-up has no queue pair, and passes 0.
    pub fn connect(&self, qp_number: u32, data: &[u8]) -> Result<()> {
        let command = rdma_ucm_connect {
            conn_param: parameters(qp_number, data)?,
            id: self.number,
            ..Default::default()
        };
        self.channel.tell(RDMA_USER_CM_CMD_CONNECT, command)
    }

    pub fn accept(&self, qp_number: u32, data: &[u8]) -> Result<()> {
        self.answer(parameters(qp_number, data)?)
    }

    /// Completes a connection that the peer has accepted.
    pub fn establish(&self) -> Result<()> {
        self.answer(rdma_ucm_conn_param::default())
    }

    fn answer(&self, conn_param: rdma_ucm_conn_param) -> Result<()> {
        let command = rdma_ucm_accept {
            uid: Service::Link as u64,
            conn_param,
            id: self.number,
            ..Default::default()
        };
        self.channel.tell(RDMA_USER_CM_CMD_ACCEPT, command)
    }

    /// Refuses a request. This is also how a look-up is answered, since it names no queue pair.
    pub fn reject(self, data: &[u8]) -> Result<()> {
        let carrier = parameters(0, data)?;
        let command = rdma_ucm_reject {
            id: self.number,
            private_data_len: carrier.private_data_len,
            private_data: carrier.private_data,
            ..Default::default()
        };
        self.channel.tell(RDMA_USER_CM_CMD_REJECT, command)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let command = |response| rdma_ucm_destroy_id {
            response,
            id: self.number,
            reserved: 0,
        };
        // This fails after a change of credentials; closing the channel then frees the identifier.
        let _: Result<rdma_ucm_destroy_id_resp> =
            self.channel.ask(RDMA_USER_CM_CMD_DESTROY_ID, command);
    }
}

fn parameters(qp_num: u32, data: &[u8]) -> Result<rdma_ucm_conn_param> {
    let mut parameters = rdma_ucm_conn_param {
        qp_num,
        private_data_len: data.len().try_into().map_err(|_| Errno::MSGSIZE)?,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        valid: 1,
        ..Default::default()
    };
    parameters.private_data[..data.len()].copy_from_slice(data);
    Ok(parameters)
}
