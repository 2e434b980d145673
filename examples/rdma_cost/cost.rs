//! Times a round natively, and counts its instructions and system calls under callgrind.

use std::process::Command;
use std::time::{Duration, Instant};

const SAMPLE: Duration = Duration::from_millis(100);
const SAMPLES: usize = 9;
const BATCH: u32 = 1000;

#[derive(Clone, Copy)]
pub struct Cost {
    pub nanoseconds: f64,
    pub instructions: f64,
    pub system_calls: f64,
}

impl Cost {
    /// That of one round, and how many `run` has made. With `subject` and a count as its arguments,
    /// this program makes the same rounds.
    pub fn of(mut run: impl FnMut(u32), subject: &[&str]) -> (Self, u64) {
        let mut all_rounds = 0;
        let mut samples = [(); SAMPLES].map(|()| {
            let (start, mut rounds) = (Instant::now(), 0);
            while start.elapsed() < SAMPLE {
                run(BATCH);
                rounds += BATCH;
            }
            all_rounds += u64::from(rounds);
            start.elapsed().as_nanos() as f64 / f64::from(rounds)
        });
        samples.sort_by(f64::total_cmp);
        // The difference leaves the start-up out.
        let [fewer, more] = [BATCH, 2 * BATCH].map(|rounds| count(subject, rounds));
        let each = |event: usize| (more[event] - fewer[event]) / f64::from(BATCH);
        let cost = Self {
            nanoseconds: samples[SAMPLES / 2],
            instructions: each(0),
            system_calls: each(1),
        };
        (cost, all_rounds)
    }
}

/// The instructions and the system calls of a whole run.
fn count(subject: &[&str], rounds: u32) -> Vec<f64> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--collect-systime=yes"])
        .arg("--callgrind-out-file=/dev/null")
        // callgrind would count each byte of a `rep movsb` as an instruction.
        .env(
            "GLIBC_TUNABLES",
            "glibc.cpu.x86_rep_movsb_threshold=100000000",
        )
        .arg(std::env::current_exe().expect("this program's path"))
        .args(subject)
        .arg(rounds.to_string())
        .output()
        .expect("cannot run valgrind");
    let log = String::from_utf8_lossy(&output.stderr);
    let totals = log.lines().find_map(|line| line.split_once("Collected :"));
    let (_, totals) =
        (totals.filter(|_| output.status.success())).unwrap_or_else(|| panic!("{log}"));
    totals
        .split_whitespace()
        .map(|total| total.parse().expect("a count"))
        .collect()
}
