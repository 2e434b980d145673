//! One thread's streams, moved forward a call at a time.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use hdrhistogram::Histogram;
use socket2::Socket;

use crate::calls::Calls;
use crate::pattern::{Aligned, Position};
use crate::socket::ask_for_upgrade;
use crate::wait::Waiter;
use crate::{Check, Job, Wait, Work};

/// The reader of a flow asks for at least this much, as programs that read small records do.
const FLOW_READ: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

pub struct Stream {
    pub socket: Socket,
    sent: Position,
    received: Position,
    sending: bool,
    /// Bytes of the current message still to move.
    left: usize,
}

/// What moves a thread's messages, whichever stream they are on.
pub struct Mover<'a> {
    calls: &'a Calls,
    buffer: Aligned,
    size: usize,
    takes_turns: bool,
    sends_first: bool,
    pub check: Check,
    /// Sent and received so far.
    pub bytes: u64,
}

impl<'a> Mover<'a> {
    pub fn calls_for(job: &Job) -> io::Result<Calls> {
        Calls::new(job.call, job.size.max(FLOW_READ))
    }

    pub fn new(calls: &'a Calls, job: &Job, side: Side) -> Self {
        let takes_turns = job.work != Work::Flow;
        let sends_first = takes_turns == (side == Side::Client);
        // Blocking ends that serve streams in turn must agree on each turn's size, or they deadlock.
        let in_step = job.wait == Wait::Blocking && job.streams > job.threads;
        let size = if takes_turns || sends_first || in_step {
            job.size
        } else {
            job.size.max(FLOW_READ)
        };
        let buffer = Aligned::zeroed(size);
        Self {
            calls,
            buffer,
            size,
            takes_turns,
            sends_first,
            check: Check::EveryByte,
            bytes: 0,
        }
    }

    pub fn stream(&self, socket: Socket, number: usize) -> Stream {
        let start = Position::start(number);
        Stream {
            socket,
            sent: start,
            received: start,
            sending: self.sends_first,
            left: self.size,
        }
    }

    /// Makes one call, and tells whether it completed a message.
    #[inline(always)]
    fn advance(&mut self, stream: &mut Stream) -> io::Result<bool> {
        let fd = stream.socket.as_raw_fd();
        let moved = if stream.sending {
            let count = self.calls.send(fd, stream.sent, stream.left)?;
            stream.sent.advance(count);
            count
        } else {
            let buffer = &mut self.buffer.bytes_mut()[..stream.left];
            let count = self.calls.receive(fd, buffer)?;
            if count == 0 {
                return Err(io::Error::new(
                    ErrorKind::UnexpectedEof,
                    "the peer closed the stream",
                ));
            }
            if !self
                .calls
                .pattern
                .matches(stream.received, &buffer[..count], self.check)
            {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "the bytes received are not those sent",
                ));
            }
            stream.received.advance(count);
            count
        };
        self.bytes += moved as u64;
        stream.left -= moved;
        let complete = stream.left == 0;
        if complete {
            stream.left = self.size;
            stream.sending ^= self.takes_turns;
        }
        Ok(complete)
    }

    /// Makes one blocking call, and tells whether the stream's turn is over.
    #[inline(always)]
    fn advance_turn(&mut self, stream: &mut Stream) -> io::Result<bool> {
        Ok(self.advance(stream)? && stream.sending == self.sends_first)
    }

    /// The whole life of a blocking connection.
    pub fn converse(&mut self, socket: Socket, round_trips: u64) -> io::Result<()> {
        let mut stream = self.stream(socket, 0);
        for _ in 0..round_trips {
            while !self.advance_turn(&mut stream)? {}
        }
        Ok(())
    }
}

pub struct Worker<'a> {
    pub mover: Mover<'a>,
    streams: Vec<Stream>,
    idle: Vec<Socket>,
    waiter: Option<Waiter>,
    /// Whose turn it is, without a waiter.
    turn: usize,
    /// Round trips in nanoseconds, and when the last one ended.
    pub latencies: Option<(Histogram<u64>, Instant)>,
}

impl<'a> Worker<'a> {
    /// Opens all of a job's streams, in the same order at both ends, and deals them to its threads.
    pub fn team(
        calls: &'a Calls,
        job: &Job,
        side: Side,
        mut open: impl FnMut() -> io::Result<Socket>,
    ) -> io::Result<Vec<Self>> {
        let mut team: Vec<_> = (0..job.threads)
            .map(|_| Self {
                mover: Mover::new(calls, job, side),
                streams: Vec::new(),
                idle: Vec::new(),
                waiter: None,
                turn: 0,
                latencies: None,
            })
            .collect();
        for _ in 0..job.idle_streams {
            let socket = open()?;
            if job.upgrade_idle {
                ask_for_upgrade(&socket);
            }
            team[0].idle.push(socket);
        }
        for number in 0..job.streams {
            let socket = open()?;
            if job.wait != Wait::Blocking {
                socket.set_nonblocking(true)?;
            }
            let worker = &mut team[number % job.threads];
            worker.streams.push(worker.mover.stream(socket, number));
        }
        for worker in &mut team {
            let descriptors: Vec<_> = worker.descriptors().collect();
            let (busy, idle) = descriptors.split_at(worker.streams.len());
            worker.waiter = Waiter::new(job.wait, busy, worker.mover.sends_first, idle)?;
        }
        Ok(team)
    }

    pub fn busy_sockets(&self) -> impl Iterator<Item = &Socket> {
        self.streams.iter().map(|stream| &stream.socket)
    }

    /// The busy streams, then the idle ones.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> + use<'_> {
        self.busy_sockets().chain(&self.idle).map(Socket::as_raw_fd)
    }

    /// Completes the round trips that have begun, so that no stream holds unread bytes.
    pub fn finish_round_trips(&mut self) -> io::Result<()> {
        for stream in &mut self.streams {
            stream.socket.set_nonblocking(false)?;
            while !self.mover.advance_turn(stream)? {}
        }
        Ok(())
    }

    #[inline(always)]
    pub fn step(&mut self) -> io::Result<()> {
        let Some(waiter) = &mut self.waiter else {
            if self.mover.advance_turn(&mut self.streams[self.turn])? {
                self.turn = if self.turn + 1 == self.streams.len() {
                    0
                } else {
                    self.turn + 1
                };
                if let Some((histogram, last)) = &mut self.latencies {
                    let now = Instant::now();
                    histogram.saturating_record((now - *last).as_nanos() as u64);
                    *last = now;
                }
            }
            return Ok(());
        };
        let index = waiter.next_ready()?;
        let stream = &mut self.streams[index];
        let would_block = loop {
            match self.mover.advance(stream) {
                // A reply goes out at once, without asking whether there is room.
                Ok(true) if self.mover.takes_turns && stream.sending => {}
                Ok(_) => break false,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break true,
                Err(error) => return Err(error),
            }
        };
        waiter.served(index, stream.sending, would_block)
    }
}

/// Runs `work` for each worker at once. The first uses this thread, so that a job with one thread
/// is a program with one thread.
pub fn in_threads<'a, T: Send>(
    team: &mut [Worker<'a>],
    work: impl Fn(&mut Worker<'a>) -> io::Result<T> + Sync,
) -> io::Result<Vec<T>> {
    let (first, others) = team.split_at_mut(1);
    std::thread::scope(|scope| {
        let threads: Vec<_> = others
            .iter_mut()
            .map(|worker| scope.spawn(|| work(worker)))
            .collect();
        let own = work(&mut first[0]);
        let joined = threads
            .into_iter()
            .map(|thread| thread.join().expect("a worker panicked"));
        [own].into_iter().chain(joined).collect()
    })
}
