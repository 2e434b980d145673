//! A link as threads share it: its multiplexer behind a lock, and who attends to it.
//!
//! A link that the program uses is *hot*: waiting threads poll it, and the service thread only
//! comes by on a timer. Any other link is *watched*: it stays armed, and its events wake the service
//! thread. During a conversation, which the service thread must answer, a hot link is watched too.

use std::mem::{replace, take};
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use super::Failure;
use super::multiplexer::{Merge, Multiplexer};
use super::signals::{LinkId, Signals};
use super::verbs::{Broken, QueuePair, Shape};
use crate::sys::sync::lock;

/// A hot link cools after this many ticks without the program.
const TICKS_TO_COOL: u32 = 1;
/// A link is given up after this many ticks with requests outstanding and no completion. Counting
/// ticks, not time, forgives the time in which this host did not run.
const TICKS_TO_FAIL: u32 = 22;
const TICKS_TO_NUDGE: u32 = 4;

enum Phase<Q> {
    Up(Box<Multiplexer<Q>>),
    /// The queue pair waits for the service thread to destroy it.
    Down(Failure, Option<Q>),
}

#[derive(Default)]
struct Attention {
    is_hot: bool,
    is_watched: bool,
    is_ticking: bool,
    /// Whether the service thread has been asked to look.
    is_noticed: bool,
    /// Whether the program has used the link since the last tick, and since the last hurry.
    used_in_tick: bool,
    used_in_hurry: bool,
    /// Whether work has had to wait since the last hurry.
    waited_in_hurry: bool,
    unused_ticks: u32,
    conversation_seen: u64,
    talked_in_tick: bool,
    completions_seen: u64,
    stalled_ticks: u32,
}

struct State<Q> {
    phase: Phase<Q>,
    attention: Attention,
}

pub struct Link<Q> {
    id: LinkId,
    signals: Arc<Signals>,
    state: Mutex<State<Q>>,
}

/// What the service thread finds when it looks at a link.
pub enum Review {
    Up {
        is_hot: bool,
        is_ticking: bool,
        messages: Vec<Vec<u8>>,
    },
    Down(Failure),
}

/// Why the service thread looks at a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Notice,
    Event,
    Tick,
}

/// What the service thread found of work that had to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    None,
    /// There was some, but the program is there to deal with it.
    Attended,
    Abandoned,
}

fn event_fd<Q: QueuePair>(queue: &Q) -> BorrowedFd<'_> {
    // SAFETY: the queue owns the descriptor, and is borrowed for as long.
    unsafe { BorrowedFd::borrow_raw(queue.event_fd()) }
}

impl<Q: QueuePair> Link<Q> {
    /// A watched link. It is armed by the first review.
    pub fn new(
        id: LinkId,
        queue: Q,
        shape: Shape,
        signals: Arc<Signals>,
    ) -> rustix::io::Result<Self> {
        signals.add_link(id, event_fd(&queue))?;
        let state = Mutex::new(State {
            phase: Phase::Up(Box::new(Multiplexer::new(queue, shape))),
            attention: Attention {
                is_watched: true,
                unused_ticks: TICKS_TO_COOL,
                ..Attention::default()
            },
        });
        Ok(Self { id, signals, state })
    }

    pub fn id(&self) -> LinkId {
        self.id
    }

    /// Works on the multiplexer. `None` means that the link is down.
    #[inline]
    pub fn with<R>(
        &self,
        work: impl FnOnce(&mut Multiplexer<Q>) -> Result<R, Failure>,
    ) -> Option<R> {
        self.run(&mut lock(&self.state), |multiplexer, _| work(multiplexer))
    }

    /// As [`Self::with`], for the program's reads and writes.
    #[inline]
    pub fn with_program(
        &self,
        work: impl FnOnce(&mut Multiplexer<Q>, Merge) -> Result<(), Failure>,
    ) {
        self.run(&mut lock(&self.state), |multiplexer, attention| {
            (attention.used_in_tick, attention.used_in_hurry) = (true, true);
            // Waiters flush only the hot links.
            work(
                multiplexer,
                if attention.is_hot {
                    Merge::Allowed
                } else {
                    Merge::Never
                },
            )
        });
    }

    /// As [`Self::with`], unless another thread is at work on the link.
    #[inline]
    pub fn try_with(&self, work: impl FnOnce(&mut Multiplexer<Q>) -> Result<(), Failure>) {
        let mut state: MutexGuard<State<Q>> = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return,
        };
        self.run(&mut state, |multiplexer, _| work(multiplexer));
    }

    /// Every use of the multiplexer passes through here, so that whatever it leaves undone has a
    /// thread that will do it, and so that a failure or a panic costs this link alone.
    #[inline]
    fn run<R>(
        &self,
        state: &mut State<Q>,
        work: impl FnOnce(&mut Multiplexer<Q>, &mut Attention) -> Result<R, Failure>,
    ) -> Option<R> {
        let (Phase::Up(multiplexer), attention) = (&mut state.phase, &mut state.attention) else {
            return None;
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let result = work(multiplexer, attention)?;
            if attention.is_watched || self.signals.is_listening() {
                multiplexer.listen()?;
            }
            Ok(result)
        }));
        match outcome.unwrap_or(Err(Failure::Panic)) {
            Ok(result) => {
                if attention.is_hot && multiplexer.has_work() {
                    attention.waited_in_hurry = true;
                    self.signals.hurry();
                }
                if multiplexer.conversation() != attention.conversation_seen
                    || (!attention.is_hot && attention.used_in_tick)
                    || (!attention.is_ticking && !multiplexer.is_at_rest())
                {
                    self.notice(attention);
                }
                Some(result)
            }
            Err(failure) => {
                self.fail(state, failure);
                None
            }
        }
    }

    fn notice(&self, attention: &mut Attention) {
        if !replace(&mut attention.is_noticed, true) {
            self.signals.notice(self.id);
        }
    }

    #[cold]
    fn fail(&self, state: &mut State<Q>, failure: Failure) {
        if let Phase::Up(multiplexer) = &mut state.phase {
            self.signals
                .remove_link(event_fd(&multiplexer.batches().queue));
            if let Phase::Up(multiplexer) = replace(&mut state.phase, Phase::Down(failure, None)) {
                state.phase = Phase::Down(failure, Some(multiplexer.fail(failure)));
            }
            self.notice(&mut state.attention);
        }
    }

    /// Tells the streams, if they have not heard, and destroys the queue pair.
    pub fn shut(&self, failure: Failure) {
        let mut state = lock(&self.state);
        self.fail(&mut state, failure);
        let queue = match &mut state.phase {
            Phase::Down(_, queue) => queue.take(),
            Phase::Up(_) => None,
        };
        // Destruction takes milliseconds, for which no stream should wait.
        drop(state);
        drop(queue);
    }

    /// The service thread's look at the link, which alone changes who attends to it.
    pub fn review(&self, occasion: Occasion) -> Review {
        let mut state = lock(&self.state);
        // Nothing below needs to call the service thread.
        let was_noticed = replace(&mut state.attention.is_noticed, true);
        self.run(&mut state, |multiplexer, attention| {
            match occasion {
                Occasion::Notice => multiplexer.hurry()?,
                Occasion::Event => multiplexer.take_event()?,
                Occasion::Tick => attention.tick(multiplexer)?,
            }
            Ok(())
        });
        // Arming polls once more, which can bring news that changes the decision.
        let mut messages = Vec::new();
        while let Some(true) = self.run(&mut state, |multiplexer, attention| {
            messages.append(&mut multiplexer.take_control());
            let watched = attention.decide(multiplexer);
            if replace(&mut attention.is_watched, watched) != watched {
                let fd = event_fd(&multiplexer.batches().queue);
                (self.signals.set_watched(self.id, fd, watched))
                    .map_err(|errno| Broken::Call("epoll_ctl", errno))?;
            }
            if watched || self.signals.is_listening() {
                multiplexer.listen()?;
            }
            Ok(multiplexer.conversation() != attention.conversation_seen
                || !(attention.is_ticking || multiplexer.is_at_rest()))
        }) {}
        state.attention.is_noticed = was_noticed && occasion != Occasion::Notice;
        match state.phase {
            Phase::Up(_) => Review::Up {
                is_hot: state.attention.is_hot,
                is_ticking: state.attention.is_ticking,
                messages,
            },
            Phase::Down(failure, _) => Review::Down(failure),
        }
    }

    /// Sends what is held or was waiting for credit.
    pub fn hurry(&self) -> Backlog {
        let mut state = lock(&self.state);
        let attention = &mut state.attention;
        let (used, waited) = (
            take(&mut attention.used_in_hurry),
            take(&mut attention.waited_in_hurry),
        );
        if !waited {
            return Backlog::None;
        }
        let backlog = self.run(&mut state, |multiplexer, attention| {
            let is_abandoned = multiplexer.has_work() && !used && !self.signals.is_listening();
            multiplexer.hurry()?;
            if is_abandoned && multiplexer.has_work() {
                // Events will move the rest faster than a timer.
                (attention.used_in_tick, attention.unused_ticks) = (false, TICKS_TO_COOL);
                self.notice(attention);
            }
            Ok(if is_abandoned {
                Backlog::Abandoned
            } else {
                Backlog::Attended
            })
        });
        backlog.unwrap_or(Backlog::None)
    }
}

impl Attention {
    fn tick<Q: QueuePair>(&mut self, multiplexer: &mut Multiplexer<Q>) -> Result<(), Failure> {
        self.unused_ticks = match take(&mut self.used_in_tick) {
            true => 0,
            false => self.unused_ticks.saturating_add(1),
        };
        self.talked_in_tick = false;
        multiplexer.report()?;

        let has_work = multiplexer.has_work();
        let batches = multiplexer.batches();
        let has_moved =
            replace(&mut self.completions_seen, batches.completions()) != batches.completions();
        if has_moved || batches.settled() {
            self.stalled_ticks = 0;
            // Credit comes neither from a stopped peer nor over a dead path. This tells them apart.
            return match has_work && !has_moved {
                true => batches.nudge(),
                false => Ok(()),
            };
        }
        self.stalled_ticks += 1;
        if self.stalled_ticks >= TICKS_TO_FAIL {
            return Err(Failure::Stalled);
        }
        match self.stalled_ticks.is_multiple_of(TICKS_TO_NUDGE) {
            true => batches.nudge(),
            false => batches.probe(),
        }
    }

    /// Returns whether the service thread should watch the link.
    fn decide<Q: QueuePair>(&mut self, multiplexer: &Multiplexer<Q>) -> bool {
        let conversation = multiplexer.conversation();
        self.talked_in_tick |= replace(&mut self.conversation_seen, conversation) != conversation;
        self.is_hot = self.used_in_tick || self.unused_ticks < TICKS_TO_COOL;
        self.is_ticking = self.is_hot || self.talked_in_tick || !multiplexer.is_at_rest();
        !self.is_hot || self.talked_in_tick
    }
}
