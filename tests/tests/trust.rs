//! Another user, or a hostile peer, on the same host. The stand-ins check what they get.

use sdpx_tests::{Command, Host, Meter, Process, Reason, StreamRecord, Transport, wait_until};

struct Scene(Host);

impl Scene {
    fn new() -> Self {
        let host = Host::local();
        // Other users often cannot enter the folder that holds the checkout.
        let copy = format!("install {} stand-in", env!("CARGO_BIN_EXE_shm_stand_in"));
        host.sh(&copy);
        Self(host)
    }

    fn play(&self, role: &str) -> Command {
        self.0.command("./stand-in").arg(role)
    }

    fn start(&self, server: Command) -> Process {
        let server = server.spawn();
        server.wait_for_port(7000);
        server
    }

    fn server(&self) -> Process {
        self.start(self.play("server").sdpx())
    }

    fn squatter(&self, role: &str) -> Process {
        let stranger = self.play(role).unprivileged().spawn();
        stranger.wait_for_text("listening");
        stranger
    }

    fn client(&self) -> Process {
        self.0.write("go", "");
        self.play("client").sdpx().spawn()
    }

    /// Returns how many bytes the client sent and had echoed, all checked.
    fn finish(&self, client: Process) -> u64 {
        self.0.write("stop", "");
        client.wait().success().stdout.trim().parse().unwrap()
    }

    fn record(&self, port: u16, peer_port: u16) -> StreamRecord {
        let find = || {
            let is_it = |it: &StreamRecord| (it.local.port(), it.peer.port()) == (port, peer_port);
            self.0.report().into_iter().find(is_it)
        };
        wait_until("the stream is reported", || find().is_some());
        find().unwrap()
    }

    /// Checks that all of the client's stream crossed TCP after the stranger was refused.
    fn assert_whole_on_tcp(&self, client: Process, stranger: Process) {
        stranger.wait_for_text("refused");
        let bytes = self.finish(client);
        assert!(self.0.traffic().tcp_octets >= 2 * bytes);
        self.0.write("ended", "");
        stranger.wait().success();
    }
}

#[test]
fn a_squatter_on_the_clients_name_gets_nothing() {
    let scene = Scene::new();
    let (_server, stranger) = (scene.server(), scene.squatter("squat"));
    scene.assert_whole_on_tcp(scene.client(), stranger);
    assert_eq!(
        scene.record(7001, 7000).reason,
        Some(Reason::Unproven.to_string())
    );
}

#[test]
fn a_stranger_who_calls_a_plain_servers_client_gets_nothing() {
    let scene = Scene::new();
    let _server = scene.start(scene.play("server"));
    let stranger = scene.play("call-first").unprivileged().spawn();
    scene.assert_whole_on_tcp(scene.client(), stranger);
}

#[test]
fn a_forwarded_proof_is_refused() {
    let scene = Scene::new();
    let (server, stranger) = (scene.server(), scene.squatter("forward"));
    let client = scene.play("client").sdpx().spawn();
    stranger.wait().success();
    let bytes = scene.finish(client);
    server.wait_for_text("ended: Ok");
    let received = scene.record(7000, 7001).received;
    assert_eq!(received.tcp + received.shm, bytes);
}

#[test]
fn another_version_stays_on_tcp() {
    let scene = Scene::new();
    let (_server, stranger) = (scene.server(), scene.squatter("other-version"));
    scene.0.write("go", "");
    scene.assert_whole_on_tcp(scene.play("client").spawn(), stranger);
    assert_eq!(scene.record(7000, 7001).sent.shm, 0);
}

/// Runs a hostile client beside an honest one, whose stream must stay whole and fast.
fn beside_an_honest_client(role: &str, check: impl FnOnce(&Scene, &Process, &str)) {
    let scene = Scene::new();
    let (server, meter) = (scene.server(), Meter::start(Transport::Shm, &[&scene.0]));
    let client = scene.client();
    let hostile = scene.play(role).unprivileged().run();
    check(&scene, &server, hostile.stdout.lines().last().unwrap());
    let bytes = scene.finish(client);
    assert!(server.is_running() && !server.stderr().contains("internal error"));
    let record = scene.record(7001, 7000);
    assert!(record.sent.shm > 0 && record.received.shm > 0, "{record:?}");
    meter.assert_carried(2 * bytes, 0.1);
}

#[test]
fn an_impossible_offset_resets_only_its_own_stream() {
    beside_an_honest_client("corrupt", |scene, server, _| {
        server.wait_for_text("ended: Err");
        let reason = scene.record(7000, 7002).reason;
        assert_eq!(reason, Some(Reason::ProtocolViolation.to_string()));
    });
}

fn assert_hostile_streams_end(role: &str) {
    beside_an_honest_client(role, |_, server, streams| {
        let streams: usize = streams.parse().unwrap();
        wait_until("every hostile stream has ended", || {
            server.stdout().matches("ended").count() == streams
        });
    });
}

#[test]
fn nonsense_all_over_a_segment_ends_only_its_own_stream() {
    assert_hostile_streams_end("scribble");
}

#[test]
fn a_wiped_doorbell_does_not_hide_the_end_of_a_stream() {
    assert_hostile_streams_end("muffle");
}
