//! Switching a stream between TCP and a pipe. Makes no system call and reads no clock.

mod status;

pub use status::{Secret, Status};

/// Raised whenever anything that two ends exchange changes. Ends that differ stay on TCP.
pub const WIRE_VERSION: u16 = 1;

/// The end that connected, or the end that accepted.
pub use crate::config::Role;
