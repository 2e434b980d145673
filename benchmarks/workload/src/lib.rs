//! The two ends of a measured run, as ordinary socket programs.
//!
//! Every call goes through libc in its plainest form (no `accept4`, no flags on `socket`), so that
//! any preloaded accelerator can carry it. Each end is a process of its own: its parent passes an
//! [`End`] as JSON to [`run_end`] and reads one line of output with [`read_answer`].

mod calls;
mod client;
mod job;
mod pattern;
mod server;
mod socket;
mod timing;
mod wait;
mod worker;

use std::io::{self, BufRead};
use std::process::ExitCode;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use job::{Call, Check, Job, Outcome, Upgraded, Wait, Work};
pub use socket::{Endpoint, upgraded};
pub use timing::{LONGEST_RUN, parse_seconds, repeat_until};

const LONGEST_LINE: u64 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// Answers with the [`Endpoint`] it listens on, then serves one client. A second line follows
    /// only if that fails.
    Server(Endpoint, Job),
    /// Answers with an [`Outcome`].
    Client(Endpoint, Job),
}

/// Runs the [`End`] that `json` describes, as the whole work of this process.
pub fn run_end(json: &str) -> ExitCode {
    let run = || match serde_json::from_str(json)? {
        End::Server(endpoint, job) => begin(&job).and_then(|()| server::run(&endpoint, &job)),
        End::Client(endpoint, job) => begin(&job).and_then(|()| client::run(&endpoint, &job)),
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // With nobody to read it, the exit status has to do.
            let _ = write_line(io::stdout(), &Err::<(), _>(error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn begin(job: &Job) -> io::Result<()> {
    job.validate().map_err(io::Error::other)?;
    // The alarm ends a run that hangs, and costs the measured calls nothing, unlike time-outs.
    // SAFETY: alarm takes no pointer.
    unsafe { libc::alarm(job.time_limit().as_secs() as u32) };
    Ok(())
}

/// Prints this process's answer for [`read_answer`].
pub fn answer(value: &impl Serialize) -> io::Result<()> {
    write_line(io::stdout(), &Ok::<_, ()>(value))
}

/// Writes `value` as one line of JSON, in one piece.
pub fn write_line(mut output: impl io::Write, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    output.write_all(&line)
}

/// Reads one line of JSON, of bounded length.
pub fn read_line<T: DeserializeOwned>(input: impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    input.take(LONGEST_LINE).read_line(&mut line)?;
    if line.is_empty() {
        return Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "it ended without an answer",
        ));
    }
    serde_json::from_str(&line).map_err(|error| {
        let start: String = line.trim_end().chars().take(80).collect();
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("cannot understand {start:?}: {error}"),
        )
    })
}

/// Reads an end's answer. A failure that the end reports has the kind [`io::ErrorKind::Other`].
pub fn read_answer<T: DeserializeOwned>(input: impl BufRead) -> io::Result<T> {
    read_line::<Result<T, String>>(input)?.map_err(io::Error::other)
}

/// Turns the return value of a libc call into a count or its `errno`.
#[inline]
fn checked(result: impl TryInto<usize>) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

/// A figure with three significant digits, or all of its whole ones.
pub fn three_digits(value: f64) -> String {
    let decimals = if value == 0.0 {
        0.0
    } else {
        2.0 - value.abs().log10().floor()
    };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}
