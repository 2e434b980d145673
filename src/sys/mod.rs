//! What living inside another program takes: signals, fork, descriptors and the real libc.

pub mod biased_lock;
mod buffers;
pub mod critical;
pub mod diag;
mod fd_map;
pub mod per_process;
pub mod pool;
pub mod private_fd;
pub mod procfs;
pub mod real;
pub mod signals;
pub mod sleep;
pub mod sync;
pub mod tcp;
pub mod thread;

pub use buffers::{Buffers, MOST_PER_CALL};
pub use critical::{Critical, contained};
pub use fd_map::{FdMap, FdTable};
pub use per_process::PerProcess;
pub use pool::Pool;
pub use private_fd::PrivateFd;

/// Descriptors at or above this number are left to the kernel.
pub const MAX_DESCRIPTORS: usize = 1 << 20;

/// Bytes that no other process can guess.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })
    .expect("getrandom serves short requests");
    bytes
}
