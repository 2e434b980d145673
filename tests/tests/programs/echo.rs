//! The echo programs in `fixtures/`, one for each language, which all speak to each other.
//!
//! `server PORT` prints "listening" and returns what it gets. `client HOST PORT ROUNDS` sends a
//! numbered block in each round, and fails unless the very same comes back, and nothing more.

use sdpx_tests::{Command, Host, Process};

use crate::support::fixture;

pub const PORT: u16 = 7007;
const BLOCK_BYTES: u64 = 65_536;

#[derive(Clone)]
pub struct Echo(pub Command);

impl Echo {
    /// Debian's own Python, with asyncio.
    pub fn python(host: &Host) -> Self {
        Self(host.command("/usr/bin/python3").arg(fixture("echo.py")))
    }

    pub fn server(self) -> Command {
        self.0.words(&format!("server {PORT}"))
    }

    pub fn client(self, server: &Host, rounds: u64) -> Command {
        let to = server.address();
        self.0.words(&format!("client {to} {PORT} {rounds}"))
    }
}

pub fn start(server: Command) -> Process {
    let server = server.spawn();
    server.wait_for_text("listening");
    server
}

/// The bytes of both directions.
pub fn payload(rounds: u64) -> u64 {
    2 * rounds * BLOCK_BYTES
}
