//! `--summary`: what the program's streams went over, from a report of this command's own.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use sdpx_core::report::{ByteCounts, StreamRecord, Transport};
use tempfile::{NamedTempFile, TempDir};

use crate::output;

pub struct Summary {
    // Dropped in this order.
    file: NamedTempFile,
    _folder: TempDir,
}

impl Summary {
    /// Workers that give up root must still be able to write. So the file is open to all who know
    /// its name, which is random, in a folder that nobody else can list.
    pub fn create() -> anyhow::Result<Self> {
        let create = || {
            let folder = TempDir::with_prefix("sdpx-summary-")?;
            std::fs::set_permissions(&folder, Permissions::from_mode(0o711))?;
            let name = format!("{:032x}", u128::from_ne_bytes(random()?));
            let file = NamedTempFile::with_prefix_in(name, &folder)?;
            (file.as_file()).set_permissions(Permissions::from_mode(0o622))?;
            io::Result::Ok(Self {
                file,
                _folder: folder,
            })
        };
        create().context("cannot create a temporary file for --summary")
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn print(self) {
        let lines = BufReader::new(self.file.as_file()).split(b'\n');
        let records = (lines.map_while(Result::ok)).filter_map(|l| serde_json::from_slice(&l).ok());
        if let Ok(text) = render(records) {
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }
}

fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

#[derive(Default)]
struct Group {
    streams: usize,
    /// Sent and received together.
    bytes: ByteCounts,
}

impl Group {
    fn add(&mut self, record: &StreamRecord) {
        self.streams += 1;
        for transport in Transport::ALL {
            self.bytes.add(transport, record.sent.get(transport));
            self.bytes.add(transport, record.received.get(transport));
        }
    }
}

/// One row for the streams of each program that fared alike.
pub fn render(records: impl Iterator<Item = StreamRecord>) -> io::Result<String> {
    let mut all = Group::default();
    let mut groups = BTreeMap::<_, Group>::new();
    for record in records {
        all.add(&record);
        let key = (
            record.program.clone(),
            record.transport.name(),
            record.reason.clone(),
        );
        groups.entry(key).or_default().add(&record);
    }
    if groups.is_empty() {
        return Ok(
            "sdpx: no TCP stream was reported. A program reports none if it made none, \
                   was not listed, could not load the library, was killed or still runs.\n"
                .to_owned(),
        );
    }
    let total = output::total(&all.bytes);
    let shares: String = (Transport::ALL.into_iter())
        .filter(|&transport| all.bytes.get(transport) > 0)
        .map(|transport| {
            let share = 100.0 * all.bytes.get(transport) as f64 / total as f64;
            format!(", {share:.1}% over {}", transport.name())
        })
        .collect();
    let rows = groups.into_iter().map(|((program, _, reason), group)| {
        let [shm, rdma, tcp] = Transport::ALL.map(|transport| match group.bytes.get(transport) {
            0 => "-".to_owned(),
            bytes => output::size(bytes),
        });
        let streams = group.streams.to_string();
        [program, streams, shm, rdma, tcp, reason.unwrap_or_default()]
    });
    let header = ["PROGRAM", "STREAMS", "SHM", "RDMA", "TCP", "WHY TCP"];
    Ok(format!(
        "sdpx: {}, {} sent and received{shares}\n{}",
        output::count(all.streams, "stream"),
        output::size(total),
        output::table(header, rows)?
    ))
}
