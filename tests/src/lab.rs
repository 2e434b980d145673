//! The cluster of `scripts/lab`.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use crate::host::Place;
use crate::{Host, build_dir, project_dir, traffic};

/// Sole use of the lab, until this and every clone of its hosts are dropped.
///
/// The first test boots it and the later ones find it up; it stops by itself when left idle. Each
/// test gets it with no programs, packet filters, delays or link faults. Put filters in an nftables
/// table of your own: the table `traffic` holds the counters. `LAB_NAME` chooses the lab; by
/// default each checkout has its own.
pub struct Lab {
    /// A guest with Soft-RoCE (`rxe0` on `eth0`), at 198.18.0.1 and fd00:18::1.
    pub a: Host,
    /// The same, at 198.18.0.2 and fd00:18::2.
    pub b: Host,
    /// A namespace of this machine with no RDMA, at 198.18.0.3 and fd00:18::3.
    pub c: Host,
}

impl Lab {
    /// Waits for the lab. A test that calls this twice waits for itself.
    pub fn acquire() -> Self {
        let lease = Arc::new(Lease::acquire());
        let [a, b, c] = ['a', 'b', 'c'].map(|name| {
            let place = Place::Lab {
                name,
                lease: lease.clone(),
            };
            Host::new(place, &lease.share)
        });
        for counting in [&a, &b].map(traffic::start_counting) {
            counting.wait().success();
        }
        Self { a, b, c }
    }
}

pub(crate) struct Lease {
    name: String,
    share: PathBuf,
    _in_use: File,
}

impl Lease {
    fn acquire() -> Self {
        let name = std::env::var("LAB_NAME").unwrap_or_else(|_| {
            let mut checkout = DefaultHasher::new();
            project_dir().hash(&mut checkout);
            format!("test-{:08x}", checkout.finish() as u32)
        });
        let share = PathBuf::from(run(&name, "share").trim_end());
        let state = share.parent().unwrap_or(Path::new("/"));
        let in_use = File::create(state.with_extension("in-use")).expect("the lab's lock");
        in_use.lock().expect("the lab's lock");
        run(&name, "up");
        run(&name, "reset");
        Self {
            name,
            share,
            _in_use: in_use,
        }
    }

    pub(crate) fn script(&self) -> Command {
        script(&self.name)
    }
}

fn script(name: &str) -> Command {
    let mut lab = Command::new(project_dir().join("scripts/lab"));
    lab.env("LAB_NAME", name)
        .env("LAB_IDLE", "120")
        .env("SDPX_BUILD_DIR", build_dir());
    lab
}

fn run(name: &str, action: &str) -> String {
    let output = script(name).arg(action).stdin(Stdio::null()).output();
    let output = output.expect("scripts/lab");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "scripts/lab {action}: {errors}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
