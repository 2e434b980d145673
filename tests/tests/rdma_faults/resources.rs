//! One end cannot have RDMA: the stream stays on TCP, and that end says why.

use sdpx_tests::{Command, Lab, Reason, Transport};

use crate::rig::{Rig, queue_pairs, usual};

fn client_stays_on_tcp(lab: Lab, client: impl FnOnce(Command) -> Command, reason: Reason) {
    let mut rig = Rig::with(lab, usual, |command| client(usual(command)));
    rig.client.order("open 1");
    rig.assert_flow_uses(Transport::Tcp);
    assert_eq!(queue_pairs(&rig.lab.b), 0);
    rig.assert_reason(&rig.lab.b.clone(), reason);
}

#[test]
fn a_containers_memlock_limit() {
    client_stays_on_tcp(
        Lab::acquire(),
        |command| command.memlock(64 << 10),
        Reason::Memlock,
    );
}

/// Runs `test` while only root may open `file` on guest b.
fn without_access_to(file: &str, test: impl FnOnce(Lab)) {
    struct Restore<'a>(sdpx_tests::Host, &'a str);
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            self.0.shell(&format!("chmod a+r {}", self.1)).output();
        }
    }
    let lab = Lab::acquire();
    let _restore = Restore(lab.b.clone(), file);
    lab.b.sh(&format!("chmod go-r {file}"));
    test(lab);
}

#[test]
fn no_permission_on_the_device() {
    without_access_to("/dev/infiniband/uverbs*", |lab| {
        client_stays_on_tcp(lab, |command| command, Reason::RdmaDenied);
    });
}

#[test]
fn a_server_that_cannot_make_a_link_tells_its_client() {
    without_access_to("/dev/infiniband/uverbs*", |mut lab| {
        std::mem::swap(&mut lab.a, &mut lab.b);
        client_stays_on_tcp(lab, |command| command, Reason::PeerDeclined);
    });
}

#[test]
#[ignore = "long: a variant of a quick test"]
fn no_permission_on_the_connection_manager() {
    without_access_to("/dev/infiniband/rdma_cm", |lab| {
        client_stays_on_tcp(lab, |command| command, Reason::RdmaDenied);
    });
}

#[test]
#[ignore = "long: a variant of a quick test"]
fn no_libraries() {
    without_access_to("/usr/lib/*/libibverbs.so.1", |lab| {
        client_stays_on_tcp(lab, |command| command, Reason::NoRdmaLibraries);
    });
}

/// Each limit runs out at another step of making a link.
#[test]
#[ignore = "long: tries many limits"]
fn too_few_descriptors() {
    let mut outcomes = std::collections::BTreeSet::new();
    for limit in (4..=80).step_by(4) {
        let mut rig = Rig::new();
        rig.client.order("open 1");
        rig.lab.b.sh(&format!(
            "prlimit --nofile={limit} --pid {}",
            rig.client.process.pid()
        ));
        rig.client.order("flow");
        rig.client.wait_for_bytes(32 << 20);
        rig.client.order("stop");
        outcomes.insert(rig.client.on_rdma() > 0);
    }
    assert_eq!(outcomes.len(), 2, "the limits range from too few to enough");
}
