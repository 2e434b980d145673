//! The cases. Each records what it sees; kernel TCP's transcript is the one that is right.

use crate::fast::{become_fast, on_kernel_tcp, prove_fast, written_to_tcp};
use crate::kit::fast_pair;
use crate::sys::Fd;

pub enum Body {
    /// Gets both ends of a fast stream and leaves it empty. None of its bytes may cross TCP.
    StaysFast(fn(Fd, Fd)),
    /// The same, but the stream may return to TCP if it upgrades again when it is next busy.
    FastAgain(fn(Fd, Fd)),
    /// Gets both ends of a fast stream, which may return to TCP or end.
    MayReturn(fn(Fd, Fd)),
    /// Makes its own streams, and proves them fast where they must be.
    OwnStreams(fn()),
}

pub struct Case {
    path: &'static str,
    body: Body,
}

macro_rules! cases {
    ($($kind:ident: $($name:ident),+;)+) => {
        pub const CASES: &[super::Case] = &[$($(super::Case {
            path: concat!(module_path!(), "::", stringify!($name)),
            body: super::Body::$kind($name),
        }),+),+];
    };
}

mod closing;
mod descriptors;
mod epoll;
mod exec;
mod faults;
mod fork;
mod limits;
mod options;
mod past_libc;
mod poll;
mod runtime;
mod sandbox;
mod signals;
mod switching;
mod transfer;

pub use exec::Role;

/// All that a case needs.
mod prelude {
    pub use std::thread;

    pub use libc::{EAGAIN, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLONESHOT};
    pub use libc::{FIONREAD, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL};
    pub use libc::{SHUT_RD, SHUT_RDWR, SHUT_WR, SIGUSR1, SOL_SOCKET, SOL_TCP};

    pub use crate::fast::*;
    pub use crate::kit::*;
    pub use crate::see;
    pub use crate::sys::*;
}

pub fn all() -> impl Iterator<Item = &'static Case> {
    [
        transfer::CASES,
        options::CASES,
        closing::CASES,
        descriptors::CASES,
        poll::CASES,
        epoll::CASES,
        signals::CASES,
        runtime::CASES,
        switching::CASES,
        fork::CASES,
        exec::CASES,
        sandbox::CASES,
        past_libc::CASES,
        faults::CASES,
        limits::CASES,
    ]
    .into_iter()
    .flatten()
}

impl Case {
    /// `family::case`.
    pub fn name(&self) -> &'static str {
        self.path.trim_start_matches(concat!(module_path!(), "::"))
    }

    pub fn run(&self) {
        // Cases count on the numbers that are free.
        crate::sys::closefrom(3);
        // Over IPv6 the ends change places, so that both roles get each part.
        let ends = || {
            let [client, server] = fast_pair();
            if crate::fast::ADDRESS.is_ipv4() {
                [client, server]
            } else {
                [server, client]
            }
        };
        match self.body {
            Body::StaysFast(body) => {
                let ends @ [a, b] = ends();
                let before = ends.map(written_to_tcp);
                body(a, b);
                prove_fast(&ends);
                assert!(
                    on_kernel_tcp() || ends.map(written_to_tcp) == before,
                    "bytes crossed TCP"
                );
            }
            Body::FastAgain(body) => {
                let ends @ [a, b] = ends();
                body(a, b);
                become_fast(&ends);
            }
            Body::MayReturn(body) => {
                let [a, b] = ends();
                body(a, b);
            }
            Body::OwnStreams(body) => body(),
        }
    }
}
