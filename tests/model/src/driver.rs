//! What surrounds the state machine: the model of `src/socket/{engagement,closing}.rs`.

use std::sync::LazyLock;
use std::time::Instant;

use sdpx_core::report::Reason;
use sdpx_core::stream::{Marks, ReadFrom, Role, Stream, TcpState};

use crate::pipe::Pipe;
use crate::tape::{Answer, Tape};
use crate::world::World;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
static MARKS: LazyLock<[Marks; 2]> = LazyLock::new(|| {
    [Role::Client, Role::Server].map(|role| Marks::new(&[7; 32], role, [role as u8 + 1; 16]))
});

/// What the program is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Errand {
    #[default]
    None,
    Return,
    Close,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct End {
    /// `None` once the socket is the kernel's again, as for a plain process.
    pub stream: Option<Stream>,
    /// The answers so far, in a step that was cut short. The stream is as it was before the step.
    pub tape: Option<Vec<Answer>>,
    /// Stands still until a timer fires.
    now: Option<Instant>,
    pub noticed: TcpState,
    pub has_tcp_news: bool,
    /// A thread is inside a real socket call.
    pub is_parked: bool,
    /// How much the ring may hold, while it takes the program's writes.
    pub window: Option<u8>,
    /// The program's first byte in the ring.
    pub ring_start: u8,
    /// The death of the process would reset the connection.
    pub is_guarded: bool,
    pub is_fin_owed: bool,
    pub must_reset: bool,
    pub errand: Errand,
}

impl End {
    pub fn engaged(side: usize, is_mirrored: bool, is_parked: bool) -> Self {
        Self {
            stream: Some(Stream::new(is_mirrored.then(|| MARKS[side]), *START)),
            is_parked,
            ..Self::default()
        }
    }

    /// Both directions are on the pipe, and this end means them to stay there.
    pub fn is_steady(&self) -> bool {
        let is_live = |stream: &Stream| stream.is_sending() && stream.read_from() == ReadFrom::Ring;
        self.tape.is_none() && self.stream.as_ref().is_some_and(is_live)
    }

    /// It has only to learn whether a frame is still to come.
    pub fn is_in_doubt(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| {
            stream.has_sender_returned() && stream.read_from() == ReadFrom::Nowhere
        })
    }

    pub fn has_returned(&self) -> bool {
        self.stream.as_ref().is_none_or(Stream::has_returned)
    }
}

impl<P: Pipe> World<P> {
    /// Steps the state machine, or goes on with its step, for at most `calls` more calls.
    pub(crate) fn advance(&mut self, side: usize, calls: Option<u8>) {
        let end = &mut self.ends[side];
        let Some(mut stream) = end.stream.clone() else {
            return self.follow_up(side);
        };
        let (now, answers) = (
            end.now.unwrap_or(*START),
            end.tape.take().unwrap_or_default(),
        );
        let is_fresh = answers.is_empty();
        let mut tape = Tape {
            length: calls.map_or(usize::MAX, |calls| answers.len() + usize::from(calls)),
            answers,
            played: 0,
            tcp: end.noticed,
            perform: |call| match self.scenario.bug {
                Some(bug) => bug.perform(self, side, call),
                None => self.perform(side, call),
            },
        };
        let result = stream.advance(&mut tape, now);
        if tape.was_cut_short() {
            let answers = tape.answers;
            self.ends[side].tape = Some(answers);
            return;
        }
        self.ends[side].stream = Some(stream);
        // A write that raced with a step returns only after a step of its own.
        if is_fresh {
            self.programs[side].promised = self.programs[side].written;
        }
        match result {
            Ok(()) => self.follow_up(side),
            Err(_) => self.abort(side),
        }
        // Every read that finds the ring empty or frozen takes such a step.
        if is_fresh {
            self.check_input_remains(side);
        }
    }

    fn follow_up(&mut self, side: usize) {
        let end = &mut self.ends[side];
        let has_sent_all = end.stream.as_ref().is_none_or(Stream::has_sender_returned);
        if has_sent_all && std::mem::take(&mut end.is_fin_owed) {
            self.tcp.shut_down(side);
        }
        if end.stream.as_ref().is_some_and(Stream::has_returned)
            && (self.pipe.has_hung_up(side) || self.pipe.is_status_delivered(side))
        {
            self.disengage(side);
        }
    }

    /// Ends a closed socket once the kernel could close it with nothing lost or sent astray.
    pub(crate) fn finish_closing(&mut self, side: usize) {
        let end = &self.ends[side];
        let can_close = |stream: &Stream| {
            let awaits_replay = self.is_owed_bytes(side) && stream.read_from() != ReadFrom::Ring;
            (end.must_reset && stream.is_replaying())
                || ((!self.scenario.is_mirrored() || stream.is_orphaned())
                    && stream.has_sender_returned()
                    && (end.must_reset || !awaits_replay))
        };
        if end.errand == Errand::Close
            && end.tape.is_none()
            && end.stream.as_ref().is_none_or(can_close)
        {
            self.part(side);
        }
    }

    fn is_owed_bytes(&self, side: usize) -> bool {
        let stream = self.ends[side].stream.as_ref();
        stream.is_some_and(Stream::counts_incoming_ring) && self.pipe.incoming(side).unread() > 0
    }

    fn has_unread_bytes(&self, side: usize) -> bool {
        let read = (self.ends[side].stream.as_ref()).map_or(0, Stream::leftovers_read);
        self.is_owed_bytes(side) && u64::from(self.pipe.incoming(side).unread()) > read
    }

    fn part(&mut self, side: usize) {
        if self.has_unread_bytes(side) && !self.ends[side].must_reset {
            self.abort(side);
        }
        self.disengage(side);
        self.tcp.close(side, self.ends[side].must_reset);
        self.ends[side].errand = Errand::None;
    }

    fn abort(&mut self, side: usize) {
        self.tcp.reset(side);
        self.disengage(side);
    }

    pub(crate) fn disengage(&mut self, side: usize) {
        let end = &mut self.ends[side];
        if end.stream.is_none() {
            return;
        }
        *end = End {
            ring_start: end.ring_start,
            must_reset: end.must_reset,
            errand: match end.errand {
                Errand::Close => Errand::Close,
                _ => Errand::None,
            },
            ..End::default()
        };
        self.pipe.close(side);
    }

    pub(crate) fn notice_tcp(&mut self, side: usize) {
        self.pipe.poll(side);
        let end = &mut self.ends[side];
        (end.noticed, end.has_tcp_news) = (self.tcp.state(side), true);
        self.tcp.0[side].has_event = false;
    }

    pub(crate) fn fire_timer(&mut self, side: usize) {
        let end = &mut self.ends[side];
        end.now = end.stream.as_ref().and_then(Stream::deadline).max(end.now);
    }

    pub(crate) fn leave(&mut self, side: usize) {
        let end = &mut self.ends[side];
        end.errand = Errand::Return;
        if let Some(stream) = &mut end.stream {
            stream.leave(Some(Reason::HandedOver));
        }
    }

    pub(crate) fn shut_down(&mut self, side: usize) {
        let end = &mut self.ends[side];
        end.is_fin_owed = true;
        end.stream.iter_mut().for_each(Stream::leave_sending);
    }

    pub(crate) fn close(&mut self, side: usize) {
        let must_reset = self.has_unread_bytes(side);
        let end = &mut self.ends[side];
        (end.errand, end.must_reset) = (Errand::Close, must_reset);
        if let Some(stream) = &mut end.stream {
            // The peer's answer may never come, and its program must not wait for that.
            end.is_fin_owed |= !must_reset;
            stream.leave(None);
        }
    }

    /// Ends a return or a close that the peer has not answered in time.
    pub(crate) fn give_up(&mut self, side: usize) {
        let end = &self.ends[side];
        let is_unsafe = |stream: &Stream| {
            !stream.has_sender_returned()
                || (end.errand == Errand::Return && !stream.has_receiver_returned())
        };
        if end.stream.as_ref().is_some_and(is_unsafe) {
            self.abort(side);
        }
        self.disengage(side);
    }

    pub(crate) fn kill(&mut self, side: usize) {
        let is_guarded = self.ends[side].is_guarded;
        self.pipe.kill(side);
        self.disengage(side);
        self.tcp.close(side, is_guarded);
        self.ends[side].errand = Errand::None;
    }
}
