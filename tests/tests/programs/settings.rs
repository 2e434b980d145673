//! The allowlist and the other settings, as a running program meets them.

use sdpx_tests::{Command, Host, Meter, Pair, Transport};

use crate::echo::{self, Echo};
use crate::redis::{self, Digester};
use crate::support::{MIB, NEARLY_ALL};

/// What the kernel shows of a Redis server in the middle of a busy stream from an sdpx client.
#[derive(Debug, PartialEq)]
struct Footprint {
    threads: usize,
    descriptors: Vec<String>,
    rdma_libraries: bool,
    shared_rings: bool,
}

fn footprint(pair: &Pair, adjust: impl Fn(Command) -> Command) -> Footprint {
    // jemalloc would start threads at times of its own.
    let server = redis::server_command(&pair.server).words("--jemalloc-bg-thread no");
    let server = redis::start(adjust(server));
    let client = Digester::start(&pair.client, &pair.server, Command::sdpx);
    client.wait_for(8 * MIB);
    let look = |how: &str| pair.server.sh(&format!("cd /proc/{}; {how}", server.pid()));
    let maps = look("cat maps");
    Footprint {
        threads: look("ls task").lines().count(),
        descriptors: look("ls fd").lines().map(String::from).collect(),
        rdma_libraries: maps.contains("libibverbs") || maps.contains("librdmacm"),
        shared_rings: maps.contains("/memfd:"),
    }
}

on_both_transports!(an_unlisted_program_is_untouched, #[ignore = "long: emulated"]);
fn an_unlisted_program_is_untouched(pair: &Pair) {
    let bare = footprint(pair, |server| server);
    let unlisted = footprint(pair, |server| {
        server.sdpx().env("SDPX_APPS", "nginx; *-cli")
    });
    assert_eq!(unlisted, bare);
    assert!(!bare.rdma_libraries && !bare.shared_rings);
    assert!(
        pair.server
            .report()
            .iter()
            .all(|s| s.program != "redis-server")
    );

    let listed = footprint(pair, |server| {
        server.sdpx().env("SDPX_APPS", "nginx; redis-*")
    });
    assert!(listed.threads > bare.threads, "{listed:?}");
    assert_eq!(listed.rdma_libraries, pair.transport == Transport::Rdma);
}

/// Runs an echo whose client has `settings`, proves what carried it, and returns the client's errors.
#[track_caller]
fn carried_by(transport: Transport, settings: &[(&str, &str)]) -> String {
    let host = Host::local();
    let _server = echo::start(Echo::python(&host).server().sdpx());
    let meter = Meter::start(transport, &[&host]);
    let rounds = if transport == Transport::Tcp {
        200
    } else {
        4000
    };
    let client = Echo::python(&host).client(&host, rounds).sdpx();
    let client = settings
        .iter()
        .fold(client, |c, (name, value)| c.env(name, value));
    let output = client.run();
    meter.assert_carried(echo::payload(rounds), NEARLY_ALL);
    assert!(!output.stdout.contains("sdpx"), "{output}");
    output.stderr
}

#[test]
fn the_allowlist_decides() {
    assert_eq!(
        carried_by(Transport::Shm, &[("SDPX_APPS", " a , python3*.exe")]),
        ""
    );
    assert_eq!(carried_by(Transport::Tcp, &[("SDPX_APPS", "")]), "");
    assert_eq!(
        carried_by(Transport::Tcp, &[("SdpApplications", "perl")]),
        ""
    );
    let both = [("SdpApplications", "perl"), ("SDPX_APPS", "python*")];
    assert_eq!(carried_by(Transport::Shm, &both), "");
}

#[test]
fn only_listed_transports_are_used() {
    carried_by(Transport::Tcp, &[("SDPX_TRANSPORTS", "tcp")]);
    carried_by(Transport::Tcp, &[("SDPX_TRANSPORTS", "rdma,tcp")]);
    carried_by(Transport::Shm, &[("SDPX_TRANSPORTS", "shm,tcp")]);
}

#[test]
fn a_bad_setting_gets_one_message_and_tcp() {
    for (name, value) in [
        ("SDPX_TRANSPORTS", "shm,carrier-pigeon"),
        ("SDPX_UPGRADE", "sometimes"),
        ("SDPX_LOG", "loud"),
    ] {
        let errors = carried_by(Transport::Tcp, &[(name, value)]);
        assert_eq!(errors.lines().count(), 1, "{errors}");
        let culprit = value.rsplit(',').next().unwrap();
        assert!(
            errors.contains(name) && errors.contains(culprit),
            "{errors}"
        );
    }
}

#[test]
fn without_tcp_a_plain_peer_is_refused_with_a_reason() {
    let host = Host::local();
    let _server = echo::start(Echo::python(&host).server());
    let client = Echo::python(&host).client(&host, 1).sdpx();
    let output = client.env("SDPX_TRANSPORTS", "shm").output();
    assert_eq!(output.code, 1, "{output}");
    let reason = sdpx_tests::Reason::NoPeer.to_string();
    assert!(output.stderr.contains(&reason), "{output}");
}
