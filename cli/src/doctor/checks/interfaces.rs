//! The IP interfaces over an active port. sdpx finds the port by a connection's own addresses.

use crate::doctor::finding::{Findings, Severity};
use crate::doctor::machine::Machine;
use crate::doctor::sysfs::{Device, Node, Port, ipoib_address};

pub fn check(machine: &Machine, device: &Device, port: &Port, findings: &mut Findings) {
    if device.is_iwarp() {
        return;
    }
    let interfaces = port.interfaces(&machine.root);
    // Storage or MPI may have a port to itself.
    let unusable = match machine.rdma_addresses().is_empty() {
        true => Severity::Error,
        false => Severity::Note,
    };
    if interfaces.is_empty() {
        let check = findings.check("interface", port);
        return match port.is_infiniband() && !machine.root.has("sys/module/ib_ipoib") {
            true => check.fault(
                unusable,
                "no IPoIB interface, since ib_ipoib is not loaded",
                super::devices::load("ib_ipoib"),
            ),
            false => check.fault(
                unusable,
                "no network interface here belongs to this port",
                "Bring its interface up, in the network namespace where the programs run.",
            ),
        };
    }
    for interface in &interfaces {
        let name = interface.name();
        let check = findings.check("address", &name);
        match machine.addresses_of(interface).as_deref() {
            None => {}
            Some([]) => {
                let cure = format!(
                    "Run `ip address add ADDRESS/PREFIX dev {name}; ip link set {name} up`, and \
                     connect to such addresses."
                );
                check.fault(
                    unusable,
                    format!("no IP address, so no stream can use {port}"),
                    cure,
                );
                continue;
            }
            Some(_) if interface.is("operstate", "down") => check.fault(
                unusable.max(Severity::Warning),
                "has an address, but is down",
                format!("Run `ip link set {name} up`."),
            ),
            Some(addresses) => {
                let addresses: Vec<_> = addresses.iter().map(|a| a.addr().to_string()).collect();
                check.ok(format!(
                    "streams on {} can use {port}",
                    addresses.join(", ")
                ));
            }
        }
        match ipoib_address(interface) {
            Some([flags, ..]) => check_ipoib_mode(interface, flags, findings),
            None => check_roce_mtu(interface, findings),
        }
    }
    if !port.is_infiniband() {
        check_roce_version(port, findings);
    }
}

fn check_ipoib_mode(interface: &Node, flags: u8, findings: &mut Findings) {
    const CAN_CONNECT: u8 = 0x80;
    const CONNECTED_MTU: u64 = 65520;
    /// A fabric's MTU of 2 or 4 KiB, less IPoIB's header.
    const DATAGRAM_MTUS: [u64; 2] = [2044, 4092];
    let (name, Some(mtu)) = (interface.name(), interface.number("mtu")) else {
        return;
    };
    let connected = interface.is("mode", "connected");
    let mode = if connected { "connected" } else { "datagram" };
    let state = format!("IPoIB in {mode} mode, MTU {mtu}");
    let slow = format!("{state}, which slows the streams that stay on TCP");
    let raise = |mtu| format!("ip link set {name} mtu {mtu}");
    let check = findings.check("ipoib-mode", &name);
    if connected && mtu < CONNECTED_MTU {
        check.warning(slow, format!("Run `{}`.", raise(CONNECTED_MTU)));
    } else if connected {
        check.ok(state);
    } else if flags & CAN_CONNECT != 0 {
        let connect = format!("echo connected >/sys/class/net/{name}/mode");
        check.warning(slow, format!("Run `{connect}; {}`.", raise(CONNECTED_MTU)));
    } else if mtu < DATAGRAM_MTUS[0] {
        check.warning(slow, format!("Run `{}`.", raise(DATAGRAM_MTUS[0])));
    } else if mtu < DATAGRAM_MTUS[1] {
        let cure = "If the whole fabric carries 4 KiB, set mtu=5 in OpenSM's partitions.conf.";
        check.note(state, cure);
    } else {
        check.ok(state);
    }
}

fn check_roce_mtu(interface: &Node, findings: &mut Findings) {
    /// What the kernel sets aside for headers when it picks the RoCE MTU.
    const HEADERS: u64 = 96;
    const LARGEST: u64 = 4096;
    let (name, Some(mtu)) = (interface.name(), interface.number("mtu")) else {
        return;
    };
    let roce = 1 << mtu.saturating_sub(HEADERS).clamp(256, LARGEST).ilog2();
    let check = findings.check("roce-mtu", &name);
    let message = format!("RoCE MTU {roce}, in an Ethernet MTU of {mtu}");
    match roce {
        LARGEST => check.ok(message),
        _ => check.warning(
            message,
            format!(
                "For RoCE's {LARGEST}, raise it on every host and switch: \
                 `ip link set {name} mtu 4200`."
            ),
        ),
    }
}

fn check_roce_version(port: &Port, findings: &mut Findings) {
    let kinds: Vec<_> = port.gids().into_iter().filter_map(|gid| gid.kind).collect();
    let has = |version| kinds.iter().any(|kind| kind.ends_with(version));
    let check = findings.check("roce-version", port);
    match (has("v1"), has("v2")) {
        (true, true) => check.ok("RoCE v1 and v2"),
        (false, true) => check.ok("RoCE v2"),
        (true, false) => check.warning(
            "RoCE v1 only, which crosses no router and reaches no v2 peer",
            "Enable v2 in the adapter's driver or firmware, or keep all peers on v1 in one subnet.",
        ),
        (false, false) => {}
    }
}
