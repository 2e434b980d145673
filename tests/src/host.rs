//! A machine that runs a test's programs.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::lab::Lease;
use crate::{Command, StreamRecord};

/// A network of the test's own, so every port is free and the kernel's counters are the test's.
/// Clones are the same host. Its programs end when the last clone is dropped.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    place: Place,
    dir: TempDir,
}

pub(crate) enum Place {
    Local(Namespace),
    Lab { name: char, lease: Arc<Lease> },
}

impl Host {
    /// A fresh network namespace on this machine, with only loopback. Programs run as the user
    /// who runs the tests.
    pub fn local() -> Self {
        Self::new(Place::Local(Namespace::new()), &std::env::temp_dir())
    }

    pub(crate) fn new(place: Place, parent: &Path) -> Self {
        let dir = TempDir::with_prefix_in("sdpx-test-", parent).expect("a scratch folder");
        set_mode(dir.path(), 0o1777);
        let host = Self(Arc::new(Inner { place, dir }));
        set_mode(&host.write(REPORT, ""), 0o666);
        host
    }

    /// The address at which the other hosts of the test, or this one, reach it.
    pub fn address(&self) -> Ipv4Addr {
        match self.place() {
            Place::Local(_) => Ipv4Addr::LOCALHOST,
            Place::Lab { name, .. } => Ipv4Addr::new(198, 18, 0, *name as u8 - b'a' + 1),
        }
    }

    /// Whether this is an emulated guest, which has Soft-RoCE and is some twenty times slower.
    pub fn is_guest(&self) -> bool {
        matches!(self.place(), Place::Lab { name, .. } if *name != 'c')
    }

    /// Whether programs start as a root who can become other users.
    pub fn is_root(&self) -> bool {
        self.is_guest() || geteuid().is_root()
    }

    /// The programs' working folder. The test, and in the lab every host, sees it at this same
    /// path and at once. In a guest it is slow, and takes no sockets or shared mappings.
    pub fn dir(&self) -> &Path {
        self.0.dir.path()
    }

    /// A folder of the host's own, fast and fully featured, which the test may not be able to see.
    pub fn private_dir(&self) -> String {
        match self.is_guest() {
            true => "/run/scratch".into(),
            false => self.dir().display().to_string(),
        }
    }

    /// Writes a file in [`Host::dir`] and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::write(&path, contents).expect("a writable scratch folder");
        set_mode(&path, 0o644);
        path
    }

    /// A program to run here, without the library unless [`Command::sdpx`] asks for it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(self.clone(), program.as_ref())
    }

    /// A bash script to run here, which stops at the first failure.
    pub fn shell(&self, script: &str) -> Command {
        self.command("bash")
            .args(["--norc", "-euo", "pipefail", "-c", script])
    }

    /// Runs a bash script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell(script).run().stdout
    }

    /// Whether a TCP socket listens on `port`. Makes no connection.
    pub fn listens_on(&self, port: u16) -> bool {
        let suffix = format!(":{port:04X}");
        self.proc_net(&["tcp", "tcp6"]).lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&suffix) && fields[3] == "0A"
        })
    }

    /// The streams that this host's [`Command::sdpx`] programs have finished so far.
    pub fn report(&self) -> Vec<StreamRecord> {
        let text = fs::read_to_string(self.report_file()).expect("the report file");
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| {
                serde_json::from_str(line).unwrap_or_else(|e| panic!("report line {line:?}: {e}"))
            })
            .collect()
    }

    pub(crate) fn report_file(&self) -> PathBuf {
        self.dir().join(REPORT)
    }

    pub(crate) fn place(&self) -> &Place {
        &self.0.place
    }

    /// The given files of this host's `/proc/net`, joined.
    pub(crate) fn proc_net(&self, files: &[&str]) -> String {
        match self.place() {
            Place::Local(namespace) => files
                .iter()
                .map(|file| format!("/proc/{}/net/{file}", namespace.holder.id()))
                .map(|path| fs::read_to_string(&path).unwrap_or_else(|e| panic!("{path}: {e}")))
                .collect(),
            Place::Lab { .. } => self.sh(&format!("cd /proc/net; cat {}", files.join(" "))),
        }
    }

    /// A process of this machine that runs `script` on the host, for at most `limit`.
    pub(crate) fn launcher(&self, script: &str, limit: Duration) -> process::Command {
        let seconds = limit.as_secs().max(1).to_string();
        let mut launcher;
        match self.place() {
            Place::Local(namespace) => {
                launcher = process::Command::new("nsenter");
                launcher.args(["-n", "-t", &namespace.holder.id().to_string()]);
                if !geteuid().is_root() {
                    launcher.args(["-U", "--preserve-credentials"]);
                }
                launcher.args(["timeout", "-k", "2", &seconds, "bash", "-c", script]);
            }
            Place::Lab { name, lease } => {
                launcher = lease.script();
                launcher.args(["on", &name.to_string(), script]);
                launcher.env("LAB_TIMEOUT", seconds);
            }
        }
        launcher.current_dir(self.dir());
        launcher
    }
}

const REPORT: &str = "report.jsonl";

pub(crate) fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).expect("a file of our own");
}

/// A network namespace, alive for as long as its holder's input is open.
pub(crate) struct Namespace {
    holder: Child,
}

impl Namespace {
    fn new() -> Self {
        let mut unshare = process::Command::new("unshare");
        if !geteuid().is_root() {
            unshare.args(["--map-current-user", "--keep-caps"]);
        }
        let mut holder = unshare
            .args(["-n", "sh", "-c", "ip link set lo up && echo up && exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare, from util-linux");
        let mut line = String::new();
        let output = holder.stdout.as_mut().expect("piped");
        BufReader::new(output).read_line(&mut line).expect("a pipe");
        assert_eq!(line, "up\n", "cannot make a network namespace");
        Self { holder }
    }
}

impl Drop for Namespace {
    /// Daemons leave their process group, but not the namespace.
    fn drop(&mut self) {
        let network_of = |pid: u32| fs::metadata(format!("/proc/{pid}/ns/net")).map(|m| m.ino());
        if let (Ok(ours), Ok(processes)) = (network_of(self.holder.id()), fs::read_dir("/proc")) {
            processes
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
                .filter(|&pid| network_of(pid).is_ok_and(|network| network == ours))
                .filter_map(|pid| Pid::from_raw(pid as i32))
                .for_each(|pid| _ = kill_process(pid, Signal::KILL));
        }
        _ = self.holder.wait();
    }
}
