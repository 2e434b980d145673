//! Pipes: what carries a stream while it is off TCP.
//!
//! Every pipe is a [`Segment`]: a byte ring and a status each way. On one host the peer process
//! maps the far side. Across hosts an RDMA link plays the far side and mirrors it.

pub mod bell;
pub mod doorbell;
mod pipe;
pub mod rdma;
pub mod ring;
mod segment;
#[cfg(test)]
pub(crate) mod tests;

pub use pipe::{Carrier, Pipe};
pub use segment::{End, Segment, Side};
