//! Compiles the library's own ring, doorbell and segment against loom's atomics, and tests them.
//!
//! The modules here stand where the library's `sys::sync` and `transport::bell` do, so its files
//! need no `cfg` and run unchanged, on a real mapping.
#![cfg(test)]

mod rings;
mod sleeping;
mod sync;
#[allow(dead_code, reason = "the library uses more of it than the tests do")]
mod transport;

mod sys {
    pub(crate) use crate::sync;
}

use sdpx_core::stream;

use transport::{End, Segment, Side};

/// Runs `test` on the two sides of a fresh segment, once for each interleaving.
fn check(test: impl Fn([End; 2]) + Send + Sync + 'static) {
    loom::model(move || {
        sync::begin_execution();
        transport::bell::forget_rings();
        let segment = Segment::private().unwrap();
        test([Side::First, Side::Second].map(|side| segment.end(side)));
    });
}
