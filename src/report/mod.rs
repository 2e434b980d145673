//! What sdpx tells its users: the log, and a record of each stream.

mod reason;
mod record;

pub use reason::Reason;
pub use record::{ByteCounts, StreamRecord, Transport};
