//! A program that runs on a host.

use std::fmt;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Command, wait_until};

/// Killed on drop, with its process group. If the test is failing, its output is printed.
pub struct Process {
    command: Command,
    launcher: Child,
    /// Its `.pid`, `.out`, `.err` and `.status` files start with this.
    files: PathBuf,
}

/// How a program ended.
#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    /// As a shell gives it: 128 plus the number for a signal, and 124 past the deadline.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

const STILL_RUNNING: i32 = -1;

fn shell_code(status: ExitStatus) -> i32 {
    let signal = status.signal().unwrap_or_default();
    status.code().unwrap_or(128 + signal)
}

impl Process {
    pub(crate) fn start(command: Command) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let name = format!(".process-{}", SERIAL.fetch_add(1, Ordering::Relaxed));
        let (stdio, redirect): (fn() -> Stdio, _) = match command.piped {
            true => (Stdio::piped, String::new()),
            false => (Stdio::null, format!("</dev/null >{name}.out")),
        };
        let script = format!(
            "(echo $BASHPID $PPID >{name}.pid; exec {} {redirect} 2>{name}.err)
             status=$?; echo $status >{name}.status; exit $status",
            command.shell_words()
        );
        let launcher = (command.host)
            .launcher(&format!("exec 2>/dev/null; {script}"), command.deadline)
            .stdin(stdio())
            .stdout(stdio())
            .spawn()
            .expect("nsenter or scripts/lab");
        Self {
            files: command.host.dir().join(name),
            command,
            launcher,
        }
    }

    /// The program's process id on its host.
    pub fn pid(&self) -> u32 {
        wait_until("the program has started", || self.ids().is_some());
        self.ids().expect("just seen").0
    }

    /// The input and output of a [piped](Command::piped) program.
    pub fn pipes(&mut self) -> (ChildStdin, ChildStdout) {
        let pipes = self.launcher.stdin.take().zip(self.launcher.stdout.take());
        pipes.expect("a piped command, asked once")
    }

    /// Sends a signal, named as for `kill`: "TERM", "STOP".
    pub fn signal(&self, name: &str) {
        let pid = self.pid();
        self.command.host.sh(&format!("kill -{name} {pid}"));
    }

    pub fn is_running(&self) -> bool {
        self.read("status").is_empty()
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        self.read("out")
    }

    pub fn stderr(&self) -> String {
        self.read("err")
    }

    /// Waits until something on its host listens on `port`. Makes no connection.
    #[track_caller]
    pub fn wait_for_port(&self, port: u16) {
        let host = &self.command.host;
        self.wait_for(&format!("port {port} listens"), || host.listens_on(port));
    }

    /// Waits until its output or its errors contain `text`.
    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        self.wait_for(&format!("it prints {text:?}"), || {
            self.stdout().contains(text) || self.stderr().contains(text)
        });
    }

    /// Waits for its end, which the deadline bounds.
    pub fn wait(mut self) -> Output {
        let status = self.launcher.wait().expect("a child of ours");
        self.output(shell_code(status))
    }

    /// Sends SIGTERM and waits for its end.
    pub fn terminate(self) -> Output {
        self.signal("TERM");
        self.wait()
    }

    #[track_caller]
    fn wait_for(&self, what: &str, condition: impl Fn() -> bool) {
        wait_until(what, || {
            let was_running = self.is_running();
            let met = condition();
            assert!(met || was_running, "the program ended before {what}");
            met
        });
    }

    /// The program's id, and that of its process group, which `timeout` leads.
    fn ids(&self) -> Option<(u32, u32)> {
        let line = self.read("pid");
        let (program, group) = line.strip_suffix('\n')?.split_once(' ')?;
        program.parse().ok().zip(group.parse().ok())
    }

    fn read(&self, extension: &str) -> String {
        let bytes = fs::read(self.files.with_extension(extension)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn output(&self, code: i32) -> Output {
        Output {
            command: self.command.words.join(" "),
            code,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    fn has_ended(&mut self) -> bool {
        !matches!(self.launcher.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = self.launcher.try_wait().ok().flatten();
            let output = self.output(status.map_or(STILL_RUNNING, shell_code));
            eprintln!("on {}: {output}", self.command.host.address());
        }
        while self.ids().is_none() && !self.has_ended() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        if let (false, Some((pid, group))) = (self.has_ended(), self.ids()) {
            let kill = format!("kill -KILL -- {pid} -{group} 2>/dev/null");
            let mut kill = self.command.host.launcher(&kill, crate::PATIENCE);
            _ = kill.stdin(Stdio::null()).output();
        }
        drop(self.launcher.stdout.take());
        _ = self.launcher.wait();
    }
}

impl Output {
    /// Panics unless the status is 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.code == 0, "{self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            STILL_RUNNING => writeln!(f, "`{}` is still running", self.command)?,
            124 => writeln!(f, "`{}` passed its deadline", self.command)?,
            code => writeln!(f, "`{}` ended with status {code}", self.command)?,
        }
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let mut lines: Vec<_> = text.lines().collect();
            lines.dedup();
            for line in &lines[lines.len().saturating_sub(60)..] {
                writeln!(f, "  {name}: {line}")?;
            }
        }
        Ok(())
    }
}
