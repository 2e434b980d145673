//! The limits on one host: what two cores can do with nothing in between.

use std::cell::UnsafeCell;
use std::hint::{black_box, spin_loop};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sdpx_workload::repeat_until;

use super::sockets::BULK;

const RING: usize = 1 << 20;
/// Small enough for the two copies to overlap, large enough to hide the counters' traffic.
const PIECE: usize = 32 << 10;

/// Keeps a value off its neighbours' cache lines, and off those that are fetched with them.
#[derive(Default)]
#[repr(align(128))]
struct Alone<T>(T);

/// The CPUs that this process may use.
pub fn cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|cpu| allowed.is_set(*cpu))
        .collect())
}

/// Repeats `timed` on one CPU while `partner` runs on another, and returns the repeats a second.
fn on_two_cpus(
    time: Duration,
    mut timed: impl FnMut() + Send,
    partner: impl FnOnce(&AtomicBool) + Send,
) -> Result<f64> {
    let [first, second, ..] = cpus()?[..] else {
        bail!("needs two CPUs")
    };
    let pin = |cpu| {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).expect("the CPU is one of this process's");
    };
    let stop = Alone(AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin(second);
            partner(&stop.0);
        });
        let timer = scope.spawn(|| {
            pin(first);
            let mut repeat_for = |time| {
                let step = || {
                    timed();
                    Ok::<_, std::convert::Infallible>(())
                };
                let Ok(done) = repeat_until(|spent| spent >= time, step);
                done
            };
            repeat_for(time / 5);
            let (count, spent) = repeat_for(time);
            stop.0.store(true, Release);
            count as f64 / spent.as_secs_f64()
        });
        Ok(timer.join().expect("the timed thread panicked"))
    })
}

/// Round trips a second of one cache line, which each side writes in turn.
pub fn cache_line(time: Duration) -> Result<f64> {
    let line = Alone(AtomicUsize::new(0));
    let line = &line.0;
    let ask = || {
        line.store(1, Release);
        while line.load(Acquire) == 1 {
            spin_loop();
        }
    };
    on_two_cpus(time, ask, |stop| {
        while !stop.load(Acquire) {
            if line.load(Acquire) == 1 {
                line.store(0, Release)
            } else {
                spin_loop()
            }
        }
    })
}

struct Ring {
    pieces: Vec<Alone<UnsafeCell<[u8; PIECE]>>>,
    written: Alone<AtomicUsize>,
    read: Alone<AtomicUsize>,
}

// SAFETY: the two counters give each piece to one thread at a time.
unsafe impl Sync for Ring {}

impl Ring {
    fn piece(&self, number: usize) -> *mut [u8; PIECE] {
        self.pieces[number % self.pieces.len()].0.get()
    }
}

/// Messages of [`BULK`] bytes a second, copied into a ring by one thread and out by another.
pub fn two_copy_ring(time: Duration) -> Result<f64> {
    let pieces = (0..RING / PIECE)
        .map(|_| Alone(UnsafeCell::new([0; PIECE])))
        .collect();
    let ring = Ring {
        pieces,
        written: Alone::default(),
        read: Alone::default(),
    };
    let message = || {
        (0..BULK / PIECE)
            .map(|_| Alone([1u8; PIECE]))
            .collect::<Vec<_>>()
    };
    let (source, mut destination, mut read) = (message(), message(), 0);
    let receive = || {
        for part in &mut destination {
            while ring.written.0.load(Acquire) == read {
                spin_loop();
            }
            // SAFETY: the writer has finished this piece, and keeps off it until `read` passes it.
            part.0.copy_from_slice(unsafe { &*ring.piece(read) });
            read += 1;
            ring.read.0.store(read, Release);
        }
        black_box(&mut destination);
    };
    on_two_cpus(time, receive, |stop| {
        for (written, part) in black_box(&source).iter().cycle().enumerate() {
            while written - ring.read.0.load(Acquire) == ring.pieces.len() {
                if stop.load(Acquire) {
                    return;
                }
                spin_loop();
            }
            // SAFETY: the reader has finished this piece, and keeps off it until `written` passes it.
            unsafe { &mut *ring.piece(written) }.copy_from_slice(&part.0);
            ring.written.0.store(written + 1, Release);
        }
    })
}
