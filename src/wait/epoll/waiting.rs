//! `epoll_wait`.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;

use libc::{epoll_event, sigset_t};
use rustix::io::Errno;

use super::entry::Purpose;
use super::ledger::Ledger;
use super::{BELL_DATA, EpollSet, warmth};
use crate::socket::{Look, Watcher};
use crate::sys::signals::WaitMask;
use crate::sys::sync::lock;
use crate::sys::{Critical, contained, real, sleep};
use crate::transport::bell::Notes;
use crate::transport::doorbell::{Doorbell, ONCE_PER_SLEEP};
use crate::transport::rdma;
use crate::wait::Patience;
use crate::wait::sleeper::{PollFds, Sleeper, readable};
use crate::wait::spin::{Depth, spin};

/// Arming an entry for a sleep costs as much as this many looks.
const WAITS_PER_SLEEP: u32 = 8;
/// So few hot entries cost too little to be worth cooling.
const ALWAYS_HOT: usize = 2;

/// The program's buffer, and how much of it is filled.
struct Harvest<'a> {
    events: &'a mut [MaybeUninit<epoll_event>],
    count: usize,
    error: Option<Errno>,
}

impl Harvest<'_> {
    fn is_full(&self) -> bool {
        self.count == self.events.len()
    }

    fn has_news(&self) -> bool {
        self.count > 0 || self.error.is_some()
    }

    /// Takes in `added` events from the kernel, less our bell's. Says whether that was among them.
    fn accept(&mut self, added: usize) -> bool {
        let end = self.count + added;
        for index in self.count..end {
            // SAFETY: the kernel has written it.
            let event = unsafe { self.events[index].assume_init() };
            if { event.u64 } != BELL_DATA {
                self.events[self.count].write(event);
                self.count += 1;
            }
        }
        self.count < end
    }

    fn ask_kernel(&mut self, fd: RawFd) -> bool {
        let free = &mut self.events[self.count..];
        // SAFETY: the kernel writes at most that many events.
        let added = real::checked(|| unsafe {
            real::syscall(
                libc::SYS_epoll_wait,
                fd.into(),
                free.as_mut_ptr() as _,
                free.len() as _,
                0,
                0,
                0,
            )
        });
        self.error = added.err();
        self.accept(added.unwrap_or(0))
    }
}

impl Ledger {
    fn answer_bell(&mut self) {
        let Some(bell) = self.bell.take_if(|bell| bell.is_open()) else {
            return;
        };
        if bell.drain(|note| self.heat(note as usize)) == Notes::MayBeLost {
            let is_rung = |entry: &mut super::entry::Entry| {
                entry.managed().is_some_and(|managed| {
                    !managed.is_hot && !managed.is_spent && !managed.is_armed()
                })
            };
            let rung: Vec<_> = self
                .entries
                .iter_mut()
                .filter_map(|(key, entry)| is_rung(entry).then_some(key))
                .collect();
            rung.into_iter().for_each(|key| self.heat(key));
        }
        self.bell = Some(bell);
    }

    /// Reports input in the order in which one thread wrote it, as the kernel does.
    #[inline]
    fn scan(&mut self, harvest: &mut Harvest) {
        let room = harvest.events.len() - harvest.count;
        let (earlier, later) = self.hot.split_at(self.cursor.min(self.hot.len()));
        for (seen, &key) in later.iter().chain(earlier).enumerate() {
            if self.ready.len() == room {
                self.cursor = (earlier.len() + seen) % self.hot.len();
                break;
            }
            let entry = &mut self.entries[key];
            let events = u32::from(entry.events(Purpose::Report) as u16);
            if events != 0
                && let Some(managed) = entry.managed()
            {
                managed.warmth.note_news(self.clock);
                let stamp = managed.session.end().incoming_stamp();
                let u64 = entry.event.u64;
                self.ready.push((stamp, epoll_event { events, u64 }));
            }
        }
        self.ready.sort_unstable_by_key(|&(stamp, _)| stamp);
        for (_, event) in self.ready.drain(..) {
            harvest.events[harvest.count].write(event);
            harvest.count += 1;
        }
    }

    /// Starts a wait: forgets what the kernel said last time, and lets idle entries go cold.
    /// Returns how many stay hot.
    fn age(&mut self) -> usize {
        let (Some(bell), may_cool) = (&self.bell, self.hot.len() > ALWAYS_HOT) else {
            return 0;
        };
        self.clock = self.clock.wrapping_add(1);
        let longest_stay = warmth::longest_stay(self.hot.len());
        self.hot.retain(|&key| {
            let entry = &mut self.entries[key];
            let Some(managed) = entry.managed() else {
                return false;
            };
            managed.look = Look::default();
            if !may_cool || managed.warmth.lasts(self.clock, longest_stay) {
                return true;
            }
            entry.arm(bell.ticket(key as u32));
            Doorbell::fence_after_arming();
            let stays_hot = entry.events(Purpose::Check) != 0;
            entry
                .managed()
                .into_iter()
                .for_each(|managed| managed.is_hot = stays_hot);
            stays_hot
        });
        self.hot.len()
    }

    /// Arms the hot entries, and says whether one of them has an event already.
    fn arm(&mut self) -> bool {
        let Some(bell) = &self.bell else { return false };
        self.sleeps = self.sleeps.wrapping_add(1);
        self.clock = self.clock.wrapping_add(WAITS_PER_SLEEP);
        for &key in &self.hot {
            self.entries[key].arm(bell.ticket(self.sleeps | ONCE_PER_SLEEP));
        }
        Doorbell::fence_after_arming();
        self.hot
            .iter()
            .any(|&key| self.entries[key].events(Purpose::Check) != 0)
    }

    fn disarm(&mut self) {
        for &key in &self.hot {
            self.entries[key]
                .managed()
                .into_iter()
                .for_each(|managed| managed.disarm());
        }
    }

    fn shares_cpu(&mut self, cpu: u32) -> bool {
        let mut is_shared = false;
        for &key in self.hot.iter().rev().take(4) {
            is_shared |= self.entries[key]
                .managed()
                .is_some_and(|managed| managed.session.end().shares_cpu(cpu));
        }
        is_shared
    }

    #[inline]
    fn collect(&mut self, fd: RawFd, harvest: &mut Harvest, depth: Depth) {
        let rings_go_first = depth == Depth::Rings || std::mem::take(&mut self.rings_go_first);
        if rings_go_first {
            self.scan(harvest);
        }
        if depth == Depth::Everything && !harvest.is_full() {
            let has_rung = harvest.ask_kernel(fd);
            self.rings_go_first = harvest.is_full();
            if has_rung {
                self.answer_bell();
            }
            if !rings_go_first || (has_rung && harvest.count == 0) {
                self.scan(harvest);
            }
        }
    }
}

/// A thread in `epoll_wait`.
struct Waiter(&'static EpollSet);

impl Drop for Waiter {
    /// Other waiters may be asleep, and rely on us for the entries that we have looked after.
    fn drop(&mut self) {
        if self.0.waiters.fetch_sub(1, SeqCst) > 1 && self.0.has_managed.load(SeqCst) {
            let mut ledger = lock(&self.0.ledger);
            if ledger.arm() {
                ledger.ring();
            }
        }
    }
}

impl EpollSet {
    /// `kernel_wait` is the program's own call, which serves while no entry is managed.
    pub fn wait(
        &'static self,
        critical: &Critical,
        fd: RawFd,
        events: &mut [MaybeUninit<epoll_event>],
        mut patience: Patience,
        mask: Option<&sigset_t>,
        kernel_wait: impl FnOnce() -> Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        if !self.is_in_use.load(SeqCst) {
            self.begin_use();
        }
        self.waiters.fetch_add(1, SeqCst);
        let _waiter = Waiter(self);
        let mut harvest = Harvest {
            events,
            count: 0,
            error: None,
        };
        if rdma::is_in_use() {
            contained(rdma::poll);
        }
        if !self.has_managed.load(SeqCst) {
            if let Patience::For(_) = patience {
                patience.deadline();
            }
            if !harvest.accept(critical.outside(kernel_wait)?) {
                return Ok(harvest.count);
            }
            lock(&self.ledger).answer_bell();
            if harvest.has_news() {
                return Ok(harvest.count);
            }
        }
        real::test_cancel();
        self.wait_for_managed(critical, fd, &mut harvest, &mut patience, mask)?;
        harvest
            .error
            .filter(|_| harvest.count == 0)
            .map_or(Ok(harvest.count), Err)
    }

    #[cold]
    fn begin_use(&'static self) {
        self.take_up_inheritance();
        self.is_in_use.store(true, SeqCst);
        super::ANY_IN_USE.store(true, SeqCst);
        let sockets = lock(&self.ledger).sockets();
        for (fd, socket) in sockets {
            socket.note_wait();
            if socket.is_engaged() {
                self.resync(fd);
                socket.advance();
            }
        }
    }

    fn wait_for_managed(
        &self,
        critical: &Critical,
        fd: RawFd,
        harvest: &mut Harvest,
        patience: &mut Patience,
        mask: Option<&sigset_t>,
    ) -> Result<(), Errno> {
        let mut look = |depth| {
            lock(&self.ledger).collect(fd, harvest, depth);
            harvest.has_news()
        };
        let hot = lock(&self.ledger).age();
        if look(Depth::Everything)
            || (mask.is_none() && patience.has_run_out())
            || (!patience.has_run_out()
                && spin(
                    critical,
                    patience,
                    hot,
                    |cpu| lock(&self.ledger).shares_cpu(cpu),
                    &mut look,
                ))
        {
            return Ok(());
        }
        let mut blocked = None;
        loop {
            blocked = blocked.or_else(|| mask.map(WaitMask::block));
            let mut sleeper = Sleeper::new();
            let mut fds = PollFds::from_slice(&[readable(fd)]);
            let has_event = lock(&self.ledger).arm();
            let slept = if has_event {
                Ok(())
            } else {
                sleeper.sleep(critical, &mut fds, patience.deadline(), mask)
            };
            let mut ledger = lock(&self.ledger);
            if self.waiters.load(SeqCst) == 1 {
                ledger.disarm();
            }
            drop((ledger, sleeper));
            slept?;
            if look(if fds[0].revents == 0 {
                Depth::Rings
            } else {
                Depth::Everything
            }) {
                return Ok(());
            } else if critical.signalled() {
                blocked = None;
                sleep::run_handlers(critical, mask)?;
            } else if patience.has_run_out() {
                return Ok(());
            }
        }
    }
}
