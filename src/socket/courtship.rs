//! When a stream looks for its peer, and what it makes of the answer.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::control::Control;
use super::engagement::Hold;
use super::forecast::FORECAST;
use super::service::{self, Service};
use super::{Direction, Kind, Socket, plain};
use crate::config::{Policy, Role, Upgrade};
use crate::discovery::{Finding, Search, SearchId};
use crate::report::Reason;
use crate::sys::sync::lock;
use crate::sys::tcp::{self, Endpoints, Phase};
use crate::sys::{Critical, diag};
use crate::transport::{Pipe, Segment, Side};

/// How long a busy client listens, and a busy server calls, in one search.
const LISTENING: Duration = Duration::from_secs(4);
const CALLING: Duration = Duration::from_secs(1);
/// How long an eager stream's first write waits for a sign of the peer.
const EAGER_PATIENCE: Duration = Duration::from_millis(500);
/// How long writes wait once the peer has shown itself, or where TCP is not allowed.
const LONG_PATIENCE: Duration = Duration::from_secs(5);
/// The first pause before another try. It grows up to the longest, against flapping.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
/// The least pause after a return that kept the program waiting.
const PAUSE_AFTER_STALL: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A writer this far into a stream is held back once its peer has shown itself.
const BULK: u64 = 256 << 10;
/// A download has written this many bytes for each one read.
const DOWNLOAD_RATIO: u64 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    /// The service thread has been asked to search.
    Wanted,
    Searching(SearchId),
}

#[derive(Default)]
pub(super) struct Courtship {
    stage: Stage,
    service: Option<(Arc<Service>, u32)>,
    pub is_eager: bool,
    /// The stream has had no session with a peer yet.
    pub is_first: bool,
    not_before: Option<Instant>,
    pause: Duration,
}

impl Courtship {
    pub fn is_on(&self) -> bool {
        self.stage != Stage::Idle
    }

    pub fn is_searching(&self, id: SearchId) -> bool {
        self.stage == Stage::Searching(id)
    }

    pub fn call_off(&mut self) {
        if let (Stage::Searching(_), Some((service, index))) =
            (std::mem::take(&mut self.stage), self.service.take())
        {
            service.look_at(index);
        }
    }

    /// The search, and the service that runs it, are the parent's.
    pub fn after_fork_in_child(&mut self) {
        std::mem::forget(self.service.take());
        *self = Self {
            is_first: self.is_first && !self.is_on(),
            ..Self::default()
        };
    }

    pub fn put_off(&mut self, pause: Duration) {
        self.not_before = Some(Instant::now() + pause);
    }

    fn back_off(&mut self, now: Instant) {
        self.pause = (self.pause * 4).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.not_before = self.not_before.max(Some(now + self.pause));
    }

    pub fn after_session(&mut self, reason: Option<Reason>, length: Duration, now: Instant) {
        (self.is_first, self.is_eager) = (false, false);
        if length > LONGEST_PAUSE {
            self.pause = Duration::ZERO;
        }
        if matches!(reason, Some(Reason::ReaderStalled | Reason::LinkFailed)) {
            self.pause = self.pause.max(PAUSE_AFTER_STALL / 4);
        }
        if !matches!(
            reason,
            Some(Reason::Sandbox | Reason::HandedOver | Reason::PeerReturned)
        ) {
            self.back_off(now);
        }
    }
}

impl Control {
    fn may_court(&mut self) -> bool {
        let Kind::Stream(_, Policy::Prefer | Policy::Require) = self.kind else {
            return false;
        };
        if self.pin.is_some()
            || self.courtship.is_on()
            || self.engagement.is_some()
            || self.fds.is_empty()
            || self.closing.has_shut_reads
        {
            return false;
        }
        // libc's stdio makes its system calls without passing the hooks.
        if self.fds.iter().any(|&fd| fd <= libc::STDERR_FILENO) {
            self.reason = Some(Reason::Stdio);
            return false;
        }
        true
    }

    /// Only a first upgrade that nobody has asked for is a guess.
    fn is_put_off_by_forecast(&self, socket: &Socket) -> bool {
        matches!(self.kind, Kind::Stream(_, policy) if eager_patience(policy).is_none())
            && self.courtship.is_first
            && !self.courtship.is_eager
            && !FORECAST.favours_search(socket.tcp_traffic())
    }

    fn hold_writes(&mut self, socket: &Socket, service: &Arc<Service>, hold: Hold) {
        let positions = self.fd().and_then(|fd| tcp::positions(fd).ok());
        let is_shut = |at: tcp::Positions| matches!(at.phase, Phase::WriteClosed | Phase::Over);
        if self.closing.has_shut_writes || positions.is_some_and(is_shut) {
            // Writes must fail, not wait.
        } else if let Some(engagement) = &mut self.engagement {
            engagement.hold = engagement.hold.map(|old| Hold {
                until: hold.until,
                ..old
            });
        } else if let Ok(segment) = Segment::private() {
            self.engage(
                socket,
                service,
                Pipe::Shared(segment.end(Side::First)),
                false,
                Some(hold),
            );
        } else if matches!(self.kind, Kind::Stream(_, Policy::Require)) {
            self.abort(socket, Reason::Resources);
        }
    }

    /// The search that the service thread should start, if one is wanted and the socket is
    /// connected.
    pub fn wanted_search(
        &mut self,
        socket: &Socket,
        id: SearchId,
        now: Instant,
    ) -> Option<(Search, BorrowedFd<'static>)> {
        let (Stage::Wanted, Kind::Stream(role, policy), Some(fd)) =
            (self.courtship.stage, self.kind, self.fd())
        else {
            return None;
        };
        let positions = tcp::positions(fd).ok();
        let phase = positions.map_or(Phase::Over, |positions| positions.phase);
        if phase == Phase::Connecting && self.engagement.is_some() {
            return None;
        }
        let Some(endpoints) = Endpoints::of(fd).ok().filter(|_| phase != Phase::Over) else {
            // The kernel has its own error for the program.
            self.leave(None);
            return None;
        };
        self.endpoints = Some(endpoints);
        let role = role.unwrap_or_else(|| role_of(endpoints));
        let policy = match self.kind {
            Kind::Stream(None, _) => inherited_policy(role, endpoints),
            _ => policy,
        };
        self.kind = Kind::Stream(Some(role), policy);
        let is_nonblocking = tcp::is_nonblocking(fd);
        // A download can leave TCP though its request was read without a wait.
        let is_download = positions.is_some_and(|at| at.written / DOWNLOAD_RATIO >= at.consumed);
        if policy == Policy::Tcp {
            self.leave(None);
            return None;
        } else if !self.courtship.is_eager
            && is_nonblocking
            && !is_download
            && !socket.are_waits_ours()
        {
            self.give_up(socket, Reason::WaitsPastLibc, now);
            return None;
        }
        // Where processes split the directions, the one with the busier direction gets the pipe.
        let busier = if positions.is_some_and(|at| at.consumed > at.written) {
            Direction::In
        } else {
            Direction::Out
        };
        if socket
            .custody
            .cell()
            .is_some_and(|cell| cell.is_pinned() || cell.is_anothers(busier))
        {
            self.give_up(socket, Reason::SharedByProcesses, now);
            return None;
        }
        let held_until = self
            .engagement
            .as_ref()
            .and_then(|engagement| engagement.hold)
            .map(|hold| hold.until);
        let usual = now
            + if role == Role::Client {
                LISTENING
            } else {
                CALLING
            };
        self.courtship.stage = Stage::Searching(id);
        let (sent, received) = (self.samples[Direction::Out], self.samples[Direction::In]);
        Some((
            Search {
                id,
                role,
                endpoints,
                sent,
                received,
                deadline: usual.max(held_until.unwrap_or(usual)),
            },
            fd,
        ))
    }

    pub fn take_finding(
        &mut self,
        socket: &Socket,
        service: &Arc<Service>,
        finding: Finding,
        now: Instant,
    ) {
        match finding {
            Finding::PeerSeen
                if self.engagement.is_some()
                    || socket.tcp_bytes[Direction::Out].load(Relaxed) >= BULK =>
            {
                self.hold_writes(
                    socket,
                    service,
                    Hold {
                        until: now + LONG_PATIENCE,
                        is_eager: false,
                    },
                );
            }
            Finding::PeerSeen => {}
            Finding::Found(pipe) => {
                (self.courtship.stage, self.courtship.service, self.reason) =
                    (Stage::Idle, None, None);
                if let Some(ends) = self.endpoints {
                    log::info!(
                        "{} to {}: upgrading to {:?}",
                        ends.local,
                        ends.peer,
                        pipe.transport()
                    );
                }
                let hold = self
                    .engagement
                    .as_ref()
                    .and_then(|engagement| engagement.hold)
                    // A bulk reader may be asleep in the kernel, and get ready only after more bytes.
                    .filter(|hold| hold.is_eager)
                    .map(|hold| Hold {
                        until: hold
                            .until
                            .min(now + 4 * EAGER_PATIENCE)
                            .max(now + 2 * EAGER_PATIENCE),
                        ..hold
                    });
                self.engage(socket, service, pipe, true, hold);
            }
            // The peer's first write is waiting, and whoever passed the socket is about to close it.
            Finding::Failed(Reason::SharedByProcesses)
                if (self
                    .engagement
                    .as_ref()
                    .and_then(|engagement| engagement.hold))
                .is_some() =>
            {
                self.courtship.stage = Stage::Wanted;
                // Asking `/proc` may have taken long, and must leave time for other streams.
                service.schedule(socket, now + FIRST_PAUSE + 4 * now.elapsed());
            }
            Finding::Failed(reason) => self.give_up(socket, reason, now),
        }
    }

    fn give_up(&mut self, socket: &Socket, reason: Reason, now: Instant) {
        self.courtship.stage = Stage::Idle;
        if matches!(self.kind, Kind::Stream(_, Policy::Require)) && self.courtship.is_first {
            return self.abort(socket, reason);
        }
        if let (Some(ends), true) = (self.endpoints, self.reason != Some(reason)) {
            log::info!("{} to {}: staying on TCP: {reason}", ends.local, ends.peer);
        }
        // A stream that has been fast keeps the reason for its return.
        self.leave(Some(
            self.reason
                .filter(|_| reason == Reason::NoPeer)
                .unwrap_or(reason),
        ));
        self.courtship.is_eager = false;
        // A busy client listens without a break, so that a server's rare calls find it.
        if reason != Reason::NoPeer || !matches!(self.kind, Kind::Stream(Some(Role::Client), _)) {
            self.courtship.back_off(now);
        }
    }
}

/// How long a stream's first write waits for the peer, if at all.
fn eager_patience(policy: Policy) -> Option<Duration> {
    let is_eager = crate::settings().is_some_and(|settings| settings.upgrade == Upgrade::Eager);
    match policy {
        Policy::Require => Some(LONG_PATIENCE),
        Policy::Prefer if is_eager => Some(EAGER_PATIENCE),
        _ => None,
    }
}

/// An inherited socket was accepted if something listens on its address.
fn role_of(Endpoints { local, mut peer }: Endpoints) -> Role {
    peer.set_port(0);
    match diag::look_up(Endpoints { local, peer }) {
        Ok(diag::Found::Listener) => Role::Server,
        _ => Role::Client,
    }
}

/// A stream in mid-flight is past being refused.
fn inherited_policy(role: Role, endpoints: Endpoints) -> Policy {
    let address = if role == Role::Server {
        endpoints.local
    } else {
        endpoints.peer
    };
    match crate::settings().map(|settings| settings.policy(role, address)) {
        None | Some(Policy::Tcp) => Policy::Tcp,
        Some(_) => Policy::Prefer,
    }
}

impl Socket {
    /// The program has connected or accepted the socket, or begun to connect it.
    pub fn become_stream(&'static self, critical: &Critical, role: Role, policy: Policy) {
        let mut control = lock(&self.control);
        let policy = if control.is_explicit {
            Policy::Require
        } else {
            policy
        };
        control.kind = Kind::Stream(Some(role), policy);
        control.courtship.is_first = true;
        drop(control);
        if let Some(patience) = eager_patience(policy) {
            self.court(critical, Some(patience));
        }
    }

    /// The peer's first write may be waiting for a search that another process began.
    #[cold]
    pub(super) fn resume_eager_search(&'static self) {
        if !self.owes_eager_search.swap(false, Relaxed) {
            return;
        }
        self.recall();
        let is_unused = lock(&self.control)
            .fd()
            .and_then(|fd| tcp::positions(fd).ok())
            .is_some_and(|at| at.written + at.consumed + at.unread == 0);
        if is_unused
            && !self
                .custody
                .cell()
                .is_some_and(|cell| cell.has_met_peer.load(Relaxed))
        {
            self.court(&Critical::enter(), Some(EAGER_PATIENCE));
        }
    }

    /// Whether this listener's streams wait for their peers before the first byte.
    pub fn is_eager_listener(&self) -> bool {
        let control = lock(&self.control);
        matches!(control.kind, Kind::Listener(policy) if control.is_explicit || eager_patience(policy).is_some())
    }

    pub fn may_upgrade(&self) -> bool {
        let control = lock(&self.control);
        control.pin.is_none()
            && matches!(
                control.kind,
                Kind::Stream(_, Policy::Prefer | Policy::Require)
            )
    }

    pub fn become_listener(&self, policy: Policy) {
        lock(&self.control).kind = Kind::Listener(policy);
    }

    /// The socket came from another program, in mid-stream.
    pub fn note_inherited(&self) {
        let mut control = lock(&self.control);
        control.may_be_held_elsewhere = true;
        self.owes_eager_search
            .store(eager_patience(Policy::Prefer).is_some(), Relaxed);
        Direction::BOTH
            .into_iter()
            .for_each(|direction| control.rebase(self, direction));
        control.closing.was_reported = true;
        control.endpoints();
    }

    /// The program asks for an upgrade now.
    pub fn upgrade_now(&'static self, critical: &Critical) {
        let mut control = lock(&self.control);
        (control.courtship.not_before, control.courtship.is_eager) = (None, true);
        drop(control);
        self.court(critical, None);
    }

    /// Asks the service thread for a search, with writes held for up to `patience`.
    #[cold]
    pub(super) fn court(&'static self, critical: &Critical, patience: Option<Duration>) {
        let now = Instant::now();
        {
            let mut control = lock(&self.control);
            if !control.may_court()
                || control.courtship.not_before.is_some_and(|at| now < at)
                || control.is_put_off_by_forecast(self)
            {
                return;
            }
        }
        // Outside the lock: starting a thread calls the program's allocator.
        let service = service::get_or_start(critical);
        self.update(|control| match service {
            Ok(service) if control.may_court() && !service::is_paused() => {
                control.courtship.stage = Stage::Wanted;
                control.courtship.service = Some((Arc::clone(&service), self.index));
                if let Some(patience) = patience {
                    control.courtship.is_eager = true;
                    control.hold_writes(
                        self,
                        &service,
                        Hold {
                            until: now + patience,
                            is_eager: true,
                        },
                    );
                }
                service.look_at(self.index);
            }
            Ok(_) => {}
            Err(reason) => control.give_up(self, reason, now),
        });
    }

    /// A write is about to fail with `EAGAIN` for want of room in a pipe. A wait past libc would
    /// never hear of that room, so the kernel is made to end it at once.
    pub fn wake_unseen_writers(&self, fd: BorrowedFd) {
        if self.waits_seen.0.iter().all(|seen| !seen.load(Relaxed)) {
            self.between_steps(|| tcp::announce_room(fd));
        }
    }

    pub(super) fn are_waits_ours(&self) -> bool {
        self.waits_seen[Direction::In].load(Relaxed)
            || self.empty_reads.load(Relaxed) >= plain::POLLING_READS
    }
}
