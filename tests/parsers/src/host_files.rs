//! The `/sys` and `/proc` files that `sdpx doctor` reads, which may be a copy from anywhere.

use std::fs;
use std::time::Duration;

use sdpx::doctor::checks;
use sdpx::doctor::finding::{Findings, Severity};
use sdpx::doctor::machine::Machine;
use tempfile::TempDir;

/// Each folder, its files, and what they hold on a healthy host.
pub(crate) const FILES: [(&str, &[(&str, &str)]); 4] = [
    (
        "sys/class/infiniband/mlx4_0",
        &[
            ("node_type", "1: CA"),
            ("device/vendor", "0x15b3"),
            ("device/device", "0x1003"),
            ("device/current_link_width", "8"),
            ("device/max_link_width", "8"),
        ],
    ),
    (
        "sys/class/infiniband/mlx4_0/ports/1",
        &[
            ("state", "4: ACTIVE"),
            ("link_layer", "InfiniBand"),
            ("rate", "56 Gb/sec (4X FDR)"),
            ("lid", "0x5"),
            ("sm_lid", "0x1"),
            ("cap_mask", "0x02514868"),
            ("counters/symbol_error", "0"),
            ("gids/0", "fe80:0000:0000:0000:0002:c903:000a:0b01"),
            ("gid_attrs/ndevs/0", "ib0"),
            ("gid_attrs/types/0", "IB/RoCE v1"),
        ],
    ),
    (
        "sys/class/net/ib0",
        &[
            (
                "address",
                "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0a:0b:01",
            ),
            ("mode", "connected"),
            ("mtu", "65520"),
        ],
    ),
    (
        "proc",
        &[(
            "mounts",
            r"s:/ /a\040b nfs4 rw,proto=tcp,addr=10.10.0.1 0 0",
        )],
    ),
];

thread_local! {
    static ROOT: TempDir = TempDir::with_prefix("sdpx-parsers-").expect("a scratch folder");
}

/// A line for each of `FILES`, which stays healthy without one. The port gets one verdict, and every
/// fault a cure.
pub fn host_files(input: &[u8]) {
    let root = ROOT.with(|root| root.path().to_owned());
    let mut lines = input.split(|&byte| byte == b'\n');
    for (folder, files) in FILES {
        for (name, healthy) in files {
            let path = root.join(folder).join(name);
            let contents = lines.next().filter(|line| !line.is_empty());
            let contents = contents.unwrap_or(healthy.as_bytes());
            // Writing takes most of the time.
            if !fs::read(&path).is_ok_and(|old| old == contents) {
                fs::create_dir_all(path.parent().expect("a folder")).expect("room for a folder");
                fs::write(path, contents).expect("room for a file");
            }
        }
    }
    let machine = Machine {
        addresses: Some(vec![(
            "ib0".into(),
            "10.10.0.5/16".parse().expect("a network"),
        )]),
        ..Machine::from_files(&root)
    };
    let mut findings = Findings::default();
    checks::of_files(&machine, Duration::ZERO, &mut findings);
    let verdicts = findings.0.iter().filter(|it| it.check == "port-state");
    assert_eq!(verdicts.count(), 1);
    for finding in findings.0 {
        assert_eq!(finding.cure.is_some(), finding.severity != Severity::Ok);
    }
}
