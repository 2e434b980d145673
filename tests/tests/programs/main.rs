//! Real programs, unmodified and under default settings, on shared memory and between lab hosts.

/// Makes the tests `NAME::shm` and `NAME::rdma` of a scenario `fn NAME(&Pair)`.
macro_rules! on_both_transports {
    ($scenario:ident $(, #[$rdma:meta])?) => {
        mod $scenario {
            use sdpx_tests::{Pair, Transport};

            #[test]
            fn shm() {
                super::$scenario(&Pair::new(Transport::Shm));
            }

            #[test]
            $(#[$rdma])?
            fn rdma() {
                super::$scenario(&Pair::new(Transport::Rdma));
            }
        }
    };
}

mod brief;
mod bulk;
mod cpython;
mod databases;
mod echo;
mod exit;
mod fallback;
mod languages;
mod redis;
mod settings;
mod support;
mod web;
