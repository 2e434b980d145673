//! A program exits at once, whatever its peer is doing, and all that it wrote arrives.

use std::time::{Duration, Instant};

use sdpx_tests::{Host, Pair, Transport};

use crate::support::{fixture, number_after};

/// The reader waits for the writer's end, so a writer that waited for the reader would hang.
const PROMPT: Duration = Duration::from_secs(10);

fn leaves(pair: &Pair, how: &str, reader_stopped: bool) {
    let program = |host: &Host| {
        host.command("/usr/bin/python3")
            .arg(fixture("last_words.py"))
    };
    let go_on = |step: &str| {
        pair.server
            .dir()
            .join(format!("{step}-{how}-{reader_stopped}"))
    };
    let reader = program(&pair.server)
        .arg("read")
        .arg(go_on("read"))
        .sdpx()
        .spawn();
    reader.wait_for_text("listening");
    let to = pair.server.address().to_string();
    let writer = program(&pair.client).arg("write").arg(go_on("write"));
    let writer = writer.args([&to, how]).sdpx().spawn();
    writer.wait_for_text("transport");
    let expected = if pair.transport == Transport::Rdma {
        2
    } else {
        1
    };
    assert_eq!(number_after(&writer.stdout(), "transport"), expected);

    if reader_stopped {
        reader.signal("STOP");
    }
    let start = Instant::now();
    std::fs::write(go_on("write"), "").unwrap();
    let written = writer.wait().success().stdout;
    assert!(start.elapsed() < PROMPT, "{how} took {:?}", start.elapsed());

    reader.signal("CONT");
    std::fs::write(go_on("read"), "").unwrap();
    let read = reader.wait().success().stdout;
    assert_eq!(read.lines().last(), written.lines().last(), "{how}");
}

on_both_transports!(last_words_arrive);
fn last_words_arrive(pair: &Pair) {
    for (how, reader_stopped) in [("close", false), ("exit", true), ("_exit", false)] {
        leaves(pair, how, reader_stopped);
    }
}
