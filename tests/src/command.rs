//! Describing a program to run on a host.

use std::ffi::OsStr;
use std::time::Duration;

use crate::host::set_mode;
use crate::{Host, Output, PATIENCE, Process, library};

/// Like [`std::process::Command`], on any [`Host`]. The environment starts nearly empty, the same
/// on every host; only `SDPX_LOG` is passed on, to help with a failing test.
#[must_use]
#[derive(Clone)]
pub struct Command {
    pub(crate) host: Host,
    pub(crate) words: Vec<String>,
    pub(crate) deadline: Duration,
    pub(crate) piped: bool,
    environment: Vec<String>,
    preload: bool,
    unprivileged: bool,
    memlock: Option<u64>,
}

const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin";

impl Command {
    pub(crate) fn new(host: Host, program: &OsStr) -> Self {
        let command = Self {
            words: vec![text(program)],
            deadline: PATIENCE,
            piped: false,
            environment: vec![format!("PATH={PATH}"), format!("HOME={}", text(host.dir()))],
            preload: false,
            unprivileged: false,
            memlock: None,
            host,
        };
        match std::env::var_os("SDPX_LOG") {
            Some(level) => command.env("SDPX_LOG", level),
            None => command,
        }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.words.push(text(arg));
        self
    }

    pub fn args(self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    /// Adds the arguments in `line`, split at blanks.
    pub fn words(self, line: &str) -> Self {
        self.args(line.split_whitespace())
    }

    /// Sets a variable. It overrides what [`Command::sdpx`] sets.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push(format!("{name}={}", text(value)));
        self
    }

    /// Preloads the library, with default settings and a report for [`Host::report`].
    pub fn sdpx(mut self) -> Self {
        self.preload = true;
        self
    }

    /// Runs as `nobody` where the host would run it as root.
    pub fn unprivileged(mut self) -> Self {
        self.unprivileged = true;
        self
    }

    /// Limits locked memory, which binds only an [unprivileged](Command::unprivileged) program.
    pub fn memlock(mut self, bytes: u64) -> Self {
        self.memlock = Some(bytes);
        self
    }

    /// Ends the program after this long, with status 124. The default is [`PATIENCE`].
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Joins the program's input and output to [`Process::pipes`].
    pub fn piped(mut self) -> Self {
        self.piped = true;
        self
    }

    pub fn spawn(self) -> Process {
        Process::start(self)
    }

    /// Runs to the end, whatever the status.
    pub fn output(self) -> Output {
        self.spawn().wait()
    }

    /// Runs to the end, and panics unless the status is 0.
    #[track_caller]
    pub fn run(self) -> Output {
        self.output().success()
    }

    /// The shell words that become the program. Only the program itself gets the library.
    pub(crate) fn shell_words(&self) -> String {
        let mut words = Vec::new();
        if let Some(bytes) = self.memlock {
            words.extend(["prlimit".into(), format!("--memlock={bytes}")]);
        }
        if self.unprivileged && self.host.is_root() {
            let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
            words.extend(nobody.split(' ').map(String::from));
        }
        words.extend(["env".into(), "-i".into()]);
        if self.preload {
            words.push(format!("LD_PRELOAD={}", self.readable_library()));
            words.push(format!("SDPX_REPORT={}", text(self.host.report_file())));
        }
        let all = words.iter().chain(&self.environment).chain(&self.words);
        shlex::try_join(all.map(String::as_str)).expect("no NUL in a command")
    }

    /// Other users often cannot enter the folder that holds the checkout.
    fn readable_library(&self) -> String {
        if !self.unprivileged {
            return text(library());
        }
        let copy = self.host.dir().join("libsdpx_preload.so");
        if !copy.exists() {
            std::fs::copy(library(), &copy).expect("a copy of the library");
            set_mode(&copy, 0o755);
        }
        text(copy)
    }
}

fn text(value: impl AsRef<OsStr>) -> String {
    value.as_ref().to_str().expect("UTF-8").to_owned()
}
