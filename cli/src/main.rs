//! The `sdpx` command.

mod bench;
mod library;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use sdpx_core::report::Inert;

/// Runs unmodified programs' TCP streams over RDMA and shared memory
#[derive(Parser)]
#[command(name = "sdpx", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, message rate and bandwidth beside TCP's
    Bench(bench::Args),
    /// Print the line that preloads the library
    Env,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Bench(args) => bench::run(args),
        Command::Env => library::path().map(|path| {
            println!("export LD_PRELOAD={}", path.display());
            ExitCode::SUCCESS
        }),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("sdpx: {}", Inert(format_args!("{error:#}")));
        ExitCode::FAILURE
    })
}
