//! Seeded sequences of calls on both ends of a stream, checked against a model of TCP.
//!
//! Run without the library, they check the model itself against the kernel.

mod calls;
mod sequence;
mod threads;

use std::ops::Range;

use fastrand::Rng;

use crate::fast::on_kernel_tcp;
use crate::kit::PATIENCE;
use crate::sys::_exit;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Shape {
    /// One thread drives both ends, so a seed repeats its calls
    Sequence,
    /// A writer, a reader and a switcher at each end; a seed repeats each thread's choices
    Threads,
}

/// What one run sent, and how much of that the kernel's sockets were given.
#[derive(Default)]
struct Sent {
    total: u64,
    over_tcp: u64,
}

pub fn run(shape: Shape, seeds: Range<u64>) {
    unsafe extern "C" {
        safe fn alarm(seconds: u32) -> u32;
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        // The other threads would wait for this one for ever.
        _exit(101);
    }));

    let mut all = Sent::default();
    for seed in seeds {
        let name = format!("{shape:?}").to_lowercase();
        println!("random {name} --first-seed {seed} --seeds 1");
        alarm(4 * PATIENCE.as_secs() as u32);
        let sent = match shape {
            Shape::Sequence => sequence::run(Rng::with_seed(seed)),
            Shape::Threads => threads::run(Rng::with_seed(seed)),
        };
        all.total += sent.total;
        all.over_tcp += sent.over_tcp;
    }
    println!(
        "{} bytes sent, {} of them over TCP",
        all.total, all.over_tcp
    );
    assert!(
        on_kernel_tcp() || all.over_tcp < all.total,
        "no byte left TCP"
    );
}
