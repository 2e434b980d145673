//! The whole state, the moves that change it, and what must hold whatever their order.

use std::hash::{Hash, Hasher};

use sdpx_core::stream::{ReadFrom, Stream, WriteTo};

use crate::driver::{End, Errand};
use crate::impostor::Lie;
use crate::pipe::{Chore, LinkPlan, Pipe};
use crate::planted::Bug;
use crate::program::Program;
use crate::tcp::Tcp;

/// What is at the far end of side 0's pipe. A wary side 0 was not convinced by the proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    SameHost,
    OtherHost {
        is_wary: bool,
    },
    /// Side 1 is a plain program, and someone else has the pipe.
    Impostor {
        is_wary: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub peer: Peer,
    /// How many bytes each program may write.
    pub bytes: [u8; 2],
    /// The room in a ring, and in each of TCP's queues.
    pub window: u8,
    /// A replay does not fit into the send queue at once.
    pub is_tight: bool,
    /// Each program has a thread in the kernel at first.
    pub starts_parked: bool,
    /// Another process reads side 0's socket, so only its writes may switch.
    pub is_one_way: bool,
    /// Both directions have switched before the first move.
    pub starts_live: bool,
    /// How many [upsets](Action::is_upset) there may be.
    pub upsets: u8,
    /// How many steps may be cut short, for the rest of the world to move meanwhile.
    pub pauses: u8,
    /// How many things an impostor may say.
    pub lies: u8,
    pub link: LinkPlan,
    pub bug: Option<Bug>,
}

impl Scenario {
    pub(crate) fn is_mirrored(self) -> bool {
        self.peer != Peer::SameHost
    }

    pub(crate) fn has_impostor(self) -> bool {
        matches!(self.peer, Peer::Impostor { .. })
    }

    pub(crate) fn is_wary(self, side: usize) -> bool {
        match self.peer {
            Peer::SameHost => false,
            Peer::OtherHost { is_wary } | Peer::Impostor { is_wary } => is_wary && side == 0,
        }
    }

    pub(crate) fn replay_room(self) -> usize {
        // Two frames may come before the window's bytes.
        if self.is_tight {
            1
        } else {
            usize::from(self.window) + 2
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// A byte was lost, repeated or reordered.
    WrongByte,
    FrameReachedProgram,
    /// A read would have to wait, though a wait has reported input.
    InputWithdrawn,
    FalseEndOfFile,
    NeedlessReset,
    SentAfterFin,
    /// An impostor got a byte of the stream, or put one into it.
    ImpostorTookPart,
    /// Nothing more will happen, and a program still waits for bytes or for their end.
    ReaderStarved,
    /// Nothing more will happen, and a return or a close has not ended.
    ReturnStuck,
    /// The link broke a rule of the adapter's or of its own protocol.
    LinkErred,
    /// Work goes on for ever, with no program asking for any.
    NeverAtRest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// TCP carries one item, FIN or reset away from this side.
    DeliverTcp,
    Link(Chore),
    NoticeTcp,
    NoticeDeadLink,
    Step,
    Unpark,
    Read,
    Write,
    /// The writer has been idle long enough to lower its guard.
    Rest,
    Lie(Lie),
    Timer,
    /// The last status has gone unconfirmed for too long.
    PartingTimer,
    /// A return for any cause, as to hand the socket to a plain process.
    Leave,
    ShutDown,
    Close,
    /// The peer seems stopped: a return or a close has waited too long.
    GiveUp,
    Kill,
    CutLink,
}

impl Action {
    pub(crate) const ROUTINE: [Self; 14] = [
        Self::DeliverTcp,
        Self::Link(Chore::Deliver),
        Self::Link(Chore::Acknowledge),
        Self::Link(Chore::Serve),
        Self::Link(Chore::Spin),
        Self::Link(Chore::Doze),
        Self::NoticeTcp,
        Self::NoticeDeadLink,
        Self::Step,
        Self::Unpark,
        Self::Read,
        Self::Write,
        Self::Rest,
        Self::Link(Chore::Tick),
    ];
    const UPSETS: [Self; 8] = [
        Self::Timer,
        Self::PartingTimer,
        Self::Leave,
        Self::ShutDown,
        Self::Close,
        Self::GiveUp,
        Self::Kill,
        Self::CutLink,
    ];

    /// Whether it ends or disturbs the stream. A stalled or stopped program is just not moved.
    pub fn is_upset(self) -> bool {
        Self::UPSETS.contains(&self)
    }

    /// Whether it takes the stream's lock, and ends with a step.
    pub(crate) fn steps(self) -> bool {
        use Action::*;
        matches!(self, NoticeTcp | Step | Timer | Leave | ShutDown | Close)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub side: u8,
    pub action: Action,
    /// Cuts the action's step short after this many calls.
    pub pause_after: Option<u8>,
}

fn at_either_side(actions: impl Iterator<Item = Action>) -> impl Iterator<Item = Move> {
    actions.flat_map(|action| {
        [0, 1].map(|side| Move {
            side,
            action,
            pause_after: None,
        })
    })
}

#[derive(Clone, Debug)]
pub struct World<P> {
    pub(crate) scenario: Scenario,
    pub(crate) programs: [Program; 2],
    pub(crate) ends: [End; 2],
    pub(crate) tcp: Tcp,
    pub(crate) pipe: P,
    /// A process has died or seemed stopped, or an impostor is at work.
    pub(crate) may_reset: bool,
    /// The link failed in the middle of a switch or a return, or never led to the peer. A last word
    /// can then be lost, and no protocol can tell both ends whether it was.
    may_doubt: bool,
    upsets: u8,
    pauses: u8,
    lies: u8,
    pub(crate) violation: Option<Violation>,
}

impl<P: Pipe> Hash for World<P> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.programs, &self.ends, &self.tcp, &self.pipe).hash(hasher);
        (
            self.may_reset,
            self.may_doubt,
            self.upsets,
            self.pauses,
            self.lies,
        )
            .hash(hasher);
    }
}

impl<P: Pipe> World<P> {
    pub fn new(scenario: Scenario) -> Self {
        let mut world = Self {
            scenario,
            programs: Default::default(),
            ends: [0, 1].map(|side| match side {
                1 if scenario.has_impostor() => End::default(),
                _ => End::engaged(side, scenario.is_mirrored(), scenario.starts_parked),
            }),
            tcp: Tcp::default(),
            pipe: P::new(scenario),
            may_reset: scenario.peer == Peer::Impostor { is_wary: false },
            may_doubt: scenario.has_impostor(),
            upsets: scenario.upsets,
            pauses: scenario.pauses,
            lies: scenario.lies * u8::from(scenario.has_impostor()),
            violation: None,
        };
        if let (true, Some(stream)) = (scenario.is_one_way, &mut world.ends[0].stream) {
            stream.leave_receiving();
        }
        while scenario.starts_live && world.do_first_due(Action::ROUTINE.into_iter(), drop) {}
        world
    }

    /// The bytes that the programs have read from the pipe, and in all.
    pub fn bytes_read(&self) -> [u32; 2] {
        let sum = |bytes: [u8; 2]| bytes.map(u32::from).iter().sum();
        [
            sum([0, 1].map(|side| self.pipe.incoming(side).tail)),
            sum(self.programs.map(|program| program.read)),
        ]
    }

    pub(crate) fn violate(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
    }

    fn is_possible(&self, Move { side, action, .. }: Move) -> bool {
        let side = usize::from(side);
        let (end, pipe) = (&self.ends[side], &self.pipe);
        let (program, is_engaged) = (self.programs[side], end.stream.is_some());
        match action {
            _ if end.tape.is_some() && action.steps() => action == Action::Step,
            Action::DeliverTcp => self.tcp.can_deliver(side, self.scenario.window.into()),
            Action::Link(chore) => pipe.is_possible(side, chore),
            Action::NoticeTcp => is_engaged && self.tcp.0[side].has_event,
            Action::NoticeDeadLink => is_engaged && pipe.is_cut() && !pipe.has_hung_up(side),
            Action::Step => is_engaged,
            Action::Unpark => end.is_parked,
            Action::Read => !program.is_gone && self.source(side) != ReadFrom::Nowhere,
            Action::Write => !program.is_gone && self.sink(side) != WriteTo::Nowhere,
            Action::Lie(lie) => side == 0 && self.forge(lie).is_some(),
            Action::Kill => !program.is_gone || is_engaged,
            Action::CutLink => side == 0 && self.scenario.is_mirrored() && !pipe.is_cut(),
            _ if end.tape.is_some() => false,
            Action::Rest => {
                end.is_guarded && end.window.is_some() && pipe.outgoing(side).unread() == 0
            }
            Action::Timer => end.stream.as_ref().and_then(Stream::deadline).is_some(),
            Action::PartingTimer => is_engaged && end.has_returned(),
            Action::Leave => is_engaged && end.errand == Errand::None,
            Action::ShutDown => !program.is_gone && !program.has_shut_writes,
            Action::Close => !program.is_gone,
            Action::GiveUp => is_engaged && end.errand != Errand::None,
        }
    }

    /// All that can happen next, without pauses.
    pub fn moves(&self) -> impl Iterator<Item = Move> {
        let upsets = Action::UPSETS.into_iter().filter(|_| self.upsets > 0);
        let lies = Lie::ALL.into_iter().filter(|_| self.lies > 0);
        let actions = Action::ROUTINE.into_iter().chain(lies.map(Action::Lie));
        at_either_side(actions.chain(upsets)).filter(|&next| self.is_possible(next))
    }

    /// Does one thing that is bound to happen if nothing else does, and says whether there was any.
    /// Timers come last. `log` also gets the steps that turned out to change nothing.
    pub(crate) fn do_duty(&mut self, log: impl FnMut(Move)) -> bool {
        let timers = [Action::PartingTimer, Action::Timer];
        self.do_first_due(Action::ROUTINE.into_iter().chain(timers), log)
    }

    fn do_first_due(
        &mut self,
        actions: impl Iterator<Item = Action>,
        mut log: impl FnMut(Move),
    ) -> bool {
        for next in at_either_side(actions) {
            if !self.is_possible(next) || !self.is_due(next) {
                continue;
            }
            log(next);
            if next.action != Action::Step {
                self.apply(next);
                return true;
            } else if self.is_changed_by(next) {
                return true;
            }
        }
        false
    }

    fn is_due(&self, next: Move) -> bool {
        let side = usize::from(next.side);
        match next.action {
            Action::Write | Action::Rest => false,
            Action::Link(chore) => self.pipe.is_due(side, chore),
            // Bytes that stay unread make the watchdog ask for a return, and that word is lost.
            Action::NoticeDeadLink => {
                self.pipe.has_lost_message(side)
                    || (self.ends[side].window.is_some() && self.pipe.outgoing(side).unread() > 0)
            }
            _ => true,
        }
    }

    /// Makes the move, and says whether it changed anything.
    pub(crate) fn is_changed_by(&mut self, next: Move) -> bool {
        let before = self.fingerprint();
        self.apply(next);
        self.fingerprint() != before || self.violation.is_some()
    }

    pub(crate) fn may_pause(&self, next: Move) -> bool {
        self.pauses > 0 && next.action.steps()
    }

    pub(crate) fn is_paused(&self, side: u8) -> bool {
        self.ends[usize::from(side)].tape.is_some()
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        self.hash(&mut hasher);
        hasher.finish()
    }

    pub fn apply(&mut self, next: Move) {
        let (side, action) = (usize::from(next.side), next.action);
        let mut must_step = action.steps();
        self.upsets = self.upsets.saturating_sub(action.is_upset().into());
        match action {
            Action::DeliverTcp => self.tcp.deliver(side),
            Action::Link(chore) => {
                // A link that has failed one way can still ask a question, and lose the answer.
                if chore == Chore::Deliver && self.pipe.is_cut() {
                    self.allow_doubt();
                }
                self.risk_link(|pipe| pipe.perform(side, chore));
            }
            Action::NoticeTcp => self.notice_tcp(side),
            Action::NoticeDeadLink => self.pipe.notice_cut(side),
            Action::Step => {}
            Action::Unpark => self.ends[side].is_parked = false,
            Action::Read => {
                must_step = self.source(side) == ReadFrom::Tcp && !self.is_paused(next.side);
                self.read(side);
            }
            Action::Write => self.write(side),
            Action::Rest => self.ends[side].is_guarded = false,
            Action::Lie(lie) => {
                self.lies -= 1;
                if let Some(message) = self.forge(lie) {
                    self.pipe.impersonate(message);
                }
            }
            Action::Timer => self.fire_timer(side),
            Action::PartingTimer => self.disengage(side),
            Action::Leave => self.leave(side),
            Action::ShutDown => {
                self.programs[side].has_shut_writes = true;
                self.shut_down(side);
            }
            Action::Close => {
                self.programs[side].is_gone = true;
                self.close(side);
            }
            Action::GiveUp => {
                self.may_reset = true;
                self.give_up(side);
            }
            Action::Kill => {
                (self.programs[side].is_gone, self.may_reset) = (true, true);
                self.kill(side);
            }
            Action::CutLink => self.risk_link(P::cut),
        }
        if must_step {
            self.advance(side, next.pause_after);
            self.pauses -= u8::from(next.pause_after.is_some() && self.is_paused(next.side));
        }
        self.finish_closing(side);
        for side in [0, 1] {
            let (has_input, program) = (
                self.source(side) == ReadFrom::Ring,
                &mut self.programs[side],
            );
            program.expects_input = (program.expects_input || has_input)
                && !(program.is_gone || program.has_seen_error);
        }
        if self.scenario.has_impostor() && self.pipe.incoming(1).head > 0 {
            self.violate(Violation::ImpostorTookPart);
        }
        if self.pipe.has_erred() {
            self.violate(Violation::LinkErred);
        }
        self.forget_the_past();
    }

    /// Does something that may end the link, as its own timers can.
    fn risk_link(&mut self, act: impl FnOnce(&mut P)) {
        let was_cut = self.pipe.is_cut();
        act(&mut self.pipe);
        if self.pipe.is_cut() && !was_cut {
            self.allow_doubt();
        }
    }

    fn allow_doubt(&mut self) {
        self.may_doubt |= !self.ends.iter().all(End::is_steady);
    }

    /// Makes states that differ only in what nobody will look at again the same.
    fn forget_the_past(&mut self) {
        for side in [0, 1] {
            if self.ends[side].stream.is_none() {
                self.tcp.0[side].has_event = false;
                self.pipe.forget(side);
            }
        }
    }

    /// Judges a world with no [duty](Self::do_duty) left.
    pub(crate) fn check_rest(&self) -> Option<Violation> {
        [0, 1].into_iter().find_map(|side| {
            let end = &self.ends[side];
            // Such an end waits for its patience to run out, with any reset that it owes.
            let is_excused = self.may_doubt && end.is_in_doubt();
            let has_only_to_read = end.errand == Errand::Return
                && end.stream.as_ref().is_some_and(Stream::is_orphaned);
            if end.errand != Errand::None && !is_excused && !has_only_to_read {
                return Some(Violation::ReturnStuck);
            }
            let is_served = self.is_served(1 - side) || (is_excused && end.must_reset);
            (!is_served).then_some(Violation::ReaderStarved)
        })
    }
}
