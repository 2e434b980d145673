//! A measured end: this command run again as a plain socket program, with or without the library.

use std::io::{self, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use sdpx_workload::{End, read_answer};
use serde::de::DeserializeOwned;

use crate::library;

pub struct RunningEnd {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl RunningEnd {
    /// With `report`, the library writes its records there instead of where the user's settings say.
    pub fn start(end: &End, preload: bool, report: Option<&Path>) -> Result<Self> {
        // Not `current_exe`: a server outlives the upgrades that replace its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("sdpx")
            .args(["bench", "--end", &serde_json::to_string(end)?]);
        // The allowlist decides even where the library is preloaded into everything.
        command.env("SDPX_APPS", if preload { "*" } else { "" });
        if preload {
            let others = std::env::var_os("LD_PRELOAD").unwrap_or_default();
            command.env(
                "LD_PRELOAD",
                library::preload_list(&library::path()?, &others),
            );
        }
        command.envs(report.map(|path| ("SDPX_REPORT", path)));
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.spawn().context("cannot start a measured program")?;
        let output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        Ok(Self { child, output })
    }

    /// The end's own alarm bounds this wait.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        match read_answer(&mut self.output) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                match self.child.wait()? {
                    status if status.signal() == Some(libc::SIGALRM) => bail!("the run timed out"),
                    status => bail!("the measured program ended early ({status})"),
                }
            }
            answer => Ok(answer?),
        }
    }

    /// Lets the end exit by itself, so that the library finishes its report, and says how it fared.
    pub fn finish(mut self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            match self.child.try_wait()? {
                Some(status) if status.success() => break,
                Some(_) => return self.answer(),
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        Ok(())
    }
}

impl Drop for RunningEnd {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
