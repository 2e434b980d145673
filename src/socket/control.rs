//! A socket's slow state, and the one way to change it.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::closing::Closing;
use super::courtship::Courtship;
use super::engagement::Engagement;
use super::{Both, Direction, Socket, plain, table};
use crate::config::{Policy, Role};
use crate::discovery::Sample;
use crate::report::{self, ByteCounts, Reason, StreamRecord, Transport};
use crate::sys::sync::lock;
use crate::sys::tcp::{self, Endpoints};
use crate::sys::{self, PrivateFd};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// In the pool.
    #[default]
    Vacant,
    Unconnected,
    Listener(Policy),
    /// The role of an inherited stream is not known at first.
    Stream(Option<Role>, Policy),
}

/// An epoll set, as a socket sees it.
pub trait Watcher: Sync {
    /// The socket has another session, or none. Called without the socket's locks.
    fn resync(&'static self, fd: RawFd);
    /// The descriptor is about to close. Called without the socket's locks.
    fn forget(&'static self, fd: RawFd, socket: &Socket, outlives_close: bool);
}

#[derive(Clone, Copy)]
pub struct Registration {
    pub set: &'static dyn Watcher,
    pub fd: RawFd,
    /// The kernel reports its events, so a switch would go unseen.
    pub in_kernel: bool,
}

impl Registration {
    fn is(&self, set: &dyn Watcher, fd: RawFd) -> bool {
        std::ptr::addr_eq(self.set, set) && self.fd == fd
    }
}

#[derive(Default)]
pub(super) struct Control {
    pub kind: Kind,
    /// Made with `AF_INET_SDP` or `AF_INET6_SDP`.
    pub is_explicit: bool,
    /// The program's descriptors for the socket.
    pub fds: Vec<RawFd>,
    /// Keeps the socket open after the program's last `close`, until its bytes are in the kernel.
    pub hidden: Option<PrivateFd>,
    pub registrations: Vec<Registration>,
    pub endpoints: Option<Endpoints>,
    pub samples: Both<Sample>,
    /// The kernel's position less the program's TCP bytes: frames, replays and other holders' I/O.
    pub uncounted: Both<u64>,
    /// The bytes of finished sessions.
    pub carried: Both<ByteCounts>,
    /// Why the stream must stay on TCP for good.
    pub pin: Option<Reason>,
    pub reason: Option<Reason>,
    /// Another program was given the socket, and may still have it.
    pub may_be_held_elsewhere: bool,
    pub courtship: Courtship,
    pub engagement: Option<Engagement>,
    pub closing: Closing,
    /// Set when the session changes, for the epoll sets to follow once the lock is free.
    pub watchers_are_behind: bool,
}

impl Control {
    /// Valid while the control is locked: `close` takes the lock first.
    pub fn fd<'a>(&self) -> Option<BorrowedFd<'a>> {
        let fd = self
            .hidden
            .as_ref()
            .map(AsRawFd::as_raw_fd)
            .or(self.fds.first().copied())?;
        // SAFETY: see above.
        Some(unsafe { BorrowedFd::borrow_raw(fd) })
    }

    pub fn endpoints(&mut self) -> Option<Endpoints> {
        if self.endpoints.is_none() {
            self.endpoints = Endpoints::of(self.fd()?).ok();
        }
        self.endpoints
    }

    /// Starts a return to TCP. `None` is for an ordinary close.
    pub fn leave(&mut self, reason: Option<Reason>) {
        self.courtship.call_off();
        self.reason = reason.or(self.reason);
        if let Some(engagement) = &mut self.engagement {
            engagement.leave(reason);
        }
    }

    pub fn pin(&mut self, reason: Reason) {
        if self.pin.is_none() {
            self.pin = Some(reason);
            self.leave(Some(reason));
        }
    }

    /// The transport that a direction uses now.
    pub fn transport(&self, direction: Direction) -> Transport {
        self.engagement
            .as_ref()
            .map_or(Transport::Tcp, |engagement| engagement.transport(direction))
    }

    pub fn record(&mut self, socket: &Socket) -> Option<StreamRecord> {
        let Kind::Stream(_, policy) = self.kind else {
            return None;
        };
        let Endpoints { local, peer } = self.endpoints()?;
        let [sent, received] = [Direction::Out, Direction::In].map(|direction| {
            let mut counts = self.carried[direction];
            counts.tcp += socket.tcp_bytes[direction].load(Relaxed);
            if let Some(engagement) = &self.engagement {
                engagement.count(direction, &mut counts);
            }
            counts
        });
        let in_use = [
            self.transport(Direction::Out),
            self.transport(Direction::In),
            self.closing.transport,
        ];
        let transport = in_use
            .into_iter()
            .find(|&used| used != Transport::Tcp)
            .unwrap_or(Transport::Tcp);
        let was_fast =
            sent.shm + sent.rdma + received.shm + received.rdma > 0 || transport != Transport::Tcp;
        let default = match (policy, self.courtship.is_on()) {
            (Policy::Tcp, _) => Reason::Settings,
            (_, true) => Reason::NoPeer,
            (_, false) if !was_fast && self.is_busy_past_libc(socket) => Reason::IoPastLibc,
            (_, false) => Reason::NotBusy,
        };
        let reason = self.pin.or(self.reason).or((!was_fast).then_some(default));
        Some(StreamRecord {
            program: crate::settings()
                .map(|settings| settings.program.clone())
                .unwrap_or_default(),
            pid: std::process::id(),
            local,
            peer,
            transport,
            sent,
            received,
            reason: reason.map(|reason| reason.to_string()),
        })
    }

    /// Writes the stream's line in the report, and starts the counts afresh.
    pub fn report(&mut self, socket: &Socket) {
        if !report::wanted() {
            return;
        }
        if let Some(record) = self.record(socket) {
            let is_empty =
                record.sent == ByteCounts::default() && record.received == ByteCounts::default();
            if !(is_empty && self.closing.was_reported) {
                report::finished(&record);
            }
        }
        self.closing.was_reported = true;
        self.carried = Both::default();
        socket.tcp_calls.store(0, Relaxed);
        for direction in [Direction::Out, Direction::In] {
            let counted = socket.tcp_bytes[direction].swap(0, Relaxed);
            self.uncounted[direction] = self.uncounted[direction].wrapping_add(counted);
        }
    }

    /// Takes whatever the kernel has counted so far as accounted for.
    pub fn rebase(&mut self, socket: &Socket, direction: Direction) {
        if let Some(uncounted) = self.measure_uncounted(socket, direction) {
            self.uncounted[direction] = uncounted;
        }
    }

    fn measure_uncounted(&self, socket: &Socket, direction: Direction) -> Option<u64> {
        let positions = tcp::positions(self.fd()?).ok()?;
        let is_client = match self.kind {
            Kind::Stream(role, _) => role.map(|role| role == Role::Client),
            _ => None,
        };
        let position = match direction {
            Direction::Out => positions.exactly_written(is_client)?,
            Direction::In => positions.consumed,
        };
        Some(position.wrapping_sub(socket.tcp_bytes[direction].load(Relaxed)))
    }

    /// Whether the stream is busy with bytes that no hook saw and no other holder explains.
    fn is_busy_past_libc(&self, socket: &Socket) -> bool {
        let is_busy_unseen = |direction: Direction| {
            let unseen = self.measure_uncounted(socket, direction).map(|uncounted| {
                uncounted
                    .wrapping_sub(self.uncounted[direction])
                    .cast_signed()
            });
            socket.parked[direction].load(Relaxed) == 0 && unseen >= Some(plain::BUSY_BYTES)
        };
        !socket.is_shared()
            && !self.may_be_held_elsewhere
            && (is_busy_unseen(Direction::Out) || is_busy_unseen(Direction::In))
    }
}

impl Socket {
    /// Runs `change` on the control, then does whatever has become possible. A panic resets the
    /// stream and gives `None`. The caller holds no epoll set's lock.
    pub(super) fn update<R>(&'static self, change: impl FnOnce(&mut Control) -> R) -> Option<R> {
        let mut control = lock(&self.control);
        // The result may take this lock when dropped, so a panic must not drop it here.
        let result = sys::contained(|| change(&mut control));
        if result.is_none()
            || (control.engagement.is_some()
                && sys::contained(|| control.advance(self, Instant::now())).is_none())
        {
            sys::contained(|| control.abort(self, Reason::Internal));
        }
        let behind =
            std::mem::take(&mut control.watchers_are_behind).then(|| control.registrations.clone());
        let is_finished = control.finish_closing(self);
        drop(control);
        if is_finished {
            table::recycle(self);
        } else if let Some(registrations) = behind.filter(|registrations| !registrations.is_empty())
        {
            registrations
                .iter()
                .for_each(|registration| registration.set.resync(registration.fd));
            // The sets' say may have been all that a switch was waiting for.
            self.advance();
        }
        result
    }

    pub fn advance(&'static self) {
        self.update(|_| ());
    }

    pub fn kind(&self) -> Kind {
        lock(&self.control).kind
    }

    pub fn is_explicit(&self) -> bool {
        lock(&self.control).is_explicit
    }

    /// Whether the stream is to leave TCP before it has shown how it is used.
    pub fn is_eager(&self) -> bool {
        lock(&self.control).courtship.is_eager
    }

    pub fn pin_reason(&self) -> Option<Reason> {
        lock(&self.control).pin
    }

    pub fn transport(&'static self, direction: Direction) -> Transport {
        self.advance();
        lock(&self.control).transport(direction)
    }

    pub fn record(&self) -> Option<StreamRecord> {
        lock(&self.control).record(self)
    }

    /// Notes the addresses while the kernel still tells them, if the report will want them.
    /// `target` stands in for the peer of a connection that is still being made.
    pub fn remember(&self, target: Option<std::net::SocketAddr>) {
        let mut control = lock(&self.control);
        if control.endpoints().is_none() {
            let local = control.fd().and_then(|fd| tcp::local_address(fd).ok());
            control.endpoints = local
                .zip(target)
                .map(|(local, peer)| Endpoints { local, peer });
        }
    }

    /// Whether another process has the socket too, so that it could come back under a new number.
    pub fn may_have_twin(&self) -> bool {
        self.is_shared() || lock(&self.control).may_be_held_elsewhere
    }

    pub fn add_descriptor(&self, fd: RawFd) {
        lock(&self.control).fds.push(fd);
    }

    /// Records an epoll set's registration, or replaces the record.
    pub fn register(&self, registration: Registration) {
        let registrations = &mut lock(&self.control).registrations;
        registrations.retain(|other| !other.is(registration.set, registration.fd));
        registrations.push(registration);
    }

    pub fn unregister(&self, set: &dyn Watcher, fd: RawFd) {
        lock(&self.control)
            .registrations
            .retain(|other| !other.is(set, fd));
    }

    /// The program changed an option or a flag that a session keeps a copy of.
    pub fn reread_options(&'static self) {
        if self.is_engaged() {
            self.update(|control| {
                if let (Some(fd), Some(engagement)) = (control.fd(), &control.engagement) {
                    engagement.reread_options(self, fd);
                }
            });
        }
    }

    /// Runs the program's `setsockopt` between the steps, which change options for a moment.
    pub fn between_steps<R>(&self, call: impl FnOnce() -> R) -> R {
        let _no_step = lock(&self.control);
        call()
    }

    /// Runs the program's `SO_LINGER` call with the program's own setting in place.
    pub fn with_own_linger<R>(&'static self, call: impl FnOnce() -> R) -> Option<R> {
        self.update(|control| match (control.fd(), &mut control.engagement) {
            (Some(fd), Some(engagement)) => engagement.books.guard.lifted(fd, call),
            _ => call(),
        })
    }
}
