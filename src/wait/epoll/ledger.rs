//! A set's entries, and moving them between the kernel and us.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLIN, EPOLLONESHOT, epoll_event};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use slab::Slab;

use super::entry::{Entry, Managed, NO_EVENT, Place};
use super::warmth::Warmth;
use super::{BELL_DATA, EpollSet};
use crate::report::Reason;
use crate::socket::table::SOCKETS;
use crate::socket::{Registration, Session, Socket};
use crate::sys::{contained, real};
use crate::transport::bell::Bell;
use crate::transport::doorbell::ONCE_PER_SLEEP;

#[derive(Default)]
pub struct Ledger {
    /// The program's descriptors for the set.
    pub fds: Vec<RawFd>,
    /// A cold entry's key is the note on its ticket.
    pub entries: Slab<Entry>,
    keys: FxHashMap<RawFd, usize>,
    pub managed: usize,
    pub hot: Vec<usize>,
    /// Where in `hot` the next scan starts, so that a small buffer starves nobody.
    pub cursor: usize,
    /// Room for a scan to sort its events.
    pub ready: Vec<(u64, epoll_event)>,
    pub bell: Option<Bell>,
    pub sleeps: u32,
    /// Counts waits, for each entry's [`Warmth`].
    pub clock: u32,
    /// The kernel's events filled the last buffer.
    pub rings_go_first: bool,
    /// Came through `fork`, and has not been used since.
    pub is_inherited: bool,
    /// An entry became hot that no sleeper has armed.
    pub has_new_heat: bool,
    /// A socket that must return to TCP, for want of a bell, a slot or a wait seen on the set.
    pub unmanageable: Option<(&'static Socket, Reason)>,
}

impl Ledger {
    pub fn sockets(&self) -> Vec<(RawFd, &'static Socket)> {
        self.entries
            .iter()
            .map(|(_, entry)| (entry.fd, entry.socket))
            .collect()
    }

    pub fn key(&self, fd: RawFd) -> Option<usize> {
        self.keys.get(&fd).copied()
    }

    pub fn insert(&mut self, entry: Entry) -> usize {
        let fd = entry.fd;
        self.remove(fd);
        let key = self.entries.insert(entry);
        self.keys.insert(fd, key);
        key
    }

    /// A managed entry comes back as spent.
    pub fn remove(&mut self, fd: RawFd) -> Option<Entry> {
        let key = self.keys.remove(&fd)?;
        self.unmanage(key);
        Some(self.entries.remove(key))
    }

    pub fn tell_kernel(
        &self,
        operation: c_int,
        fd: RawFd,
        mut event: epoll_event,
    ) -> Result<usize, Errno> {
        let set = *self.fds.first().ok_or(Errno::BADF)?;
        // SAFETY: the event outlives the call.
        real::checked(|| unsafe {
            real::syscall(
                libc::SYS_epoll_ctl,
                set.into(),
                operation.into(),
                fd.into(),
                &raw mut event as _,
                0,
                0,
            )
        })
    }

    pub fn ring(&self) {
        if let Some(bell) = self.bell.as_ref().filter(|bell| bell.is_open()) {
            bell.ticket(ONCE_PER_SLEEP).ring();
        }
    }

    fn has_bell(&mut self) -> bool {
        if !self.bell.as_ref().is_some_and(Bell::is_open) {
            let event = epoll_event {
                events: EPOLLIN as u32,
                u64: BELL_DATA,
            };
            let bell = contained(Bell::new).and_then(Result::ok);
            self.bell = bell.filter(|bell| {
                self.tell_kernel(EPOLL_CTL_ADD, bell.as_raw_fd(), event)
                    .is_ok()
            });
        }
        self.bell.is_some()
    }

    pub fn heat(&mut self, key: usize) {
        if let Some(managed) = self.entries.get_mut(key).and_then(Entry::managed) {
            managed.warmth.note_news(self.clock);
            if !std::mem::replace(&mut managed.is_hot, true) {
                managed.disarm();
                self.hot.push(key);
            }
        }
    }

    /// Answers for an entry that is not in the kernel. Says whether that is possible.
    pub fn manage(&mut self, key: usize, session: Arc<Session>) -> bool {
        let warmth = Warmth::new(self.clock);
        let Some(managed) = self
            .has_bell()
            .then(|| Managed::new(session, warmth))
            .flatten()
        else {
            self.unmanageable = Some((self.entries[key].socket, Reason::Resources));
            return false;
        };
        self.entries[key].place = Place::Managed(managed);
        self.managed += 1;
        self.has_new_heat = true;
        self.heat(key);
        true
    }

    /// Leaves a managed entry spent. Says whether it was still live.
    fn unmanage(&mut self, key: usize) -> bool {
        let entry = &mut self.entries[key];
        let Some(&mut Managed {
            is_hot, is_spent, ..
        }) = entry.managed()
        else {
            return false;
        };
        entry.place = Place::Spent;
        self.managed -= 1;
        if let Some(position) = is_hot
            .then(|| self.hot.iter().rposition(|&other| other == key))
            .flatten()
        {
            self.hot.swap_remove(position);
        }
        !is_spent
    }

    /// Puts a live entry that is nowhere where it belongs: with us if its socket is engaged.
    pub fn place(&mut self, set: &'static EpollSet, key: usize) -> Result<(), Errno> {
        let Entry {
            fd, socket, event, ..
        } = self.entries[key];
        // Registering first, and looking at the session after, lets no change of session slip by.
        let mut in_kernel = !socket.is_engaged();
        let session = loop {
            socket.register(Registration { set, fd, in_kernel });
            let session = socket.session().filter(|_| set.may_manage(socket));
            if session.is_none() == in_kernel {
                break session;
            }
            in_kernel = session.is_none();
        };
        if session.is_some_and(|session| self.manage(key, session)) {
            return Ok(());
        } else if !in_kernel {
            socket.register(Registration {
                set,
                fd,
                in_kernel: true,
            });
        } else if socket.is_reading_or_writing_ring() {
            // The kernel would never report what comes that way.
            self.unmanageable = Some((socket, Reason::WaitsPastLibc));
        }
        self.entries[key].place = Place::Kernel;
        self.tell_kernel(EPOLL_CTL_ADD, fd, event).map(drop)
    }

    /// Moves an entry after its socket has gained, changed or lost a session.
    pub fn follow_session(&mut self, set: &'static EpollSet, fd: RawFd) {
        let Some(key) = self.key(fd).filter(|_| !self.is_inherited) else {
            return;
        };
        let entry = &self.entries[key];
        // An eager stream's stand-in gives way to its pipe before any write: that is no edge.
        let knows_of_room = matches!(&entry.place, Place::Managed(old) if old.has_told_first_room())
            && entry.socket.is_eager();
        let must_move = match (&entry.place, entry.socket.session()) {
            (Place::Managed(managed), Some(session)) if Arc::ptr_eq(&managed.session, &session) => {
                false
            }
            (Place::Managed(_), _) => self.unmanage(key),
            // Whether a one-shot entry has fired is not known until the program renews it.
            (Place::Kernel, Some(_))
                if !entry.has(EPOLLONESHOT) && set.may_manage(entry.socket) =>
            {
                self.tell_kernel(EPOLL_CTL_DEL, fd, NO_EVENT).is_ok()
            }
            _ => false,
        };
        if must_move && self.place(set, key).is_err() {
            log::error!("descriptor {fd} could not be put back into its epoll set");
        }
        if let (true, Some(managed)) = (must_move && knows_of_room, self.entries[key].managed()) {
            managed.skip_first_room();
        }
    }

    /// Drops inherited entries whose descriptors this process has closed.
    pub fn remove_closed(&mut self) {
        self.entries.retain(|_, entry| {
            SOCKETS.holds(entry.fd, entry.socket) && entry.socket.life() == entry.life
        });
        self.keys.retain(|_, key| self.entries.contains(*key));
    }

    /// Makes an inherited entry this process's own.
    pub fn reinstate(&mut self, set: &'static EpollSet, fd: RawFd) {
        let Some(entry) = self.key(fd).map(|key| &mut self.entries[key]) else {
            return;
        };
        let (socket, event) = (entry.socket, entry.event);
        socket.register(Registration {
            set,
            fd,
            in_kernel: !matches!(entry.place, Place::Spent),
        });
        if matches!(entry.place, Place::Inherited) {
            entry.place = Place::Kernel;
            let _ = self.tell_kernel(EPOLL_CTL_ADD, fd, event);
        }
    }

    /// The parent's sessions are not mapped here, so they are forgotten, not dropped.
    pub fn after_fork_in_child(&mut self) {
        for (_, entry) in &mut self.entries {
            if let Some(is_spent) = entry.managed().map(|managed| managed.is_spent) {
                std::mem::forget(std::mem::replace(
                    &mut entry.place,
                    if is_spent {
                        Place::Spent
                    } else {
                        Place::Inherited
                    },
                ));
            }
        }
        self.hot.clear();
        (self.managed, self.bell, self.is_inherited) = (0, None, !self.entries.is_empty());
    }
}
