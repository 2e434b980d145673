//! Whether there are devices, of what kind, and the kernel modules that reach them.

use crate::doctor::finding::Findings;
use crate::doctor::machine::Machine;
use crate::doctor::sysfs::{Device, Node};

pub fn check_kernel(machine: &Machine, findings: &mut Findings) {
    if machine.devices.is_empty() {
        return explain_absence(&machine.root, findings);
    }
    // These folders exist whether the code is a module or built in.
    for (module, evidence, purpose) in [
        ("ib_uverbs", "sys/class/infiniband_verbs", "use a device"),
        ("rdma_ucm", "sys/class/misc/rdma_cm", "make a connection"),
    ] {
        let check = findings.check("kernel-module", module);
        match machine.root.has(evidence) {
            true => check.ok("loaded"),
            false => check.error(
                format!("not loaded, so no program can {purpose}"),
                load(module),
            ),
        }
    }
}

pub fn load(module: &str) -> String {
    format!("Run `modprobe {module}`, and name it in /etc/modules-load.d/rdma.conf.")
}

fn explain_absence(root: &Node, findings: &mut Findings) {
    const MELLANOX: u64 = 0x15b3;
    const INFINIBAND_CLASSES: [u64; 2] = [0x0207, 0x0c06];
    let adapter = root
        .children("sys/bus/pci/devices")
        .into_iter()
        .find(|pci| {
            let class = pci.number("class").unwrap_or(0) >> 8;
            INFINIBAND_CLASSES.contains(&class)
                || class == 0x0200 && pci.number("vendor") == Some(MELLANOX)
        });
    let check = findings.check("device", "RDMA");
    let Some(adapter) = adapter else {
        return check.error(
            "no device, so streams between hosts stay on TCP",
            "Nothing is needed for streams within this host. To try RDMA without an adapter: \
             `modprobe rdma_rxe; rdma link add rxe0 type rxe netdev INTERFACE`.",
        );
    };
    let cure = match adapter.link("driver").as_deref() {
        Some("mlx4_core") => load("mlx4_ib"),
        Some("mlx5_core") => load("mlx5_ib"),
        _ => "Load its driver: `lspci -k` names it, and `dmesg` says why it failed.".to_owned(),
    };
    let slot = adapter.name();
    check.error(format!("the adapter at {slot} has no RDMA driver"), cure);
}

pub fn check(device: &Device, findings: &mut Findings) {
    let (node, driver) = (&device.node, device.driver());
    let check = findings.check("device", node.name());
    if device.is_iwarp() {
        check.warning(
            "an iWARP device, which sdpx does not support",
            "Switch the adapter to RoCE if it can do both.",
        );
    } else if device.is_software() {
        check.note(
            "a software device, usually slower than TCP",
            "Use it for testing. For speed without an adapter, set SDPX_TRANSPORTS=shm,tcp.",
        );
    } else if let Some(driver @ ("ib_qib" | "hfi1")) = driver.as_deref() {
        check.warning(
            format!("{driver} runs verbs on the host's CPU, so RDMA is slow"),
            "Compare with TCP by `sdpx bench`. If TCP wins, set SDPX_TRANSPORTS=shm,tcp.",
        );
    } else {
        let firmware = node.text("fw_ver").map(|text| format!("firmware {text}"));
        let facts = [node.text("hca_type"), driver, firmware];
        let facts: Vec<_> = facts.into_iter().flatten().collect();
        check.ok(format!("an adapter ({})", facts.join(", ")));
    }

    let lanes = ["current", "max"].map(|which| node.number(&format!("device/{which}_link_width")));
    // A virtual function shows no lanes.
    if let [Some(current @ 1..), Some(most @ ..=32)] = lanes
        && current < most
    {
        findings.check("pcie-width", node.name()).warning(
            format!("the adapter has {most} PCIe lanes and uses {current}"),
            "Reseat it, or move it to a wider slot.",
        );
    }
}
