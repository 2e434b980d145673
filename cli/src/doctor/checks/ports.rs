//! A port's state, and the subnet manager that it depends on.

use crate::doctor::finding::{Findings, Severity};
use crate::doctor::machine::Machine;
use crate::doctor::sysfs::{ARMED, DOWN, INIT, Port};

pub fn check(machine: &Machine, port: &Port, findings: &mut Findings) {
    const DISABLED: u64 = 3;
    let node = &port.node;
    let check = findings.check("port-state", port);
    if port.is_active() {
        return match port.is_infiniband() {
            true => {
                check.ok("active (InfiniBand)");
                check_manager(port, findings);
            }
            false => check.ok("active (Ethernet)"),
        };
    }
    let state = node.number("state");
    let never_up = state == Some(DOWN) && node.number("counters/link_downed").unwrap_or(0) == 0;
    let severity = match (machine.ports().any(Port::is_active), never_up) {
        (false, _) => Severity::Error,
        (true, false) => Severity::Warning,
        // The second port of an adapter often has no cable.
        (true, true) => Severity::Note,
    };
    let (message, cure) = match state {
        Some(INIT) => (
            "stuck initializing: the link is up, but no subnet manager has configured it",
            "Start one for the fabric: `systemctl enable --now opensm` on one host, or the \
             switch's own.",
        ),
        Some(ARMED) => (
            "armed: the subnet manager has not finished configuring it",
            "If this lasts, read the subnet manager's log, such as /var/log/opensm.log.",
        ),
        _ if !port.is_infiniband() => (
            "down: its Ethernet interface has no link",
            "Bring the interface up with `ip link set INTERFACE up`, and check the cable.",
        ),
        _ if node.number("phys_state") == Some(DISABLED) => (
            "down: the port is disabled",
            "Enable it: `ibportstate -C DEVICE -P PORT -D 0 PORT enable`.",
        ),
        _ => (
            "down: no link",
            "Check the cable, and that the port at its other end is powered and enabled.",
        ),
    };
    check.fault(severity, message, cure);
}

fn check_manager(port: &Port, findings: &mut Findings) {
    const RUNS_A_MANAGER: u64 = 1 << 1;
    let [Some(own), Some(manager), Some(capabilities)] =
        ["lid", "sm_lid", "cap_mask"].map(|attribute| port.node.number(attribute))
    else {
        return;
    };
    let check = findings.check("subnet-manager", port);
    if own == manager {
        check.ok("this host is the subnet manager");
    } else if capabilities & RUNS_A_MANAGER != 0 {
        check.note(
            format!("a subnet manager runs here, but the master is at LID {manager}"),
            "If this one is a standby, give it a lower priority. Otherwise stop it.",
        );
    } else {
        check.ok(format!("the subnet manager is at LID {manager}"));
    }
}
