//! Runs each case on kernel TCP and on a fast transport, and compares the transcripts.

use std::fs::File;
use std::io::{Read, Seek};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::fast::{ADDRESS_VARIABLE, TRANSPORT_VARIABLE, Transport};
use crate::{cases, kit};

/// Where and on what to run. The library's own settings pass through the environment.
#[derive(clap::Args)]
pub struct Target {
    /// The sdpx library to preload
    #[arg(long)]
    library: String,
    /// The transport that streams must be shown to use
    #[arg(long, default_value = "shm")]
    transport: Transport,
    /// The address of both ends
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    /// Another library to preload, on kernel TCP too
    #[arg(long, default_value = "")]
    beside: String,
}

impl Target {
    /// This program with `arguments`, set to use `transport`.
    fn command_on(&self, transport: Transport, arguments: &[String]) -> Command {
        let (library, name) = (&self.library, format!("{transport:?}").to_lowercase());
        let mut command = Command::new(kit::this_program());
        command
            .args(arguments)
            .env(ADDRESS_VARIABLE, self.address.to_string())
            .env(TRANSPORT_VARIABLE, &name);
        match transport {
            Transport::Tcp => command.env("LD_PRELOAD", &self.beside),
            _ => command
                .env("LD_PRELOAD", format!("{library} {}", self.beside))
                .env("SDPX_TRANSPORTS", format!("{name},tcp")),
        };
        command
    }

    pub fn command(&self, arguments: &[String]) -> Command {
        self.command_on(self.transport, arguments)
    }

    /// The case's transcript, or how it failed.
    fn transcript(&self, transport: Transport, case: &str) -> Result<String, String> {
        let [mut out, mut errors] = [(); 2].map(|()| appendable_file());
        let mut child = (self
            .command_on(transport, &["case".into(), case.into()])
            .process_group(0))
        .stdin(Stdio::null())
        .stdout(out.try_clone().unwrap())
        .stderr(errors.try_clone().unwrap())
        .spawn()
        .unwrap();
        let pid = Pid::from_child(&child);
        let exit = pidfd_open(pid, PidfdFlags::empty()).unwrap();
        let limit = Timespec::try_from(kit::PATIENCE * 2).unwrap();
        let ended = poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&limit)).unwrap() == 1;
        // Not yet reaped, so the group's number is still this case's.
        kill_process_group(pid, Signal::KILL).unwrap();
        let status = child.wait().unwrap();
        let [out, errors] = [&mut out, &mut errors].map(contents);
        if status.success() && !errors.contains("panicked") {
            return Ok(out);
        }
        let how = if ended {
            status.to_string()
        } else {
            "hung".into()
        };
        Err(format!(
            "on {transport:?}: {how}, after\n  {}\n{errors}",
            out.lines().last().unwrap_or("nothing")
        ))
    }

    fn compare(&self, case: &str) -> Result<(), String> {
        let expected = self.transcript(Transport::Tcp, case)?;
        let actual = self.transcript(self.transport, case)?;
        if expected == actual {
            return Ok(());
        }
        let pairs = expected
            .lines()
            .chain(["(end)"])
            .zip(actual.lines().chain(["(end)"]));
        let differences = pairs
            .filter(|(expected, actual)| expected != actual)
            .take(4);
        Err(differences
            .map(|(tcp, fast)| format!("  kernel {tcp}\n  sdpx   {fast}\n"))
            .collect())
    }
}

fn appendable_file() -> File {
    let file = memfd_create("transcript", MemfdFlags::CLOEXEC).unwrap();
    fcntl_setfl(&file, OFlags::APPEND).unwrap();
    file.into()
}

fn contents(file: &mut File) -> String {
    let mut bytes = Vec::new();
    file.rewind()
        .and_then(|()| file.read_to_end(&mut bytes))
        .unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Compares the cases whose names start with one of `prefixes`, or all if there is none.
pub fn run(target: &Target, prefixes: &[String], except: &[String], jobs: usize) -> ExitCode {
    let names = || cases::all().map(cases::Case::name);
    if let Some(unknown) = prefixes
        .iter()
        .chain(except)
        .find(|prefix| !names().any(|name| name.starts_with(*prefix)))
    {
        eprintln!("no case's name starts with {unknown}");
        return ExitCode::FAILURE;
    }
    let chosen = |name: &&str| {
        let is_in = |list: &[String]| list.iter().any(|prefix| name.starts_with(prefix));
        (prefixes.is_empty() || is_in(prefixes)) && !is_in(except)
    };
    let (queue, failed) = (Mutex::new(names().filter(chosen)), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(name) = next() {
                    let start = Instant::now();
                    match target.compare(name) {
                        Ok(()) => println!("same    {name} ({:.1?})", start.elapsed()),
                        Err(why) => {
                            println!("DIFFERS {name}\n{}", why.trim_end());
                            failed.lock().unwrap().push((name, why));
                        }
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    for (name, why) in &failed {
        println!("\n{name}:\n{}", why.trim_end());
    }
    println!(
        "{} cases, {} differ",
        names().filter(chosen).count(),
        failed.len()
    );
    ExitCode::from(u8::from(!failed.is_empty()))
}
