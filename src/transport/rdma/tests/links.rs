//! Links with real threads: the service thread's duties, and sleepers that must not miss a byte.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Program;
use crate::transport::Pipe;
use crate::transport::bell::Bell;
use crate::transport::doorbell::{Doorbell, Interest, Slot};
use crate::transport::rdma::verbs::simulated::{Fabric, Simulated};
use crate::transport::rdma::verbs::{QueuePair, Shape, Write};
use crate::transport::rdma::{Failure, Keeper, Link, News, Opening, Roster, Trust};
use crate::transport::ring::CAPACITY;

const PATIENCE: Duration = Duration::from_secs(60);

/// Returns whether each descriptor is readable. A negative one is left out.
fn wait<const N: usize>(fds: [i32; N], timeout: Duration) -> [bool; N] {
    // SAFETY: the callers keep the descriptors open, and -2 stands for none.
    let borrow = |fd: i32| unsafe { BorrowedFd::borrow_raw(if fd < 0 { -2 } else { fd }) };
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(borrow(fd), PollFlags::IN));
    poll(&mut fds, Some(&Timespec::try_from(timeout).unwrap())).unwrap();
    fds.map(|fd| !fd.revents().is_empty())
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        thread::sleep(Duration::from_millis(1));
    }
}

/// One end of a link, with its service thread.
struct Process {
    roster: &'static Roster<Simulated>,
    link: Arc<Link<Simulated>>,
    closed: mpsc::Receiver<Failure>,
    /// Whether the service thread sleeps with no timer, and how often it has woken.
    is_idle: Arc<AtomicBool>,
    wakes: Arc<AtomicU64>,
    service: Option<JoinHandle<()>>,
}

impl Process {
    fn start(queue: Simulated, shape: Shape) -> Self {
        let roster = Box::leak(Box::default());
        let mut keeper = Keeper::new(roster).unwrap();
        let link = keeper.add(queue, shape, Duration::from_secs(2)).unwrap();
        let (report, closed) = mpsc::channel();
        let (is_idle, wakes) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let state = (Arc::clone(&is_idle), Arc::clone(&wakes));
        let service = thread::spawn(move || {
            loop {
                keeper.advance(Instant::now());
                if let Some(News::Closed(_, failure)) = keeper.take_news().pop() {
                    return report.send(failure).unwrap();
                }
                state.0.store(keeper.deadline().is_none(), SeqCst);
                let left = keeper
                    .deadline()
                    .map(|at| at.saturating_duration_since(Instant::now()));
                wait([keeper.fd().as_raw_fd()], left.unwrap_or(PATIENCE));
                state.1.fetch_add(1, SeqCst);
            }
        });
        Self {
            roster,
            link,
            closed,
            is_idle,
            wakes,
            service: Some(service),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.link.shut(Failure::Idle);
        self.service.take().unwrap().join().unwrap();
    }
}

fn connect(ring: u32) -> (Fabric, [Process; 2]) {
    let shape = Shape::with_ring(ring).unwrap();
    let (fabric, queues) = Fabric::connect(shape);
    fabric.set_instant(true);
    (fabric, queues.map(|queue| Process::start(queue, shape)))
}

/// A stream as the core drives it, with blocking calls.
struct Socket {
    roster: &'static Roster<Simulated>,
    pipe: Pipe,
    program: Program,
    bell: Bell,
}

fn open(processes: &[Process; 2]) -> [Socket; 2] {
    let openings = processes
        .each_ref()
        .map(|it| Opening::new(&it.link, Trust::Convinced).unwrap());
    (0..2).for_each(|end| openings[end].pair(openings[1 - end].id()));
    let mut ends = 0..;
    openings.map(|opening| {
        let (end, pipe) = (ends.next().unwrap(), opening.into_pipe([0; 32]));
        pipe.with_carrier(|carrier| carrier.release());
        Socket {
            roster: processes[end as usize].roster,
            program: Program::new(pipe.end().clone(), CAPACITY, [end, 1 - end]),
            pipe,
            bell: Bell::new().unwrap(),
        }
    })
}

impl Socket {
    fn write(&mut self, mut len: usize) {
        while len > 0 {
            self.sleep_until(Interest::ROOM, |socket| socket.pipe.end().has_room());
            len -= self.program.write(len);
            self.pipe.with_carrier(|carrier| carrier.wrote());
        }
    }

    fn read(&mut self, mut len: usize) {
        while len > 0 {
            self.sleep_until(Interest::DATA, |socket| socket.pipe.end().has_news());
            len -= self.program.read(len);
            self.pipe.with_carrier(|carrier| carrier.consumed());
        }
    }

    fn sleep_until(&self, interest: Interest, is_ready: fn(&Self) -> bool) {
        let doorbell = self.pipe.end().doorbell();
        while !is_ready(self) {
            let sleep = self.roster.before_sleep().unwrap();
            doorbell.arm(Slot(0), interest, self.bell.ticket(0));
            Doorbell::fence_after_arming();
            let mut readable = [false; 2];
            if !is_ready(self) {
                readable = wait([sleep.fd(), self.bell.as_raw_fd()], PATIENCE);
                assert_ne!(readable, [false; 2], "a sleeper was forgotten");
            }
            doorbell.disarm(Slot(0));
            let _ = self.bell.drain(drop);
            sleep.after_sleep(readable[0]);
        }
    }
}

#[test]
fn many_sleeping_threads_share_a_link() {
    let (_fabric, processes) = connect(16 << 10);
    thread::scope(|scope| {
        for size in [1, 64, 64, 5000, 300_000] {
            let [mut client, mut server] = open(&processes);
            let rounds = 200.min(3_000_000 / size);
            scope.spawn(move || {
                (0..rounds).for_each(|_| {
                    (0..3).for_each(|_| client.write(size));
                    client.read(size);
                })
            });
            scope.spawn(move || {
                for _ in 0..rounds {
                    server.read(3 * size);
                    server.write(size);
                }
                wait_until(|| server.pipe.end().has_far_side_hung_up());
            });
        }
    });
}

#[test]
fn the_service_threads_finish_for_programs_that_went_away_and_then_rest() {
    let (fabric, processes) = connect(16 << 10);
    let [mut writer, mut reader] = open(&processes);
    writer.write(1);
    wait_until(|| {
        writer.write(1);
        !processes[0].roster.members().hot.is_empty()
    });
    fabric.set_instant(false);
    (0..10).for_each(|_| writer.write(64));
    fabric.set_instant(true);
    while fabric.carry(0) {}
    writer.write(500_000);
    let total = writer.pipe.end().published();
    wait_until(|| reader.pipe.end().arrived() == total);
    reader.read(total as usize - 10);
    reader.read(10);
    wait_until(|| writer.pipe.end().acknowledged() == total);

    let wakes = || {
        processes
            .each_ref()
            .map(|process| process.wakes.load(SeqCst))
    };
    wait_until(|| {
        let before = wakes();
        thread::sleep(Duration::from_millis(100));
        wakes() == before && processes.iter().all(|process| process.is_idle.load(SeqCst))
    });
}

#[test]
fn a_sleepers_event_costs_no_other_thread_and_no_call_before_the_answer() {
    let shape = Shape::with_ring(16 << 10).unwrap();
    let (fabric, [queue, mut peer]) = Fabric::connect(shape);
    fabric.set_instant(true);
    let (events, now) = (queue.event_fd(), Instant::now());
    let roster: &Roster<_> = Box::leak(Box::default());
    let mut keeper = Keeper::new(roster).unwrap();
    let link = keeper.add(queue, shape, PATIENCE).unwrap();
    let service_set = format!("/proc/self/fdinfo/{}", keeper.fd().as_raw_fd());
    let is_in_service_set = || {
        let entries = std::fs::read_to_string(&service_set).unwrap();
        entries.contains(&format!("tfd: {events:8} "))
    };
    assert!(is_in_service_set());
    link.with_program(|_, _| Ok(()));
    keeper.advance(now);
    assert!(!is_in_service_set());

    for arrivals in 1..=2 {
        let sleep = roster.before_sleep().unwrap();
        assert_eq!(wait([sleep.fd()], Duration::ZERO), [false]);
        let credit = Write {
            offset: 0,
            len: 0,
            immediate: Some(0),
            signal: None,
            inline: false,
        };
        peer.post_write(credit).unwrap();
        assert_eq!(wait([sleep.fd()], Duration::ZERO), [true]);
        sleep.after_sleep(true);
        let completions = link.with(|it| Ok(it.batches().completions()));
        assert_eq!(completions, Some(arrivals));
        assert_eq!(wait([events], Duration::ZERO), [true]);
    }
}

#[test]
fn the_watchdog_gives_up_a_path_that_carries_nothing() {
    let (fabric, processes) = connect(16 << 10);
    let [mut writer, _reader] = open(&processes);
    fabric.set_instant(false);
    writer.write(1);
    assert_eq!(
        processes[0].closed.recv_timeout(PATIENCE),
        Ok(Failure::Stalled)
    );
    assert!(writer.pipe.end().has_far_side_hung_up());
}

#[test]
fn the_watchdog_gives_up_a_path_that_dies_while_only_credit_is_awaited() {
    let (fabric, processes) = connect(16 << 10);
    let [mut writer, _reader] = open(&processes);
    // The peer is as good as stopped while its link is locked.
    let failure = processes[1].link.with(|_| {
        writer.write(64 << 10);
        wait_until(|| processes[0].link.with(|it| Ok(it.batches().settled())) == Some(true));
        fabric.set_instant(false);
        Ok(processes[0].closed.recv_timeout(PATIENCE))
    });
    assert_eq!(failure, Some(Ok(Failure::Stalled)));
}

#[test]
fn a_link_closes_when_its_last_stream_has_gone() {
    let (_fabric, processes) = connect(16 << 10);
    drop(open(&processes));
    assert_eq!(
        processes[0].closed.recv_timeout(PATIENCE),
        Ok(Failure::Idle)
    );
    assert!(!processes[0].roster.has_links());
}

#[test]
fn a_panic_costs_only_its_link() {
    let (_fabric, processes) = connect(16 << 10);
    let [socket, _peer] = open(&processes);
    assert_eq!(
        processes[0]
            .link
            .with(|_| -> Result<(), Failure> { panic!("planted") }),
        None
    );
    assert!(socket.pipe.end().has_far_side_hung_up());
    assert_eq!(
        processes[0].closed.recv_timeout(PATIENCE),
        Ok(Failure::Panic)
    );
}
