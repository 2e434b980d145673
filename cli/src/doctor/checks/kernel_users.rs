//! Storage in the kernel. sdpx cannot reach it, but it shares the fabric or could.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::doctor::finding::Findings;
use crate::doctor::machine::Machine;

struct NfsMount<'a> {
    point: String,
    options: &'a str,
}

impl NfsMount<'_> {
    fn option(&self, name: &str) -> Option<&str> {
        let mut pairs = self.options.split(',').filter_map(|o| o.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    fn uses(&self, protocol: &str) -> bool {
        (self.option("proto")).is_some_and(|name| name.trim_end_matches('6') == protocol)
    }

    fn address(&self, name: &str) -> Option<IpAddr> {
        self.option(name)?.parse().ok()
    }
}

pub fn check(machine: &Machine, findings: &mut Findings) {
    if machine.devices.is_empty() {
        return;
    }
    let table = machine.root.text("proc/mounts").unwrap_or_default();
    let mounts: Vec<_> = (table.lines())
        .filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, point, "nfs" | "nfs4", options, ..] => {
                let point = point.replace(r"\040", " ");
                Some(NfsMount { point, options })
            }
            _ => None,
        })
        .collect();

    let capable = machine.rdma_addresses();
    for mount in mounts.iter().filter(|mount| mount.uses("tcp")) {
        let route = capable.iter().find(|(_, _, own)| {
            mount.address("clientaddr") == Some(own.addr())
                || (mount.address("addr")).is_some_and(|server| own.contains(&server))
        });
        if let Some((_, interface, _)) = route {
            findings.check("nfs-on-tcp", &mount.point).warning(
                format!("NFS on TCP over {interface}, which can do RDMA"),
                "If the server offers NFS/RDMA, mount with `-o proto=rdma,port=20049`.",
            );
        }
    }

    let users: Vec<_> = users(machine, &mounts).into_iter().collect();
    let check = findings.check("kernel-users", "kernel RDMA users");
    match users[..] {
        [] => check.ok("none of NFS/RDMA, SRP, iSER and NVMe/RDMA is active"),
        _ => check.ok(users.join(", ")),
    }
}

fn users(machine: &Machine, mounts: &[NfsMount<'_>]) -> BTreeSet<String> {
    let root = &machine.root;
    let over_rdma = mounts.iter().filter(|mount| mount.uses("rdma"));
    let mut users: BTreeSet<_> = over_rdma
        .map(|m| format!("NFS/RDMA ({})", m.point))
        .collect();
    let listeners = root.text("proc/fs/nfsd/portlist").unwrap_or_default();
    if listeners.lines().any(|line| line.starts_with("rdma")) {
        users.insert("NFS/RDMA (server)".to_owned());
    }
    for (class, attribute, value, name) in [
        ("sys/class/scsi_host", "proc_name", "ib_srp", "SRP"),
        ("sys/class/scsi_host", "proc_name", "iscsi_iser", "iSER"),
        ("sys/class/nvme", "transport", "rdma", "NVMe/RDMA"),
    ] {
        let active = (root.children(class).into_iter()).filter(|node| node.is(attribute, value));
        users.extend(active.map(|node| format!("{name} ({})", node.name())));
    }
    users
}
