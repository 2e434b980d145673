//! Text for people: tables, sizes and notices.

use std::fmt::Display;
use std::io::{self, Write};

use sdpx_core::report::{ByteCounts, Inert, Transport};
use tabwriter::TabWriter;

/// Writes to standard output. A reader that has seen enough, like `head`, is no error.
pub fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(text.as_ref())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

/// One line on standard error.
pub fn notice(message: impl Display) {
    let _ = io::stderr().write_all(format!("sdpx: {}\n", Inert(message)).as_bytes());
}

/// Aligned columns. Every cell is shown as inert text.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<String> {
    let mut writer = TabWriter::new(Vec::new());
    writeln!(writer, "{}", header.join("\t"))?;
    for row in rows {
        writeln!(
            writer,
            "{}",
            row.map(|cell| Inert(cell).to_string()).join("\t")
        )?;
    }
    let bytes = writer.into_inner().map_err(io::Error::other)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text
        .lines()
        .flat_map(|row| [row.trim_end(), "\n"])
        .collect())
}

pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{bytes} B"),
        power => {
            let value = bytes as f64 / 1024_f64.powi(power as i32);
            format!("{value:.1} {}", UNITS[power as usize - 1])
        }
    }
}

pub fn total(counts: &ByteCounts) -> u64 {
    let each = Transport::ALL.map(|transport| counts.get(transport));
    each.into_iter().fold(0, u64::saturating_add)
}

/// "1 stream", "2 streams".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_largest_whole_unit() {
        let shown = [0, 1023, 1536, 1 << 30, u64::MAX].map(size);
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "1.0 GiB", "16.0 EiB"]);
    }

    #[test]
    fn a_cell_cannot_break_its_table() {
        let text = table(["A", "B"], [["x\t\n".into(), "y".into()]]).unwrap();
        assert_eq!(text, "A      B\nx\\t\\n  y\n");
    }
}
