//! Where a suite runs, and what each contender preloads.

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::host::{Host, Words};
use crate::suites::Suite;
use crate::{Options, words};

const PROGRAM: &str = "sdpx-benchmark";
const LIBRARY: &str = "libsdpx_preload.so";
const SMC_LIBRARY: &str = "libsmc_preload.so";
const LAB_SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Below the ports that the kernel hands out by itself.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

pub fn debian_rsocket() -> String {
    format!(
        "/usr/lib/{}-linux-gnu/rsocket/librspreload.so",
        std::env::consts::ARCH
    )
}

/// What carries a program's sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    Sdpx,
    Tcp,
    Unix,
    Rsocket,
    Smc,
}

impl Stack {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sdpx => crate::row::SUBJECT,
            Self::Tcp => "tcp",
            Self::Unix => "unix",
            Self::Rsocket => "rsocket",
            Self::Smc => "smc-r",
        }
    }

    /// Whether it may fall back to TCP, and so has to prove that it did not.
    pub fn needs_proof(self) -> bool {
        !matches!(self, Self::Tcp | Self::Unix)
    }
}

pub struct Setup {
    suite: Suite,
    pub server: Host,
    pub client: Host,
    /// The server's.
    pub address: IpAddr,
    pub rounds: usize,
    pub time: Duration,
    /// How long a warm-up may wait for sdpx's upgrade.
    pub upgrade_patience: Duration,
    /// Holds copies of the built files, under the same name on every host. A build during a run
    /// then changes nothing, and servers that drop their privileges can load the library.
    folder: TempDir,
    rsocket: String,
    settings: Words,
    next_port: Cell<u16>,
}

impl Setup {
    pub fn new(options: &Options) -> Result<Self> {
        let suite = options.suite;
        let lab = |name: &str| Host::reached_by(words!["scripts/lab", "on", name]);
        let ssh = |name: &Option<String>| {
            Host::reached_by(words![
                "ssh",
                "-o",
                "BatchMode=yes",
                "--",
                name.as_deref().unwrap_or_default()
            ])
        };
        let (server, client, address) = match (suite, options.address) {
            (Suite::Lab, _) => (lab("a"), lab("b"), LAB_SERVER.into()),
            (Suite::Ssh, Some(address)) => (ssh(&options.server), ssh(&options.client), address),
            _ => (Host::local(), Host::local(), Ipv4Addr::LOCALHOST.into()),
        };
        let pace = suite.pace();
        let open_to_all = Permissions::from_mode(0o755);
        let folder = tempfile::Builder::new()
            .prefix("sdpx-benchmark.")
            .tempdir_in("/tmp")?;
        fs::set_permissions(&folder, open_to_all)?;
        Ok(Self {
            suite,
            server,
            client,
            address,
            rounds: options.rounds.map_or(pace.rounds, usize::from),
            time: options.time.unwrap_or(pace.time),
            upgrade_patience: pace.upgrade_patience,
            folder,
            rsocket: options.rsocket.clone(),
            settings: options.set.clone(),
            next_port: Cell::new(PORTS.start + (std::process::id() % 1000) as u16 * 10),
        })
    }

    /// Puts the built files on the hosts.
    pub fn prepare(&self) -> Result<()> {
        let built = std::env::current_exe()?;
        let smc = self.across_hosts().then_some(SMC_LIBRARY);
        for name in [PROGRAM, LIBRARY].into_iter().chain(smc) {
            let source = built.with_file_name(name);
            fs::copy(&source, self.file(name))
                .with_context(|| format!("cannot copy {}", source.display()))?;
            fs::set_permissions(self.file(name), Permissions::from_mode(0o755))?;
        }
        match self.suite {
            Suite::Lab => {
                Host::local().run(&words!["scripts/lab", "sync"])?;
                for host in [&self.server, &self.client] {
                    host.run(&words!["modprobe", "smc"])
                        .context("cannot load SMC")?;
                    host.run(&self.own("smc-id")).context("cannot set up SMC")?;
                }
            }
            Suite::Ssh => [&self.server, &self.client]
                .into_iter()
                .try_for_each(|host| self.copy_to(host))?,
            _ => {}
        }
        Ok(())
    }

    fn copy_to(&self, host: &Host) -> Result<()> {
        let folder = self.folder.path().display();
        for name in [PROGRAM, LIBRARY, SMC_LIBRARY] {
            // The folder is there already if the host is this one; it must then be our own. The
            // file is replaced, not overwritten, since it may be the one that is being read.
            let line = format!(
                "mkdir -p {folder} && test -O {folder} && cd {folder} && cat >new && chmod 755 new && mv new {name}"
            );
            let status = host
                .shell(&line)
                .stdin(fs::File::open(self.file(name))?)
                .status()?;
            ensure!(status.success(), "cannot copy {name} over ssh ({status})");
        }
        Ok(())
    }

    pub fn across_hosts(&self) -> bool {
        matches!(self.suite, Suite::Lab | Suite::Ssh)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A subcommand of this program.
    pub fn own(&self, subcommand: &str) -> Words {
        words![self.file(PROGRAM).display(), subcommand]
    }

    /// The variables, as NAME=VALUE, that put a program on `stack`.
    pub fn environment(&self, stack: Stack) -> Words {
        let preload = |library: PathBuf| words![format!("LD_PRELOAD={}", library.display())];
        match stack {
            Stack::Tcp | Stack::Unix => Vec::new(),
            Stack::Sdpx => [preload(self.file(LIBRARY)), self.settings.clone()].concat(),
            Stack::Rsocket => preload(self.rsocket.clone().into()),
            Stack::Smc => preload(self.file(SMC_LIBRARY)),
        }
    }

    pub fn on(&self, stack: Stack, command: Words) -> Words {
        [words!["env"], self.environment(stack), command].concat()
    }

    /// A new port each time, so that no run meets the remains of the one before.
    pub fn port(&self) -> u16 {
        let port = self.next_port.get();
        self.next_port.set(if port + 1 < PORTS.end {
            port + 1
        } else {
            PORTS.start
        });
        port
    }

    /// The time after which a program that should take one sample's time is given up.
    pub fn time_limit(&self) -> Duration {
        // An emulated host takes most of a minute for sdpx's run of Redis.
        let grace = if self.across_hosts() { 150 } else { 40 };
        self.time * 4 + Duration::from_secs(grace)
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        if self.suite == Suite::Ssh && self.file(PROGRAM).exists() {
            for host in [&self.server, &self.client] {
                let _ = host.run(&words!["rm", "-rf", self.folder.path().display()]);
            }
        }
    }
}
