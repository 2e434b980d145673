//! The programs, which check all that they get: the model of `src/socket/{reading,writing}.rs`.

use sdpx_core::stream::{ReadFrom, Stream, TcpState, WriteTo};

use crate::pipe::Pipe;
use crate::tcp::Item;
use crate::world::{Peer, Violation, World};

#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Program {
    pub written: u8,
    /// The bytes whose `write` has returned.
    pub promised: u8,
    pub read: u8,
    pub has_shut_writes: bool,
    /// It has closed the socket or died.
    pub is_gone: bool,
    pub has_seen_end: bool,
    pub has_seen_error: bool,
    /// A wait could have reported input since its last read.
    pub expects_input: bool,
    /// Frames that an impostor drew into this plain program's stream.
    stray_frames: u8,
}

impl<P: Pipe> World<P> {
    pub(crate) fn sink(&self, side: usize) -> WriteTo {
        let (end, program) = (&self.ends[side], self.programs[side]);
        let is_tcp = |stream: &Stream| match end.tape {
            Some(_) => stream.has_sender_returned(),
            None => stream.write_to() == WriteTo::Tcp,
        };
        match end.window {
            _ if program.has_shut_writes || program.has_seen_error => WriteTo::Nowhere,
            _ if program.written == self.scenario.bytes[side] => WriteTo::Nowhere,
            Some(window) if self.pipe.outgoing(side).unread() < window => WriteTo::Ring,
            None if end.stream.as_ref().is_none_or(is_tcp)
                && self.tcp.0[side].outgoing.len() < self.scenario.window.into() =>
            {
                WriteTo::Tcp
            }
            _ => WriteTo::Nowhere,
        }
    }

    pub(crate) fn write(&mut self, side: usize) {
        let sink = self.sink(side);
        if sink == WriteTo::Tcp && self.tcp.is_broken(side) {
            return self.see_error(side);
        }
        let program = &mut self.programs[side];
        program.written += 1;
        if sink == WriteTo::Tcp {
            self.tcp.send(side, Item::Byte(program.written - 1));
        } else {
            self.ends[side].is_guarded |= self.scenario.is_mirrored();
            self.pipe.write(side);
            if self.pipe.far_status(side).stopped_at.is_some() {
                // The call returns only after a step.
                return;
            }
        }
        program.promised = program.written;
    }

    /// Where a read would get an answer without waiting.
    pub(crate) fn source(&self, side: usize) -> ReadFrom {
        let (end, program) = (&self.ends[side], self.programs[side]);
        let (ring, state) = (self.pipe.incoming(side), self.tcp.state(side));
        let has_tcp_answer = !self.tcp.0[side].incoming.is_empty() || state != TcpState::Open;
        let stream = end.stream.as_ref();
        match stream.map_or(ReadFrom::Tcp, Stream::read_from) {
            _ if program.has_seen_end || program.has_seen_error => ReadFrom::Nowhere,
            ReadFrom::Ring if ring.unread() > 0 && !ring.is_frozen => ReadFrom::Ring,
            ReadFrom::Nowhere if self.next_leftover(side).is_some() => ReadFrom::Ring,
            ReadFrom::Tcp if has_tcp_answer => {
                // The state machine speaks first when the connection has ended.
                let is_informed = state == TcpState::Open || end.noticed != TcpState::Open;
                if stream.is_none_or(Stream::has_receiver_returned)
                    || (is_informed && end.tape.is_none())
                {
                    ReadFrom::Tcp
                } else {
                    ReadFrom::Nowhere
                }
            }
            _ => ReadFrom::Nowhere,
        }
    }

    /// How far past a frozen ring's tail the program's next byte lies, if it may read there.
    fn next_leftover(&self, side: usize) -> Option<u8> {
        let end = &self.ends[side];
        let offers = |stream: &&Stream| end.tape.is_none() && stream.offers_leftovers();
        let skip = end.stream.as_ref().filter(offers)?.leftovers_read() as u8;
        (skip < self.pipe.incoming(side).unread()).then_some(skip)
    }

    pub(crate) fn check_input_remains(&mut self, side: usize) {
        if self.programs[side].expects_input
            && self.tcp.state(side) == TcpState::Open
            && self.source(side) == ReadFrom::Nowhere
        {
            self.violate(Violation::InputWithdrawn);
        }
    }

    pub(crate) fn read(&mut self, side: usize) {
        self.programs[side].expects_input = false;
        let item = if self.source(side) == ReadFrom::Ring {
            if self.scenario.has_impostor() {
                return self.violate(Violation::ImpostorTookPart);
            }
            let byte = match (self.next_leftover(side), &mut self.ends[side].stream) {
                (Some(skip), Some(stream)) => {
                    stream.take_leftovers(1);
                    self.pipe.leftover(side, skip)
                }
                _ => self.pipe.consume(side),
            };
            let Some(offset) = byte else {
                return self.violate(Violation::WrongByte);
            };
            Some(Item::Byte(self.ends[1 - side].ring_start + offset))
        } else {
            self.tcp.receive(side)
        };
        let (peer, program) = (self.programs[1 - side], &mut self.programs[side]);
        let is_exposed = side == 1 && self.scenario.peer == Peer::Impostor { is_wary: false };
        match item {
            Some(Item::Byte(byte)) if byte == program.read => program.read += 1,
            Some(Item::Byte(_)) if is_exposed && program.stray_frames > 0 => {}
            Some(Item::Byte(_)) => self.violate(Violation::WrongByte),
            // The stated limit: a TOKEN, and the BACK that it owes.
            Some(Item::Frame(_)) if is_exposed && program.stray_frames < 2 => {
                program.stray_frames += 1;
            }
            Some(Item::Frame(_)) => self.violate(Violation::FrameReachedProgram),
            None if !self.tcp.ends_cleanly(side) => self.see_error(side),
            None if program.read < peer.promised || !(peer.has_shut_writes || peer.is_gone) => {
                self.violate(Violation::FalseEndOfFile);
            }
            None => program.has_seen_end = true,
        }
    }

    fn see_error(&mut self, side: usize) {
        self.programs[side].has_seen_error = true;
        let (own, peer) = (self.programs[side], self.programs[1 - side]);
        let would_tcp_reset = peer.is_gone && peer.read < own.written;
        if !would_tcp_reset && !self.may_reset {
            self.violate(Violation::NeedlessReset);
        }
    }

    /// Whether a program that reads on has had all that it is owed.
    pub(crate) fn is_served(&self, side: usize) -> bool {
        let (own, peer) = (self.programs[side], self.programs[1 - side]);
        own.is_gone
            || own.has_seen_error
            || own.has_seen_end
            || own.stray_frames > 0
            || (own.read == peer.written && !peer.has_shut_writes && !peer.is_gone)
    }
}
