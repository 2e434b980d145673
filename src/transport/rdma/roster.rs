//! A process's links, as its waiting threads see them.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use super::link::Link;
use super::multiplexer::Multiplexer;
use super::signals::{LinkId, Signals};
use super::verbs::QueuePair;

pub struct Members<Q> {
    pub all: BTreeMap<LinkId, Arc<Link<Q>>>,
    pub hot: Vec<Arc<Link<Q>>>,
    pub signals: Option<Arc<Signals>>,
}

/// Only the service thread changes it, and never while it holds a link's lock.
pub struct Roster<Q> {
    has_links: AtomicBool,
    members: RwLock<Members<Q>>,
}

impl<Q> Default for Roster<Q> {
    fn default() -> Self {
        Self {
            has_links: AtomicBool::new(false),
            members: RwLock::new(Members {
                all: BTreeMap::new(),
                hot: Vec::new(),
                signals: None,
            }),
        }
    }
}

impl<Q: QueuePair> Roster<Q> {
    #[inline]
    pub fn has_links(&self) -> bool {
        self.has_links.load(Relaxed)
    }

    #[inline]
    pub fn members(&self) -> RwLockReadGuard<'_, Members<Q>> {
        self.members.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change(&self, change: impl FnOnce(&mut Members<Q>)) {
        let mut members = self.members.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut members);
        self.has_links.store(!members.all.is_empty(), Relaxed);
    }

    /// Posts held writes and applies what has arrived.
    #[inline]
    pub fn poll(&self) {
        for link in &self.members().hot {
            link.try_with(Multiplexer::poll_for_waiter);
        }
    }

    /// Posts held writes, and makes sure that some thread hears of whatever arrives.
    pub fn before_sleep(&'static self) -> Option<Sleep<Q>> {
        let members = self.members();
        let signals = Arc::clone(members.signals.as_ref()?);
        let sleep = Sleep {
            is_watcher: signals.fall_asleep(),
            roster: self,
            signals,
        };
        // Now that a thread listens, this also arms them.
        for link in &members.hot {
            link.with(Multiplexer::poll_for_waiter);
        }
        Some(sleep)
    }
}

/// A thread's sleep in a wait. One sleeper at a time has the watch over the links' events. The
/// others rely on their doorbells, which the watcher or else the service thread rings.
pub struct Sleep<Q: QueuePair> {
    roster: &'static Roster<Q>,
    signals: Arc<Signals>,
    is_watcher: bool,
}

impl<Q: QueuePair> Sleep<Q> {
    /// What to add to the `ppoll`. Without the watch it is negative, which `ppoll` ignores.
    pub fn fd(&self) -> RawFd {
        match self.is_watcher {
            true => self.signals.all_links_fd().as_raw_fd(),
            false => -1,
        }
    }

    /// Applies what has arrived. Dropping only ends the sleep.
    pub fn after_sleep(self, readable: bool) {
        let (roster, signals) = (self.roster, Arc::clone(&self.signals));
        // First, so that the links are not armed again for a sleep that is over.
        drop(self);
        if !readable {
            return;
        }
        let members = roster.members();
        let see_event = |link: &Arc<Link<Q>>| {
            link.with(Multiplexer::see_event);
        };
        if members.all.len() == 1 {
            members.all.values().for_each(see_event);
        } else {
            signals.ready_links(|id| members.all.get(&id).into_iter().for_each(see_event));
        }
    }
}

impl<Q: QueuePair> Drop for Sleep<Q> {
    fn drop(&mut self) {
        self.signals.wake_up(self.is_watcher);
    }
}
