//! What shows only over time: flapping ports, a changing subnet manager, rising error counts.

use std::time::{Duration, Instant};

use crate::doctor::finding::Findings;
use crate::doctor::machine::Machine;
use crate::doctor::sysfs::Port;

const STEP: Duration = Duration::from_millis(50);

/// Each counter, its name in words, and the value at which it sticks.
const COUNTERS: [(&str, &str, u64); 4] = [
    ("symbol_error", "symbol errors", 0xffff),
    ("link_error_recovery", "link recoveries", 0xff),
    ("port_rcv_errors", "bad packets received", 0xffff),
    ("link_downed", "link losses", 0xff),
];

pub struct Watch<'a>(Vec<History<'a>>);

struct History<'a> {
    port: &'a Port,
    /// Successive values, without repeats.
    states: Vec<u64>,
    managers: Vec<u64>,
    first_counts: [Option<u64>; COUNTERS.len()],
}

impl<'a> Watch<'a> {
    pub fn start(machine: &'a Machine) -> Self {
        let history = |port| History {
            port,
            states: Vec::new(),
            managers: Vec::new(),
            first_counts: counts(port),
        };
        let mut watch = Self(machine.ports().map(history).collect());
        watch.sample();
        watch
    }

    pub fn run(machine: &'a Machine, duration: Duration) -> Self {
        let (mut watch, start) = (Self::start(machine), Instant::now());
        while !watch.0.is_empty() && start.elapsed() < duration {
            std::thread::sleep(STEP);
            watch.sample();
        }
        watch
    }

    pub fn sample(&mut self) {
        for history in &mut self.0 {
            let node = &history.port.node;
            history.states.extend(node.number("state"));
            history.states.dedup();
            (history.managers).extend(node.number("sm_lid").filter(|&lid| lid != 0));
            history.managers.dedup();
        }
    }

    pub fn conclude(self, findings: &mut Findings) {
        for history in self.0 {
            history.check_changes(findings);
            history.check_counters(findings);
        }
    }
}

fn counts(port: &Port) -> [Option<u64>; COUNTERS.len()] {
    COUNTERS.map(|(counter, ..)| port.node.join("counters").number(counter))
}

impl History<'_> {
    fn check_changes(&self, findings: &mut Findings) {
        const COMPETING: &str = "Two subnet managers may be competing: list them with `saquery -s`, \
                                 and keep one, or give them different priorities.";
        if let [first, .., last] = self.managers[..] {
            let changes = crate::output::count(self.managers.len() - 1, "time");
            let other = if first == last {
                self.managers[1]
            } else {
                last
            };
            findings.check("subnet-manager-changed", self.port).warning(
                format!("the subnet manager changed {changes}, between LID {first} and {other}"),
                COMPETING,
            );
        }
        if self.states.len() > 1 {
            let changes = crate::output::count(self.states.len() - 1, "time");
            let hint = if self.port.is_infiniband() {
                COMPETING
            } else {
                ""
            };
            findings.check("port-flapping", self.port).warning(
                format!("flapping: its state changed {changes} while it was watched"),
                format!("Check the cable and the switch. {hint}").trim_end(),
            );
        }
    }

    fn check_counters(&self, findings: &mut Findings) {
        const CLEAR: &str = "Clear the counters with `perfquery -R`, then run `sdpx doctor --watch 60` \
                             under load.";
        let (mut rising, mut stuck, mut old) = (Vec::new(), Vec::new(), Vec::new());
        let pairs = self.first_counts.into_iter().zip(counts(self.port));
        for ((_, words, limit), pair) in COUNTERS.into_iter().zip(pairs) {
            match pair {
                (Some(first), Some(last)) if last > first => {
                    rising.push(format!("{words} {first} to {last}"));
                }
                (_, Some(last)) if last == limit => stuck.push(words),
                (_, Some(last @ 1..)) => old.push(format!("{words} {last}")),
                _ => {}
            }
        }
        let check = findings.check("link-errors", self.port);
        if !rising.is_empty() {
            check.warning(
                format!("errors are rising: {}", rising.join(", ")),
                "Reseat or replace the cable; then try another switch port.",
            );
        } else if !stuck.is_empty() {
            let stuck = stuck.join(", ");
            check.warning(format!("too many errors to count: {stuck}"), CLEAR);
        } else if !old.is_empty() {
            check.note(
                format!("past errors, not rising: {}", old.join(", ")),
                CLEAR,
            );
        } else if self.port.is_active() && self.first_counts.iter().any(Option::is_some) {
            check.ok("no link errors");
        }
    }
}
