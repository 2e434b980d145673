//! Results as bars: a group for each row, each group on a linear scale of its own from zero.

use svg::Document;
use svg::node::element::{Line, Rectangle, Text};

use super::table::label;
use crate::row::{RowResult, SUBJECT};

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 16.0;
const BARS_START: f64 = 130.0;
const LONGEST_BAR: f64 = 380.0;
const LINE: f64 = 20.0;
const BAR: f64 = 14.0;
const INK: &str = "#1f2933";
const FAINT_INK: &str = "#616e7c";

pub fn draw(title: &str, machine: &str, rows: &[&RowResult]) -> Document {
    let lines: f64 = rows.iter().map(|row| row.entries.len() as f64 + 1.6).sum();
    let height = (lines + 3.8) * LINE;
    let text =
        |x: f64, y: f64, content: &str| Text::new(content).set("x", x).set("y", y).set("fill", INK);
    let mut y = 1.5 * LINE;
    let mut plot = Document::new()
        .set("viewBox", (0.0, 0.0, WIDTH, height))
        .set("font-family", "sans-serif")
        .set("font-size", 12)
        .add(
            Rectangle::new()
                .set("width", WIDTH)
                .set("height", height)
                .set("fill", "white"),
        )
        .add(
            text(
                MARGIN,
                y,
                &format!("{title}: medians, with the range of the samples"),
            )
            .set("font-size", 16),
        )
        .add(text(MARGIN, y + LINE, machine).set("fill", FAINT_INK));
    y += LINE;
    for row in rows {
        y += 1.6 * LINE;
        let better = if row.unit.higher_is_better {
            "longer"
        } else {
            "shorter"
        };
        plot = plot.add(
            text(MARGIN, y, &format!("{} ({better} is better)", row.name))
                .set("font-weight", "bold"),
        );
        let most = row
            .entries
            .iter()
            .filter_map(|entry| Some(entry.summary?.most))
            .fold(f64::MIN_POSITIVE, f64::max);
        let length = |value: f64| (value.max(0.0) / most * LONGEST_BAR).round();
        for entry in &row.entries {
            y += LINE;
            let middle = y - 4.0;
            let mut end = BARS_START;
            if let Some(summary) = entry.summary {
                end += length(summary.most);
                let bar = Rectangle::new()
                    .set("x", BARS_START)
                    .set("y", middle - BAR / 2.0)
                    .set("width", length(summary.median).max(1.0))
                    .set("height", BAR)
                    .set(
                        "fill",
                        if entry.name == SUBJECT {
                            "#2f7ed8"
                        } else {
                            "#b8c2cc"
                        },
                    );
                let range = Line::new()
                    .set("x1", BARS_START + length(summary.least))
                    .set("x2", end);
                plot = plot
                    .add(bar)
                    .add(range.set("y1", middle).set("y2", middle).set("stroke", INK));
            }
            plot = plot
                .add(text(BARS_START - 8.0, y, entry.name).set("text-anchor", "end"))
                .add(text(end + 8.0, y, &label(row, entry)));
        }
    }
    plot
}
