//! `sdpx doctor`.

pub mod checks;
pub mod finding;
pub mod machine;
mod path;
mod sysfs;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use finding::Findings;
use machine::Machine;

#[derive(clap::Args)]
pub struct Args {
    /// Test the path to this host, where `sdpx bench -s` runs
    #[arg(value_hint = clap::ValueHint::Hostname, conflicts_with_all = ["root", "watch"])]
    host: Option<String>,
    /// The port of `sdpx bench -s` on HOST
    #[arg(short, long, default_value_t = crate::bench::DEFAULT_PORT, requires = "host")]
    port: u16,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// How long to watch the ports for flapping and rising error counts
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = crate::seconds)]
    watch: Duration,
    /// Check a copy of a host's /sys and /proc, such as an sos report, in place of this host
    #[arg(long, value_name = "FOLDER", value_hint = clap::ValueHint::DirPath)]
    root: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    if let Some(host) = &args.host {
        path::check(&Machine::live()?, host, args.port, &mut findings);
    } else if let Some(root) = &args.root {
        anyhow::ensure!(
            root.join("sys").is_dir(),
            "{} holds no sys folder",
            root.display()
        );
        checks::of_files(&Machine::from_files(root), args.watch, &mut findings);
    } else {
        let machine = Machine::live()?;
        checks::of_process(&machine, &mut findings);
        checks::of_files(&machine, args.watch, &mut findings);
    }
    match args.json {
        true => findings.print_json()?,
        false => findings.print()?,
    }
    Ok(findings.exit_code())
}
