//! Everything behind the libc hooks. `docs/architecture.md` is the map.

pub mod api;
pub mod config;
pub mod discovery;
pub mod report;
pub mod socket;
pub mod stream;
pub mod sys;
pub mod transport;
pub mod wait;

use once_cell::race::OnceBox;

/// Set once, by the library's constructor.
static SETTINGS: OnceBox<config::Settings> = OnceBox::new();

fn settings() -> Option<&'static config::Settings> {
    SETTINGS.get()
}
