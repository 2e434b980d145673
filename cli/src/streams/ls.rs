//! `sdpx ls`.

use std::process::ExitCode;

use sdpx_core::report::StreamRecord;

use super::{Selection, kernel};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print an array of objects, with each transport's bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let survey = args.selection.survey()?;
    if args.json {
        output::print_json(&survey.streams)?;
    } else {
        let rows = survey.streams.iter().map(|stream| {
            let sizes = [&stream.sent, &stream.received].map(output::total);
            row(stream, sizes.map(output::size))
        });
        output::print(output::table(header(["SENT", "RECEIVED"]), rows)?)?;
    }
    survey.gaps.iter().for_each(output::notice);
    Ok(ExitCode::SUCCESS)
}

pub(super) fn header([sent, received]: [&str; 2]) -> [&str; 8] {
    [
        "PROGRAM", "PID", "LOCAL", "PEER", "VIA", sent, received, "WHY TCP",
    ]
}

pub(super) fn row(stream: &StreamRecord, [sent, received]: [String; 2]) -> [String; 8] {
    let [local, peer] = kernel::ends(stream.local, stream.peer);
    [
        stream.program.clone(),
        stream.pid.to_string(),
        local.to_string(),
        peer.to_string(),
        stream.transport.name().to_owned(),
        sent,
        received,
        stream.reason.clone().unwrap_or_default(),
    ]
}
