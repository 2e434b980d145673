//! The backend of the `log` macros. It does not allocate, since a signal handler may be logging.

use std::io::{Cursor, Write};
use std::os::fd::BorrowedFd;

use log::{Level, Log, Metadata, Record};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Stat};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::time::ClockId;

use super::Inert;
use super::append::{self, Opening};
use crate::config::{LogDestination, Settings};

const LONGEST_LINE: usize = 1024;

// SAFETY: the borrow is only ever passed to system calls, which fail if the program has closed it.
const STDERR: BorrowedFd<'static> = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };

pub struct Logger {
    program: String,
    destination: LogDestination,
    /// The file that was standard error at start-up, unless that was a socket of the program's.
    stderr: Option<(u64, u64)>,
}

impl Logger {
    pub fn new(settings: &Settings) -> Self {
        let stderr = rustix::fs::fstat(STDERR).ok().filter(|status| {
            FileType::from_raw_mode(status.st_mode) != FileType::Socket
                || settings.output.journal == Some(identity(status))
        });
        Self {
            program: settings.program.clone(),
            destination: settings.output.log.clone(),
            stderr: stderr.as_ref().map(identity),
        }
    }

    /// Formats `prefix` and the record as one line, cut short if need be, and hands it to `send`.
    fn emit(
        &self,
        prefix: std::fmt::Arguments<'_>,
        record: &Record<'_>,
        send: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = [b'\n'; LONGEST_LINE];
        let mut line = Cursor::new(&mut buffer[..LONGEST_LINE - 1]);
        let _ = write!(
            line,
            "{prefix}sdpx: {}[{}]: {}: {}",
            Inert(&self.program),
            rustix::process::getpid().as_raw_nonzero(),
            label(record.level()).0,
            Inert(record.args()),
        );
        let end = line.position() as usize;
        send(&buffer[..=end])
    }

    fn to_stderr(&self, line: &[u8]) -> Result<()> {
        // A program that closed descriptor 2 may have a connection or a data file there now.
        if self.stderr != Some(identity(&rustix::fs::fstat(STDERR)?)) {
            return Err(Errno::BADF);
        }
        // A full pipe must not stop the program.
        let mut poll = [PollFd::new(&STDERR, PollFlags::OUT)];
        match rustix::event::poll(&mut poll, Some(&Timespec::default()))? {
            0 => Err(Errno::AGAIN),
            _ => append::write(STDERR, line),
        }
    }

    fn to_file(&self, path: &std::path::Path, opening: Opening, record: &Record<'_>) -> Result<()> {
        let now = rustix::time::clock_gettime(ClockId::Realtime);
        let (seconds, micros) = (now.tv_sec, now.tv_nsec / 1000);
        self.emit(format_args!("{seconds}.{micros:06} "), record, |line| {
            append::to_file(path, opening, line)
        })
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        let delivered = match &self.destination {
            LogDestination::Stderr => false,
            LogDestination::File(path) => self.to_file(path, Opening::Create, record).is_ok(),
            LogDestination::OwnFile(path) => self.to_file(path, Opening::CreateOwn, record).is_ok(),
            LogDestination::Syslog => {
                let priority = libc::LOG_USER | label(record.level()).1;
                self.emit(format_args!("<{priority}>"), record, to_syslog)
                    .is_ok()
            }
        };
        if !delivered {
            let _ = self.emit(format_args!(""), record, |line| self.to_stderr(line));
        }
    }

    fn flush(&self) {}
}

/// libc's `syslog` keeps a descriptor, takes a lock and shares its state with the program.
fn to_syslog(line: &[u8]) -> Result<()> {
    let address = SocketAddrUnix::new(c"/dev/log")?;
    let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    let sent = rustix::net::sendto(&socket, line, SendFlags::DONTWAIT, &address);
    append::close(socket);
    sent.map(drop)
}

fn identity(status: &Stat) -> (u64, u64) {
    (status.st_dev, status.st_ino)
}

/// A level's name, and its syslog severity.
fn label(level: Level) -> (&'static str, libc::c_int) {
    match level {
        Level::Error => ("error", libc::LOG_ERR),
        Level::Warn => ("warning", libc::LOG_WARNING),
        Level::Info => ("info", libc::LOG_INFO),
        Level::Debug => ("debug", libc::LOG_DEBUG),
        Level::Trace => ("trace", libc::LOG_DEBUG),
    }
}
