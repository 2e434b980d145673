//! The `sdpx` command. It is a library so that `tests/parsers` can reach its parsers.

pub mod bench;
pub mod doctor;
mod env;
mod explain;
pub mod library;
mod manual;
mod options;
mod output;
pub mod run;
pub mod streams;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

/// Runs unmodified programs' TCP streams over RDMA and shared memory
///
/// A stream starts as ordinary TCP. Once it is busy, and if both of its ends run under sdpx, it moves
/// to shared memory on one host or to RDMA between two. Whatever those cannot do stays on TCP.
#[derive(Parser)]
#[command(name = "sdpx", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with the library preloaded
    ///
    /// The programs that it starts inherit the library and the settings. The exit status is the
    /// program's, or 127 if it was not found and 126 if it could not be run.
    Run(run::Args),
    /// Print the lines that preload the library, for a shell or a systemd unit
    ///
    /// In a shell: eval "$(sdpx env)"
    Env(env::Args),
    /// Show which setting or rule decides a connection's transport
    ///
    /// The exit status is 1 if a setting is bad.
    Explain(explain::Args),
    /// List live streams, their transports, and why any is on TCP
    ///
    /// Shows your own processes that have loaded the library; for root, everyone's.
    Ls(streams::ls::Args),
    /// Watch live streams and their rates
    Top(streams::top::Args),
    /// Print live streams as Prometheus metrics
    Metrics(streams::metrics::Args),
    /// Check this host's RDMA set-up, or the path to another host, and give the cure for each fault
    ///
    /// The exit status is 0 if all is well, 1 with warnings and 2 with errors.
    Doctor(doctor::Args),
    /// Measure latency, message rate and bandwidth beside TCP's
    Bench(bench::Args),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Write the man pages to a folder
    Man(manual::ManArgs),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::run(args),
        Command::Env(args) => env::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Ls(args) => streams::ls::run(args),
        Command::Top(args) => streams::top::run(args),
        Command::Metrics(args) => streams::metrics::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions(args) => manual::completions(args),
        Command::Man(args) => manual::man(args),
    };
    outcome.unwrap_or_else(|error| {
        output::notice(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Reads an option's value as a length of time.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    (text.parse().ok())
        .filter(|seconds| (0.01..=86_400.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or("expected seconds, from 0.01 to 86400")
}
