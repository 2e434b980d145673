//! Everything behind the libc hooks. `docs/architecture.md` is the map.

pub mod config;
pub mod report;
