//! One socket's registration in one set.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{EPOLLET, EPOLLONESHOT, POLLOUT, POLLWRNORM, epoll_event};

use super::warmth::Warmth;
use crate::socket::{Look, Session, Socket};
use crate::transport::bell::Ticket;
use crate::transport::doorbell::{Interest, Slot};

pub const NO_EVENT: epoll_event = epoll_event { events: 0, u64: 0 };

const WRITABLE: i16 = POLLOUT | POLLWRNORM;

pub struct Entry {
    pub fd: RawFd,
    pub socket: &'static Socket,
    /// The socket's life when the entry was made.
    pub life: u32,
    /// As the program gave it.
    pub event: epoll_event,
    pub place: Place,
}

pub enum Place {
    Kernel,
    Managed(Managed),
    /// A one-shot entry that has fired and is not the kernel's, which cannot be told of one.
    Spent,
    /// The parent process managed it, and may or may not have given it back to the kernel.
    Inherited,
}

pub struct Managed {
    pub session: Arc<Session>,
    slot: Slot,
    pub warmth: Warmth,
    pub is_hot: bool,
    /// A one-shot entry that has fired.
    pub is_spent: bool,
    pub look: Look,
    /// The edges that have been reported. `None` is an edge that has not.
    input: Option<u64>,
    output: Option<u32>,
}

impl Managed {
    pub fn new(session: Arc<Session>, warmth: Warmth) -> Option<Self> {
        let slot = session.take_slot()?;
        Some(Self {
            session,
            slot,
            warmth,
            is_hot: false,
            is_spent: false,
            look: Look::default(),
            input: None,
            output: None,
        })
    }

    /// As after `EPOLL_CTL_MOD`.
    pub fn renew(&mut self) {
        (self.is_spent, self.input, self.output) = (false, None, None);
    }

    /// Whether the program has been told of room, and has never lacked it in this session.
    pub fn has_told_first_room(&self) -> bool {
        self.output == Some(0) && self.session.edges().output == 0
    }

    /// Takes the room that the session began with as reported.
    pub fn skip_first_room(&mut self) {
        self.output = Some(0);
    }

    pub fn disarm(&self) {
        self.session.end().doorbell().disarm(self.slot);
    }

    pub fn is_armed(&self) -> bool {
        self.session.end().doorbell().is_armed(self.slot)
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        self.session.give_back(self.slot);
    }
}

/// Whether a look is one that the program will be told of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Report,
    Check,
}

impl Entry {
    pub fn new(fd: RawFd, socket: &'static Socket, event: epoll_event, place: Place) -> Self {
        Self {
            fd,
            socket,
            life: socket.life(),
            event,
            place,
        }
    }

    pub fn has(&self, flag: i32) -> bool {
        self.event.events & flag as u32 != 0
    }

    pub fn is_in_kernel(&self) -> bool {
        matches!(self.place, Place::Kernel)
    }

    pub fn managed(&mut self) -> Option<&mut Managed> {
        match &mut self.place {
            Place::Managed(managed) => Some(managed),
            _ => None,
        }
    }

    /// The events that the kernel would report now.
    #[inline]
    pub fn events(&mut self, purpose: Purpose) -> i16 {
        let (wanted, is_edge, is_once) = (
            self.event.events as i16,
            self.has(EPOLLET),
            self.has(EPOLLONESHOT),
        );
        // SAFETY: `close` takes the entry out of the set first.
        let socket = unsafe { BorrowedFd::borrow_raw(self.fd) };
        let Some(managed) = self.managed().filter(|managed| !managed.is_spent) else {
            return 0;
        };
        // Edges first: one that comes during the look is reported again, never lost.
        let edges = is_edge.then(|| managed.session.edges());
        let mut events = managed.session.events(socket, wanted, &mut managed.look);
        if let Some(edges) = edges {
            let is_new_input = events & !WRITABLE != 0 && managed.input != Some(edges.input);
            let is_new_output = events & WRITABLE != 0 && managed.output != Some(edges.output);
            if !is_new_input && !is_new_output {
                managed.output = managed.output.filter(|_| events & WRITABLE != 0);
                events = 0;
            } else if purpose == Purpose::Report {
                (managed.input, managed.output) = (
                    Some(edges.input),
                    (events & WRITABLE != 0).then_some(edges.output),
                );
            }
        }
        if events != 0 && purpose == Purpose::Report {
            managed.is_spent = is_once;
        }
        events
    }

    /// Leaves the ticket for whatever could give the entry an event. A look must follow.
    pub fn arm(&mut self, ticket: Ticket) {
        let wanted = self.event.events as i16;
        let Some(managed) = self.managed().filter(|managed| !managed.is_spent) else {
            return;
        };
        // Room is news only after a lack of it, and the peer makes room with every read.
        let interest =
            if wanted & WRITABLE != 0 && managed.output == Some(managed.session.edges().output) {
                Session::interest(wanted & !WRITABLE).with(Interest::FULL, true)
            } else {
                Session::interest(wanted)
            };
        managed.disarm();
        managed.session.arm(managed.slot, interest, ticket);
        // The lack may have come just before the arming.
        if wanted & WRITABLE != 0
            && (managed.output != Some(managed.session.edges().output)
                || !managed.session.end().has_room())
        {
            managed
                .session
                .arm(managed.slot, Session::interest(wanted), ticket);
        }
    }
}
