//! Calls that the kernel serves: counting them, and noticing when a stream is busy.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Errno;

use super::control::Control;
use super::forecast::{FORECAST, Traffic};
use super::{Direction, Kind, Socket};
use crate::config::Policy;
use crate::discovery::Sample;
use crate::sys::sync::lock;
use crate::sys::{Buffers, Critical};

/// A stream thinks of an upgrade each time it has made this many calls...
const BUSY_CALLS: u32 = 32;
/// ...where this many bytes count as one more call.
const BYTES_PER_CALL: usize = 8 << 10;
pub(super) const BUSY_BYTES: i64 = BUSY_CALLS as i64 * BYTES_PER_CALL as i64;
/// This many empty reads in a row show a program that polls by reading.
pub(super) const POLLING_READS: u32 = 16;

/// A thread that is inside a kernel call on a socket. Its direction cannot switch meanwhile.
pub struct Parked {
    pub(super) socket: &'static Socket,
    direction: Direction,
    /// Where other holders of the socket count the thread.
    shared_count: Option<&'static AtomicU32>,
}

impl Parked {
    pub(super) fn new(socket: &'static Socket, direction: Direction) -> Self {
        socket.parked[direction].fetch_add(1, SeqCst);
        let shared_count = socket.custody.cell().map(|cell| &cell.parked[direction]);
        shared_count
            .iter()
            .for_each(|threads| _ = threads.fetch_add(1, SeqCst));
        Self {
            socket,
            direction,
            shared_count,
        }
    }

    /// Counts the call's outcome. `moved` shows the bytes, unless the program never had them.
    #[inline]
    pub fn finish(
        self,
        critical: &Critical,
        result: Result<usize, Errno>,
        moved: Option<Buffers>,
    ) -> Result<usize, Errno> {
        let (socket, direction) = (self.socket, self.direction);
        let result = socket.count(direction, result, moved);
        drop(self);
        if let Ok(bytes @ 1..) = result {
            let activity = socket
                .activity
                .load(Relaxed)
                .saturating_add(1 + (bytes / BYTES_PER_CALL) as u32);
            socket
                .activity
                .store(if activity < BUSY_CALLS { activity } else { 0 }, Relaxed);
            if activity >= BUSY_CALLS {
                socket.court(critical, None);
            }
        }
        result
    }
}

impl Drop for Parked {
    #[inline]
    fn drop(&mut self) {
        self.shared_count
            .iter()
            .for_each(|threads| _ = threads.fetch_sub(1, SeqCst));
        if self.socket.parked[self.direction].fetch_sub(1, SeqCst) == 1 {
            self.socket.custody.uncount_earlier_threads(self.direction);
            if self.socket.is_engaged() {
                self.socket.advance();
            }
        }
    }
}

impl Socket {
    /// Admits a thread to the kernel, unless the socket is engaged.
    #[inline]
    pub fn park(&'static self, direction: Direction) -> Option<Parked> {
        while !self.is_engaged() {
            // Pairs with `Control::engage`, in any holder: we see the session, or it sees us.
            let parked = Parked::new(self, direction);
            if !self.is_engaged()
                && !self
                    .custody
                    .cell()
                    .is_some_and(|cell| cell.is_taken_elsewhere(direction))
            {
                return Some(parked);
            }
            drop(parked);
            self.claim(direction);
        }
        None
    }

    pub(super) fn has_parked_threads(&self, direction: Direction) -> bool {
        self.parked[direction].load(SeqCst) != 0
            || self
                .custody
                .cell()
                .is_some_and(|cell| cell.parked[direction].load(SeqCst) != 0)
    }

    #[inline]
    pub(super) fn count(
        &self,
        direction: Direction,
        result: Result<usize, Errno>,
        moved: Option<Buffers>,
    ) -> Result<usize, Errno> {
        match result {
            Ok(0) | Err(Errno::PIPE) => return self.take_error().map_or(result, Err),
            Ok(bytes) => {
                let before = self.tcp_bytes[direction].fetch_add(bytes as u64, SeqCst);
                self.tcp_calls
                    .store(self.tcp_calls.load(Relaxed) + 1, Relaxed);
                if let (true, Some(buffers)) = (before < Sample::MOST as u64, moved) {
                    lock(&self.control).sample(direction, before, buffers, bytes);
                }
                if direction == Direction::In && self.empty_reads.load(Relaxed) < POLLING_READS {
                    self.empty_reads.store(0, Relaxed);
                }
            }
            Err(Errno::AGAIN) if direction == Direction::In => {
                self.empty_reads
                    .store(self.empty_reads.load(Relaxed).saturating_add(1), Relaxed);
            }
            Err(_) => {}
        }
        result
    }

    pub(super) fn tcp_traffic(&self) -> Traffic {
        Traffic {
            calls: self.tcp_calls.load(Relaxed),
            bytes: self.tcp_bytes.0.iter().map(|it| it.load(Relaxed)).sum(),
        }
    }

    /// Keeps an error for the program's next call, if it is the end of the connection.
    pub fn keep_error(&self, error: Errno) {
        use Errno as E;
        if matches!(
            error,
            E::CONNRESET
                | E::CONNABORTED
                | E::CONNREFUSED
                | E::TIMEDOUT
                | E::HOSTUNREACH
                | E::NETUNREACH
        ) {
            self.taken_error.store(error.raw_os_error(), Relaxed);
        }
    }

    pub fn take_error(&self) -> Option<Errno> {
        Some(self.taken_error.swap(0, Relaxed))
            .filter(|&error| error != 0)
            .map(Errno::from_raw_os_error)
    }

    /// Whether the next bytes written would be among those that prove the stream.
    #[inline]
    pub fn lacks_sample(&self) -> bool {
        self.tcp_bytes[Direction::Out].load(Relaxed) < Sample::MOST as u64
            && self
                .session()
                .is_none_or(|session| !session.is_writing_ring())
    }
}

impl Control {
    /// The stream has ended, and has no session.
    pub fn inform_forecast(&self, socket: &Socket) {
        let on_tcp = socket.tcp_traffic();
        if matches!(self.kind, Kind::Stream(_, Policy::Prefer))
            && on_tcp.weight(BYTES_PER_CALL as u64) >= BUSY_CALLS.into()
        {
            let on_rings = self.carried.0.iter().flat_map(|it| [it.shm, it.rdma]);
            FORECAST.learn(on_tcp.followed_by(on_rings.fold(0, u64::saturating_add)));
        }
    }

    /// Notes bytes that TCP has carried at `offset`.
    pub fn sample(
        &mut self,
        direction: Direction,
        offset: u64,
        mut buffers: Buffers,
        length: usize,
    ) {
        // Only a stream's very first bytes are a sample that the peer has too.
        if self.uncounted[direction] == 0
            && self.samples[direction].bytes().len() as u64 == offset
            && self.courtship.is_first
        {
            let length = length.min(Sample::MOST).min(buffers.remaining());
            buffers.read(length, |bytes| self.samples[direction].extend(bytes));
        }
    }
}
