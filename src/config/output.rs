//! Where the log and the report go.

use std::path::{Path, PathBuf};

use log::LevelFilter;

use super::variables::{self, Variables};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogDestination {
    Stderr,
    Syslog,
    File(PathBuf),
    /// A file with a guessable name in a shared folder: written only while it is this user's own.
    OwnFile(PathBuf),
}

/// What libsdp.conf says about the log. sdpx's variables override it.
#[derive(Default)]
pub(super) struct LogStatement {
    pub level: Option<LevelFilter>,
    pub destination: Option<LogDestination>,
}

/// Every path here is absolute, since programs change their working folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    pub level: LevelFilter,
    pub log: LogDestination,
    pub report: Option<PathBuf>,
    pub summary: Option<PathBuf>,
    /// The device and inode by which systemd names the journal's socket.
    pub journal: Option<(u64, u64)>,
}

impl Output {
    pub(super) fn load(variables: &mut Variables<'_>, statement: LogStatement) -> Self {
        let level = variables.parse(variables::LOG, variables::parse_level);
        let log = match variables.text(variables::LOG_FILE).as_deref() {
            Some("stderr" | "/dev/stderr") => Some(LogDestination::Stderr),
            Some("syslog") => Some(LogDestination::Syslog),
            Some("-" | "stdout" | "/dev/stdout" | "/dev/fd/1" | "/proc/self/fd/1") => {
                let cause = "standard output belongs to the program (name a file, or stderr)";
                variables.complain(variables::LOG_FILE, cause.into());
                None
            }
            _ => file_to_write(variables, variables::LOG_FILE).map(LogDestination::File),
        };
        Self {
            level: level.or(statement.level).unwrap_or(LevelFilter::Warn),
            log: (log.or(statement.destination)).unwrap_or(LogDestination::Stderr),
            report: file_to_write(variables, variables::REPORT),
            summary: variables.path(variables::SUMMARY),
            journal: variables.text("JOURNAL_STREAM").and_then(|stream| {
                let (device, inode) = stream.split_once(':')?;
                Some((device.parse().ok()?, inode.parse().ok()?))
            }),
        }
    }
}

fn file_to_write(variables: &mut Variables<'_>, name: &str) -> Option<PathBuf> {
    let path = variables.path(name)?;
    let cause = match std::path::absolute(&path) {
        Ok(file) if file.is_dir() => "it is a folder".to_owned(),
        Ok(file) if file.parent().is_some_and(is_missing) => "no such folder".to_owned(),
        Ok(file) => return Some(file),
        Err(error) => error.to_string(),
    };
    variables.complain(name, format!("cannot write {}: {cause}", path.display()));
    None
}

/// A folder that this user may not look into is not a bad setting: the program may have been
/// started by one that gave up root.
fn is_missing(folder: &Path) -> bool {
    match folder.metadata() {
        Ok(metadata) => !metadata.is_dir(),
        Err(error) => error.kind() != std::io::ErrorKind::PermissionDenied,
    }
}
