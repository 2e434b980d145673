//! The receiving direction.

use super::frame::Frame;
use super::{FRAME_SIZE, Fatal, Io, Step, TcpState};
use crate::report::Reason;

/// Where the program's next read looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadFrom {
    Tcp,
    Ring,
    /// It waits, as for an empty buffer.
    Nowhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Receiver {
    /// Some thread may read or wait in the kernel without our knowledge.
    Unready,
    /// Reading TCP up to the sender's switch.
    Draining,
    AwaitingToken,
    Live,
    /// The sender died. What it left in the ring comes before TCP's end.
    Orphaned,
    /// The ring was frozen before it went live. Its bytes are owed on TCP, with no frame before them.
    Owed,
    /// The ring is frozen and read up to `at`, and TCP's next bytes may be a frame.
    Stopped {
        at: u64,
        token_seen: bool,
    },
    /// Dropping replayed bytes that the program has already had, and then waiting for the first of
    /// those that the ring still offers.
    Skipping(u64),
    Returned,
}

/// What is at the front of TCP's receive queue.
enum Front {
    Nothing,
    Data,
    /// Already stripped.
    Frame(Frame),
}

fn strip_frame(step: &mut Step<impl Io>, only_if_noticed: bool) -> Front {
    let mut bytes = [0; FRAME_SIZE];
    let length = step
        .io
        .peek_tcp(&mut bytes, only_if_noticed && step.tcp == TcpState::Open);
    match step.marks.and_then(|marks| marks.decode(&bytes[..length])) {
        Some(frame) => {
            step.io.discard_tcp(FRAME_SIZE as u64);
            Front::Frame(frame)
        }
        None if length == 0 => Front::Nothing,
        None => Front::Data,
    }
}

/// The program has read TCP past the sender's switch, which can happen before its `done` is seen.
fn has_read_replay(step: &mut Step<impl Io>) -> bool {
    let switched_at = step.peer.switched_at;
    switched_at.is_some_and(|offset| step.io.tcp_consumed() > offset)
}

impl Receiver {
    pub fn read_from(self) -> ReadFrom {
        match self {
            Self::Unready | Self::Draining | Self::Owed | Self::Returned => ReadFrom::Tcp,
            Self::Live | Self::Orphaned => ReadFrom::Ring,
            Self::AwaitingToken | Self::Stopped { .. } | Self::Skipping(_) => ReadFrom::Nowhere,
        }
    }

    pub fn step(self, step: &mut Step<impl Io>) -> Result<Self, Fatal> {
        let open = step.tcp == TcpState::Open;
        let leaving = step.plan.leave_receiving || step.peer.stop || step.peer.done;
        Ok(match self {
            Self::Unready | Self::Draining if leaving || step.hung_up => Self::stop_early(step),
            Self::Draining | Self::Owed if has_read_replay(step) => {
                if self == Self::Draining {
                    Self::freeze(step);
                }
                Self::Returned
            }
            Self::Unready if !open => Self::stop_early(step),
            Self::Unready if step.io.can_watch_reads() => {
                step.own.ready = true;
                Self::Draining
            }
            Self::Draining => match step.peer.switched_at {
                Some(offset) if step.io.tcp_consumed() == offset => {
                    step.own.drained = true;
                    if step.marks.is_some() {
                        Self::AwaitingToken
                    } else {
                        Self::Live
                    }
                }
                None if !open => Self::stop_early(step),
                _ => self,
            },
            Self::AwaitingToken if leaving || step.hung_up || !open => Self::Stopped {
                at: Self::freeze(step),
                token_seen: false,
            },
            Self::AwaitingToken => match strip_frame(step, false) {
                Front::Nothing => self,
                Front::Frame(Frame::Token(secret)) => {
                    step.own.echo = Some(secret);
                    Self::Live
                }
                Front::Frame(Frame::Back { .. }) => return Err(Fatal(Reason::ProtocolViolation)),
                // The sender gave up before its TOKEN, or the pipe's far end is an impostor.
                Front::Data => Self::stop_early(step),
            },
            Self::Live => Self::live(step, leaving)?,
            Self::Orphaned if step.io.unread() == 0 => Self::Returned,
            Self::Owed if step.peer.done || step.io.unread() == 0 => Self::Returned,
            // Even after a reset: if a FIN came first, the kernel would show a clean end.
            Self::Owed if !open => return Err(Fatal(Reason::PeerDied)),
            Self::Stopped { token_seen, .. }
                if step.peer.done && token_seen >= step.peer.wrote_token =>
            {
                Self::Skipping(step.plan.leftovers_read)
            }
            Self::Stopped { at, .. } => match strip_frame(step, false) {
                Front::Nothing if open => self,
                Front::Nothing | Front::Data => Self::Skipping(step.plan.leftovers_read),
                Front::Frame(Frame::Token(_)) => Self::Stopped {
                    at,
                    token_seen: true,
                },
                Front::Frame(Frame::Back { from }) => Self::after_back(step, at, from)?,
            },
            Self::Skipping(left) => Self::skip(step, left)?,
            _ => self,
        })
    }

    fn skip(step: &mut Step<impl Io>, mut left: u64) -> Result<Self, Fatal> {
        if left > 0 {
            left -= step.io.discard_tcp(left);
        }
        let has_leftovers =
            step.own.has_proof(step.marks) && step.io.unread() > step.plan.leftovers_read;
        if step.tcp != TcpState::Open {
            // As for `Owed`. Across hosts the sender's death is always a reset.
            let is_cut_short = has_leftovers && step.marks.is_none() && !step.peer.done;
            return match is_cut_short {
                true => Err(Fatal(Reason::PeerDied)),
                false => Ok(Self::Returned),
            };
        }
        let awaits_replay =
            left > 0 || (has_leftovers && step.io.peek_tcp(&mut [0; FRAME_SIZE], false) == 0);
        Ok(match awaits_replay {
            true => Self::Skipping(left),
            false => Self::Returned,
        })
    }

    fn freeze(step: &mut Step<impl Io>) -> u64 {
        step.own.closing = step.plan.closing || !step.plan.leave_receiving;
        *step.own.stopped_at.insert(step.io.freeze_incoming())
    }

    /// No frame can come: the sender writes none before we have drained.
    fn stop_early(step: &mut Step<impl Io>) -> Self {
        Self::freeze(step);
        if step.marks.is_some() {
            Self::Returned
        } else {
            Self::Owed
        }
    }

    fn live(step: &mut Step<impl Io>, leaving: bool) -> Result<Self, Fatal> {
        let front = strip_frame(step, true);
        if let Front::Frame(Frame::Back { from }) = front {
            let at = Self::freeze(step);
            return Self::after_back(step, at, from);
        }
        // Read after the peek: a sender on shared memory freezes the ring before it replays.
        let frozen = step.marks.is_none() && step.io.is_incoming_frozen();
        Ok(match front {
            Front::Data | Front::Frame(_) if !frozen => return Err(Fatal(Reason::IoPastLibc)),
            Front::Nothing if !frozen && step.tcp != TcpState::Open => {
                step.plan.peer_died = true;
                step.plan.leave_sending = true;
                Self::Orphaned
            }
            _ if step.marks.is_none() && (frozen || leaving) => {
                Self::freeze(step);
                Self::Skipping(0)
            }
            _ if leaving => Self::Stopped {
                at: Self::freeze(step),
                token_seen: true,
            },
            _ => Self::Live,
        })
    }

    fn after_back(step: &mut Step<impl Io>, at: u64, from: u64) -> Result<Self, Fatal> {
        step.plan.leave(Reason::LinkFailed);
        step.plan.link_is_suspect = true;
        (at.checked_sub(from).map(Self::Skipping)).ok_or(Fatal(Reason::ProtocolViolation))
    }
}
