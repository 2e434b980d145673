//! Every interface at every size and shape: none may be slower than TCP.

use std::time::Duration;

use sdpx_workload::{Call, Job, Wait, Work};

use super::times;
use crate::measure::Scale;
use crate::measure::sockets::Run;
use crate::row::Row;
use crate::setup::{Setup, Stack};

const WORK: [(&str, Work); 2] = [("round-trip", Work::RoundTrips), ("flow", Work::Flow)];
const CALLS: [(&str, Call); 6] = [
    ("write", Call::ReadWrite),
    ("send", Call::SendRecv),
    ("writev", Call::Vectored),
    ("sendmsg", Call::Msg),
    ("sendmmsg", Call::Mmsg),
    ("sendfile", Call::Sendfile),
];
const WAITS: [(&str, Wait); 5] = [
    ("blocking", Wait::Blocking),
    ("poll", Wait::Poll),
    ("select", Wait::Select),
    ("epoll", Wait::EpollLevel),
    ("epoll-edge", Wait::EpollEdge),
];
const SIZES: [usize; 9] = [1, 13, 64, 1000, 4096, 16_385, 65_536, 1_048_579, 16 << 20];
/// Streams, and threads at each end.
const SHAPES: [(usize, usize); 7] = [
    (1, 1),
    (4, 1),
    (4, 4),
    (64, 1),
    (64, 4),
    (1000, 1),
    (1000, 4),
];
/// Each stream has to get busy before it upgrades.
const PATIENCE_A_STREAM: Duration = Duration::from_millis(1);

pub fn rows(setup: &Setup) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for ((work_name, work), (call_name, call)) in pairs(WORK, CALLS) {
        for ((wait_name, wait), (size, (streams, threads))) in pairs(WAITS, pairs(SIZES, SHAPES)) {
            let name = format!("{work_name}/{call_name}/{wait_name}/{size}B/{streams}s/{threads}t");
            let scale = if size > 4096 {
                Scale::Gigabits(size)
            } else {
                Scale::Thousands
            };
            let run = Run::new(setup, work, size);
            let upgrade_patience = setup.upgrade_patience + PATIENCE_A_STREAM * streams as u32;
            let run = run.with(Job {
                call,
                wait,
                streams,
                threads,
                upgrade_patience,
                ..run.job
            });
            rows.push(
                run.row(name, scale, &[(Stack::Tcp, times(1.0))])
                    .on_any_transport(),
            );
        }
    }
    rows
}

fn pairs<A: Copy, B: Copy>(
    outer: impl IntoIterator<Item = A>,
    inner: impl AsRef<[B]>,
) -> Vec<(A, B)> {
    outer
        .into_iter()
        .flat_map(|first| inner.as_ref().iter().map(move |second| (first, *second)))
        .collect()
}
