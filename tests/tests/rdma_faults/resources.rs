//! One end cannot have RDMA: the stream stays on TCP, and that end says why.

use sdpx_tests::{Command, Lab, Reason, Transport, wait_until};

use crate::rig::{Client, PORT, Rig, echo, queue_pairs, server_address, usual};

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
#[ignore = "long: a variant of a quick test"]
fn no_permission_on_the_device() {
    without_access_to("/dev/infiniband/uverbs*", |lab| {
        client_stays_on_tcp(lab, |command| command, Reason::RdmaDenied);
    });
}

#[test]
#[ignore = "long: the other end of a quick test"]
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

/// Each limit runs out at another step of making a link, and the last is enough. `apply` gives
/// the shell command that sets one on the client, whose id is `$pid`.
fn runs_out_at_every_step(limits: impl Iterator<Item = u32>, apply: impl Fn(u32) -> String) {
    let is_enough = |limit| {
        let mut rig = Rig::new();
        rig.client.order("open 1");
        let (host, pid) = (rig.lab.b.clone(), rig.client.process.pid());
        host.sh(&format!("pid={pid}; {}", apply(limit)));
        rig.client.order("flow");
        rig.client.wait_for_bytes(32 << 20);
        rig.client.order("stop");
        let is_enough = rig.client.on_rdma() > 0;
        if !is_enough {
            assert_eq!(queue_pairs(&host), 0);
            rig.assert_reason(&host, Reason::Resources);
        }
        is_enough
    };
    let outcomes: Vec<_> = limits.map(is_enough).collect();
    assert!(
        outcomes.is_sorted() && outcomes.first() != outcomes.last(),
        "{outcomes:?}"
    );
}

#[test]
#[ignore = "long: tries many limits"]
fn too_few_descriptors() {
    runs_out_at_every_step((8..=80).step_by(4), |limit| {
        format!("prlimit --nofile={limit} --pid $pid")
    });
}

/// The kernel counts the domain, both registrations, the channel and the two queues.
#[test]
#[ignore = "long: tries many limits"]
fn too_few_queue_pairs_and_other_objects_of_the_adapter() {
    runs_out_at_every_step(0..=6, |limit| {
        format!(
            "cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control
             echo rxe0 hca_object={limit} >jobs/rdma.max"
        )
    });
}

/// Here because only a guest's kernel may be reconfigured.
#[test]
#[ignore = "long: hundreds of streams in a guest"]
fn pipes_leave_the_program_half_of_its_mappings() {
    let lab = Lab::acquire();
    let address = server_address(&lab);
    lab.a.sh("sysctl vm.max_map_count=200");
    let server = usual(echo(&lab.a, "serve", address)).spawn();
    server.wait_for_port(PORT);
    let mut client = Client::start(usual(echo(&lab.a, "drive", address)));
    client.order("open 200");
    wait_until("the streams that may have left TCP", || {
        client.order("ping 10");
        client.order("count")[1] == 2 * 100
    });
    client.order("ping 40");
    assert_eq!(client.order("count"), [2 * 100, 2 * 100, 0]);
}
