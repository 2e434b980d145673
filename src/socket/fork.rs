//! Sockets across `fork`: the parent keeps its sessions, and the child starts with none.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use super::control::Control;
use super::custody::Sheet;
use super::reading::Reader;
use super::table::POOL;
use super::writing::Writer;
use super::{Both, Direction, Kind, Session, Socket};
use crate::report::Reason;
use crate::sys::biased_lock::Guard;
use crate::sys::pool::Shelves;
use crate::sys::sync::lock;

struct Locked {
    socket: &'static Socket,
    control: MutexGuard<'static, Control>,
    session: MutexGuard<'static, Option<Arc<Session>>>,
    writer: Guard<'static, Option<Writer>>,
    reader: Guard<'static, Option<Reader>>,
}

/// Every socket's locks, so that the child inherits no change half made.
pub struct ForkLocks {
    sockets: Vec<Locked>,
    _pool: MutexGuard<'static, Shelves<Socket>>,
}

impl ForkLocks {
    pub fn take() -> Self {
        let pool = POOL.lock();
        let lock_all = |&socket: &&'static Socket| Locked {
            socket,
            control: lock(&socket.control),
            session: lock(&socket.session),
            writer: socket.writer.0.lock(),
            reader: socket.reader.0.lock(),
        };
        let mut locks = Self {
            sockets: pool.all.iter().map(lock_all).collect(),
            _pool: pool,
        };
        locks.share_custody();
        // Whichever process turns out to be busy gets the pipe.
        for Locked {
            socket, control, ..
        } in &mut locks.sockets
        {
            socket.activity.store(0, Relaxed);
            if !control.courtship.is_eager && control.engagement.is_none() {
                control.courtship.call_off();
            }
        }
        locks
    }

    fn share_custody(&mut self) {
        let needs_cell = |locked: &&mut Locked| {
            matches!(locked.control.kind, Kind::Unconnected | Kind::Stream(..))
                && !locked.socket.is_shared()
                && !locked.control.fds.is_empty()
        };
        let newly_shared: Vec<_> = self.sockets.iter_mut().filter(needs_cell).collect();
        if newly_shared.is_empty() {
            return;
        }
        let Ok(sheet) = Sheet::new(newly_shared.len()) else {
            return newly_shared
                .into_iter()
                .for_each(|locked| locked.control.pin(Reason::Resources));
        };
        for (
            index,
            Locked {
                socket, control, ..
            },
        ) in newly_shared.into_iter().enumerate()
        {
            socket.take_cell(&sheet, index);
            // An epoll set waits for input with no call that would claim it.
            if let (Some(cell), false) = (socket.custody.cell(), control.registrations.is_empty()) {
                cell.note_use(Direction::In);
            }
            // The child may be the one that uses it.
            control.closing.was_reported = true;
            if let (Some(cell), Some(engagement)) = (socket.custody.cell(), &control.engagement) {
                cell.engage(engagement.service.ticket(socket), true);
            }
        }
    }

    /// The parent's pipes are not mapped here and its threads do not exist, so nothing of theirs
    /// may be dropped.
    pub fn release_in_child(self) {
        for Locked {
            socket,
            mut control,
            mut session,
            mut writer,
            mut reader,
        } in self.sockets
        {
            if control.kind == Kind::Vacant {
                continue;
            }
            std::mem::forget((
                control.engagement.take(),
                session.take(),
                writer.take(),
                reader.take(),
            ));
            let is_eager = control.courtship.is_eager && control.courtship.is_on();
            socket.owes_eager_search.fetch_or(is_eager, Relaxed);
            control.courtship.after_fork_in_child();
            control.hidden = None;
            // The sets enter their own again if the child uses them.
            control.registrations.clear();
            control.closing = super::closing::Closing {
                was_reported: true,
                ..Default::default()
            };
            (control.carried, control.reason) = (Both::default(), None);
            for counter in &socket.tcp_bytes.0 {
                counter.store(0, Relaxed);
            }
            socket.tcp_calls.store(0, Relaxed);
            for threads in &socket.parked.0 {
                threads.store(0, Relaxed);
            }
            socket.engaged.store(false, Relaxed);
            socket.custody.after_fork_in_child();
        }
    }
}
