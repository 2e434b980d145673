//! Language runtimes: those that use libc must be carried, the others must stay right on TCP.

use sdpx_tests::{Host, Meter, Pair, Reason, Transport, wait_until};

use crate::echo::{self, Echo};
use crate::support::{MOST, fixture, sized};

fn is_carried(pair: &Pair, program: impl Fn(&Host) -> Echo) {
    let _server = echo::start(program(&pair.server).server().sdpx());
    let meter = pair.meter();
    let rounds = sized(pair, 4000, 1500);
    program(&pair.client)
        .client(&pair.server, rounds)
        .sdpx()
        .run();
    meter.assert_carried(echo::payload(rounds), MOST);
}

on_both_transports!(python_asyncio, #[ignore = "long: emulated"]);
fn python_asyncio(pair: &Pair) {
    is_carried(pair, Echo::python);
}

on_both_transports!(node, #[ignore = "long: emulated"]);
fn node(pair: &Pair) {
    is_carried(pair, |host| {
        Echo(host.command("node").arg(fixture("echo.js")))
    });
}

fn java(pair: &Pair, style: &str) {
    let classes = pair.server.dir();
    let javac = Host::local().command("javac").arg("-d").arg(classes);
    javac.arg(fixture("Echo.java")).run();
    is_carried(pair, |host| {
        Echo(
            host.command("java")
                .arg("-cp")
                .arg(classes)
                .args(["Echo", style]),
        )
    });
}

on_both_transports!(java_blocking, #[ignore = "long: emulated"]);
fn java_blocking(pair: &Pair) {
    java(pair, "blocking");
}

on_both_transports!(java_nio, #[ignore = "long: emulated"]);
fn java_nio(pair: &Pair) {
    java(pair, "nio");
}

/// Builds an echo client, preloads it against an sdpx server, and returns the report's reasons:
/// the server's, and the client's if the library saw its socket.
fn stays_on_tcp(pair: &Pair, build: &str, source: &str) -> (String, Option<String>) {
    const ROUNDS: u64 = 300;
    let program = pair.client.dir().join("client");
    let builder = Host::local();
    let (source, output) = (fixture(source), program.display());
    builder.sh(&build.replace("SOURCE", &format!("-o {output} '{}'", source.display())));

    let _server = echo::start(Echo::python(&pair.server).server().sdpx());
    let meter = Meter::start(Transport::Tcp, &[&pair.client]);
    let client = Echo(pair.client.command(&program));
    client.client(&pair.server, ROUNDS).sdpx().run();
    meter.assert_carried(echo::payload(ROUNDS) / 2, 1.0);

    let served = || {
        pair.server
            .report()
            .into_iter()
            .find(|s| s.local.port() == echo::PORT)
    };
    wait_until("the server reports its stream", || served().is_some());
    let served = served().unwrap();
    assert_eq!(served.sent.tcp + served.received.tcp, echo::payload(ROUNDS));
    let own = pair
        .client
        .report()
        .into_iter()
        .find(|s| s.program == "client");
    (served.reason.expect("a reason"), own.and_then(|s| s.reason))
}

on_both_transports!(go, #[ignore = "long: emulated"]);
fn go(pair: &Pair) {
    let (reason, _) = stays_on_tcp(pair, "go build SOURCE", "echo.go");
    assert_eq!(reason, Reason::NoPeer.to_string());
}

on_both_transports!(statically_linked, #[ignore = "long: emulated"]);
fn statically_linked(pair: &Pair) {
    let (reason, _) = stays_on_tcp(pair, "gcc -static SOURCE", "echo.c");
    assert_eq!(reason, Reason::NoPeer.to_string());
}

on_both_transports!(io_uring, #[ignore = "long: emulated"]);
fn io_uring(pair: &Pair) {
    let (_, reason) = stays_on_tcp(pair, "gcc -DWITH_IO_URING SOURCE -luring", "echo.c");
    assert_eq!(reason, Some(Reason::IoPastLibc.to_string()));
}
