//! Checks that a program cannot tell sdpx from kernel TCP.

mod cases;
mod compare;
mod fast;
mod kit;
mod load;
mod random;
mod sys;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::Parser;

/// Checks that a program cannot tell sdpx from kernel TCP
#[derive(Parser)]
enum Command {
    /// Print the cases' names
    List,
    /// Run cases on kernel TCP and on a fast transport, and compare what they see
    Compare {
        #[command(flatten)]
        target: compare::Target,
        /// How many cases to run at once
        #[arg(long, default_value_t = 4)]
        jobs: usize,
        /// The beginning of the names of cases to leave out
        #[arg(long)]
        except: Vec<String>,
        /// The beginnings of the cases' names; all cases if there is none
        prefixes: Vec<String>,
    },
    /// Run one of the commands below with the library preloaded
    With {
        #[command(flatten)]
        target: compare::Target,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Run one case and print its transcript
    Case { name: String },
    /// Make random calls on both ends of a stream, and check each against a model of TCP
    Random {
        shape: random::Shape,
        #[arg(long, default_value_t = 0)]
        first_seed: u64,
        #[arg(long, default_value_t = 100)]
        seeds: u64,
    },
    /// Put the library under load
    Load { load: load::Load, size: usize },
    #[command(hide = true)]
    Play { role: cases::Role, fd: sys::Fd },
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::List => cases::all().for_each(|case| println!("{}", case.name())),
        Command::Compare {
            target,
            jobs,
            except,
            prefixes,
        } => return compare::run(&target, &prefixes, &except, jobs),
        Command::With { target, command } => panic!("{}", target.command(&command).exec()),
        Command::Case { name } => cases::all()
            .find(|case| case.name() == name)
            .expect("a case's name")
            .run(),
        Command::Random {
            shape,
            first_seed,
            seeds,
        } => random::run(shape, first_seed..first_seed + seeds),
        Command::Load { load, size } => load.run(size),
        Command::Play { role, fd } => role.play(fd),
    }
    ExitCode::SUCCESS
}
