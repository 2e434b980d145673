//! Telling from a program's file that the library will not reach it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};
use rustix::fs::Access;
use rustix::process::{getgid, getuid};

/// What keeps the library from the program's streams, as the rest of a sentence about it.
pub fn obstacle(program: &OsStr) -> Option<&'static str> {
    let path = locate(program)?;
    let path = interpreter(&path).unwrap_or(path);
    privilege(&path).or_else(|| linkage(&path))
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    let runnable =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(runnable);
    }
    let folders = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(program));
    paths.find(runnable)
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    const LONGEST_FIRST_LINE: u64 = 256;
    let mut lines = BufReader::new(File::open(script).ok()?.take(LONGEST_FIRST_LINE)).lines();
    let first = lines.next()?.ok()?;
    locate(
        first
            .strip_prefix("#!")?
            .split_whitespace()
            .next()?
            .as_ref(),
    )
}

/// The loader ignores a path in LD_PRELOAD when a program gains rights as it starts.
fn privilege(path: &Path) -> Option<&'static str> {
    let file = path.metadata().ok()?;
    let has_capabilities =
        || rustix::fs::getxattr(path, "security.capability", &mut [0; 0]).is_ok();
    if file.mode() & libc::S_ISUID != 0 && file.uid() != getuid().as_raw() {
        Some("is setuid, so the loader ignores LD_PRELOAD")
    } else if file.mode() & libc::S_ISGID != 0 && file.gid() != getgid().as_raw() {
        Some("is setgid, so the loader ignores LD_PRELOAD")
    } else if !getuid().is_root() && has_capabilities() {
        Some("has file capabilities, so the loader ignores LD_PRELOAD")
    } else {
        None
    }
}

fn linkage(path: &Path) -> Option<&'static str> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let mut has_section = |name| matches!(file.section_header_by_name(name), Ok(Some(_)));
    if has_section(".go.buildinfo") || has_section(".note.go.buildid") {
        return Some("is a Go program, which makes its system calls past libc");
    }
    if !(file.segments().iter()).any(|segment| segment.p_type == abi::PT_INTERP) {
        // The loader itself has no interpreter either, but it is a library and so has a name.
        let dynamic = file.dynamic().ok()?;
        let is_loader = dynamic.is_some_and(|tags| tags.iter().any(|t| t.d_tag == abi::DT_SONAME));
        return (!is_loader).then_some("is statically linked, so it cannot load the library");
    }
    (file.ehdr.class == elf::file::Class::ELF32)
        .then_some("is a 32-bit program, so it cannot load the library")
}
