//! The live streams of this user's processes, and the three commands that show them.

pub mod kernel;
pub mod ls;
pub mod metrics;
pub mod process;
pub mod status;
pub mod top;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::thread;

use anyhow::Context;
use rustix::thread::LinkNameSpaceType;
use sdpx_core::config::{Policy, Role};
use sdpx_core::report::{ByteCounts, Reason, StreamRecord, Transport};

use kernel::Sockets;
use process::Process;
use status::Answer;

/// Which processes to look at.
#[derive(clap::Args)]
pub struct Selection {
    /// Show only these processes, by id or program name
    #[arg(value_name = "PID|PROGRAM")]
    only: Vec<String>,
}

#[derive(Default)]
pub struct Survey {
    pub streams: Vec<StreamRecord>,
    /// One sentence for each process whose streams are missing.
    pub gaps: Vec<String>,
}

impl Selection {
    pub fn survey(&self) -> anyhow::Result<Survey> {
        let mut namespaces = BTreeMap::<_, Vec<Process>>::new();
        for process in Process::all().context("cannot read /proc")? {
            let named = |word: &String| *word == process.pid.to_string() || process.is_called(word);
            if self.only.is_empty() || self.only.iter().any(named) {
                let namespace = process.foreign_network();
                namespaces.entry(namespace).or_default().push(process);
            }
        }
        let mut survey = Survey::default();
        for (foreign, processes) in &namespaces {
            // Sockets belong to the network namespace of the thread that makes them.
            let visit = || {
                if foreign.is_some() {
                    let namespace = File::open(processes[0].file("ns/net"))?;
                    let kind = Some(LinkNameSpaceType::Network);
                    rustix::thread::move_into_link_name_space(namespace.as_fd(), kind)?;
                }
                survey.add(processes)
            };
            if let Err(error) = thread::scope(|scope| join(scope.spawn(visit))) {
                let gap = |process| format!("cannot see the network of {process}: {error}");
                survey.gaps.extend(processes.iter().map(gap));
            }
        }
        let order = |s: &StreamRecord| (s.program.clone(), s.pid, s.local, s.peer);
        survey.streams.sort_by_cached_key(order);
        Ok(survey)
    }
}

impl Survey {
    /// Adds processes that share this thread's network namespace.
    fn add(&mut self, processes: &[Process]) -> io::Result<()> {
        /// Asked together, so that stopped processes cost one time-out between them.
        const AT_ONCE: usize = 256;
        let first = self.streams.len();
        let mut idle = Vec::new();
        for batch in processes.chunks(AT_ONCE) {
            let answers: Vec<_> = thread::scope(|scope| {
                let ask = |process| scope.spawn(move || status::ask(process));
                let threads: Vec<_> = batch.iter().map(ask).collect();
                threads.into_iter().map(join).collect()
            });
            for (process, answer) in batch.iter().zip(answers) {
                match answer {
                    Ok(Answer::Streams(streams)) => self.streams.extend(streams),
                    Ok(Answer::NoSocket) => idle.push(process),
                    Err(error) => self.gaps.push(format!("{process} {error}")),
                }
            }
        }
        if idle.is_empty() {
            return Ok(());
        }
        // After fork, several processes hold one socket. List it once.
        let ends = |stream: &StreamRecord| kernel::ends(stream.local, stream.peer);
        let mut listed: HashSet<_> = self.streams[first..].iter().map(ends).collect();
        let sockets = Sockets::dump()?;
        for process in idle {
            let streams = idle_streams(process, &sockets).into_iter();
            (self.streams).extend(streams.filter(|stream| listed.insert(ends(stream))));
        }
        Ok(())
    }
}

/// A process without a busy stream runs no thread that could answer, so the kernel is asked.
fn idle_streams(process: &Process, sockets: &Sockets) -> Vec<StreamRecord> {
    let inodes = process.socket_inodes();
    let held = inodes
        .iter()
        .filter_map(|inode| sockets.connections.get(inode));
    let settings = std::cell::LazyCell::new(|| process.settings());
    let on_tcp = |tcp| ByteCounts {
        tcp,
        ..ByteCounts::default()
    };
    held.map(|connection| {
        let policy = match sockets.listener_for(connection.local) {
            Some(bound) => settings.policy(Role::Server, bound),
            None => settings.policy(Role::Client, connection.peer),
        };
        let reason = match policy {
            Policy::Tcp => Reason::Settings,
            Policy::Prefer | Policy::Require => Reason::NotBusy,
        };
        StreamRecord {
            program: settings.program.clone(),
            pid: process.pid,
            local: connection.local,
            peer: connection.peer,
            transport: Transport::Tcp,
            sent: on_tcp(connection.sent),
            received: on_tcp(connection.received),
            reason: Some(reason.to_string()),
        }
    })
    .collect()
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
