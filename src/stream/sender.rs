//! The sending direction.

use std::time::Instant;

use super::frame::Frame;
use super::{Fatal, Io, STOP_PATIENCE, SWITCH_PATIENCE, Step, TcpState};
use crate::report::Reason;

/// Where the program's next write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteTo {
    Tcp,
    Ring,
    /// It waits, as for a full buffer.
    Nowhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Sender {
    /// On TCP until the receiver is ready.
    Waiting,
    /// Writing to the ring while the receiver drains TCP.
    Switched {
        until: Instant,
    },
    /// TOKEN is written. The ring's bytes stay here until its secret comes back.
    Proving {
        until: Instant,
    },
    Live,
    /// Asking where the receiver stopped. It cannot have consumed past `released`.
    Stopping {
        head: u64,
        released: u64,
        until: Instant,
    },
    Replaying {
        from: u64,
        at: u64,
        head: u64,
    },
    Returned,
}

impl Sender {
    pub fn write_to(self) -> WriteTo {
        match self {
            Self::Waiting | Self::Returned => WriteTo::Tcp,
            Self::Switched { .. } | Self::Proving { .. } | Self::Live => WriteTo::Ring,
            Self::Stopping { .. } | Self::Replaying { .. } => WriteTo::Nowhere,
        }
    }

    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Switched { until } | Self::Proving { until } | Self::Stopping { until, .. } => {
                Some(until)
            }
            _ => None,
        }
    }

    pub fn step(self, step: &mut Step<impl Io>) -> Result<Self, Fatal> {
        let leaving = self.must_leave(step);
        Ok(match self {
            Self::Waiting if leaving => {
                step.own.done = true;
                Self::Returned
            }
            Self::Waiting if step.peer.ready => match step.io.switch_writes() {
                Some(written) => {
                    step.own.switched_at = Some(written);
                    Self::Switched {
                        until: step.now + SWITCH_PATIENCE,
                    }
                }
                None => self,
            },
            Self::Switched { .. } | Self::Proving { .. } | Self::Live if leaving => {
                self.stop(step)?
            }
            Self::Switched { .. } if step.peer.drained => {
                step.io.widen_window();
                let Some(marks) = step.marks else {
                    return Ok(Self::Live);
                };
                // A connection that refuses the frame is reset, which the next step learns.
                let _ = step.io.send_frame(marks.encode(Frame::Token(marks.secret)));
                Self::Proving {
                    until: step.now + SWITCH_PATIENCE,
                }
            }
            Self::Proving { .. } if step.peer.echo.is_some() => {
                if step.peer.echo != step.marks.map(|marks| marks.secret) {
                    return Err(Fatal(Reason::Unproven));
                }
                step.io.release();
                Self::Live
            }
            Self::Stopping {
                head,
                released,
                until,
            } => match step.peer.stopped_at {
                Some(from) => {
                    step.io.freeze_outgoing();
                    step.own.wrote_token = true;
                    Self::replay_exactly(step, from, released, head)?
                }
                None if step.now >= until || step.is_answer_hopeless() => {
                    Self::replay_after_back(step, head)
                }
                None => self,
            },
            Self::Replaying { from, at, head } => Self::replay(step, from, at, head),
            _ => self,
        })
    }

    fn must_leave(self, step: &mut Step<impl Io>) -> bool {
        if self.write_to() == WriteTo::Nowhere || self == Self::Returned {
            return true;
        }
        if step.peer.stopped_at.is_some() {
            if !step.plan.leave_sending && !step.peer.closing {
                step.plan.reason.get_or_insert(Reason::PeerReturned);
            }
            return true;
        }
        if step.hung_up {
            // What has arrived stays readable until BACK comes: the peer may be dead.
            step.plan.reason.get_or_insert(Reason::LinkFailed);
            return true;
        }
        if self.deadline().is_some_and(|until| step.now >= until) {
            step.plan.leave(Reason::ReaderStalled);
        }
        step.plan.leave_sending || step.tcp == TcpState::Reset
    }

    fn stop(self, step: &mut Step<impl Io>) -> Result<Self, Fatal> {
        let head = step.io.stop_writes();
        if step.marks.is_none() || matches!(self, Self::Switched { .. }) {
            // Either the receiver shares this very ring, or no byte has left it.
            let from = step.io.freeze_outgoing();
            return Self::replay_exactly(step, from, head, head);
        }
        step.own.stop = true;
        let released = if self == Self::Live { head } else { 0 };
        Ok(Self::Stopping {
            head,
            released,
            until: step.now + STOP_PATIENCE,
        })
    }

    fn replay_exactly(
        step: &mut Step<impl Io>,
        from: u64,
        released: u64,
        head: u64,
    ) -> Result<Self, Fatal> {
        if from > released {
            return Err(Fatal(Reason::ProtocolViolation));
        }
        step.own.done = true;
        Ok(Self::replay(step, from, from, head))
    }

    /// The receiver may have consumed more than we know, and skips that much.
    fn replay_after_back(step: &mut Step<impl Io>, head: u64) -> Self {
        let from = step.io.freeze_outgoing();
        if let Some(marks) = step.marks
            && !step.plan.peer_died
        {
            step.plan.reason.get_or_insert(Reason::LinkFailed);
            let _ = step.io.send_frame(marks.encode(Frame::Back { from }));
        }
        Self::replay(step, from, from, head)
    }

    fn replay(step: &mut Step<impl Io>, from: u64, at: u64, head: u64) -> Self {
        match step.io.replay(at) {
            Ok(at) if at < head => Self::Replaying { from, at, head },
            // A broken connection drops its queued bytes too.
            _ => {
                step.io.end_replay(from);
                Self::Returned
            }
        }
    }
}
