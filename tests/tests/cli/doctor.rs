//! `sdpx doctor` on real kernels. Its checks of adapters have their tests beside them.

use sdpx_tests::{Command, Host, Lab, Process, Reason};
use serde_json::Value;

use crate::{assert_has, sdpx};

struct Report {
    code: i32,
    findings: Vec<Value>,
}

impl Report {
    fn of(doctor: Command) -> Self {
        let output = doctor.arg("--json").output();
        let mut json: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
        println!("{json:#}");
        let findings = serde_json::from_value(json["findings"].take()).unwrap();
        Self {
            code: output.code,
            findings,
        }
    }

    /// The names of the checks with this severity.
    fn checks(&self, severity: &str) -> Vec<&str> {
        let found = self.findings.iter().filter(|f| f["severity"] == severity);
        let mut names: Vec<_> = found.map(|f| f["check"].as_str().unwrap()).collect();
        names.dedup();
        names
    }

    fn text(&self) -> String {
        Value::from(self.findings.clone()).to_string()
    }
}

#[test]
fn a_copy_of_a_host_without_rdma_is_an_error_with_a_cure() {
    let host = Host::local();
    host.sh("mkdir -p copy/sys");
    let output = sdpx(&host, "doctor --root copy").output();
    assert_eq!(output.code, 2);
    assert_has(&output.stdout, "error    RDMA: no device");
    assert_has(&output.stdout, "rdma link add");
}

#[test]
fn a_bad_setting_is_a_finding() {
    let doctor = sdpx(&Host::local(), "doctor").env("SDPX_APPS", "nginx");
    let report = Report::of(doctor.env("SDPX_UPGRADE", "soon"));
    assert!(report.checks("error").contains(&"settings"));
    assert_has(&report.text(), "SDPX_UPGRADE");
}

#[test]
fn soft_roce_passes_and_each_fault_is_found_in_the_lab() {
    let lab = Lab::acquire();
    let doctor = sdpx(&lab.a, "doctor --watch 0.1");
    let healthy = Report::of(doctor.clone());
    assert_eq!((healthy.code, healthy.checks("note")), (0, vec!["device"]));
    assert_has(&healthy.text(), "streams on 198.18.0.1");
    assert_has(&healthy.text(), "RoCE MTU 4096");

    // The mounts last only as long as the command.
    let broken = |faults: &str| {
        let script = format!("{faults}; exec setpriv --bounding-set -ipc_lock \"$@\"");
        let unshare = lab
            .a
            .command("unshare")
            .args(["-m", "sh", "-ec", &script, "sh"]);
        Report::of(unshare.arg(sdpx_tests::sdpx()).words("doctor --watch 0.1"))
    };
    let container = broken(
        "mount -t tmpfs none /dev/infiniband; ulimit -l 64
         mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1)",
    );
    assert_eq!(container.code, 2);
    assert_eq!(
        container.checks("error"),
        ["device-file", "rdma-library", "memlock"]
    );
    let bare = broken("mount -t tmpfs none /etc/libibverbs.d");
    assert_eq!(bare.checks("error"), ["provider"]);

    lab.a.sh("ip link set eth0 down");
    let down = Report::of(doctor);
    assert_eq!(down.checks("error"), ["port-state"]);
}

fn bench_server(host: &Host) -> Process {
    let server = sdpx(host, "bench -s").spawn();
    server.wait_for_text("Listening");
    server
}

#[test]
fn the_path_within_one_host_is_shared_memory() {
    let host = Host::local();
    let doctor = sdpx(&host, "doctor 127.0.0.1");
    let unanswered = Report::of(doctor.clone());
    assert_eq!(
        (unanswered.code, unanswered.checks("error")),
        (2, vec!["tcp"])
    );

    let _server = bench_server(&host);
    let healthy = Report::of(doctor.clone());
    assert_eq!(
        (healthy.code, healthy.checks("ok")),
        (0, vec!["tcp", "route", "shm", "data"])
    );
    let forbidden = Report::of(doctor.env("SDPX_TRANSPORTS", "tcp"));
    assert_eq!(forbidden.checks("error"), ["shm"]);
    assert_has(&forbidden.text(), &Reason::Settings.to_string());
}

#[test]
fn the_failing_step_between_lab_hosts_is_named() {
    let lab = Lab::acquire();
    let _servers = [&lab.a, &lab.c].map(bench_server);
    let path =
        |from: &Host, to: &Host| Report::of(sdpx(from, "doctor").arg(to.address().to_string()));

    let healthy = path(&lab.b, &lab.a);
    assert_eq!(
        (healthy.code, healthy.checks("ok")),
        (0, vec!["tcp", "route", "rdma_cm", "data"])
    );
    assert!(lab.a.traffic().rdma_octets >= 4096);
    assert_eq!(path(&lab.c, &lab.a).checks("error"), ["route"]);
    let without_rdma = path(&lab.b, &lab.c);
    assert_eq!(without_rdma.checks("ok"), ["tcp", "route"]);
    assert_eq!(without_rdma.checks("error"), ["rdma_cm"]);
}
