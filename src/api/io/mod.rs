//! Reading and writing.

mod call;
mod receiving;
mod sending;

pub use receiving::receive;
pub use sending::{send, send_file};
