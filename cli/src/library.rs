//! Finding the preload library.

use std::path::PathBuf;

use anyhow::Context;

pub const FILE_NAME: &str = "libsdpx_preload.so";

/// The absolute path of the library that belongs to this command.
pub fn path() -> anyhow::Result<PathBuf> {
    let command = std::env::current_exe()?;
    Some(command.with_file_name(FILE_NAME))
        .filter(|library| library.is_file())
        .with_context(|| format!("{FILE_NAME} is not beside {}", command.display()))
}
