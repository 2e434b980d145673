//! Everything behind the libc hooks. `docs/architecture.md` is the map.

pub mod config;
pub mod discovery;
pub mod report;
pub mod stream;
pub mod sys;
pub mod transport;
