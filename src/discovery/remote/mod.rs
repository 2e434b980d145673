//! Finds peers on other hosts through rdma_cm.

use super::Finder;
use crate::report::Reason;

/// The finder also does the links' background work: flushes, deadlines and closing idle ones.
pub fn finder() -> Result<Box<dyn Finder>, Reason> {
    Err(Reason::NoRdmaDevice)
}
