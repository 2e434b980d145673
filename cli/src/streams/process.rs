//! What /proc says about the processes that have loaded the library.

use std::ffi::OsStr;
use std::fmt;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sdpx_core::config::{ProgramNames, Settings};

use crate::library;

pub struct Process {
    pub pid: u32,
    /// The id that the process knows itself by, which differs in a container.
    pub own_pid: u32,
    uid: u32,
    /// The kernel's name for it: its file's, cut to 15 bytes.
    short_name: String,
    name: String,
}

impl Process {
    /// This user's processes, or for root everyone's, that have or may have the library.
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all: Vec<_> = fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter_map(|pid| Self::read(pid, |name| fs::read(format!("/proc/{pid}/{name}"))))
            .collect();
        all.sort_by_key(|process| process.pid);
        Ok(all)
    }

    /// `file` reads from the process's folder.
    pub fn read(pid: u32, file: impl Fn(&str) -> io::Result<Vec<u8>>) -> Option<Self> {
        let text = |name| {
            let bytes = file(name)?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let status = text("status").ok()?;
        let numbers = |key| {
            let line = status.lines().find_map(|line| line.strip_prefix(key));
            let words = line.unwrap_or_default().split_whitespace();
            words.filter_map(|word| word.parse::<u32>().ok())
        };
        let (uid, user) = (numbers("Uid:").nth(1)?, rustix::process::geteuid());
        if uid != user.as_raw() && !user.is_root() {
            return None;
        }
        // A process that has changed its user hides its maps, but its status socket still answers.
        if text("maps").is_ok_and(|maps| !maps.contains(library::FILE_NAME)) {
            return None;
        }
        let short_name = text("comm").ok()?.strip_suffix('\n')?.to_owned();
        let command_line = text("cmdline").ok()?;
        let name = match command_line.split('\0').next() {
            // Otherwise it is likely a title, such as "redis-server *:6379".
            Some(argv0) if !argv0.contains(' ') => argv0.rsplit('/').next()?.to_owned(),
            _ => short_name.clone(),
        };
        Some(Self {
            pid,
            own_pid: numbers("NSpid:").next_back().unwrap_or(pid),
            uid,
            short_name,
            name,
        })
    }

    pub fn is_called(&self, word: &str) -> bool {
        word == self.name || word == self.short_name
    }

    pub fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// The name of its network namespace, if that is known to differ from this command's.
    pub fn foreign_network(&self) -> Option<PathBuf> {
        let own = fs::read_link("/proc/self/ns/net").ok()?;
        (fs::read_link(self.file("ns/net")).ok()).filter(|namespace| *namespace != own)
    }

    /// Empty unless the library is known to be loaded: the descriptors are hidden if the maps are.
    pub fn socket_inodes(&self) -> Vec<u32> {
        let descriptors = fs::read_dir(self.file("fd")).into_iter().flatten();
        descriptors
            .filter_map(|entry| {
                let target = fs::read_link(entry.ok()?.path()).ok()?;
                let inode = target.to_str()?.strip_prefix("socket:[")?;
                inode.strip_suffix(']')?.parse().ok()
            })
            .collect()
    }

    /// The settings that its environment gives now.
    pub fn settings(&self) -> Settings {
        let environment = fs::read(self.file("environ")).unwrap_or_default();
        // Root must not open a file at another user's word.
        let foreign = self.uid != rustix::process::geteuid().as_raw();
        let names = ProgramNames::new(&self.name, &self.short_name);
        Settings::load(&names, foreign, &|name| {
            environment.split(|&byte| byte == 0).find_map(|entry| {
                let value = entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
                Some(OsStr::from_bytes(value).to_owned())
            })
        })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.name, self.pid)
    }
}
