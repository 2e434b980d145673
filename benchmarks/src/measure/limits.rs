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

#[repr(align(4096))]
struct Message([u8; BULK]);

struct Ring {
    slots: Vec<UnsafeCell<Message>>,
    written: Alone<AtomicUsize>,
    read: Alone<AtomicUsize>,
}

// SAFETY: the two counters give each slot to one thread at a time.
unsafe impl Sync for Ring {}

impl Ring {
    fn slot(&self, number: usize) -> *mut Message {
        self.slots[number % self.slots.len()].get()
    }
}

/// Messages of [`BULK`] bytes a second, copied into a ring by one thread and out by another. Each
/// is one copy: smaller pieces are slower.
pub fn two_copy_ring(time: Duration) -> Result<f64> {
    let message = || Message([1; BULK]);
    let slots = (0..RING / BULK)
        .map(|_| UnsafeCell::new(message()))
        .collect();
    let ring = Ring {
        slots,
        written: Alone::default(),
        read: Alone::default(),
    };
    let (source, mut destination, mut read) = (Box::new(message()), Box::new(message()), 0);
    let receive = || {
        while ring.written.0.load(Acquire) == read {
            spin_loop();
        }
        // SAFETY: the writer has finished this slot, and keeps off it until `read` passes it.
        black_box(&mut destination)
            .0
            .copy_from_slice(unsafe { &(*ring.slot(read)).0 });
        read += 1;
        ring.read.0.store(read, Release);
    };
    on_two_cpus(time, receive, |stop| {
        let mut written = 0;
        while !stop.load(Acquire) {
            if written - ring.read.0.load(Acquire) == ring.slots.len() {
                spin_loop();
                continue;
            }
            // SAFETY: the reader has finished this slot, and keeps off it until `written` passes it.
            unsafe { &mut (*ring.slot(written)).0 }.copy_from_slice(&black_box(&source).0);
            written += 1;
            ring.written.0.store(written, Release);
        }
    })
}
