//! Waiting for one session, which needs no descriptor.

use std::time::Instant;

use rustix::io::Errno;

use super::Patience;
use super::sleeper::{Armed, PollFds, Sleeper};
use super::spin::spin;
use crate::socket::Session;
use crate::sys::{Critical, contained, sleep};
use crate::transport::doorbell::Interest;
use crate::transport::rdma;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Woken {
    Ready,
    TimedOut,
    /// A handler is waiting to run, or has run.
    Signalled {
        restarts: bool,
    },
}

/// Waits until `is_ready` or the session is over.
#[inline]
pub fn for_session(
    critical: &Critical,
    session: &Session,
    interest: Interest,
    patience: &mut Patience,
    mut is_ready: impl FnMut() -> bool,
) -> Woken {
    let mut is_ready = || is_ready() || session.is_over();
    // A peer that fakes news must not keep a signal from its handler.
    let was_signalled = critical.signalled();
    if !was_signalled
        && spin(
            critical,
            patience,
            1,
            |cpu| session.end().shares_cpu(cpu),
            |_| is_ready(),
        )
    {
        return Woken::Ready;
    }
    loop {
        let slept = sleep_once(
            critical,
            session,
            interest,
            patience.deadline(),
            &mut is_ready,
        );
        if (was_signalled || !is_ready()) && (critical.signalled() || slept == Err(Errno::INTR)) {
            return Woken::Signalled {
                restarts: slept.is_ok() && critical.restarts(),
            };
        } else if is_ready() {
            return Woken::Ready;
        } else if patience.has_run_out() {
            return Woken::TimedOut;
        }
    }
}

pub(super) fn sleep_once(
    critical: &Critical,
    session: &Session,
    interest: Interest,
    deadline: Option<Instant>,
    is_ready: &mut dyn FnMut() -> bool,
) -> Result<(), Errno> {
    // Kept through a sleep on the futex too, so that the links know that someone relies on them.
    let mut sleeper = session.is_on_rdma().then(Sleeper::new);
    if let Some(sleeper) = &mut sleeper {
        if sleeper.watches_links()
            && let Some(armed) = Armed::new([(session, interest)].into_iter())
        {
            return if is_ready() {
                Ok(())
            } else {
                armed.sleep(sleeper, critical, &mut PollFds::new(), deadline, None)
            };
        }
    } else if rdma::is_in_use() {
        contained(rdma::poll);
    }
    let (word, value) = session.end().doorbell().arm_futex(interest);
    if is_ready() {
        Ok(())
    } else {
        sleep::on_futex(critical, word, value, deadline)
    }
}
