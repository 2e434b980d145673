//! Many streams, many peers, and churn that must leave nothing behind.

use std::fs;
use std::time::Instant;

use crate::fast::{force_return, prove_fast, upgrade};
use crate::kit::*;
use crate::sys::*;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Load {
    /// That many fast streams between two processes, each cheap while idle
    Streams,
    /// A fast stream to each of that many processes
    Peers,
    /// That many rounds of streams and peers that come and go
    Churn,
}

impl Load {
    pub fn run(self, size: usize) {
        let start = Instant::now();
        match self {
            Load::Streams => streams(size),
            Load::Peers => peers(size),
            Load::Churn => churn(size),
        }
        println!("took {:.1?}", start.elapsed());
    }
}

const MOST_BYTES_PER_IDLE_STREAM: usize = 16 << 10;
const BATCH: usize = 100;

/// What this process holds. Resident memory counts shared pages in full.
#[derive(Clone, Copy, Debug)]
struct Usage {
    resident: usize,
    descriptors: usize,
    mappings: usize,
    threads: usize,
}

impl Usage {
    fn now() -> Self {
        let text = |file| fs::read_to_string(file).unwrap();
        let entries = |folder| fs::read_dir(folder).unwrap().count();
        let pages: usize = text("/proc/self/statm")
            .split(' ')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap();
        Self {
            resident: pages * rustix::param::page_size(),
            descriptors: entries("/proc/self/fd"),
            mappings: text("/proc/self/maps").lines().count(),
            threads: entries("/proc/self/task"),
        }
    }

    /// Waits for the library to let go of what it no longer needs.
    #[track_caller]
    fn settle(what: &str, within_bounds: impl Fn(Usage) -> bool) -> Self {
        let start = Instant::now();
        loop {
            let usage = Self::now();
            if within_bounds(usage) {
                return usage;
            }
            assert!(start.elapsed() < PATIENCE, "{what}: {usage:?}");
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }
}

/// One process's part in `streams`. The other makes the same calls on the other ends.
fn hold_streams(count: usize, open: impl Fn() -> Fd) {
    // The first stream pays for what all share.
    upgrade(&[open()]);
    let (before, mut ends) = (Usage::now(), Vec::new());
    while ends.len() < count {
        let batch: Vec<_> = (ends.len()..count).take(BATCH).map(|_| open()).collect();
        upgrade(&batch);
        // Some grow their rings, and must give that memory back.
        let busy = batch[0];
        std::thread::scope(|scope| {
            scope.spawn(|| send_all(busy, &pattern(MIB)));
            assert!(is_pattern(&recv_exactly(busy, MIB)));
        });
        upgrade(&[busy]);
        ends.extend(batch);
    }
    let each = |usage: Usage| usage.resident.saturating_sub(before.resident) / count;
    let idle = Usage::settle("idle streams hold too much memory", |usage| {
        each(usage) <= MOST_BYTES_PER_IDLE_STREAM
    });
    println!("{count} idle streams: {} bytes each, {idle:?}", each(idle));

    let set = epoll_of(&ends.iter().map(|&end| (end, IN)).collect::<Vec<_>>());
    send_all(ends[count / 2], b"x");
    until("epoll finds the one busy stream", || {
        epoll_wait(set, 100)
            .unwrap()
            .iter()
            .any(|&(tag, _)| tag as usize == count / 2)
    });
    assert_eq!(recv_exactly(ends[count / 2], 1).0, b"x");
    ends.chunks(BATCH).for_each(prove_fast);
}

fn streams(count: usize) {
    limit_descriptors(count as u64 + 64, false);
    let (listener, address) = listener();
    let child = fork(|| hold_streams(count, || connect_to(address)));
    hold_streams(count, || accept(listener).unwrap());
    child.join();
}

fn peers(count: usize) {
    let (listener, address) = listener();
    let serve = || {
        let fd = connect_to(address);
        upgrade(&[fd]);
        echo(fd);
    };
    let children: Vec<_> = (0..count).map(|_| fork(serve)).collect();
    let ends: Vec<_> = (0..count).map(|_| accept(listener).unwrap()).collect();
    ends.iter().for_each(|&end| upgrade(&[end]));
    for (index, &end) in ends.iter().enumerate() {
        send_all(end, &pattern_at(index, 10_000));
    }
    for (index, &end) in ends.iter().enumerate() {
        assert!(recv_exactly(end, 10_000).0 == pattern_at(index, 10_000));
    }
    // A stream whose bytes waited long, on a slow machine, has gone back to TCP for a while.
    crate::fast::become_fast(&ends);
    println!("{count} peers: {:?}", Usage::now());
    ends.into_iter().for_each(|end| _ = close(end).unwrap());
    children.into_iter().for_each(Child::join);
}

/// A stream within this process and one to a new process, which end in a different way each round.
fn churn_once(round: usize) {
    let (fd, child) = fast_to_child(|fd| {
        let (bytes, _) = recv_up_to(fd, 50_000);
        send_all(fd, &bytes.0);
        _ = recv_to_end(fd);
    });
    let [a, b] = fast_pair();
    let set = epoll_of(&[(fd, IN), (a, IN), (b, IN)]);
    assert!(is_pattern(&round_trip(fd, &pattern(50_000))));
    send_all(a, &pattern(20_000));
    assert!(!epoll_wait(set, PATIENCE_MS).unwrap().is_empty());
    match round % 4 {
        0 => force_return(b),
        1 => _ = shutdown(a, libc::SHUT_WR).unwrap(),
        2 => set_linger(fd, 0),
        _ => set_linger(b, 0),
    }
    assert!(is_pattern(&recv_exactly(b, 20_000)));
    if round.is_multiple_of(3) {
        child.kill();
    }
    for descriptor in [fd, a, b, set] {
        close(descriptor).unwrap();
    }
    if !round.is_multiple_of(3) {
        child.join();
    }
}

fn churn(rounds: usize) {
    (0..12).for_each(churn_once);
    let warm = Usage::now();
    (0..rounds).for_each(churn_once);
    // The slack is the same however many rounds there are.
    let end = Usage::settle(&format!("churn leaks, from {warm:?}"), |usage| {
        usage.descriptors <= warm.descriptors + 8
            && usage.mappings <= warm.mappings + 16
            && usage.threads <= warm.threads + 1
            && usage.resident <= warm.resident + MIB
    });
    println!("{rounds} rounds: from {warm:?} to {end:?}");
}
