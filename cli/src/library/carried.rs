//! The copy of the library inside the command, for an install that holds nothing else.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Mode, StatVfsMountFlags};
use rustix::process::{getegid, geteuid};

use super::{FILE_NAME, can_be_listed};

// Unlike `include_bytes!`, this needs the file only when code is generated: `cargo check` does not
// build the library.
std::arch::global_asm!(
    ".pushsection .rodata.sdpx_library, \"a\"",
    ".globl sdpx_library_start, sdpx_library_end",
    ".hidden sdpx_library_start, sdpx_library_end",
    "sdpx_library_start:",
    concat!(".incbin \"", env!("SDPX_LIBRARY_TO_CARRY"), "\""),
    concat!("/* ", env!("SDPX_LIBRARY_STAMP"), " */"),
    "sdpx_library_end:",
    ".popsection",
    options(raw),
);

fn bytes() -> &'static [u8] {
    unsafe extern "C" {
        static sdpx_library_start: [u8; 0];
        static sdpx_library_end: [u8; 0];
    }
    let (start, end) = (&raw const sdpx_library_start, &raw const sdpx_library_end);
    // SAFETY: the two labels enclose read-only bytes that last as long as the process.
    unsafe { std::slice::from_raw_parts(start.cast(), end.addr() - start.addr()) }
}

/// Writes the library to the first safe folder, unless it is there already.
pub fn unpack() -> anyhow::Result<PathBuf> {
    let mut refusals = Vec::new();
    for base in data_folders() {
        // Home folders are shared between hosts of different kinds.
        match unpack_in(&base.join("sdpx").join(std::env::consts::ARCH)) {
            Ok(library) => return Ok(library),
            Err(error) => refusals.push(format!(" ({}: {error:#})", base.display())),
        }
    }
    bail!(
        "found no safe place for {FILE_NAME}{}; set XDG_DATA_HOME to a folder that only you can write",
        refusals.concat()
    )
}

/// Never /tmp: once it is cleaned, anyone can take a name that LD_PRELOAD still holds.
fn data_folders() -> impl Iterator<Item = PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let folders = [
        variable("XDG_DATA_HOME"),
        // Root's programs often become a user who cannot read root's home.
        geteuid().is_root().then(|| "/var/lib".into()),
        std::env::home_dir().map(|home| home.join(".local/share")),
        variable("XDG_RUNTIME_DIR"),
    ];
    folders.into_iter().flatten().filter(|f| f.is_absolute())
}

fn unpack_in(folder: &Path) -> anyhow::Result<PathBuf> {
    let existing = folder.ancestors().find(|path| path.exists());
    check_private(&existing.unwrap_or(folder).canonicalize()?)?;
    let umask = rustix::process::umask(Mode::empty());
    let created = DirBuilder::new().recursive(true).mode(0o755).create(folder);
    rustix::process::umask(umask);
    created?;

    let folder = folder.canonicalize()?;
    check_private(&folder)?;
    ensure!(
        !is_writable_by_others(&folder.metadata()?),
        "other users can write {}",
        folder.display()
    );
    ensure!(
        can_be_listed(&folder),
        "LD_PRELOAD cannot hold a path with a space, colon or dollar sign"
    );
    let mount = rustix::fs::statvfs(&folder)?.f_flag;
    ensure!(!mount.contains(StatVfsMountFlags::NOEXEC), "mounted noexec");

    let library = folder.join(FILE_NAME);
    let current = library.symlink_metadata().is_ok_and(|file| file.is_file())
        && check_private(&library).is_ok()
        && fs::read(&library).is_ok_and(|found| found == bytes());
    if !current {
        // Renamed into place, so that running programs keep the file that they mapped.
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(bytes())?;
        (file.as_file()).set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_all()?;
        file.persist(&library)?;
    }
    Ok(library)
}

/// Checks that no other user can replace anything on the way to `path`, which holds no link.
fn check_private(path: &Path) -> anyhow::Result<()> {
    for step in path.ancestors() {
        let name = step.display();
        let metadata = step.metadata().with_context(|| name.to_string())?;
        let trusted_owner = [0, geteuid().as_raw()].contains(&metadata.uid());
        ensure!(trusted_owner, "{name} belongs to another user");
        let sticky = metadata.is_dir() && metadata.mode() & libc::S_ISVTX != 0;
        ensure!(
            sticky || !is_writable_by_others(&metadata),
            "other users can write {name}"
        );
    }
    Ok(())
}

fn is_writable_by_others(metadata: &fs::Metadata) -> bool {
    // Where each user has a group of their own, the usual umask leaves it write access.
    let own_group = [geteuid().as_raw(), getegid().as_raw()] == [metadata.gid(); 2];
    metadata.mode() & if own_group { 0o002 } else { 0o022 } != 0
}
