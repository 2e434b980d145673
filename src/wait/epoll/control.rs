//! `epoll_ctl` for a socket that sdpx follows.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLEXCLUSIVE, epoll_event};
use rustix::io::Errno;

use super::entry::{Entry, NO_EVENT, Place};
use super::ledger::Ledger;
use super::{EpollSet, NESTED};
use crate::socket::{Registration, Socket};

#[derive(Clone, Copy)]
pub enum Change {
    Add(epoll_event),
    Modify(epoll_event),
    Delete,
}

impl EpollSet {
    pub fn control(
        &'static self,
        fd: RawFd,
        socket: &'static Socket,
        change: Change,
    ) -> Result<(), Errno> {
        if let Change::Add(event) | Change::Modify(event) = change {
            socket.claim_for(event.events as i16);
        }
        if !self.is_in_use.load(SeqCst) {
            self.take_up_inheritance();
        }
        if self.is_exposed.load(SeqCst) {
            socket.pin(NESTED);
        }
        let is_first_wait = self.is_in_use.load(SeqCst) && socket.note_wait();
        let was_in_kernel = self.edit(|ledger| {
            let key = ledger.key(fd);
            let was_in_kernel = key.is_some_and(|key| ledger.entries[key].is_in_kernel());
            ledger
                .apply(self, key, fd, socket, change)
                .map(|()| was_in_kernel)
        })?;
        // Either may have been all that a switch was waiting for.
        if (is_first_wait || was_in_kernel) && socket.is_engaged() {
            socket.advance();
        }
        Ok(())
    }
}

impl Ledger {
    fn apply(
        &mut self,
        set: &'static EpollSet,
        key: Option<usize>,
        fd: RawFd,
        socket: &'static Socket,
        change: Change,
    ) -> Result<(), Errno> {
        let is_exclusive = |event: epoll_event| event.events & EPOLLEXCLUSIVE as u32 != 0;
        match (change, key) {
            (Change::Add(event), Some(key)) if self.entries[key].is_in_kernel() => {
                self.tell_kernel(EPOLL_CTL_ADD, fd, event).map(drop)
            }
            (Change::Add(_), Some(_)) => Err(Errno::EXIST),
            (Change::Add(event), None) => {
                if is_exclusive(event) {
                    // The kernel knows which flags may go with this one.
                    self.tell_kernel(EPOLL_CTL_ADD, fd, event)?;
                    self.tell_kernel(EPOLL_CTL_DEL, fd, NO_EVENT)?;
                }
                let key = self.insert(Entry::new(fd, socket, event, Place::Spent));
                self.place(set, key).inspect_err(|_| {
                    self.remove(fd);
                    socket.unregister(set, fd);
                })
            }
            (Change::Modify(event), Some(key))
                if is_exclusive(event) || self.entries[key].has(EPOLLEXCLUSIVE) =>
            {
                Err(Errno::INVAL)
            }
            (Change::Modify(event), Some(key)) => self.modify(set, key, event),
            (Change::Modify(event), None) => {
                // The entry was made past the hooks.
                self.tell_kernel(EPOLL_CTL_MOD, fd, event)?;
                socket.register(Registration {
                    set,
                    fd,
                    in_kernel: true,
                });
                let key = self.insert(Entry::new(fd, socket, event, Place::Kernel));
                self.modify(set, key, event)
            }
            (Change::Delete, _) => {
                let entry = self.remove(fd);
                socket.unregister(set, fd);
                if entry.is_none_or(|entry| entry.is_in_kernel()) {
                    self.tell_kernel(EPOLL_CTL_DEL, fd, NO_EVENT)?;
                }
                Ok(())
            }
        }
    }

    fn modify(
        &mut self,
        set: &'static EpollSet,
        key: usize,
        event: epoll_event,
    ) -> Result<(), Errno> {
        let entry = &mut self.entries[key];
        let (fd, socket) = (entry.fd, entry.socket);
        entry.event = event;
        match &mut entry.place {
            Place::Managed(managed) => {
                managed.renew();
                self.has_new_heat = true;
                self.heat(key);
                Ok(())
            }
            Place::Kernel if !(socket.is_engaged() && set.may_manage(socket)) => {
                self.tell_kernel(EPOLL_CTL_MOD, fd, event).map(drop)
            }
            Place::Kernel => {
                self.tell_kernel(EPOLL_CTL_DEL, fd, NO_EVENT)?;
                self.place(set, key)
            }
            Place::Spent | Place::Inherited => self.place(set, key),
        }
    }
}
