//! Finding the preload library: the one installed with the command, else the copy that it carries.

mod carried;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

pub const FILE_NAME: &str = "libsdpx_preload.so";
pub const PRELOAD: &str = "LD_PRELOAD";

/// The absolute path of the library that belongs to this command.
pub fn path() -> anyhow::Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find this command's own file")?;
    installed_with(&command).map_or_else(carried::unpack, Ok)
}

/// `existing` with the library added. It goes last: sanitizers insist on being first, and the
/// others then call into sdpx as they would into libc.
pub fn preload_list(library: &Path, existing: &OsStr) -> OsString {
    let others = (existing.as_bytes().split(is_separator))
        .map(OsStr::from_bytes)
        // A second copy, from an outer `sdpx run`, would see every call twice.
        .filter(|entry| !entry.is_empty() && !Path::new(entry).ends_with(FILE_NAME));
    let entries: Vec<_> = others.chain([library.as_os_str()]).collect();
    entries.join(OsStr::new(":"))
}

/// Beside the command in a build tree; in `lib/sdpx` in a package or tarball.
fn installed_with(command: &Path) -> Option<PathBuf> {
    let folder = command.parent()?;
    let command_owner = command.metadata().ok()?.uid();
    [folder.to_owned(), folder.join("../lib/sdpx")]
        .into_iter()
        .filter_map(|folder| folder.join(FILE_NAME).canonicalize().ok())
        .filter(|library| library.ends_with(FILE_NAME) && can_be_listed(library))
        // In a shared folder, anyone can put a file beside the command.
        .find(|library| {
            (library.metadata()).is_ok_and(|file| [0, command_owner].contains(&file.uid()))
        })
}

/// LD_PRELOAD has no quoting, and the loader expands `$ORIGIN` and the like in it.
fn can_be_listed(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    !bytes.iter().any(|byte| is_separator(byte) || *byte == b'$')
}

fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_libraries_stay_and_ours_is_listed_once() {
        let ours = Path::new("/new/libsdpx_preload.so");
        assert_eq!(preload_list(ours, "".as_ref()), ours);
        assert_eq!(
            preload_list(ours, "a.so /old/libsdpx_preload.so::b.so".as_ref()),
            "a.so:b.so:/new/libsdpx_preload.so"
        );
    }
}
