//! What sdpx tells its users: the log, and a record of each stream.
//!
//! Every message opens its destination, writes once and closes it. So there is no descriptor for the
//! program to trip over, and no lock for `fork` to leave locked.

mod append;
mod inert;
mod logger;
mod reason;
mod record;

use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::race::OnceBox;

pub use inert::Inert;
pub use reason::Reason;
pub use record::{ByteCounts, StreamRecord, Transport};

use crate::config::{Output, Settings, variables};
use append::Opening;
use logger::Logger;

/// Set once and never changed, so a forked child and a signal handler may read them.
static OUTPUT: OnceBox<Output> = OnceBox::new();
static LOGGER: OnceBox<Logger> = OnceBox::new();

/// Starts the log and reports any bad setting. Later calls do nothing.
pub fn init(settings: &Settings) {
    if OUTPUT.set(Box::new(settings.output.clone())).is_err() {
        return;
    }
    let logger = LOGGER.get_or_init(|| Box::new(Logger::new(settings)));
    if log::set_logger(logger).is_ok() {
        log::set_max_level(settings.output.level);
    }
    for problem in &settings.problems {
        log::error!("{problem}; running on TCP");
    }
}

/// Whether anyone reads what [`finished`] is given.
pub fn wanted() -> bool {
    OUTPUT
        .get()
        .is_some_and(|output| output.report.is_some() || output.summary.is_some())
}

/// Appends a finished stream to the report, as one line in one write.
pub fn finished(record: &StreamRecord) {
    static WARNED: AtomicBool = AtomicBool::new(false);

    let (Some(output), Ok(mut line)) = (OUTPUT.get(), serde_json::to_vec(record)) else {
        return;
    };
    line.push(b'\n');
    if let Some(path) = &output.summary {
        // A daemon outlives `sdpx run`, which then has removed the file.
        let _ = append::to_file(path, Opening::Existing, &line);
    }
    if let Some(path) = &output.report
        && let Err(error) = append::to_file(path, Opening::Create, &line)
        && !WARNED.swap(true, Ordering::Relaxed)
    {
        let (variable, path) = (variables::REPORT, path.display());
        log::warn!("{variable}: cannot write {path}: {error}");
    }
}
