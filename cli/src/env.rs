//! `sdpx env`.

use std::process::ExitCode;

use anyhow::Context;
use sdpx_core::report::Inert;

use crate::options::Options;
use crate::{library, output};

#[derive(clap::Args)]
pub struct Args {
    /// Print Environment= lines for a systemd unit
    #[arg(long)]
    systemd: bool,
    /// Print only the library's path
    #[arg(long, conflicts_with = "systemd")]
    path: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let library = library::path()?;
    if args.path {
        output::print([library.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
        return Ok(ExitCode::SUCCESS);
    }
    // A unit does not inherit this shell's libraries.
    let existing = std::env::var_os(library::PRELOAD).filter(|_| !args.systemd);
    let preload = library::preload_list(&library, &existing.unwrap_or_default());

    let mut text = String::new();
    for (name, value) in [vec![(library::PRELOAD, preload)], args.options.variables()?].concat() {
        let value = (value.to_str())
            .filter(|value| !value.contains(char::is_control))
            .with_context(|| format!("{name} is not plain text: {}", Inert(value.display())))?;
        text += &match args.systemd {
            true => unit_line(name, value),
            false => format!("export {name}={}\n", shlex::try_quote(value)?),
        };
    }
    output::print(text)?;
    Ok(ExitCode::SUCCESS)
}

/// systemd undoes C escapes inside quotes, and expands `%` specifiers.
fn unit_line(name: &str, value: &str) -> String {
    let value = (value.replace('\\', r"\\").replace('"', "\\\"")).replace('%', "%%");
    format!("Environment=\"{name}={value}\"\n")
}
