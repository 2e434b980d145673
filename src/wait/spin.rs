//! Looks for news without sleeping, for as long as that has been paying on this thread.

use std::cell::Cell;
use std::time::{Duration, Instant};

use once_cell::race::OnceBool;

use super::Patience;
use crate::sys::{Critical, contained};
use crate::transport::rdma;

/// Looks at a stream between readings of the clock, and rounds of them before the first.
const LOOKS_PER_ROUND: usize = 32;
const QUICK_ROUNDS: usize = 2;
/// Longer than a sleeping peer takes to wake and answer, or two sleepers would never spin again.
const LONGEST_SPIN: Duration = Duration::from_micros(200);
/// After this long, other threads that want the processor get it between rounds.
const SELFISH_SPIN: Duration = Duration::from_micros(4);
/// A yield that takes this long has let another thread run.
const TAKEN_YIELD: Duration = Duration::from_micros(2);
/// A yield that takes this long has met a thread that does not yield back. A sleeper would have
/// been woken ahead of it.
const COSTLY_YIELD: Duration = Duration::from_micros(700);
/// Spinning stops for this many times as long as such a yield took.
const BAN_FACTOR: u32 = 50;
const LONGEST_BAN: Duration = Duration::from_secs(1);
/// After failures in a row, at most 2 to this power waits go by between tries.
const MOST_FAILURES: u32 = 9;

#[derive(Clone, Copy)]
struct History {
    failures: u32,
    waits_to_skip: u32,
    banned_until: Option<Instant>,
    /// Rises with each costly yield and falls with each wait that had none.
    suspicion: u32,
    /// The last yield gave the processor to a thread that soon gave it back: more threads are
    /// busy than there are processors, and each vain look takes time from one with work to do.
    is_taking_turns: bool,
}

thread_local! {
    static HISTORY: Cell<History> = const {
        Cell::new(History {
            failures: 0,
            waits_to_skip: 0,
            banned_until: None,
            suspicion: 0,
            is_taking_turns: false,
        })
    };
}

/// How thorough a look should be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Rings,
    /// The kernel's descriptors too.
    Everything,
}

/// Whether a cgroup's quota is so tight that spinning would use up the time for work.
fn is_rationed() -> bool {
    static IS_RATIONED: OnceBool = OnceBool::new();
    IS_RATIONED.get_or_init(|| {
        let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
        cpus > 1
            && contained(std::thread::available_parallelism)
                .is_some_and(|share| share.is_ok_and(|share| share.get() == 1))
    })
}

/// Calls `look` until it says yes, a signal comes, or it is time to sleep. `shares_cpu` tells
/// whether the peer needs this very processor to make progress. A look covers that many `streams`.
#[inline]
pub fn spin(
    critical: &Critical,
    patience: &mut Patience,
    streams: usize,
    shares_cpu: impl FnOnce(u32) -> bool,
    mut look: impl FnMut(Depth) -> bool,
) -> bool {
    let mut history = HISTORY.get();
    let is_crowded = shares_cpu(rustix::thread::sched_getcpu() as u32) || history.is_taking_turns;
    let mut look = |depth| {
        if rdma::is_in_use() {
            contained(rdma::poll);
        }
        look(depth)
    };
    if history.waits_to_skip > 0 {
        history.waits_to_skip -= 1;
        HISTORY.set(history);
        return false;
    }
    let round = if is_crowded {
        1
    } else {
        LOOKS_PER_ROUND.div_ceil(streams.max(1))
    };
    let is_found = (!is_crowded && look_repeatedly(QUICK_ROUNDS * round, &mut look))
        || spin_by_the_clock(
            critical,
            patience,
            is_crowded,
            round,
            &mut history,
            &mut look,
        );
    history.failures = if is_found {
        0
    } else {
        MOST_FAILURES.min(history.failures + 1)
    };
    history.waits_to_skip = (1 << history.failures) / 4;
    HISTORY.set(history);
    is_found
}

#[inline]
fn look_repeatedly(times: usize, look: &mut impl FnMut(Depth) -> bool) -> bool {
    (0..times).any(|_| {
        let is_found = look(Depth::Rings);
        if !is_found {
            std::hint::spin_loop();
        }
        is_found
    })
}

fn spin_by_the_clock(
    critical: &Critical,
    patience: &mut Patience,
    is_crowded: bool,
    round: usize,
    history: &mut History,
    look: &mut impl FnMut(Depth) -> bool,
) -> bool {
    let began = Instant::now();
    if history.banned_until.is_some_and(|until| began < until) || is_rationed() {
        return false;
    }
    history.suspicion = history.suspicion.saturating_sub(1);
    let until = patience
        .deadline()
        .map_or(began + LONGEST_SPIN, |deadline| {
            deadline.min(began + LONGEST_SPIN)
        });
    let mut now = began;
    while now < until && !critical.signalled() {
        if is_crowded || now - began > SELFISH_SPIN {
            rustix::thread::sched_yield();
            history.is_taking_turns = (TAKEN_YIELD..COSTLY_YIELD).contains(&now.elapsed());
        }
        let round = if history.is_taking_turns { 1 } else { round };
        let is_found = look_repeatedly(round, look) || look(Depth::Everything);
        let before = std::mem::replace(&mut now, Instant::now());
        if now - before > COSTLY_YIELD {
            // One alone may be any passing kernel thread.
            history.banned_until =
                (history.suspicion > 0).then(|| now + LONGEST_BAN.min((now - before) * BAN_FACTOR));
            history.suspicion = 64;
        }
        if is_found {
            return true;
        }
    }
    false
}
