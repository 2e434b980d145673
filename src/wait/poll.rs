//! `poll` and `ppoll` over any mix of descriptors.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use libc::{POLLIN, POLLRDNORM, pollfd, sigset_t};
use rustix::io::Errno;
use smallvec::SmallVec;

use super::sleeper::{Armed, PollFds, Sleeper};
use super::spin::{Depth, spin};
use super::{Patience, epoll, one};
use crate::report::Reason;
use crate::socket::table::SOCKETS;
use crate::socket::{Direction, Look, Parked, Session, Socket};
use crate::sys::signals::WaitMask;
use crate::sys::{Critical, contained, real, sleep};
use crate::transport::rdma;

/// An engaged socket among the program's entries.
struct Member {
    position: usize,
    socket: &'static Socket,
    session: Arc<Session>,
    look: Look,
}

/// The program's entries, sorted by who answers for them. Good until a session ends.
struct Sorted<'a> {
    fds: &'a mut [pollfd],
    members: SmallVec<[Member; 4]>,
    /// The kernel's entries, and where each came from.
    kernel: PollFds,
    positions: SmallVec<[usize; 16]>,
    _parked: SmallVec<[Parked; 8]>,
    error: Option<Errno>,
}

impl<'a> Sorted<'a> {
    fn new(fds: &'a mut [pollfd]) -> Self {
        let (mut members, mut kernel, mut positions, mut parked) = (
            SmallVec::new(),
            PollFds::new(),
            SmallVec::new(),
            SmallVec::new(),
        );
        for (position, entry) in fds.iter_mut().enumerate() {
            entry.revents = 0;
            if let Some(socket) = SOCKETS.get(entry.fd) {
                socket.claim_for(entry.events);
                let reads = entry.events & (POLLIN | POLLRDNORM) != 0;
                let is_first_wait = reads && socket.note_wait();
                if entry.events & libc::POLLOUT != 0 {
                    socket.note_wait_for_room();
                }
                let session = loop {
                    match socket.session() {
                        None if reads => match socket.park(Direction::In) {
                            Some(thread) => {
                                parked.push(thread);
                                break None;
                            }
                            None => continue,
                        },
                        session => break session,
                    }
                };
                if let Some(session) = session {
                    if is_first_wait {
                        socket.advance();
                    }
                    members.push(Member {
                        position,
                        socket,
                        session,
                        look: Look::default(),
                    });
                    continue;
                }
            } else if let Some(set) = epoll::SETS.get(entry.fd) {
                set.expose();
            }
            if entry.fd >= 0 {
                kernel.push(*entry);
                positions.push(position);
            }
        }
        Self {
            fds,
            members,
            kernel,
            positions,
            _parked: parked,
            error: None,
        }
    }

    /// Whether there is anything to return, or to sort again for.
    #[inline]
    fn look(&mut self, depth: Depth) -> bool {
        let mut has_news =
            depth == Depth::Everything && !self.kernel.is_empty() && self.ask_kernel();
        for member in &mut self.members {
            let entry = &mut self.fds[member.position];
            // SAFETY: the program gave us the number; at worst it is closed, which `poll` reports.
            let socket = unsafe { BorrowedFd::borrow_raw(entry.fd) };
            entry.revents = member
                .session
                .events(socket, entry.events, &mut member.look);
            has_news |= entry.revents != 0 || member.session.is_over();
        }
        has_news
    }

    fn ask_kernel(&mut self) -> bool {
        let (start, count) = (self.kernel.as_mut_ptr(), self.kernel.len());
        // SAFETY: the array outlives the call.
        let ready = real::checked(|| unsafe {
            real::syscall(libc::SYS_poll, start as _, count as _, 0, 0, 0, 0)
        });
        self.error = ready.err().filter(|&error| error != Errno::INTR);
        self.error.is_some() || (ready.is_ok_and(|ready| ready > 0) && self.copy_answers())
    }

    fn copy_answers(&mut self) -> bool {
        for (answer, &position) in self.kernel.iter().zip(&self.positions) {
            self.fds[position].revents = answer.revents;
        }
        self.kernel.iter().any(|answer| answer.revents != 0)
    }

    fn sleep(
        &mut self,
        critical: &Critical,
        deadline: Option<Instant>,
        mask: Option<&sigset_t>,
    ) -> Result<(), Errno> {
        let sessions: SmallVec<[_; 4]> = self
            .members
            .iter()
            .map(|member| {
                (
                    Arc::clone(&member.session),
                    Session::interest(self.fds[member.position].events),
                )
            })
            .collect();
        if let ([(session, interest)], true, None) =
            (sessions.as_slice(), self.kernel.is_empty(), mask)
        {
            return one::sleep_once(critical, session, *interest, deadline, &mut || {
                self.look(Depth::Rings)
            });
        }
        let mut sleeper = Sleeper::new();
        let Some(armed) = Armed::new(
            sessions
                .iter()
                .map(|(session, interest)| (&**session, *interest)),
        ) else {
            drop(sleeper);
            self.members
                .iter()
                .for_each(|member| member.socket.return_now(Reason::Resources));
            return Ok(());
        };
        if !self.look(Depth::Rings) {
            armed.sleep(&mut sleeper, critical, &mut self.kernel, deadline, mask)?;
            self.copy_answers();
        }
        Ok(())
    }

    fn ready(&self) -> usize {
        self.fds.iter().filter(|entry| entry.revents != 0).count()
    }

    /// Waits for anything worth a new look by the caller.
    fn wait(
        &mut self,
        critical: &Critical,
        patience: &mut Patience,
        mask: Option<&sigset_t>,
        blocked: &mut Option<WaitMask>,
    ) -> Result<(), Errno> {
        if self.members.is_empty() {
            if rdma::is_in_use() {
                contained(rdma::poll);
            }
            sleep::on_descriptors(critical, &mut self.kernel, patience.deadline(), mask)?;
            self.copy_answers();
            return Ok(());
        }
        if self
            .members
            .iter()
            .any(|member| member.session.is_on_rdma())
        {
            contained(rdma::poll);
        }
        let mut has_news = self.look(Depth::Everything);
        if !has_news && !patience.has_run_out() {
            let end = Arc::clone(&self.members[0].session);
            has_news = spin(
                critical,
                patience,
                self.members.len(),
                |cpu| end.end().shares_cpu(cpu),
                |depth| self.look(depth),
            );
        }
        // Even with no time left, a pending signal that the mask lets in must be seen.
        if !has_news && (mask.is_some() || !patience.has_run_out()) {
            *blocked = blocked.take().or_else(|| mask.map(WaitMask::block));
            self.sleep(critical, patience.deadline(), mask)?;
            self.look(Depth::Rings);
        }
        self.error.map_or(Ok(()), Err)
    }
}

/// `ppoll`, for entries among which is a socket that sdpx follows.
pub fn poll(
    critical: &Critical,
    fds: &mut [pollfd],
    patience: &mut Patience,
    mask: Option<&sigset_t>,
) -> Result<usize, Errno> {
    let mut blocked = None;
    loop {
        let mut sorted = Sorted::new(fds);
        sorted.wait(critical, patience, mask, &mut blocked)?;
        let (ready, has_changed) = (
            sorted.ready(),
            sorted.members.iter().any(|member| member.session.is_over()),
        );
        drop(sorted);
        if ready > 0 {
            return Ok(ready);
        } else if critical.signalled() {
            blocked = None;
            sleep::run_handlers(critical, mask)?;
        } else if !has_changed && patience.has_run_out() {
            return Ok(0);
        }
    }
}
