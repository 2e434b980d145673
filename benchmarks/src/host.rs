//! Running programs here, in a lab guest or over ssh, all in the same way.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

/// A command line, word by word.
pub type Words = Vec<String>;

/// Makes [`Words`] of anything that prints.
#[macro_export]
macro_rules! words {
    ($($word:expr),* $(,)?) => { Vec::from([$($word.to_string()),*]) };
}

/// The words of `line`, which holds none with a blank in it.
pub fn split(line: &str) -> Words {
    line.split_whitespace().map(String::from).collect()
}

/// Ends `command` after `limit`, so that no peer can hang a run.
pub fn limited(limit: Duration, command: Words) -> Words {
    [
        words!["timeout", "--foreground", "-k", 2, limit.as_secs()],
        command,
    ]
    .concat()
}

pub struct Host {
    /// The words that, followed by a shell command, run it on this host.
    shell: Words,
}

impl Host {
    pub fn local() -> Self {
        Self::reached_by(words!["sh", "-c"])
    }

    pub fn reached_by(shell: Words) -> Self {
        Self { shell }
    }

    pub fn shell(&self, line: &str) -> Command {
        let mut command = Command::new(&self.shell[0]);
        command
            .args(&self.shell[1..])
            .arg(line)
            .stdin(Stdio::null());
        without_settings(&mut command);
        command
    }

    pub fn start(&self, command: &[String]) -> Result<Process<'_>> {
        let line = format!(
            "echo pid $$; exec {} 2>&1",
            shlex::try_join(command.iter().map(String::as_str))?
        );
        let mut child = self
            .shell(&line)
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| self.shell.join(" "))?;
        let output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        let mut process = Process {
            host: self,
            child,
            output,
            pid: 0,
            text: String::new(),
        };
        process.pid = process.line_where(|line| line.strip_prefix("pid ")?.trim().parse().ok())?;
        Ok(process)
    }

    /// Runs `command` to its end and returns what it printed.
    pub fn run(&self, command: &[String]) -> Result<String> {
        let mut process = self.start(command)?;
        process.success()?;
        Ok(std::mem::take(&mut process.text))
    }
}

/// Keeps the caller's own preloads and sdpx settings out of a measurement.
pub fn without_settings(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy().to_uppercase();
        if text == "LD_PRELOAD" || text.contains("SDP") && text != "SDPX_BUILD_DIR" {
            command.env_remove(name);
        }
    }
}

/// Stopped when dropped.
pub struct Process<'a> {
    host: &'a Host,
    child: Child,
    output: BufReader<ChildStdout>,
    /// On its own host.
    pub pid: i32,
    /// The lines passed over so far.
    pub text: String,
}

impl Process<'_> {
    /// Reads up to the first line that `accept` makes something of.
    pub fn line_where<T>(&mut self, accept: impl Fn(&str) -> Option<T>) -> Result<T> {
        loop {
            let mut bytes = Vec::new();
            if self.output.read_until(b'\n', &mut bytes)? == 0 {
                return Err(anyhow!(
                    "ended ({}) {}",
                    self.child.wait()?,
                    self.last_words()
                ));
            }
            let line = String::from_utf8_lossy(&bytes);
            match accept(&line) {
                Some(value) => return Ok(value),
                None => self.text.push_str(&line),
            }
        }
    }

    /// The next answer of one of this program's own subcommands.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let is_answer = |line: &str| line.starts_with(r#"{"Ok""#) || line.starts_with(r#"{"Err""#);
        Ok(self.line_where(|line| {
            is_answer(line).then(|| sdpx_workload::read_answer(line.as_bytes()))
        })??)
    }

    /// Reads to the end, and fails unless the process ended well.
    pub fn success(&mut self) -> Result<()> {
        let failure = self
            .line_where(|_| None::<()>)
            .expect_err("no line is accepted");
        ensure!(self.child.wait()?.success(), failure);
        Ok(())
    }

    fn last_words(&self) -> String {
        let lines: Vec<_> = self
            .text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .collect();
        lines[lines.len().saturating_sub(2)..].join(" / ")
    }

    pub fn ends_within(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        while matches!(self.child.try_wait(), Ok(None)) {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        // The process keeps its id for as long as the child that leads to it runs.
        for signal in ["TERM", "KILL"] {
            if self.pid > 0 && !self.ends_within(Duration::ZERO) {
                let _ = self
                    .host
                    .shell(&format!("kill -{signal} {} 2>/dev/null", self.pid))
                    .status();
                self.ends_within(Duration::from_secs(5));
            }
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
