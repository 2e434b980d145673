//! Measures sdpx beside its peers and the machine's limits. `scripts/benchmark` builds this and
//! prepares its hosts; `docs/performance.md` gives the method.

mod counters;
mod host;
mod measure;
mod report;
mod row;
mod setup;
mod smc;
mod suites;

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use regex_lite::Regex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use measure::overhead::{self, ForeignCall};
use report::Report;
use setup::Setup;
use suites::Suite;

#[derive(Parser)]
enum Command {
    /// Measure sdpx beside its peers; runs host, harm, wide and lab if no suite is named
    #[command(override_usage = "scripts/benchmark [SUITE]... [OPTIONS]")]
    Run(Box<Options>),
    /// Be one end of a workload
    End { json: String },
    /// Run a program, then print how the kernel's counters moved
    Counted {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        program: Vec<String>,
    },
    /// Print the nanoseconds that a preloaded library adds to a call
    Overhead { call: ForeignCall },
    /// Give this host the SMC enterprise id that the lab's guests share
    SmcId,
}

#[derive(clap::Args)]
pub struct Options {
    suite: Suite,
    /// Only the rows whose names match
    #[arg(short, long, value_name = "REGEX")]
    rows: Option<Regex>,
    /// Only these contenders, such as sdpx,tcp
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
    /// Samples of each contender in each row [default: by suite]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// The length of a sample [default: by suite]
    #[arg(short, long, value_name = "SECONDS", value_parser = sdpx_workload::parse_seconds)]
    time: Option<Duration>,
    /// Print the rows' names and stop
    #[arg(long)]
    list: bool,
    /// wide: measure every cell, not a sample
    #[arg(long)]
    all: bool,
    /// wide: chooses the sample
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// A setting for sdpx, which otherwise runs with its defaults; the results record it
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    set: Vec<String>,
    /// Where the JSON, Markdown and SVG files go
    #[arg(long, value_name = "FOLDER", default_value = "target/benchmark")]
    out: PathBuf,
    /// lab, ssh: rsocket's preload library on both hosts
    #[arg(long, value_name = "FILE", default_value_t = setup::debian_rsocket())]
    rsocket: String,
    /// ssh: the host of the servers
    #[arg(long, value_name = "DESTINATION", required_if_eq("suite", "ssh"))]
    server: Option<String>,
    /// ssh: the host of the clients
    #[arg(long, value_name = "DESTINATION", required_if_eq("suite", "ssh"))]
    client: Option<String>,
    /// ssh: the server's address on its IPoIB or RoCE interface
    #[arg(long, required_if_eq("suite", "ssh"))]
    address: Option<IpAddr>,
}

fn setting(text: &str) -> Result<String> {
    ensure!(
        text.split_once('=')
            .is_some_and(|(name, _)| !name.is_empty()),
        "give NAME=VALUE"
    );
    Ok(text.into())
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run(&options),
        Command::End { json } => return sdpx_workload::run_end(&json),
        Command::Counted { program } => counters::run_counted(&program),
        Command::Overhead { call } => overhead::print_added(call),
        Command::SmcId => smc::add_enterprise_id(),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("benchmark: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: &Options) -> Result<()> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files,
            maximum: files,
        },
    )?;
    let setup = Setup::new(options)?;
    let mut rows = options.suite.rows(&setup);
    rows.retain(|row| {
        options
            .rows
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(&row.name))
    });
    ensure!(
        !rows.is_empty(),
        "no row of {} matches --rows; --list shows them",
        options.suite
    );
    if options.list {
        let names: String = rows.iter().map(|row| format!("{}\n", row.name)).collect();
        return Ok(std::io::Write::write_all(
            &mut std::io::stdout(),
            names.as_bytes(),
        )?);
    }
    for name in &options.only {
        ensure!(
            rows.iter().any(|row| row.has(name)),
            "--only: these rows have no contender {name:?}"
        );
    }
    if options.suite == Suite::Wide && !options.all {
        fastrand::Rng::with_seed(options.seed).shuffle(&mut rows);
        rows.truncate(suites::WIDE_SAMPLE);
    }

    let mut report = Report::new(options, &setup)?;
    setup.prepare()?;
    let count = rows.len();
    for (index, row) in rows.into_iter().enumerate() {
        let result = row.measure(setup.rounds, &options.only);
        eprintln!("[{}/{count}] {}", index + 1, report::one_line(&result));
        report.add(result)?;
    }
    report.finish()
}
