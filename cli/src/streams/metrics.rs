//! `sdpx metrics`: Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt;
use std::process::ExitCode;

use sdpx_core::report::{Inert, Transport};

use super::{Selection, Survey};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Add byte counters for each stream: many series on a busy server
    #[arg(long)]
    per_stream: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    output::print(render(&args.selection.survey()?, args.per_stream))?;
    Ok(ExitCode::SUCCESS)
}

pub fn render(survey: &Survey, per_stream: bool) -> String {
    let mut streams = Metric::gauge("sdpx_streams", "Live streams, by the transport in use.");
    let mut reasons = Metric::gauge("sdpx_streams_on_tcp", "Live streams on TCP, by reason.");
    let mut bytes = Metric::gauge(
        "sdpx_live_stream_bytes",
        "Bytes carried so far by the streams that are still open.",
    );
    let mut counters = Metric {
        kind: "counter",
        ..Metric::gauge("sdpx_stream_bytes_total", "Bytes carried by one stream.")
    };
    let mut gaps = Metric::gauge(
        "sdpx_unreadable_processes",
        "Processes whose streams are missing here, such as stopped ones.",
    );
    gaps.add(&[], survey.gaps.len() as u64);

    for stream in &survey.streams {
        let program = ("program", stream.program.as_str());
        streams.add(&[program, ("transport", stream.transport.name())], 1);
        if let (Transport::Tcp, Some(reason)) = (stream.transport, &stream.reason) {
            reasons.add(&[program, ("reason", reason)], 1);
        }
        let pid = stream.pid.to_string();
        let [local, peer] = [stream.local, stream.peer].map(|end| end.to_string());
        let identity = [("pid", pid.as_str()), ("local", &local), ("peer", &peer)];
        for (direction, counts) in [("sent", stream.sent), ("received", stream.received)] {
            for transport in Transport::ALL {
                let labels = [
                    program,
                    ("direction", direction),
                    ("transport", transport.name()),
                ];
                bytes.add(&labels, counts.get(transport));
                if per_stream {
                    counters.add(&[labels, identity].concat(), counts.get(transport));
                }
            }
        }
    }
    let mut metrics = vec![streams, reasons, bytes, gaps];
    metrics.extend(per_stream.then_some(counters));
    metrics.iter().map(Metric::to_string).collect()
}

struct Metric {
    name: &'static str,
    help: &'static str,
    kind: &'static str,
    /// By their labels, as written.
    values: BTreeMap<String, u64>,
}

impl Metric {
    fn gauge(name: &'static str, help: &'static str) -> Self {
        let (kind, values) = ("gauge", BTreeMap::new());
        Self {
            name,
            help,
            kind,
            values,
        }
    }

    fn add(&mut self, labels: &[(&str, &str)], amount: u64) {
        let pairs = labels.iter().map(|(name, value)| {
            let value = Inert(value).to_string();
            format!(
                "{name}=\"{}\"",
                value.replace('\\', r"\\").replace('"', "\\\"")
            )
        });
        let value = (self.values.entry(pairs.collect::<Vec<_>>().join(","))).or_default();
        *value = value.saturating_add(amount);
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name, help, kind, ..
        } = self;
        writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        (self.values.iter()).try_for_each(|(labels, value)| match labels.as_str() {
            "" => writeln!(f, "{name} {value}"),
            _ => writeln!(f, "{name}{{{labels}}} {value}"),
        })
    }
}
