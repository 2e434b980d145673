//! `sdpx run`.

pub mod inspect;
mod signals;
pub mod summary;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use sdpx_core::config::{ProgramNames, variables};

use crate::options::Options;
use crate::{library, output};
use summary::Summary;

#[derive(clap::Args)]
pub struct Args {
    /// When the program ends, print what went over which transport, and why
    #[arg(long)]
    summary: bool,
    /// The program and its arguments
    #[arg(
        value_name = "PROGRAM",
        required = true,
        trailing_var_arg = true,
        value_hint = clap::ValueHint::CommandWithArguments
    )]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    let existing = std::env::var_os(library::PRELOAD).unwrap_or_default();
    let preload = library::preload_list(&library::path()?, &existing);
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env(library::PRELOAD, preload)
        .envs(args.options.variables()?);
    signals::keep_inherited_sigpipe(&mut command);

    let name = program.to_string_lossy();
    if let Some(obstacle) = inspect::obstacle(program)
        && (args
            .options
            .settings_for(&ProgramNames::new(&name, &name))?)
        .listed
    {
        output::notice(format_args!("{name} {obstacle}; its streams stay on TCP"));
    }

    let failure = if args.summary {
        let summary = Summary::create()?;
        match signals::supervise(command.env(variables::SUMMARY, summary.path())) {
            Ok(status) => {
                summary.print();
                return Ok(signals::end_like(status));
            }
            Err(error) => error,
        }
    } else {
        // The program takes this process's place, so signals and status need no passing on.
        command.exec()
    };
    output::notice(format_args!("cannot run {name}: {failure}"));
    // As shells do.
    Ok(ExitCode::from(match failure.kind() {
        io::ErrorKind::NotFound => 127,
        _ => 126,
    }))
}
