//! Results as text.

use comfy_table::presets::ASCII_MARKDOWN;
use comfy_table::{CellAlignment, Table};
use sdpx_workload::three_digits;

use crate::row::{Entry, RowResult, Target, Verdict};

pub fn markdown(rows: &[&RowResult]) -> Table {
    let mut table = Table::new();
    table.load_preset(ASCII_MARKDOWN);
    table.set_header([
        "work",
        "contender",
        "median",
        "range",
        "off TCP",
        "sdpx is",
        "target",
        "verdict",
    ]);
    for row in rows {
        for (index, entry) in row.entries.iter().enumerate() {
            let range = entry
                .summary
                .map(|summary| [summary.least, summary.most].map(three_digits).join(" to "));
            table.add_row([
                if index == 0 {
                    row.name.clone()
                } else {
                    String::new()
                },
                entry.name.into(),
                figure(row, entry),
                range.unwrap_or_default(),
                proof(entry),
                comparison(entry),
                target(entry),
                verdict(entry).into(),
            ]);
        }
    }
    for column in table.column_iter_mut().skip(2).take(5) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

/// A row's result, for following a run.
pub fn one_line(row: &RowResult) -> String {
    let entries: Vec<_> = row
        .entries
        .iter()
        .map(|entry| format!("{} {}", entry.name, label(row, entry)))
        .collect();
    format!("{}: {}", row.name, entries.join("; "))
}

/// A contender's figure, and how sdpx compares.
pub fn label(row: &RowResult, entry: &Entry) -> String {
    match (entry.comparison, entry.verdict) {
        (None, _) => figure(row, entry),
        (_, None) => format!("{} (sdpx {})", figure(row, entry), comparison(entry)),
        _ => format!(
            "{} (sdpx {}, target {}: {})",
            figure(row, entry),
            comparison(entry),
            target(entry),
            verdict(entry)
        ),
    }
}

pub fn failures(rows: &[RowResult]) -> String {
    let mut list = String::new();
    for (row, entry) in rows
        .iter()
        .flat_map(|row| row.entries.iter().map(move |entry| (row, entry)))
    {
        if let Some(failure) = &entry.failure {
            // Another program's words, kept to one line of inert text.
            let words: String = failure
                .replace(|letter: char| letter.is_control() || letter == '`', " ")
                .chars()
                .take(400)
                .collect();
            list += &format!("\n- {} failed in {}: `{words}`", entry.name, row.name);
        }
    }
    list
}

fn figure(row: &RowResult, entry: &Entry) -> String {
    entry.summary.map_or("failed".into(), |summary| {
        format!("{} {}", three_digits(summary.median), row.unit.symbol)
    })
}

fn proof(entry: &Entry) -> String {
    let Some(share) = entry.summary.and_then(|summary| summary.share_off_tcp) else {
        return String::new();
    };
    // Rounded down, so that 100% means every byte.
    let percent = (share * 1000.0).floor() / 10.0;
    let samples = || entry.samples.iter();
    let mut proof = format!("{percent}%");
    if let Some((upgraded, streams @ 2..)) =
        samples().filter_map(|sample| sample.upgraded_streams).min()
    {
        proof += &format!(", {upgraded} of {streams} streams");
    }
    if samples().all(|sample| sample.rdma_packets > Some(0)) {
        proof += ", RDMA";
    }
    proof
}

fn comparison(entry: &Entry) -> String {
    match (entry.comparison, entry.target) {
        (None, _) => String::new(),
        (Some(excess), Some(Target::Adds(_))) => format!("{excess:+.1}"),
        (Some(times), _) => format!("{}x", three_digits(times)),
    }
}

fn target(entry: &Entry) -> String {
    match entry.target {
        None => String::new(),
        Some(Target::Times(least)) => format!("≥ {}x", (least * 100.0).round() / 100.0),
        Some(Target::Adds(most)) => format!("≤ +{most}"),
    }
}

fn verdict(entry: &Entry) -> &'static str {
    match entry.verdict {
        None => "",
        Some(Verdict::Met) => "met",
        Some(Verdict::Missed) => "MISSED",
        Some(Verdict::MissedOnTcp) => "MISSED, on TCP",
        Some(Verdict::NotMeasured) => "not measured",
    }
}
