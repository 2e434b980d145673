//! A suite's results: on the terminal, and as JSON, Markdown and SVG files.

mod plot;
mod table;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::host::Host;
use crate::row::{RowResult, Verdict};
use crate::setup::Setup;
use crate::suites::Suite;
use crate::{Options, words};
pub use table::one_line;

/// How many cells of the wide suite the table and the plot show.
const WORST_CELLS: usize = 20;

#[derive(Serialize)]
pub struct Report {
    command: String,
    commit: String,
    machine: String,
    rounds: usize,
    seconds: f64,
    /// Empty for sdpx's defaults.
    settings: Vec<String>,
    rows: Vec<RowResult>,
    #[serde(skip)]
    suite: Suite,
    /// The files' name, without an extension.
    #[serde(skip)]
    path: PathBuf,
}

impl Report {
    pub fn new(options: &Options, setup: &Setup) -> Result<Self> {
        let suite = options.suite;
        fs::create_dir_all(&options.out)
            .with_context(|| format!("cannot make {}", options.out.display()))?;
        let is_part = options.rows.is_some() || !options.only.is_empty();
        let arguments: Vec<_> = std::env::args().skip(2).collect();
        let commit = Host::local().run(&words!["git", "describe", "--always", "--dirty"]);
        Ok(Self {
            command: format!(
                "scripts/benchmark {}",
                shlex::try_join(arguments.iter().map(String::as_str))?
            ),
            commit: commit.map_or_else(|_| "unknown".into(), |text| text.trim().into()),
            machine: match suite {
                Suite::Lab => format!(
                    "Soft-RoCE in two emulated guests, no RDMA hardware, on {}",
                    describe(&Host::local())?
                ),
                Suite::Ssh => format!(
                    "server: {}; client: {}",
                    describe(&setup.server)?,
                    describe(&setup.client)?
                ),
                _ => describe(&setup.client)?,
            },
            rounds: setup.rounds,
            seconds: setup.time.as_secs_f64(),
            settings: options.set.clone(),
            rows: Vec::new(),
            suite,
            // A rerun of one row must not replace the results of a whole suite.
            path: options
                .out
                .join(format!("{suite}{}", if is_part { "-part" } else { "" })),
        })
    }

    /// Saves as it goes, so that an interrupted run keeps its rows.
    pub fn add(&mut self, row: RowResult) -> Result<()> {
        self.rows.push(row);
        self.save("json", serde_json::to_string_pretty(self)? + "\n")
    }

    /// Fails if sdpx failed to do some work. A missed target is a result, not a failure.
    pub fn finish(self) -> Result<()> {
        let mut shown: Vec<_> = self.rows.iter().collect();
        let mut title = self.suite.to_string();
        if self.suite == Suite::Wide {
            let ratio = |row: &RowResult| {
                row.entries
                    .iter()
                    .find_map(|entry| entry.comparison)
                    .unwrap_or(0.0)
            };
            shown.sort_by(|left, right| ratio(left).total_cmp(&ratio(right)));
            shown.truncate(WORST_CELLS);
            title = format!(
                "{title}: the worst {} of {} cells",
                shown.len(),
                self.rows.len()
            );
        }
        let settings = if self.settings.is_empty() {
            "default settings".into()
        } else {
            self.settings.join(" ")
        };
        let markdown = format!(
            "## {title}\n\n`{}` at {}, {settings}; samples: {} of {} s each.\n{}.\n\n{}\n\n{}\n{}",
            self.command,
            self.commit,
            self.rounds,
            self.seconds,
            self.machine,
            table::markdown(&shown),
            self.tally(),
            table::failures(&self.rows),
        );
        self.save("md", &markdown)?;
        self.save("svg", plot::draw(&title, &self.machine, &shown).to_string())?;
        println!(
            "\n{markdown}\nSaved as {}.json, .md and .svg",
            self.path.display()
        );
        let failed = self
            .rows
            .iter()
            .filter(|row| row.subject().is_some_and(|sdpx| sdpx.failure.is_some()))
            .count();
        ensure!(
            failed == 0,
            "sdpx has no figure in {failed} of {} rows",
            self.rows.len()
        );
        Ok(())
    }

    fn tally(&self) -> String {
        let verdicts = || {
            self.rows
                .iter()
                .flat_map(|row| &row.entries)
                .filter_map(|entry| entry.verdict)
        };
        let count = |wanted| verdicts().filter(|verdict| *verdict == wanted).count();
        let missed = count(Verdict::Missed) + count(Verdict::MissedOnTcp);
        format!(
            "Targets: {} met, {missed} missed, {} not measured.",
            count(Verdict::Met),
            count(Verdict::NotMeasured)
        )
    }

    fn save(&self, extension: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path.with_extension(extension);
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The host's processor, kernel and RDMA devices.
fn describe(host: &Host) -> Result<String> {
    let script = r#"printf '%s x %s, Linux %s' "$(nproc)" "$(LC_ALL=C lscpu | sed -n 's/^Model name: *//p')" "$(uname -r)"
        for port in /sys/class/infiniband/*/ports/*; do
            [ ! -e "$port" ] || printf ', %s at %s' "$(echo "$port" | cut -d/ -f5)" "$(cat "$port/rate")"
        done"#;
    Ok(host
        .run(&words!["sh", "-c", script])
        .context("cannot reach a host")?
        .trim()
        .into())
}
