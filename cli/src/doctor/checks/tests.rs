//! The checks against sysfs trees, written as the kernel's ABI documents describe them.

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::doctor::finding::Severity::{self, Error, Note, Warning};

const DEVICE: &str = "sys/class/infiniband/mlx4_0";
const PORT: &str = "sys/class/infiniband/mlx4_0/ports/1";
const IB0: &str = "sys/class/net/ib0";
const GID: &str = "fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:0b:01";

struct Tree {
    root: TempDir,
    addresses: Vec<(&'static str, &'static str)>,
}

impl Tree {
    fn empty() -> Self {
        let (root, addresses) = (TempDir::new().unwrap(), Vec::new());
        Self { root, addresses }
    }

    /// A healthy ConnectX-3 at FDR, with IPoIB in connected mode.
    fn infiniband() -> Self {
        let mut tree = Self::empty()
            .set("sys/class/infiniband_verbs", "abi_version=6")
            .set("sys/class/misc/rdma_cm", "dev=10:58")
            .set("sys/module/ib_ipoib", "initstate=live")
            .set(DEVICE, "node_type=1: CA;hca_type=MT4099;fw_ver=2.42.5000")
            .set(DEVICE, "device/vendor=0x15b3;device/device=0x1003")
            .set(
                DEVICE,
                "device/current_link_width=8;device/max_link_width=8",
            )
            .driver(&format!("{DEVICE}/device"), "mlx4_core")
            .set(
                PORT,
                "state=4: ACTIVE;phys_state=5: LinkUp;link_layer=InfiniBand",
            )
            .set(
                PORT,
                "rate=56 Gb/sec (4X FDR);lid=0x5;sm_lid=0x1;cap_mask=0x02514868",
            )
            .set(PORT, "gids/0=fe80:0000:0000:0000:0002:c903:000a:0b01")
            .set(PORT, "gids/1=fe80:0000:0000:0000:0000:0000:0000:0000")
            .set(
                PORT,
                "counters/symbol_error=0;counters/link_error_recovery=0",
            )
            .set(
                PORT,
                "counters/link_downed=0;counters/port_rcv_errors=N/A (no PMA)",
            )
            .set(
                IB0,
                &format!("address=80:00:02:08:{GID};mode=connected;mtu=65520"),
            )
            .set("sys/class/net/eth0", "address=52:54:00:00:00:01;mtu=1500");
        tree.addresses = vec![("ib0", "10.10.0.5/16"), ("eth0", "192.168.0.5/24")];
        tree
    }

    fn roce() -> Self {
        Self::infiniband()
            .remove(IB0)
            .set(PORT, "link_layer=Ethernet;rate=25 Gb/sec (1X EDR)")
            .set(PORT, "gids/1=0000:0000:0000:0000:0000:ffff:c0a8:0005")
            .set(
                PORT,
                "gid_attrs/types/0=IB/RoCE v1;gid_attrs/types/1=RoCE v2",
            )
            .set(PORT, "gid_attrs/ndevs/0=eth0;gid_attrs/ndevs/1=eth0")
            .set("sys/class/net/eth0", "mtu=9000")
    }

    /// Writes `name=value;name=value` as files under `folder`.
    fn set(self, folder: &str, attributes: &str) -> Self {
        for (name, value) in attributes.split(';').filter_map(|a| a.split_once('=')) {
            let path = self.root.path().join(folder).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{value}\n")).unwrap();
        }
        self
    }

    fn driver(self, folder: &str, name: &str) -> Self {
        let link = self.root.path().join(folder).join("driver");
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(format!("../../bus/pci/drivers/{name}"), link).unwrap();
        self
    }

    fn remove(self, folder: &str) -> Self {
        fs::remove_dir_all(self.root.path().join(folder)).unwrap();
        self
    }

    fn machine(&self) -> Machine {
        let addresses = self.addresses.iter();
        let addresses = addresses.map(|(name, net)| (name.to_string(), net.parse().unwrap()));
        Machine {
            addresses: Some(addresses.collect()),
            ..Machine::from_files(self.root.path())
        }
    }

    fn findings(&self) -> Findings {
        let mut findings = Findings::default();
        of_files(&self.machine(), Duration::ZERO, &mut findings);
        findings
    }

    /// The findings of a watch during which the port went through these values.
    fn watch(mut self, steps: &[&str]) -> Findings {
        let (machine, mut findings) = (self.machine(), Findings::default());
        let mut watch = stability::Watch::start(&machine);
        for step in steps {
            self = self.set(PORT, step);
            watch.sample();
        }
        watch.conclude(&mut findings);
        findings
    }

    fn message(&self, check: &str) -> String {
        let mut all = self.findings().0.into_iter();
        all.find(|finding| finding.check == check).unwrap().message
    }

    #[track_caller]
    fn assert_only(&self, severity: Severity, check: &str, words: &str) {
        assert_only(&self.findings(), severity, check, words);
    }
}

/// One thing is amiss, and its message or cure has these words.
#[track_caller]
fn assert_only(findings: &Findings, severity: Severity, check: &str, words: &str) {
    let faults: Vec<_> = (findings.0.iter())
        .filter(|f| f.severity != Severity::Ok)
        .collect();
    let [fault] = faults[..] else {
        panic!("expected one fault: {faults:#?}");
    };
    assert_eq!(
        (fault.severity, fault.check),
        (severity, check),
        "{fault:?}"
    );
    let text = format!("{} {}", fault.message, fault.cure.as_ref().unwrap());
    assert!(text.contains(words), "{text}");
}

#[test]
fn healthy_hosts_have_no_faults() {
    for tree in [Tree::infiniband(), Tree::roce()] {
        let findings = tree.findings();
        assert_eq!(findings.worst(), Severity::Ok, "{findings:#?}");
    }
    assert_eq!(
        Tree::infiniband().message("address"),
        "streams on 10.10.0.5 can use mlx4_0/1"
    );
    assert_eq!(Tree::roce().message("link-rate"), "25 Gb/sec");
    assert_eq!(Tree::roce().message("roce-version"), "RoCE v1 and v2");
}

#[test]
fn a_missing_device_or_module_is_named() {
    Tree::empty().assert_only(Error, "device", "rdma link add");
    let pci = "sys/bus/pci/devices/0000:03:00.0";
    let tree = Tree::empty().set(pci, "class=0x020700;vendor=0x15b3");
    (tree.driver(pci, "mlx5_core")).assert_only(Error, "device", "modprobe mlx5_ib");

    let without = |folder| Tree::infiniband().remove(folder);
    without("sys/class/infiniband_verbs").assert_only(Error, "kernel-module", "modprobe ib_uverbs");
    without("sys/class/misc").assert_only(Error, "kernel-module", "modprobe rdma_ucm");
    (without("sys/module").remove(IB0)).assert_only(Error, "interface", "modprobe ib_ipoib");
}

#[test]
fn slow_and_unsupported_devices_are_pointed_out() {
    for driver in ["ib_qib", "hfi1"] {
        let tree = Tree::infiniband().driver(&format!("{DEVICE}/device"), driver);
        tree.assert_only(Warning, "device", "RDMA is slow");
    }
    (Tree::roce().set(DEVICE, "parent=eth0")).assert_only(Note, "device", "software");
    (Tree::roce().set(DEVICE, "node_type=4: RNIC")).assert_only(Warning, "device", "iWARP");
    let narrow = Tree::roce().set(DEVICE, "device/current_link_width=4");
    narrow.assert_only(Warning, "pcie-width", "has 8 PCIe lanes and uses 4");
}

#[test]
fn a_port_that_is_not_active_says_why() {
    for (attributes, words) in [
        ("state=2: INIT;sm_lid=0x0", "opensm"),
        ("state=3: ARMED", "not finished"),
        ("state=1: DOWN;phys_state=2: Polling", "Check the cable"),
        ("state=1: DOWN;phys_state=3: Disabled", "is disabled"),
    ] {
        (Tree::infiniband().set(PORT, attributes)).assert_only(Error, "port-state", words);
    }
    (Tree::roce().set(PORT, "state=1: DOWN")).assert_only(Error, "port-state", "ip link set");
    let spare = Tree::infiniband().set(DEVICE, "ports/2/state=1: DOWN");
    spare.assert_only(Note, "port-state", "no link");
}

#[test]
fn rates_are_given_after_encoding() {
    for (rate, usable) in [
        ("10 Gb/sec (4X)", "4X SDR, 8"),
        ("10 Gb/sec (4X SDR)", "4X SDR, 8"),
        ("20 Gb/sec (4X DDR)", "4X DDR, 16"),
        ("120 Gb/sec (12X QDR)", "12X QDR, 96"),
        ("40 Gb/sec (4X FDR10)", "4X FDR10, 40"),
        ("56 Gb/sec (4X FDR)", "4X FDR, 54.5"),
        ("100 Gb/sec (4X EDR)", "4X EDR, 100"),
        ("100 Gb/sec (2X HDR)", "2X HDR, 100"),
        ("400 Gb/sec (4X NDR)", "4X NDR, 400"),
        ("800 Gb/sec (4X XDR)", "4X XDR, 800"),
    ] {
        let tree =
            Tree::infiniband().set(DEVICE, &format!("device/device=0x0;ports/1/rate={rate}"));
        assert_eq!(tree.message("link-rate"), format!("{usable} Gbit/s usable"));
    }
}

#[test]
fn a_link_that_fell_back_is_noticed() {
    for (rate, severity, words) in [
        (
            "2.5 Gb/sec (1X SDR)",
            Warning,
            "2 Gbit/s usable: the link fell back",
        ),
        ("20 Gb/sec (4X DDR)", Warning, "up to FDR"),
        ("40 Gb/sec (4X QDR)", Note, "do FDR"),
    ] {
        let tree = Tree::infiniband().set(PORT, &format!("rate={rate}"));
        tree.assert_only(severity, "link-rate", words);
    }
}

#[test]
fn competing_subnet_managers_and_flapping_are_noticed() {
    let standby = Tree::infiniband().set(PORT, "cap_mask=0x0251486a");
    standby.assert_only(Note, "subnet-manager", "master is at LID 1");

    let findings = Tree::infiniband().watch(&["sm_lid=0x0", "sm_lid=0x10", "sm_lid=0x1"]);
    assert_only(
        &findings,
        Warning,
        "subnet-manager-changed",
        "2 times, between LID 1 and 16",
    );
    let findings = Tree::infiniband().watch(&["state=2: INIT", "state=2: INIT", "state=4: ACTIVE"]);
    assert_only(&findings, Warning, "port-flapping", "changed 2 times");
}

#[test]
fn error_counts_matter_when_they_rise_or_stick() {
    let old = || Tree::infiniband().set(PORT, "counters/symbol_error=12");
    assert_only(
        &old().watch(&[]),
        Note,
        "link-errors",
        "not rising: symbol errors 12",
    );
    let findings = old().watch(&["counters/symbol_error=40;counters/link_error_recovery=1"]);
    let rise = "symbol errors 12 to 40, link recoveries 0 to 1";
    assert_only(&findings, Warning, "link-errors", rise);
    let stuck = Tree::infiniband().set(PORT, "counters/symbol_error=65535");
    stuck.assert_only(Warning, "link-errors", "perfquery -R");
}

#[test]
fn ipoib_needs_an_address_and_its_best_mode() {
    let mut bare = Tree::infiniband();
    bare.addresses.retain(|(name, _)| *name != "ib0");
    bare.assert_only(Error, "address", "ip address add");

    let with = |attributes: &str| Tree::infiniband().set(IB0, attributes);
    with("operstate=down").assert_only(Warning, "address", "ip link set ib0 up");
    with("mode=datagram;mtu=2044").assert_only(Warning, "ipoib-mode", "echo connected");
    with("mtu=2044").assert_only(Warning, "ipoib-mode", "mtu 65520");
    let datagram_only = |mtu| {
        with(&format!(
            "address=00:00:10:49:{GID};mode=datagram;mtu={mtu}"
        ))
    };
    datagram_only(1500).assert_only(Warning, "ipoib-mode", "mtu 2044");
    datagram_only(2044).assert_only(Note, "ipoib-mode", "mtu=5");
    assert_eq!(datagram_only(4092).findings().worst(), Severity::Ok);
}

#[test]
fn roce_is_checked_for_version_and_mtu() {
    for (mtu, words) in [(1500, "RoCE MTU 1024"), (4191, "RoCE MTU 2048")] {
        let tree = Tree::roce().set("sys/class/net/eth0", &format!("mtu={mtu}"));
        tree.assert_only(Warning, "roce-mtu", words);
    }
    let old = Tree::roce().set(PORT, "gid_attrs/types/1=IB/RoCE v1");
    old.assert_only(Warning, "roce-version", "v1 only");
}

#[test]
fn kernel_storage_is_listed_and_nfs_on_tcp_is_questioned() {
    let mounts = "mounts=\
        a:/x /slow nfs rw,vers=3,proto=tcp,mountproto=udp,addr=10.10.0.1 0 0\n\
        b:/y /office nfs4 rw,proto=tcp,clientaddr=192.168.0.5,addr=192.168.0.1 0 0\n\
        a:/z /my\\040data nfs4 rw,proto=rdma,port=20049,addr=10.10.0.1 0 0";
    let tree = Tree::infiniband()
        .set("proc", mounts)
        .set("proc/fs/nfsd", "portlist=tcp 2049\nrdma 20049")
        .set(
            "sys/class/scsi_host",
            "host0/proc_name=ahci;host1/proc_name=ib_srp",
        )
        .set("sys/class/scsi_host", "host2/proc_name=iscsi_iser");
    tree.assert_only(Warning, "nfs-on-tcp", "over ib0");
    assert_eq!(
        tree.message("kernel-users"),
        "NFS/RDMA (/my data), NFS/RDMA (server), SRP (host1), iSER (host2)"
    );
}
