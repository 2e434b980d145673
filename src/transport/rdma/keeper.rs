//! The service thread's care of a process's links: events, timers and closing.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::Failure;
use super::link::{Backlog, Link, Occasion, Review};
use super::roster::Roster;
use super::signals::{LinkId, Signals};
use super::verbs::{QueuePair, Shape};

/// Paces acknowledgements, cooling and the watchdog, while a link is not at rest.
const TICK: Duration = Duration::from_millis(25);
/// The time that a held write can wait. It grows while the program sends them by itself.
const SHORTEST_HURRY: Duration = Duration::from_micros(250);
const LONGEST_HURRY: Duration = Duration::from_millis(4);
/// Paces freeing memory and closing links, while there is any to free or close.
const SWEEP: Duration = Duration::from_secs(1);

pub enum News {
    Message(LinkId, Vec<u8>),
    Closed(LinkId, Failure),
}

struct Kept<Q> {
    link: Arc<Link<Q>>,
    is_hot: bool,
    /// How long it may be without streams, and since when it has been.
    patience: Duration,
    empty_since: Option<Instant>,
}

pub struct Keeper<Q: QueuePair> {
    roster: &'static Roster<Q>,
    signals: Arc<Signals>,
    links: BTreeMap<LinkId, Kept<Q>>,
    ticking: BTreeSet<LinkId>,
    last_id: u64,
    next_tick: Option<Instant>,
    next_sweep: Option<Instant>,
    next_hurry: Option<Instant>,
    hurry: Duration,
    news: Vec<News>,
}

fn is_due(timer: &mut Option<Instant>, now: Instant) -> bool {
    timer.take_if(|at| *at <= now).is_some()
}

impl<Q: QueuePair> Keeper<Q> {
    pub fn new(roster: &'static Roster<Q>) -> Result<Self, Errno> {
        let signals = Arc::new(Signals::new()?);
        roster.change(|members| members.signals = Some(Arc::clone(&signals)));
        Ok(Self {
            roster,
            signals,
            links: BTreeMap::new(),
            ticking: BTreeSet::new(),
            last_id: 0,
            next_tick: None,
            next_sweep: None,
            next_hurry: None,
            hurry: SHORTEST_HURRY,
            news: Vec::new(),
        })
    }

    /// Readable when [`Self::advance`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.signals.service_fd()
    }

    /// Makes [`Self::fd`] readable whenever `other` is.
    pub fn also_wake_for(&self, other: BorrowedFd) -> Result<(), Errno> {
        self.signals.add_to_service(other)
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }

    /// Takes on a connected queue pair, until it has had no stream for `patience`.
    pub fn add(
        &mut self,
        queue: Q,
        shape: Shape,
        patience: Duration,
    ) -> Result<Arc<Link<Q>>, Errno> {
        self.last_id += 1;
        let id = LinkId(self.last_id);
        let link = Arc::new(Link::new(id, queue, shape, Arc::clone(&self.signals))?);
        self.roster
            .change(|members| drop(members.all.insert(id, Arc::clone(&link))));
        let kept = Kept {
            link: Arc::clone(&link),
            is_hot: false,
            patience,
            empty_since: None,
        };
        self.links.insert(id, kept);
        self.signals.notice(id);
        Ok(link)
    }

    pub fn close(&mut self, id: LinkId, failure: Failure) {
        let Some(kept) = self.links.remove(&id) else {
            return;
        };
        self.ticking.remove(&id);
        self.roster.change(|members| {
            members.all.remove(&id);
            members.hot.retain(|link| link.id() != id);
        });
        kept.link.shut(failure);
        self.news.push(News::Closed(id, failure));
    }

    /// Does what is due. Returns whether the descriptor of [`Self::also_wake_for`] is readable.
    pub fn advance(&mut self, now: Instant) -> bool {
        let mut with_events = Vec::new();
        let other = self.signals.ready_for_service(|id| with_events.push(id));
        for id in with_events {
            self.review(id, Occasion::Event, now);
        }
        if is_due(&mut self.next_hurry, now) {
            self.send_what_waits(now);
        } else if self.next_hurry.is_none() && self.signals.is_hurrying() {
            self.next_hurry = Some(now + self.hurry);
        }
        if is_due(&mut self.next_tick, now) {
            for id in std::mem::take(&mut self.ticking) {
                self.review(id, Occasion::Tick, now);
            }
        }
        for id in self.signals.take_notices() {
            self.review(id, Occasion::Notice, now);
        }
        if is_due(&mut self.next_sweep, now) {
            self.sweep(now);
        }
        other
    }

    /// When [`Self::advance`] next has work even if the descriptor stays quiet.
    pub fn deadline(&self) -> Option<Instant> {
        [self.next_hurry, self.next_tick, self.next_sweep]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.news)
    }

    fn review(&mut self, id: LinkId, occasion: Occasion, now: Instant) {
        let Some(kept) = self.links.get_mut(&id) else {
            return;
        };
        let (is_hot, is_ticking, messages) = match kept.link.review(occasion) {
            Review::Down(failure) => return self.close(id, failure),
            Review::Up {
                is_hot,
                is_ticking,
                messages,
            } => (is_hot, is_ticking, messages),
        };
        if std::mem::replace(&mut kept.is_hot, is_hot) != is_hot {
            self.roster.change(|members| match is_hot {
                true => members.hot.push(Arc::clone(&kept.link)),
                false => members.hot.retain(|link| link.id() != id),
            });
            // A thread that fell asleep just now has neither flushed this link nor armed it.
            kept.link.with(|multiplexer| multiplexer.hurry());
        }
        if is_ticking {
            self.ticking.insert(id);
            self.next_tick.get_or_insert(now + TICK);
        }
        self.next_sweep.get_or_insert(now + SWEEP);
        self.news.extend(
            messages
                .into_iter()
                .map(|message| News::Message(id, message)),
        );
    }

    fn send_what_waits(&mut self, now: Instant) {
        let hurry = || {
            let members = self.roster.members();
            members
                .hot
                .iter()
                .map(|link| link.hurry())
                .max()
                .unwrap_or(Backlog::None)
        };
        let mut backlog = hurry();
        let may_stop = self.hurry == LONGEST_HURRY;
        if backlog == Backlog::None && may_stop {
            // A write that is held from now on calls again; this catches one held just before.
            self.signals.set_hurrying(false);
            backlog = hurry();
        }
        self.hurry = match backlog {
            Backlog::None if may_stop => return self.hurry = SHORTEST_HURRY,
            Backlog::None | Backlog::Attended => LONGEST_HURRY.min(2 * self.hurry),
            Backlog::Abandoned => SHORTEST_HURRY,
        };
        self.signals.set_hurrying(true);
        self.next_hurry = Some(now + self.hurry);
    }

    fn sweep(&mut self, now: Instant) {
        let mut idle = Vec::new();
        for (&id, kept) in &mut self.links {
            let found = kept
                .link
                .with(|multiplexer| Ok((multiplexer.trim(), multiplexer.has_channels())));
            let (holds_memory, has_channels) = found.unwrap_or_default();
            kept.empty_since = kept.empty_since.or(Some(now)).filter(|_| !has_channels);
            if kept
                .empty_since
                .is_some_and(|since| now >= since + kept.patience)
            {
                idle.push(id);
            } else if holds_memory || !has_channels {
                self.next_sweep = Some(now + SWEEP);
            }
        }
        for id in idle {
            self.close(id, Failure::Idle);
        }
    }
}

impl<Q: QueuePair> Drop for Keeper<Q> {
    fn drop(&mut self) {
        while let Some(&id) = self.links.keys().next() {
            self.close(id, Failure::Idle);
        }
        self.roster.change(|members| members.signals = None);
    }
}
